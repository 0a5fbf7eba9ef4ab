"""Asks the brokers whether anyone subscribes to a subject, without sending anything to that subject.

Each server of a cluster answers for its own connections, those to leaf nodes included. A subject is deserted only if
every server that was heard lately says so, and one of them sees our own subscription.
"""

from collections.abc import Callable, Collection

import orjson
from nats.aio.subscription import Subscription

from ..logs import log
from .bus import Bus
from .wire import Message

_CONNECTIONS = "$SYS.REQ.ACCOUNT.PING.CONNZ"
# The clients of a server that has fallen silent have this long to move to another.
_REMEMBER_SERVER_SECONDS = 10.0
# After so many unanswered rounds the question is taken to be forbidden, and is seldom asked.
_MOST_UNANSWERED, _RETRY_SECONDS = 10, 60.0


class Listeners:
    def __init__(self, bus: Bus, on_listener: Callable[[str], None]) -> None:
        self._bus, self._on_listener = bus, on_listener
        self._inbox = bus.new_inbox()
        self._own_subject = f"{self._inbox}.self"
        self._subscription: Subscription | None = None
        self._round = self._unanswered = 0
        self._asked_at = 0.0
        self._has_warned = False
        self._servers: dict[str, float] = {}
        # For each subject of this round, the servers that have no listener.
        self._denials: dict[str, set[str]] = {}

    async def start(self) -> None:
        self._subscription = await self._bus.subscribe(f"{self._inbox}.>", self._hear)

    async def stop(self) -> None:
        if self._subscription:
            await self._bus.unsubscribe(self._subscription)

    def ask(self, subjects: Collection[str], now: float) -> None:
        """Begins a round."""
        self._round, self._denials = self._round + 1, {}
        if not subjects or (self._unanswered >= _MOST_UNANSWERED and not self._is_time_to_retry(now)):
            return
        self._denials = {} if self._unanswered else {subject: set() for subject in subjects}
        self._unanswered, self._asked_at = self._unanswered + 1, now
        for subject in (self._own_subject, *self._denials):
            self.ask_about(subject)

    def _is_time_to_retry(self, now: float) -> bool:
        if not self._has_warned:
            self._has_warned = True
            log.warning("cannot tell whether plain NATS producers are alive: no answer", subject=_CONNECTIONS)
        return now >= self._asked_at + _RETRY_SECONDS

    def ask_about(self, subject: str) -> None:
        """Outside a round, this can only find a listener."""
        question = orjson.dumps({"filter_subject": subject, "limit": 1})
        self._bus.send(_CONNECTIONS, question, f"{self._inbox}.{self._round}.{subject}")

    def deserted(self) -> list[str]:
        """Of this round's subjects."""
        servers = {name for name, at in self._servers.items() if at > self._asked_at - _REMEMBER_SERVER_SECONDS}
        self._servers = {name: self._servers[name] for name in servers}
        if self._unanswered or not servers:
            return []
        return [subject for subject, denials in self._denials.items() if denials >= servers]

    def _hear(self, message: Message) -> None:
        number, _, subject = message.subject.removeprefix(f"{self._inbox}.").partition(".")
        try:
            body = orjson.loads(message.data)
            server, has_listener = str(body["server"]["id"]), body["data"]["num_connections"] > 0
        except (ValueError, KeyError, TypeError):
            return
        self._servers[server] = self._asked_at
        if has_listener and subject == self._own_subject:
            self._unanswered = 0
        elif has_listener:
            self._denials.pop(subject, None)
            self._on_listener(subject)
        elif number == str(self._round) and subject in self._denials:
            self._denials[subject].add(server)
