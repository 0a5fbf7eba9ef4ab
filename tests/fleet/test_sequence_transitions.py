"""The router's queues and the real Lua scripts, on a real Redis, through any order of events. Time is passed in."""

import asyncio
import itertools
import json
from dataclasses import dataclass, field

import pytest
import redis
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from inferfleet.runtime.redis.access import connect
from inferfleet.runtime.redis.sequence_table import Deposed, SequenceTable, commit_of
from inferfleet.runtime.settings import Settings
from inferfleet.scheduler.sequences.step_queues import SequenceQueues
from inferfleet.scheduler.sequences.steps import Step
from inferfleet.schemas.config.sequences import Reason, SequenceRule, origin_of
from inferfleet.schemas.wire.names import Names

SLOTS, BACKLOG, IDLE, TIMEOUT = 2, 2, 5, 20
ids = st.sampled_from(["i1", "i2", "i3", "s1", "s:id:1", "i6"])
picks = st.integers(0, 20)


@pytest.fixture(scope="module")
def server(shared_cluster):
    shared_cluster.redis()
    with asyncio.Runner() as runner, redis.Redis(port=shared_cluster.redis_port, decode_responses=True) as plain:
        connection = connect(Settings(redis_url=shared_cluster.redis_url), 30)
        yield runner.run, connection, plain
        runner.run(connection.aclose())


@dataclass
class Sent:
    key: str
    number: int
    reply: str
    is_start: bool
    is_end: bool
    stored_at: float
    # The steps of its id since the last START: the only right answer.
    history: list[int]
    is_cancelled: bool = False
    is_queued: bool = True
    answers: list = field(default_factory=list)


@dataclass
class Instance:
    """Its model's state is the list of steps that it has applied. Once dead to the router, it may still run."""

    is_listed: bool = True
    orders: list = field(default_factory=list)
    # By key: the generation, the state, and the last step that it took.
    memory: dict = field(default_factory=dict)


class Fleet:
    def __init__(self, server, saves_state, is_own=False):
        """`is_own` has the steps come from a gateway, which numbers them."""
        self.is_own = is_own
        self.wait, connection, self.redis = server
        self.redis.flushall()
        self.rule = SequenceRule("m", IDLE, BACKLOG, 1e9, 600, saves_state)
        self.table = SequenceTable(connection, Names(), self.rule, 1)
        self.now, self.confirmed, self.terms = 1000.0, 0, itertools.count()
        self.sent, self.instances, self.ended, self.failovers = [], {"a": Instance()}, [], 0
        self.take_over()

    def take_over(self):
        self.queues, self.term, self.is_new = SequenceQueues(self.rule), str(next(self.terms)), True
        self.endings = []
        for sent in self.sent:
            if sent.is_queued:
                self.deliver(sent, is_again=True)

    def deliver(self, sent, is_again=False):
        step = Step(sent.number, sent.key, sent.is_start, sent.reply, sent.stored_at, sent.stored_at + TIMEOUT, sent)
        step.origin, step.is_copy = origin_of(sent.reply), is_again and self.is_own
        self.queues.add(step)
        if sent.is_cancelled:
            self.queues.disown(step.reply, Reason.CANCELLED)

    def send(self, key, is_start=False, is_end=False):
        number = len(self.sent) + 1
        before = next((sent for sent in reversed(self.sent) if sent.key == key), None)
        history = [] if is_start else before.history if before and not before.is_end else [None]
        self.sent.append(
            Sent(
                key,
                number,
                f"gateway.{number}" if self.is_own else f"r{number}",
                is_start,
                is_end,
                self.now,
                [*history, number],
            )
        )
        self.deliver(self.sent[-1])
        return self.sent[-1]

    def fields(self, **changes):
        listed = [(name, SLOTS) for name, instance in self.instances.items() if instance.is_listed]
        fields = {"now": round(self.now * 1000), "queue": "q", "leader": self.term, "takes_over": self.is_new}
        fields |= {"confirmed": self.confirmed, "endings": self.endings, "instances": listed, "evicts": True}
        return {**fields, "progress": [], "queues": [], "aborts": [], "reaps_behind": 0, **changes}

    def transact(self, meanwhile=lambda: None):
        self.advance()
        self.queues.tick(self.now)
        self.sent_by_then = [sent for sent in self.sent if sent.is_queued]
        self.result = self.wait(self.table.transact(self.fields(**self.queues.questions(self.now, reaps=True))))
        meanwhile()
        self.confirmed, self.is_new, self.endings = self.result.number, False, []
        self.ended += [tuple(event[1:]) for event in self.result.events if event[0] == "ended"]
        self.queues.apply(self.result.events, self.now)
        self.advance()

    def advance(self):
        self.queues.advance(self.now)
        effects = self.queues.take_effects()
        for step, error in effects.failures:
            step.parcel.answers.append(error)
        for step, answer in effects.repeats:
            step.parcel.answers.append(json.loads(answer) if answer else "applied, and not kept")
        for step in effects.finished:
            step.parcel.is_queued = False
        for owner, orders in effects.orders.items():
            self.instances[owner].orders += [(o.parcel, o.slot) for o in orders if isinstance(o, Step) and o.slot]

    def run(self, name, dies_before_answering=False):
        instance = self.instances[name]
        sent, slot = instance.orders.pop(0)
        generation, state, last = instance.memory.get(sent.key, (None, None, 0))
        if generation == slot.generation and sent.number <= last:
            return self.queues.hear_done(sent.key, last, generation, False, "", False)
        if sent.is_start:
            state = []
        elif generation != slot.generation:
            ((current, saved),) = self.wait(self.table.read([sent.key], "generation", "state"))
            if current != slot.generation.encode() or not saved:
                return self.queues.hear_done(sent.key, sent.number, slot.generation, False, "no state", False)
            state = json.loads(saved)
        state = [*state, sent.number]
        instance.memory[sent.key] = (slot.generation, state, sent.number)
        data = json.dumps(state).encode()
        place = (sent.key, slot.generation, "q", sent.number, sent.reply, self.is_own)
        commit = commit_of(*place, data, data if self.rule.saves_state else b"", "ended" if sent.is_end else "")
        (counts,) = self.wait(self.table.commit([commit], self.confirmed))
        if dies_before_answering:
            instance.is_listed, instance.orders = False, []
            return None
        if counts:
            sent.answers.append(state)
        self.queues.hear_done(sent.key, sent.number, slot.generation, bool(counts), "", counts and not sent.is_end)
        return self.advance()

    def settle(self):
        self.transact()
        while (
            (busy := [name for name, instance in self.instances.items() if instance.orders])
            or self.queues.has_questions
            or self.queues.applied
        ):
            for name in busy:
                self.run(name)
            self.transact()

    def members(self, suffix):
        return self.redis.zrange(f"{self.table.key}:{suffix}", 0, -1, withscores=True)


