"""Announces this member once a second, and knows the others.

In a small fleet everyone hears every heartbeat. In a large one only gateways and the front do: the schedulers and the
oldest workers, among whom the leader is found. The first of them sends the bulletin, which the other workers follow.
Where no bulletin comes, because the whole front has died or is of an earlier release, they hear the heartbeats again.
"""

import asyncio
import time
from collections.abc import Callable
from operator import attrgetter

import msgspec
from nats.aio.subscription import Subscription

from ...schemas.fleet.catalog import Member
from ..nats.bus import Bus
from ..nats.wire import Message
from ..process import spawn
from .bulletin import Bulletin, BulletinReader, Relay, is_urgent

SMALL_FLEET = 16
_WORKERS_IN_FRONT = 4
_MISSED_HEARTBEATS = 3
# The next in the front sends the bulletin after this many, and followers wait for twice as long.
_MISSED_BY_RELAY = 2
# Long enough for one of those who went before to begin sending it.
_BEATS_PER_DOUBLING = 3


class Membership:
    def __init__(self, bus: Bus, me: Member, on_change: Callable[[bool], None], *, only_watches: bool) -> None:
        """`on_change` is told whether the change is urgent. With `only_watches`, this member is not announced."""
        self.members: dict[str, Member] = {}
        self.heard_at: dict[str, float] = {}
        # The member whose bulletin this one follows. Empty while it hears the heartbeats.
        self.follows = ""
        self._bus, self._me, self._on_change, self._only_watches = bus, me, on_change, only_watches
        self._beats = self._unheard_beats = self._beats_without_bulletin = 0
        self._announcements: dict[str, bytes] = {}
        self._silent_beats: dict[str, int] = {}
        self._relay: Relay | None = None
        self._reader, self._inbox = BulletinReader(), bus.new_inbox()
        # The last bulletin that was heard, and whether the whole has been asked for since the last beat.
        self._bulletin: Bulletin | None = None
        self._has_asked = self._was_told = False
        self._unless_following: dict[str, Callable[[Message], None]] = {
            bus.names.internal("member", "*"): self._hear_member,
            bus.names.internal("hello"): self._hear_hello,
        }
        self._subscriptions: dict[str, Subscription] = {}
        self._subscribing, self._is_listening = asyncio.Lock(), False

    @property
    def has_heard_everyone(self) -> bool:
        """Whether every member has had time to announce itself. Until then, a missing one may only be slow."""
        return self._beats > 2

    @property
    def is_heard(self) -> bool:
        """Whether the broker delivers this member's announcements. A connection can look up and pass nothing on."""
        return self._unheard_beats <= _MISSED_HEARTBEATS

    def heard_since(self, moment: float) -> set[str]:
        return {member for member, heard_at in self.heard_at.items() if self.follows or heard_at > moment}

    async def start(self) -> None:
        self._is_listening = True
        await self._subscribe()

    async def stop(self) -> None:
        self._is_listening = False
        await self._subscribe()

    async def subscribe_unless_following(self, subject: str, handle: Callable[[Message], None]) -> None:
        """Subscribes to what only a member that may soon lead has to hear."""
        self._unless_following[subject] = handle
        await self._subscribe()

    def greet(self) -> None:
        """Learns who is there, on each new connection. The next bulletin shows a follower what it has missed."""
        self.heard_at = dict.fromkeys(self.heard_at, time.monotonic())
        if self.follows:
            self.announce()
        else:
            self._ask()
        # It soon judges which models are loaded and served, and the relay that would tell it may have died.
        if self._me.role == "scheduler":
            self._bus.send(self._bus.names.internal("roll-call"))

    def announce(self) -> None:
        if not self._only_watches:
            self._bus.send(self._bus.names.internal("member", self._me.id), msgspec.msgpack.encode(self._me))

    def leave(self) -> None:
        self._is_listening = False
        self._act_as_relay(False)
        self._bus.send(self._bus.names.internal("member", self._me.id))

    def beat(self) -> None:
        # Beats count only while this member hears its own, and seconds not at all, so that neither a paused
        # broker nor a pause of this process makes its peers look dead.
        hears_itself, self._has_asked = not self._unheard_beats, False
        self._beats += hears_itself
        self._unheard_beats += 1
        self._beats_without_bulletin += hears_itself or self._only_watches
        self.announce()
        if self.follows:
            if self._bulletin and self._has_lost_bulletin():
                self._follow("")
                self._silent_beats |= dict.fromkeys(self.members.keys() & self._bulletin.front, _MISSED_BY_RELAY - 1)
        else:
            # A relay that is behind goes on, or its followers would add to the load by hearing every heartbeat.
            if hears_itself or self._relay:
                self._review_relay()
            for member in list(self._silent_beats) if hears_itself else ():
                self._silent_beats[member] += 1
                if self._silent_beats[member] > _MISSED_HEARTBEATS:
                    self._note(member, b"")

    def _line(self) -> list[Member]:
        """Those who may lead, in the order in which they would."""
        return sorted((one for one in self.members.values() if one.may_lead), key=attrgetter("rank"))

    def _has_lost_bulletin(self) -> bool:
        """The later in line wait longer, so that few hear every heartbeat before one of them sends the bulletin."""
        if (overdue := self._beats_without_bulletin - 2 * _MISSED_BY_RELAY) <= 0:
            return False
        ahead = sum(self._only_watches or one.rank < self._me.rank for one in self._line())
        return overdue > _BEATS_PER_DOUBLING * (ahead // (2 * _WORKERS_IN_FRONT)).bit_length()

    def _review_relay(self) -> None:
        is_needed = self._bulletin or len(self.members) > SMALL_FLEET
        if not (is_needed and self._me.may_lead and (self.has_heard_everyone or self._was_told)):
            return
        line = [one for one in self._line() if self._silent_beats[one.id] < _MISSED_BY_RELAY]
        self._act_as_relay(bool(line) and line[0].id == self._me.id)
        if self._relay:
            schedulers = sum(one.role == "scheduler" for one in line)
            self._relay.beat([one.id for one in line[: schedulers + _WORKERS_IN_FRONT]])

    def _act_as_relay(self, is_relay: bool) -> None:
        if self._relay and not is_relay:
            self._relay.end()
        self._relay = (self._relay or Relay(self._bus, self._me.id, self._announcements)) if is_relay else None

    def _ask(self) -> None:
        self._has_asked = True
        self._bus.send(self._bus.names.internal("hello"), reply=self._inbox)

    def _hear_hello(self, message: Message) -> None:
        if self._relay and self._bus.may_answer(message.reply):
            self._relay.tell_whole(message.reply)
        # The front answers too, so that a new scheduler does not take itself for the leader while the relay is away.
        if not self._bulletin or self._beats_without_bulletin > _MISSED_BY_RELAY or self._me.id in self._bulletin.front:
            self.announce()

    def _hear_member(self, message: Message) -> None:
        member = message.subject.rpartition(".")[2]
        if member == self._me.id or not self.follows:
            self._note(member, message.data)
        if message.data and (member == self._me.id or self._only_watches):
            self._unheard_beats = 0

    def _note(self, member: str, data: bytes, *, is_from_bulletin: bool = False) -> None:
        if self._announcements.get(member, b"") != data:
            old, new = self.members.get(member), msgspec.msgpack.decode(data, type=Member) if data else None
            if new:
                self.members[member], self._announcements[member] = new, data
            else:
                del self.members[member], self._announcements[member], self._silent_beats[member], self.heard_at[member]
            if self._relay:
                self._relay.note(member, old, new)
            self._on_change(is_from_bulletin or member == self._me.id or is_urgent(old, new))
        if data:
            self._silent_beats[member], self.heard_at[member] = 0, time.monotonic()

    def _hear_bulletin(self, message: Message) -> None:
        # With no data, the broker says that nobody has heard the hello.
        if not (bulletin := message.data and self._reader.read(message.data)):
            return
        last, self._bulletin, self._beats_without_bulletin = self._bulletin, bulletin, 0
        if self._only_watches:
            self._unheard_beats = 0
        if self._relay:
            self._relay.owes_whole |= bulletin.relay != self._me.id
            return
        if not (self.follows or self._may_follow(bulletin)):
            # The answer to its hello spares it the wait for the first heartbeats.
            if message.subject == self._inbox:
                self._take({name: data for name, data in bulletin.announcements.items() if name not in self.members})
        elif bulletin.is_whole or (self._was_told and last and bulletin.comes_after(self.follows, last.number)):
            gone = self.members.keys() - bulletin.announcements.keys() if bulletin.is_whole else ()
            self._take(dict.fromkeys(gone, b"") | bulletin.announcements)
            self._follow(bulletin.relay if self._may_follow(bulletin) else "")
        else:
            self._was_told = False
            if not self._has_asked:
                self._ask()

    def _may_follow(self, bulletin: Bulletin) -> bool:
        if self._me.role != "worker":
            return self._me.role == "instance"
        # A relay gives way to whoever is ahead of it, and so would never name that one as part of the front.
        relay = self.members.get(bulletin.relay)
        return self._me.id not in bulletin.front and not (relay and self._me.rank < relay.rank)

    def _take(self, announcements: dict[str, bytes]) -> None:
        self._was_told = True
        for member, data in announcements.items():
            if member != self._me.id:
                self._note(member, data, is_from_bulletin=True)

    def _follow(self, relay: str) -> None:
        if bool(relay) != bool(self.follows):
            self._silent_beats = dict.fromkeys(self.members, 0)
            self.heard_at = dict.fromkeys(self.members, time.monotonic())
            # Its last heartbeat may have come back on a subscription that has ended.
            spawn(self._subscribe()).add_done_callback(lambda _: self._is_listening and self.announce())
        self.follows = relay

    async def _subscribe(self) -> None:
        """Makes the subscriptions that this member needs now, and then ends the others."""
        async with self._subscribing:
            names, wanted = self._bus.names, self._unless_following
            if self.follows:
                wanted = {
                    names.internal("member", self._me.id): self._hear_member,
                    names.internal("roll-call"): lambda _: self.announce(),
                }
            wanted = wanted | dict.fromkeys((names.internal("bulletin"), self._inbox), self._hear_bulletin)
            for subject in wanted.keys() - self._subscriptions.keys() if self._is_listening else ():
                self._subscriptions[subject] = await self._bus.subscribe(subject, wanted[subject])
            for subject in self._subscriptions.keys() - (wanted.keys() if self._is_listening else set[str]()):
                await self._bus.unsubscribe(self._subscriptions.pop(subject))
