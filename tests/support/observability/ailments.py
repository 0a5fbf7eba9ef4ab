"""Faults that come from nothing but a model, its configuration and its load, and what the doctor should call them."""

import asyncio
import contextlib
import itertools
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from inferfleet.client import InferenceError
from support.models import X_TO_Y, write_model
from support.pipelines import chain, ensemble
from support.processes import INFERFLEET

BATCHING = "max_batch_size: 32 dynamic_batching {}"
SEQUENCES = "max_batch_size: 2 sequence_batching { max_sequence_idle_microseconds: 600000000 }"
X = {"x": np.ones((1, 1), np.float32)}


def patient(repository, name, config="max_batch_size: 1", **has):
    for key, value in has.items():
        config += f'\nparameters {{ key: "{key}" value {{ string_value: {json.dumps(json.dumps(value))} }} }}'
    write_model(
        repository,
        name,
        X_TO_Y + config,
        {"model.py": Path(__file__).parents[1].joinpath("model_code/patient.py").read_text()},
    )


def closed_loop(callers, pause=0, inputs=lambda: X, **options):
    async def call(client, model):
        while True:
            with contextlib.suppress(InferenceError):
                await client.infer(model, inputs(), **options)
            await asyncio.sleep(pause)

    return lambda client, model: asyncio.gather(*[call(client, model) for _ in range(callers)])


def sequences(count, pause=0.05):
    """Each begins and goes on for ever."""

    async def call(client, model, sequence_id):
        for step in itertools.count():
            await client.infer(model, X, sequence_id=sequence_id, sequence_start=not step)
            await asyncio.sleep(pause)

    return lambda client, model: asyncio.gather(*[call(client, model, number + 1) for number in range(count)])


def sometimes_long():
    choices = random.Random(0)
    return lambda: {"x": np.ones((1, 2000 if choices.random() < 0.03 else 4), np.float32)}


@dataclass
class Ailment:
    # None for a healthy model.
    cause: str | None
    load: Callable
    config: str = "max_batch_size: 1"
    has: dict = field(default_factory=dict)
    # By name, what the models that it calls have. With no `calls` of its own, it is their ensemble.
    callees: dict = field(default_factory=dict)
    # Its evidence or its remedy has to name this.
    names: str = ""

    def write(self, repository, name):
        for callee, has in self.callees.items():
            patient(repository, callee, **has)
        if self.callees and "calls" not in self.has:
            ensemble(repository, name, chain(*self.callees), max_batch_size=1)
        else:
            patient(repository, name, self.config, **self.has)


# These sleep rather than compute, so they can share a fleet, and a machine that is saturated.
LIGHT = {
    "healthy": Ailment(None, closed_loop(4, 0.02), BATCHING, {"sleep": 0.005}),
    "outnumbered": Ailment("too_few_instances", closed_loop(24), has={"sleep": 0.05}, names="instance_group"),
    "dawdling": Ailment(
        "delay_window",
        closed_loop(2),
        "max_batch_size: 32 dynamic_batching { max_queue_delay_microseconds: 200000 }",
        names="max_queue_delay_microseconds from 200000",
    ),
    "greedy": Ailment("batch_too_large", closed_loop(48), BATCHING, {"each_request": 0.02}, names="max_batch_size"),
    "uneven": Ailment(
        "slow_input", closed_loop(3, 0.03, sometimes_long()), BATCHING, {"each_element": 0.0003}, names="8,000 bytes"
    ),
    "unwarmed": Ailment("cold_start", closed_loop(1, 0.1), has={"first_batch": 1.5}, names="model_warmup"),
    "ponderous": Ailment("slow_model", closed_loop(1), has={"sleep": 0.4}),
    "pipeline": Ailment("slow_step", closed_loop(1), callees={"quick": {}, "laggard": {"sleep": 0.4}}, names="laggard"),
    "delegating": Ailment(
        "slow_nested_call", closed_loop(1), has={"calls": "deputy"}, callees={"deputy": {"sleep": 0.4}}, names="deputy"
    ),
    "starving": Ailment(
        "starved_by_preprocessing", closed_loop(16), callees={"decode": {"sleep": 0.06}, "quick": {}}, names="decode"
    ),
    "rushed": Ailment("timeout_too_short", closed_loop(1, 0.2, timeout=0.05), has={"sleep": 0.12}, names="timeout"),
    "crowded": Ailment("sequence_slots_exhausted", sequences(5, 0.2), SEQUENCES, names="3 sequences waited"),
    "leaking": Ailment("memory_growth", closed_loop(1), has={"sleep": 0.1, "leak": 1_200_000}),
    "ticking": Ailment("periodic_spikes", closed_loop(1, 0.02), has={"every_two_seconds": 0.4}, names="runs every"),
    "littering": Ailment("gc_pauses", closed_loop(1, 0.03), has={"collection": 0.08}, names="gc.freeze"),
}
# These need cores that nobody else uses.
HEAVY = {
    "idle": Ailment(None, closed_loop(0)),
    "small_and_busy": Ailment(None, closed_loop(32), BATCHING),
    "busy_on_two_cores": Ailment(
        None, closed_loop(8), "max_batch_size: 1 instance_group { count: 2 }", {"compute": 0.02}
    ),
    "busy_sequences": Ailment(None, sequences(2, 0), SEQUENCES),
    "busy_pipeline": Ailment(None, closed_loop(8), callees={"first": {"compute": 0.002}, "second": {"sleep": 0.005}}),
    "well_windowed": Ailment(
        None,
        closed_loop(8),
        "max_batch_size: 16 dynamic_batching { max_queue_delay_microseconds: 2000 }",
        {"sleep": 0.01},
    ),
    "overloaded": Ailment("too_few_instances", closed_loop(24, 0.2, timeout=0.5), has={"sleep": 0.06}, names="refused"),
    "overcommitted": Ailment(
        "cpu_saturation", closed_loop(16), "max_batch_size: 1 instance_group { count: 8 }", {"compute": 0.03}
    ),
    "hung": Ailment("slow_model", closed_loop(1, 60, timeout=2), has={"sleep": 25}, names="so far"),
    "seized": Ailment("blocked_event_loop", closed_loop(2), has={"sleep": 0.005, "blocking_thread": True}),
}


async def doctor(fleet, *flags):
    """What it prints."""
    pipe = asyncio.subprocess.PIPE
    command = [*INFERFLEET, "doctor", "--nats-url", fleet.nats_url, *map(str, flags)]
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    output, errors = await process.communicate()
    assert process.returncode == 0, errors.decode()
    return output.decode()


async def findings_of(fleet, *flags):
    findings = json.loads(await doctor(fleet, "--json", *flags))["findings"]
    # pytest shows it if the test fails.
    print(*findings, sep="\n")
    return findings


@contextlib.asynccontextmanager
async def running(*work):
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [outcome for outcome in outcomes if isinstance(outcome, Exception)]