class Machine(RuleBasedStateMachine):
    def __init__(self, server):
        super().__init__()
        self.server, self.fleet = server, None

    @initialize(saves_state=st.booleans(), is_own=st.booleans())
    def open(self, saves_state, is_own):
        self.fleet = Fleet(self.server, saves_state, is_own)
        self.fleet.transact()

    @rule(key=ids, more=st.integers(0, 2), is_end=st.booleans())
    def start(self, key, more, is_end):
        for index in range(more + 1):
            self.fleet.send(key, is_start=not index, is_end=is_end and index == more)

    @rule(pick=picks, is_end=st.booleans())
    def step(self, pick, is_end):
        self.fleet.send(
            self.fleet.sent[-1 - pick % len(self.fleet.sent)].key if self.fleet.sent else "i1", is_end=is_end
        )

    @rule(pick=picks)
    def cancel(self, pick):
        if queued := [sent for sent in self.fleet.sent if sent.is_queued]:
            (sent := queued[pick % len(queued)]).is_cancelled = True
            self.fleet.queues.disown(sent.reply, Reason.CANCELLED)

    @rule(seconds=st.sampled_from([1, IDLE - 1, IDLE + 1, TIMEOUT + 1]))
    def abandon_everything_for(self, seconds):
        self.fleet.now += seconds

    @rule(pick=picks, dies=st.sampled_from([False, False, False, True]))
    def run_a_step(self, pick, dies):
        if busy := [name for name, instance in self.fleet.instances.items() if instance.orders]:
            self.fleet.run(busy[pick % len(busy)], dies)

    @rule(picks=st.lists(picks, max_size=6), is_overtaken=st.booleans())
    def go_on(self, picks, is_overtaken):
        """Steps come and run between two transactions, or while the reply to one is on its way."""

        def run_steps():
            for pick in picks:
                self.step(pick, is_end=False)
                self.fleet.advance()
                self.run_a_step(pick, dies=False)

        self.fleet.transact(run_steps) if is_overtaken else run_steps()

    @rule()
    def run_everything(self):
        self.fleet.settle()

    @rule(pick=picks)
    def lose_or_regain_an_owner(self, pick):
        instance = list(self.fleet.instances.values())[pick % len(self.fleet.instances)]
        instance.is_listed = not instance.is_listed

    @rule()
    def add_an_instance(self):
        if sum(instance.is_listed for instance in self.fleet.instances.values()) < 2:
            self.fleet.instances[f"n{len(self.fleet.instances)}"] = Instance()

    @rule()
    def replace_the_router(self):
        stale = self.fleet.fields(takes_over=False, now=10**12)
        self.fleet.failovers += 1
        self.fleet.take_over()
        self.fleet.transact()
        with pytest.raises(Deposed):
            self.fleet.wait(self.fleet.table.transact(stale))

    @invariant()
    def slots_are_conserved(self):
        fleet = self.fleet
        fleet.transact()
        live, waiting = ({key for key, _ in fleet.members(name)} for name in ("due", "backlog"))
        owned, free = [], 0
        for name, instance in fleet.instances.items():
            held = fleet.members(f"slots:{name}")
            slots = set(range(SLOTS if instance.is_listed else 0))
            free += len(slots - {slot for _, slot in held})
            owned += [key for key, _ in held]
            for key, slot in held:
                assert fleet.redis.hmget(f"{fleet.table.key}:id:{key}", "owner", "slot") == [name, str(int(slot))]
        assert free + len(owned) == SLOTS * sum(instance.is_listed for instance in fleet.instances.values())
        assert sorted([*owned, *waiting]) == sorted(live)
        assert not (free and waiting)
        assert (fleet.result.live, fleet.result.waiting) == (len(live), len(waiting))

    @invariant()
    def no_answer_is_wrong_and_no_sequence_ends_twice(self):
        for sent in self.fleet.sent:
            assert all(answer == sent.history for answer in sent.answers if isinstance(answer, list)), sent
        generations = [generation for *_, generation in self.fleet.ended]
        assert len(generations) == len(set(generations))

    @invariant()
    def only_an_idle_sequence_is_reaped(self):
        reaped = {event[1] for event in self.fleet.result.events if event[0] == "ended" and event[2] == "expired"}
        assert not [sent for sent in self.fleet.sent_by_then if sent.is_queued and sent.key in reaped]

    def teardown(self):
        if not (fleet := self.fleet):
            return
        for _ in range(2):
            fleet.settle()
            fleet.now += TIMEOUT + IDLE + 1
        fleet.settle()
        for sent in fleet.sent:
            assert sent.answers and not sent.is_queued, sent
            # The same result may come twice. Only a new router, which cannot know what was said, may say otherwise.
            assert len(sent.answers) == 1 or sent.answers == [sent.history] * 2 or fleet.failovers, sent
        assert fleet.result.live == 0 and fleet.result.seconds_to_next_due is None
        for key in fleet.redis.scan_iter():
            assert 0 < fleet.redis.ttl(key) <= 600 and (key == fleet.table.key or fleet.redis.hget(key, "reason")), key


