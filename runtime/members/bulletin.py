"""The bulletin, in which one member, the relay, tells a large fleet's workers who has come, changed or gone.

One goes out each second, even with no news. Those with news are numbered, and a follower that misses one asks for all.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import msgspec

from ...schemas.fleet.catalog import Member
from ..alarm import Alarm
from ..nats.bus import Bus

# News costs each follower a new view of every member. So what is not urgent waits this long for each of them.
_GAP_SECONDS = 0.005
# Capacities waver under load, and so would make each bulletin grow with the fleet.
_CAPACITIES_IN_A_BULLETIN = 8


class Bulletin(msgspec.Struct):
    relay: str
    number: int
    # Those who hear every heartbeat, in the order in which they would lead.
    front: list[str]
    # Whether it names every member, and not only those with news.
    is_whole: bool
    # By member. That of one who has gone is empty.
    announcements: dict[str, bytes]
    part: int = 0
    parts: int = 1

    def comes_after(self, relay: str, number: int) -> bool:
        """Whether no news lies between that bulletin and this one."""
        return (self.relay, self.number) == (relay, number + bool(self.announcements))


def is_urgent(old: Member | None, new: Member | None) -> bool:
    """Whether workers would go wrong for hearing of a change late.

    They would run a deadly request, all load one model, or serve two models under one name.
    """
    if not (old and new):
        return False
    return new.loads_on_demand or old.quarantined != new.quarantined or _identities(old) != _identities(new)


def _identities(member: Member) -> set[tuple[str, str, str]]:
    return {(report.name, report.identity, report.state) for report in member.instances if report.identity}


def _without_capacities(member: Member) -> Member:
    return replace(member, instances=[replace(report, capacity=0.0) for report in member.instances])


class Relay:
    """One term as the member that sends the bulletin."""

    def __init__(self, bus: Bus, me: str, announcements: Mapping[str, bytes]) -> None:
        # Set when followers may have heard another relay.
        self.owes_whole = True
        self._bus, self._me, self._announcements = bus, me, announcements
        self._number, self._news_at, self._front = 0, 0.0, list[str]()
        self._news: set[str] = set()
        # Members with only new capacities, longest waiting first.
        self._measured: dict[str, None] = {}
        self._alarm = Alarm(self._send_news)

    def note(self, member: str, old: Member | None, new: Member | None) -> None:
        if old and new and _without_capacities(old) == _without_capacities(new):
            self._measured[member] = None
        else:
            self._news.add(member)
            self._alarm.set(0 if is_urgent(old, new) else self._news_at)

    def beat(self, front: list[str]) -> None:
        self._front = front
        if time.monotonic() >= self._news_at:
            self._send_news()
        else:
            self._send({})

    def tell_whole(self, subject: str) -> None:
        self._publish(subject, self._announcements, is_whole=True)

    def end(self) -> None:
        self._alarm.clear()

    def _send_news(self) -> None:
        self._alarm.clear()
        for member in list(islice(self._measured, _CAPACITIES_IN_A_BULLETIN)):
            self._news.add(member)
            del self._measured[member]
        if self._news:
            self._news_at = time.monotonic() + _GAP_SECONDS * len(self._announcements)
        self._send({member: self._announcements.get(member, b"") for member in self._news})
        self._news.clear()

    def _send(self, news: Mapping[str, bytes]) -> None:
        self._number, is_whole, self.owes_whole = self._number + bool(news), self.owes_whole, False
        self._publish(self._bus.names.internal("bulletin"), self._announcements if is_whole else news, is_whole)

    def _publish(self, subject: str, announcements: Mapping[str, bytes], is_whole: bool) -> None:
        parts, size = [dict[str, bytes]()], 0
        for member, data in announcements.items():
            if size and size + len(data) > self._bus.max_payload // 2:
                parts, size = [*parts, {}], 0
            parts[-1][member], size = data, size + len(member) + len(data)
        for place, part in enumerate(parts):
            bulletin = Bulletin(self._me, self._number, self._front, is_whole, part, place, len(parts))
            self._bus.send(subject, msgspec.msgpack.encode(bulletin))


class BulletinReader:
    """Joins a bulletin's parts."""

    def __init__(self) -> None:
        self._begun: Bulletin | None = None

    def read(self, data: bytes) -> Bulletin | None:
        """Returns a bulletin once all of it has come."""
        bulletin, begun = msgspec.msgpack.decode(data, type=Bulletin), self._begun
        self._begun = None
        if bulletin.part:
            previous = bulletin.relay, bulletin.number, bulletin.part - 1
            if not begun or (begun.relay, begun.number, begun.part) != previous:
                return None
            bulletin.announcements |= begun.announcements
        if bulletin.part + 1 == bulletin.parts:
            return bulletin
        self._begun = bulletin
        return None
