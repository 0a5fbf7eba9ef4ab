"""The request table: whatever the order of events, each request ends once and frees what it held."""

from collections import Counter
from math import inf

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from inferfleet.runtime.queue.envelope import Envelope
from inferfleet.schemas.wire.messages import Request
from inferfleet.workers.instance.record import ANSWERING, ENDED, PREPARING, RUNNING, STREAMING, WAITING, Record, State
from inferfleet.workers.instance.table import Ending, RequestTable

NEXT = {
    PREPARING: [WAITING, ANSWERING],
    WAITING: [PREPARING, RUNNING, STREAMING, ANSWERING],
    RUNNING: [STREAMING, ANSWERING],
    STREAMING: [RUNNING, ANSWERING],
    ANSWERING: [],
    ENDED: [WAITING, RUNNING, STREAMING, ANSWERING],
}


def record(name, *, priority=1, stored_at=0, deadline=inf, start_by=inf, ack=None):
    return Record(
        Envelope(name, "", False), Request([]), ack or name, 0, priority, stored_at, deadline, False, start_by
    )


class Events(RuleBasedStateMachine):
    """It also picks requests that have ended, as a late result or a finished fetch does."""

    def __init__(self):
        super().__init__()
        self.table, self.now, self.messages, self.endings = RequestTable(), 0, [], Counter()
        self.table.on_finish.append(lambda records, *_: self.endings.update(records))

    @property
    def records(self):
        return [one for message in self.messages for one in message]

    @rule(
        count=st.integers(1, 3),
        priority=st.integers(1, 3),
        age=st.integers(0, 3),
        times=st.tuples(*[st.integers(1, 9)] * 2),
    )
    def deliver(self, count, priority, age, times):
        fields = {"priority": priority, "stored_at": self.now - age, "ack": f"ack{len(self.messages)}"}
        deadline, start_by = (self.now + seconds for seconds in times)
        # A request that is sent again has the reply of its first copy.
        replies = [f"reply{(len(self.messages) + number) % 5}" for number in range(count)]
        self.messages.append([record(reply, deadline=deadline, start_by=start_by, **fields) for reply in replies])
        self.table.add(self.messages[-1])

    @rule(pick=st.randoms(use_true_random=False))
    def move(self, pick):
        if self.messages and (states := NEXT[(message := pick.choice(self.messages))[0].state]):
            state = pick.choice(states)
            able = [one for one in message if one.state is ENDED or state in NEXT[one.state]]
            assert self.table.move(able, state) == [one for one in able if not one.is_ended]

    @rule(pick=st.randoms(use_true_random=False), ending=st.sampled_from(Ending))
    def finish(self, pick, ending):
        chosen = pick.choices(self.records, k=3) if self.messages else []
        still_open = [one for one in chosen if not one.is_ended]
        self.table.finish(chosen, ending)
        assert all(one.request.is_abandoned is (ending is not Ending.ANSWERED) for one in still_open)

    @rule(number=st.integers(0, 4))
    def cancel(self, number):
        found = self.table.with_reply(reply := f"reply{number}")
        assert found == [one for one in self.records if one.envelope.reply == reply and not one.is_ended]
        self.table.finish(found, Ending.FAILED)

    @rule(pick=st.randoms(use_true_random=False))
    def stream(self, pick):
        if streaming := self.table.in_state(STREAMING):
            self.table.note_streamed(pick.choice(streaming))

    @rule(seconds=st.integers(1, 4))
    def pass_time(self, seconds):
        self.now += seconds
        if self.now >= self.table.next_due:
            late, overdue = self.table.take_due(self.now)
            self.table.finish(late + overdue, Ending.FAILED)
        assert all(one.deadline > self.now for one in self.records if one.state < ANSWERING)
        assert all(one.start_by > self.now for one in self.table.waiting)

    @invariant()
    def the_books_agree(self):
        table, records = self.table, self.records
        assert self.endings == Counter(one for one in records if one.is_ended)
        assert table.counts == [sum(one.state is state for one in records) for state in State]
        assert len(table) == len(records) - len(self.endings)
        assert set(table.waiting) == set(table.in_state(WAITING)) and len(table.waiting) == table.counts[WAITING]
        assert table.waiting == sorted(table.waiting, key=lambda one: (one.priority, one.stored_at))
        holdings = table.holdings(can_crash=True)
        assert set(holdings.everything) == {one.ack_subject for one in records if not one.is_ended}
        assert set(holdings.running) == {
            one.ack_subject for one in records if one.state in (RUNNING, STREAMING) and not one.has_streamed
        }

    def teardown(self):
        self.table.finish(self.table.take_due(inf)[0], Ending.FAILED)
        self.table.finish(self.table.in_state(ANSWERING), Ending.ANSWERED)
        assert self.endings == Counter(self.records)
        assert not self.table and not self.table.waiting and not self.table.holdings(can_crash=True).everything


TestEvents = Events.TestCase
TestEvents.settings = settings(max_examples=60, stateful_step_count=40)


def test_a_listener_may_end_other_requests():
    table, (first, second), heard = RequestTable(), [record("a"), record("b")], []
    table.on_finish += [lambda *_: table.finish([first, second], Ending.DROPPED), lambda *told: heard.append(told[:2])]
    table.add([first, second])
    table.finish([first], Ending.ANSWERED)
    assert heard == [([second], Ending.DROPPED), ([first], Ending.ANSWERED)]


def test_a_request_cannot_run_before_its_stages_have_passed_it():
    table, one = RequestTable(), record("a")
    table.add([one])
    with pytest.raises(AssertionError, match="from PREPARING to RUNNING"):
        table.move([one], RUNNING)


def test_an_instance_that_only_forwards_blames_no_request_for_its_crash():
    table, one = RequestTable(), record("a")
    table.add([one])
    table.move(table.move([one], WAITING), RUNNING)
    assert [table.holdings(can_crash) for can_crash in (True, False)] == [(["a"], [], []), ([], [], ["a"])]


def test_a_pack_is_held_once_whatever_its_members_states():
    """The depth is what the queue stores, less what has started."""
    table, members = RequestTable(), [record(name, ack="pack") for name in "abc"]
    table.add(members)
    table.move(table.move(members, WAITING)[:2], RUNNING)
    table.move(members[:1], ANSWERING)
    assert table.holdings(can_crash=True) == (["pack"], [], [])
    table.finish(members[1:2], Ending.ANSWERED)
    assert table.holdings(can_crash=True) == ([], [], ["pack"])