def test_any_order_of_events_conserves_slots_answers_rightly_and_ends_every_wait(server):
    run_state_machine_as_test(lambda: Machine(server), settings=settings(max_examples=120, stateful_step_count=40))


@pytest.fixture
def fleet(server):
    return Fleet(server, saves_state=True)


def test_a_step_is_answered_exactly_once_when_nothing_fails(fleet):
    steps = [fleet.send(key, is_start=not n, is_end=n == 2) for n in range(3) for key in ("i1", "i2", "i3")]
    fleet.settle()
    assert [sent.answers for sent in steps] == [[sent.history] for sent in steps]


def test_the_backlog_is_first_come_and_bounded_and_idle_time_starts_with_the_slot(fleet):
    starts = [fleet.send(f"i{n}", is_start=True) for n in range(5)]
    fleet.settle()
    assert [len(sent.answers) for sent in starts] == [1, 1, 0, 0, 1]
    assert starts[4].answers[0].code == "RESOURCE_EXHAUSTED"
    fleet.now += IDLE - 1
    fleet.send("i0", is_end=True)
    fleet.settle()
    assert [len(sent.answers) for sent in starts[2:4]] == [1, 0]
    fleet.now += IDLE - 1
    fleet.settle()
    assert [(key, reason) for key, reason, *_ in fleet.ended] == [("i0", "ended"), ("i1", "expired")]


def test_tenants_take_turns_for_slots_by_weight_and_a_full_backlog_keeps_out_only_who_filled_it(fleet):
    fleet.table._constants |= {"backlog_size": 4, "weights": {"ben": 2}}
    flood = [fleet.send(f"tann:i{n}", is_start=True) for n in range(7)]
    fleet.settle()
    later = [fleet.send(f"tben:i{n}", is_start=True) for n in range(3)]
    fleet.settle()
    assert flood[-1].answers[0].code == "RESOURCE_EXHAUSTED" and not any(sent.answers for sent in later)
    order = ["tann:i2", "tben:i0", "tann:i3", "tben:i1", "tben:i2", "tann:i4", "tann:i5"]
    assert [key for key, _ in fleet.members("backlog")] == order


def test_a_new_sequence_goes_to_the_least_loaded_instance_and_its_lowest_free_slot(fleet):
    fleet.instances["b"] = Instance()
    for n in range(4):
        fleet.send(f"i{n}", is_start=True)
    fleet.send("i0", is_end=True)
    fleet.settle()
    fleet.send("i4", is_start=True)
    fleet.settle()
    assert [fleet.members(f"slots:{name}") for name in "ab"] == [[("i4", 0), ("i2", 1)], [("i1", 0), ("i3", 1)]]


