"""Requests go through an ensemble's steps together, whatever the order and the grouping of the steps' answers."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from inferfleet.runtime.queue.envelope import Envelope
from inferfleet.schemas.config.steps import Step
from inferfleet.schemas.errors import Code, InferenceError
from inferfleet.schemas.wire.messages import Answer, Request
from inferfleet.schemas.wire.tensor import Tensor
from inferfleet.workers.backends.ensemble.pipeline import Pipeline, in_step
from inferfleet.workers.backends.ensemble.values import Values
from inferfleet.workers.instance.record import Record

STEPS = [
    Step(0, "left", None, {"in": "x"}, {"out": "l"}),
    Step(1, "right", None, {"in": "x", "also": "optional"}, {"out": "r"}),
    Step(2, "join", None, {"in": "l", "also": "r"}, {"out": "y"}),
    Step(3, "aside", None, {"in": "l"}, {"out": "z"}),
]
CONFIG = {
    "max_batch_size": 0,
    "input": [{"name": "x"}, {"name": "optional"}],
    "output": [{"name": "y", "dims": [1]}, {"name": "z", "dims": [1]}],
}


class Steps:
    """Stands in for the link. A step's output is its name around its inputs."""

    def __init__(self):
        self.open, self.called = [], []

    def callee(self, _model, _version):
        return SimpleNamespace(config={"max_batch_size": 0}, input_dims={})

    def call_each(self, model, _version, requests, parents, on_ends):
        self.called.append((model, [request.id for request in requests]))
        self.open.append((model, dict(zip(parents, requests, strict=True)), on_ends))

    def answer(self, index, count, failing=()):
        model, requests, on_ends = self.open[index]
        outcomes = {}
        for record in list(requests)[:count]:
            data = b"%b(%b)" % (model.encode(), b",".join(tensor.data for tensor in requests.pop(record).inputs))
            answer = Answer("1", [Tensor("out", "UINT8", (1,), data)], {}, {}, 0)
            outcomes[record] = InferenceError(Code.INTERNAL, "no") if (model, record.request.id) in failing else answer
        if not requests:
            del self.open[index]
        on_ends(outcomes)


async def start(count):
    requests = [Request([Tensor("x", "UINT8", (1,), b"%d" % n)], n, ("y", "z")) for n in range(count)]
    values = Values.given(CONFIG, [Record(Envelope("", "", False), request, "", 0, 1, 0, 0) for request in requests])
    steps, ends = Steps(), []

    def note(records, error):
        results = [error] * len(records) if error else values.take_results(CONFIG, records)
        ends.extend(zip([record.request.id for record in records], results, strict=True))

    Pipeline(steps, STEPS, values, note).start()
    await asyncio.sleep(0)
    return steps, values, ends


async def test_requests_go_on_together_and_none_waits_for_a_slower_one():
    steps, _, ends = await start(3)
    steps.answer(0, 2)
    steps.answer(1, 3)
    assert steps.called == [("left", [0, 1, 2]), ("right", [0, 1, 2]), ("aside", [0, 1]), ("join", [0, 1])]
    steps.answer(1, 2)
    steps.answer(1, 2)
    assert [number for number, _ in ends] == [0, 1]


@pytest.mark.parametrize("seed", range(30))
async def test_each_request_ends_once_with_its_own_result_or_its_own_fault(seed):
    dice = random.Random(seed)
    failing = {(dice.choice(STEPS).model, dice.randrange(8)) for _ in range(4)}
    steps, values, ends = await start(8)
    while steps.open:
        steps.answer(dice.randrange(len(steps.open)), dice.randint(1, 8), failing)
    assert sorted(number for number, _ in ends) == list(range(8)) and not values.of
    calls = [(model, number) for model, numbers in steps.called for number in numbers]
    assert len(calls) == len(set(calls))
    for n, end in ends:
        if faults := [f"step '{model}' failed: no" for model, number in failing if number == n]:
            assert end.message in faults
        else:
            expected = [("y", f"join(left({n}),right({n}))"), ("z", f"aside(left({n}))")]
            assert [(tensor.name, tensor.data.decode()) for tensor in end.outputs] == expected


@pytest.mark.parametrize(("served", "names_an_instance"), [({"instance": "a step's"}, True), ({}, False)])
def test_an_unavailable_step_is_blamed_on_an_instance_only_if_one_refused_it(served, names_an_instance):
    """A job is tried again after the other kind."""
    error, sent = InferenceError(Code.UNAVAILABLE, "away"), []
    error.served = served
    bus = SimpleNamespace(send=lambda _, data: sent.append(data))
    Envelope("", "", True).send_failure(bus, in_step(STEPS[0], error).within("outer"), {"instance": "the ensemble's"})
    assert (b"the ensemble's" in sent[0]) is names_an_instance
