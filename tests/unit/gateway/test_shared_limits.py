"""What a gateway's processes share, with each of them played by an object in this one."""

import asyncio
import os
import random
import socket
from types import SimpleNamespace

import pytest

from inferfleet.cli.gateway_processes import default_count
from inferfleet.gateway.budget import Budget, Claim
from inferfleet.gateway.grants import Grant, Right
from inferfleet.gateway.keys import Keys
from inferfleet.gateway.processes.limits import SharedBudget, SharedQuotas
from inferfleet.gateway.processes.pipe import Pipe
from inferfleet.runtime.jobs.unseen_writes import UnseenWrites
from inferfleet.runtime.settings import Settings
from inferfleet.runtime.tally import SharedTally
from inferfleet.schemas.errors import InferenceError, invalid
from inferfleet.schemas.wire.messages import pack
from inferfleet.schemas.wire.tenants import key_id

GIB = 1 << 30


@pytest.fixture
def tallies():
    descriptor = SharedTally.create(3).descriptor
    yield [SharedTally(descriptor, row) for row in range(3)]
    os.close(descriptor)


def succeeds(action, *arguments):
    try:
        action(*arguments)
    except InferenceError:
        return False
    return True


def test_the_default_follows_the_cores_and_the_memory():
    cores = (1, 2, 3, 4, 8, 16, 192)
    assert [default_count(count, 64 * GIB, has_models_beside=False) for count in cores] == [1, 1, 1, 2, 4, 8, 8]
    assert [default_count(count, 64 * GIB, has_models_beside=True) for count in cores] == [1, 1, 1, 1, 2, 4, 8]
    assert [default_count(64, size, has_models_beside=False) for size in (GIB // 4, GIB)] == [1, 2]


@pytest.mark.parametrize("tenants", [[""], ["a", "b", "c"]])
def test_a_shared_budget_decides_as_that_of_one_process_does(tallies, tenants):
    chance, whole, parts = random.Random(1), Budget(1000), [SharedBudget(1000, tally) for tally in tallies]
    claims, verdicts = [], set()
    for _ in range(3000):
        if len(claims) < 20:
            fields = (chance.choice("xyz"), chance.choice(tenants), 0, chance.random() < 0.2)
            claims.append((Claim(*fields), Claim(*fields), chance.choice(parts)))
        (one, other, part), size = chance.choice(claims), chance.randrange(150)
        assert part.has_room(one.model, one.tenant, size) == whole.has_room(one.model, one.tenant, size)
        if chance.random() < 0.4:
            whole.release(one), part.release(other)
        else:
            verdicts.add(verdict := succeeds(whole.grow, one, size))
            assert succeeds(part.grow, other, size) == verdict
        assert one == other
    assert verdicts == {True, False}


def test_what_a_dead_process_held_is_free_again(tallies):
    first, second, _ = (SharedBudget(1000, tally) for tally in tallies)
    first.grow(Claim("m"), 400), second.grow(Claim("m"), 50)
    assert not second.has_room("m", "", 100)
    tallies[1].clear(0)
    assert second.has_room("m", "", 450) and not second.has_room("m", "", 451)


async def test_another_gateways_requests_are_taken_from_a_keys_rate_once(tallies, monkeypatch):
    monkeypatch.setattr("inferfleet.gateway.quotas.time", clock := SimpleNamespace(monotonic=lambda: 100.0))
    monkeypatch.setattr("inferfleet.gateway.processes.limits.time", clock)
    grant, bus = Grant(Right.INFER, "t", key_id("key"), rate=10), SimpleNamespace(names=Settings().names)
    parts = [
        SharedQuotas(bus, Keys({"key": grant}), tally, "us", lambda n=n: n == 1) for n, tally in enumerate(tallies)
    ]
    for sender in "them", parts[0]._name:
        for part in parts:
            part._hear(SimpleNamespace(data=pack([sender, [(grant.id, 0, 3)]])))
    assert [succeeds(part.take, grant) for part in parts * 3] == [True] * 7 + [False] * 2
    for part in parts:
        part._next_report.clear(), part._next_repeat.clear()


def test_a_write_of_another_process_counts_until_a_look_that_began_after_it(tallies):
    ours, theirs, _ = (UnseenWrites(tally, "stream") for tally in tallies)
    with ours.writing(1), theirs.writing(20), theirs.writing(300, "other"):
        assert ours.amount() == 20
        with ours.looking():
            pass
    assert ours.amount() == 20
    with ours.looking(), theirs.writing(4000):
        pass
    assert ours.amount() == 4000


async def test_a_pipe_keeps_order_and_descriptors_through_large_messages_and_a_full_buffer():
    heard = []

    class Callee:
        def note(self, descriptor, text):
            with open(descriptor) as file:
                heard.append((int(file.read()), len(text)))

        async def refuse(self):
            raise invalid("no")

    ours, theirs = socket.socketpair()
    caller, callee = Pipe(ours, None, list), Pipe(theirs, Callee(), list)
    sent = [(number, 0 if number % 50 else 1 << 20) for number in range(200)]
    for number, size in sent:
        reader, writer = os.pipe()
        os.write(writer, b"%d" % number), os.close(writer)
        caller.tell("note", "x" * size, descriptor=reader)
    assert (await caller.ask("refuse")).message == "no" and heard == sent
    unanswered = caller.ask("refuse")
    callee.close()
    assert await asyncio.gather(unanswered, caller.ask("refuse")) == [None, None] and not caller.is_open
