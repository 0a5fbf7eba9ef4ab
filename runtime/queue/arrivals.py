"""Tells a role when requests come for models that it has put aside, without polling and without hearing every one."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial

from ...schemas.wire.names import Lane, split_subject
from ..alarm import Alarm
from ..nats.bus import BROKER_ERRORS, Bus
from ..nats.wire import Message
from ..process import cancel, in_batches, spawn
from . import queues

# A request that was published just before a watch began may be stored just after the first look.
_SECOND_LOOK_SECONDS = 1.0


class Arrivals:
    """Watches any number of queues. A watch costs two subscriptions and two looks, and then nothing."""

    def __init__(self, bus: Bus, on_arrival: Callable[[str, bool], None]) -> None:
        """`on_arrival` is told the model, and whether the request is live.

        A live request ends the watch. Of background requests only the first is told, and the watch goes on.
        """
        self._bus, self._on_arrival = bus, on_arrival
        # By model: whether a background request has been told.
        self._watched: dict[str, bool] = {}
        # By subject. Each ends at its first message.
        self._taps: dict[str, int] = {}
        self._to_look_at: set[str] = set()
        # In the order of their times.
        self._later_looks: dict[str, float] = {}
        self._next_look = Alarm(self._look_again)
        self._looking: asyncio.Task[None] | None = None
        bus.on_reconnect.append(self._watch_again)

    def watch(self, model: str, *, looks_now: bool = True) -> None:
        """Requests that are queued already count too. Without `looks_now`, finding those is left to the caller."""
        self._watched[model] = False
        self._listen(model, looks_now)

    def forget(self, model: str) -> None:
        self._watched.pop(model, None)
        for subject in self._bus.names.queue_subjects(model):
            self._bus.untap(self._taps.pop(subject, 0))

    def close(self) -> None:
        self._bus.on_reconnect.remove(self._watch_again)
        for model in {split_subject(subject)[0] for subject in self._taps}:
            self.forget(model)
        self._next_look.clear()
        if self._looking:
            cancel(self._looking)

    def _watch_again(self) -> None:
        self._taps.clear()
        for model in self._watched:
            self._listen(model)

    def _listen(self, model: str, looks_now: bool = True) -> None:
        for subject in self._bus.names.queue_subjects(model):
            if subject not in self._taps:
                self._taps[subject] = self._bus.tap(subject, partial(self._hear, model, subject), once=True)
        self._look_later(model)
        if looks_now:
            self._look_soon(model)

    def _hear(self, model: str, subject: str, message: Message) -> None:
        self._taps.pop(subject, None)
        self._tell(model, [split_subject(message.subject)[1] or Lane()])
        if model in self._watched:
            self._listen(model)

    def _tell(self, model: str, lanes: list[Lane]) -> None:
        if model not in self._watched:
            return
        if not lanes or not all(lane.is_background for lane in lanes):
            del self._watched[model]
            self._on_arrival(model, True)
        elif not self._watched[model]:
            self._watched[model] = True
            self._on_arrival(model, False)

    def _look_later(self, model: str) -> None:
        self._later_looks.pop(model, None)
        self._later_looks[model] = when = time.monotonic() + _SECOND_LOOK_SECONDS
        self._next_look.set(when)

    def _look_again(self) -> None:
        now = time.monotonic()
        for model, when in list(self._later_looks.items()):
            if when > now:
                self._next_look.set(max(when, now + _SECOND_LOOK_SECONDS / 4))
                break
            del self._later_looks[model]
            self._look_soon(model)

    def _look_soon(self, model: str) -> None:
        self._to_look_at.add(model)
        self._looking = self._looking or spawn(self._look())

    async def _look(self) -> None:
        async def look_at(model: str) -> None:
            with contextlib.suppress(*BROKER_ERRORS):
                if model in self._watched and (state := await queues.state_of(self._bus, model)).messages:
                    self._tell(model, list(state.by_lane))
                unseen.remove(model)

        while unseen := self._to_look_at & self._watched.keys():
            self._to_look_at = set()
            with contextlib.suppress(*BROKER_ERRORS):
                unseen = await queues.with_queues(self._bus, unseen)
                await in_batches(look_at, list(unseen))
            # After an outage all are looked at anyway.
            for model in unseen if self._bus.is_connected else ():
                self._look_later(model)
        self._to_look_at, self._looking = set(), None
