"""Follows the leader's notices: which lanes that exist on demand are in use, and which requests are being moved.

See `runtime/queue/overtaking.py`. It costs nothing until there is a notice.
"""

import asyncio
import time
from collections.abc import Callable

from ...runtime.nats.wire import Message
from ...runtime.queue.overtaking import Notice
from ...schemas.wire.names import Lane

# After this long without a notice, such a lane is no longer pulled.
_QUIET_SECONDS = 5.0
# A move takes milliseconds. A request that is still there after this was left by a leader that died.
_MOVE_SECONDS = 2.0


class Overtaking:
    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a lane comes into use or goes out of it."""
        self._on_change = on_change
        # The lanes that are in use, and the numbers of requests that move, each with its last notice.
        self.lanes: dict[Lane, float] = {}
        self.moving: dict[int, float] = {}

    def hear(self, message: Message) -> None:
        notice, now = Notice.parse(message.data), time.monotonic()
        self.moving |= dict.fromkeys(notice.moving, now)
        for number in notice.staying:
            self.moving.pop(number, None)
        if not self.lanes:
            asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._forget)
        is_new, self.lanes[notice.lane] = notice.lane not in self.lanes, now
        if is_new:
            self._on_change()

    def keep(self, lane: Lane, now: float) -> None:
        if lane in self.lanes:
            self.lanes[lane] = now

    def is_moving(self, number: int) -> bool:
        return number in self.moving and time.monotonic() < self.moving[number] + _MOVE_SECONDS

    def _forget(self) -> None:
        oldest, before = time.monotonic() - _QUIET_SECONDS, len(self.lanes)
        self.moving = {number: heard_at for number, heard_at in self.moving.items() if heard_at > oldest}
        self.lanes = {lane: heard_at for lane, heard_at in self.lanes.items() if heard_at > oldest}
        if self.lanes:
            asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._forget)
        if len(self.lanes) < before:
            self._on_change()