def test_a_paused_former_owner_cannot_touch_a_newer_sequence_with_the_same_id(fleet):
    fleet.send("i1", is_start=True)
    fleet.settle()
    old = fleet.send("i1", is_end=True)
    fleet.transact()
    paused, fleet.instances["a"].orders = fleet.instances["a"].orders, []
    fleet.instances["a"].is_listed, fleet.instances["b"] = False, Instance()
    fleet.send("i1", is_start=True)
    fleet.settle()
    fleet.instances["a"].orders = paused
    fleet.settle()
    newer = fleet.send("i1")
    fleet.settle()
    assert (old.answers, newer.answers) == ([[1, 2]], [[3, 4]])


def test_a_late_cancel_ends_its_own_sequence_and_never_a_newer_one(fleet):
    for key in ("i1", "i2", "i2"):
        fleet.send(key, is_start=True)
    fleet.settle()
    fleet.endings = [("i1", "cancelled", "r1"), ("i2", "cancelled", "r2")]
    steps = [fleet.send("i1"), fleet.send("i2")]
    fleet.settle()
    assert "was cancelled" in steps[0].answers[0].message and steps[1].answers == [[3, 5]]


def test_a_step_that_was_saved_and_not_answered_gets_its_first_answer(fleet):
    sent = fleet.send("i1", is_start=True, is_end=True)
    fleet.transact()
    fleet.run("a", dies_before_answering=True)
    fleet.take_over()
    fleet.settle()
    assert sent.answers == [[1]] and fleet.ended[0][1] == "ended"


def test_a_step_that_its_producer_sends_again_is_not_applied_again(fleet):
    fleet.send("i1", is_start=True)
    fleet.settle()
    fleet.redis.hset(f"{fleet.table.key}:id:i1", "by:gateway", 7)
    steps = [fleet.send("i1") for _ in range(2)]
    for step, token in zip(fleet.queues.steps(), (7, 8), strict=True):
        step.origin = ("gateway", token)
    fleet.settle()
    assert [sent.answers for sent in steps] == [["applied, and not kept"], [[1, 3]]]


def test_late_copies_of_an_answered_step_leave_its_sequence_alone(fleet):
    fleet.send("i1", is_start=True)
    fleet.settle()
    fleet.redis.hset(f"{fleet.table.key}:id:i1", mapping={"by:gateway": 7, "reply": "r3"})
    copies = [fleet.send("i1") for _ in range(2)]
    for step in fleet.queues.steps():
        step.origin, step.is_copy, step.deadline = ("gateway", 7), True, fleet.now
    fleet.settle()
    assert not fleet.ended and not any(isinstance(answer, Exception) for sent in copies for answer in sent.answers)


def test_a_table_of_a_later_format_is_left_alone(fleet):
    fleet.redis.hset(fleet.table.key, "format", 3)
    with pytest.raises(Exception, match="a later release wrote these sequences"):
        fleet.transact()


@pytest.fixture
def going(server):
    """A gateway's sequence, whose second step has gone to its instance with no transaction."""
    fleet = Fleet(server, saves_state=True, is_own=True)
    fleet.send("i1", is_start=True)
    fleet.settle()
    fleet.send("i1")
    fleet.advance()
    assert fleet.instances["a"].orders and not fleet.queues.has_questions
    return fleet


def test_steps_go_on_without_redis_deciding_and_leave_the_queue_after_a_transaction(going):
    steps = [going.sent[-1], going.send("i1")]
    going.run("a"), going.run("a")
    assert [(sent.answers, sent.is_queued) for sent in steps] == [([[1, 2]], True), ([[1, 2, 3]], True)]
    going.transact()
    assert not any(sent.is_queued for sent in steps)


def test_a_sequence_whose_direct_step_is_running_is_not_idle(going):
    going.now += IDLE + 1
    going.transact()
    going.settle()
    assert going.sent[-1].answers == [[1, 2]] and not going.ended


def test_a_commit_that_redis_has_lost_loses_its_sequence(going):
    going.run("a")
    going.redis.hset(f"{going.table.key}:id:i1", "applied", 1)
    going.transact()
    assert [reason for _, reason, *_ in going.ended] == ["lost"]


def test_a_failed_step_that_comes_again_with_its_pack_does_not_join_a_later_sequence(fleet):
    failed, start = fleet.send("i1"), fleet.send("i1", is_start=True)
    fleet.transact()
    failed.is_queued, fleet.instances["a"].orders = True, []
    fleet.take_over()
    fleet.settle()
    assert all("START flag" in answer.message for answer in failed.answers) and start.answers == [[2]]
