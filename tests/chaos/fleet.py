"""Two of each role, on brokers that keep their data, and the faults that can befall them."""

import asyncio
import contextlib
import itertools
import os
import signal
import time
from dataclasses import dataclass

import psutil

from support.models import X_TO_Y, python_model
from support.ports import free_port
from support.sequences import STATE, Tally
from support.waiting import wait_until

WITH_SEQUENCES, MODELS = ("saved", "own"), ("quick", "contested", "saved", "own")
# Of the HTTP callers, whose keys are their names. Plain producers are "cy", and the Python client has no tenant.
TENANTS = ("ann", "ben")
FAULTS = [
    f"{verb} {part}"
    for part in ("instance", "worker", "gateway", "scheduler", "nats", "redis")
    for verb in ("kill", "freeze")
]
# Longer than any limit after which the fleet takes a part for dead.
FREEZE_SECONDS = 6
# For every role to start at once, on a busy machine.
RECOVERY_SECONDS = 120
# How long after a fault a sequence may still learn that it was lost.
_ECHO_SECONDS = 1.0
_QUICK = """
    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy() + 1)]) for r in requests]
"""
_SLOW = """
    import time

    class TritonPythonModel:
        def execute(self, requests):
            time.sleep(0.04)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy() + 1)]) for r in requests]
"""


def send_signal(processes, number):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


@dataclass
class Episode:
    fault: str
    began: float
    ended: float

    def overlaps(self, start, end):
        return start <= self.ended + _ECHO_SECONDS and end >= self.began

    def touches(self, outcome):
        return self.overlaps(outcome.sent_at, outcome.ended_at)


def shuffled_rounds(faults, dice, rounds, needs_more=lambda: False):
    """Each fault `rounds` times, and then further ones for as long as they are needed."""
    for count, fault in enumerate(fault for _ in itertools.count() for fault in dice.sample(faults, len(faults))):
        if count >= rounds * len(faults) and not needs_more():
            return
        yield fault


class Fleet:
    # The models of which each worker always has an instance.
    awake = MODELS

    def __init__(self, cluster, gateway_flags=(), worker_flags=()):
        self.cluster, self.ports = cluster, [free_port(), free_port()]
        self.write_models(cluster.repository)
        (keys := cluster.folder / "keys").write_text("infer ann tenant=ann\ninfer ben tenant=ben weight=3\n")
        self.parts = {
            "nats": [cluster.nats()],
            "redis": [cluster.redis("--appendonly", "yes")],
            "scheduler": [cluster.scheduler(), cluster.scheduler()],
            "worker": [cluster.worker(*worker_flags), cluster.worker(*worker_flags)],
            "gateway": [
                cluster.role("gateway", "--http-port", port, "--api-keys", keys, *gateway_flags) for port in self.ports
            ],
        }
        # Nobody calls this one. It keeps the fleet's counters, for as long as nothing befalls it.
        self.observer = cluster.gateway(*gateway_flags)
        self.wait_until_whole()

    def write_models(self, repository):
        python_model(repository, "quick", X_TO_Y + "max_batch_size: 32 dynamic_batching {}", _QUICK)
        # It always has a backlog, in which requests are moved ahead.
        python_model(repository, "contested", X_TO_Y + "max_batch_size: 1", _SLOW)
        batching = "max_sequence_idle_microseconds: 10000000 oldest { max_candidate_sequences: 200 }"
        for name, state in (("saved", STATE), ("own", "")):
            Tally(repository, name, f"{batching} {state}", max_batch_size=32, tombstone_microseconds=1_000_000)

    def wait_until_whole(self):
        def is_ready(port):
            with contextlib.suppress(OSError):
                return self.cluster.request("GET", "/v2/health/ready", port=port).status == 200

        def is_on_both(model):
            return self.cluster.is_ready(model) and self.cluster.metric("inferfleet_instances_ready", model) >= 2

        wait_until(lambda: all(map(is_ready, [*self.ports, self.cluster.http_port])), RECOVERY_SECONDS)
        wait_until(lambda: all(map(is_on_both, self.awake)), RECOVERY_SECONDS)

    def expected_instances(self):
        return 2 * len(self.awake)

    @property
    def roles(self):
        parts = self.parts
        return list(dict.fromkeys([*parts["gateway"], *parts["worker"], *parts["scheduler"], self.observer]))

    async def storm(self, faults, dice, callers):
        """Inflicts the faults one after another, and returns their episodes."""
        episodes = []
        for fault in faults:
            callers.is_striking = True
            await asyncio.sleep(dice.uniform(1, 1.5))
            await asyncio.to_thread(self.cluster.samples)
            began = time.monotonic()
            asyncio.get_running_loop().call_later(1, setattr, callers, "is_striking", False)
            await asyncio.to_thread(self.inflict, fault, dice)
            episodes.append(Episode(fault, began, time.monotonic()))
        return episodes

    def inflict(self, fault, dice):
        """Returns once it is over, and the fleet is whole again."""
        verb, part = fault.split()
        victims = self._victims(part, dice)
        if part == "template":
            targets = victims[0].templates()
        elif part == "instance":
            targets = victims[0].descendants()
        else:
            targets = [process for victim in victims for process in (victim, *victim.descendants())]
        send_signal(targets, signal.SIGKILL if verb == "kill" else signal.SIGSTOP)
        if verb == "freeze":
            time.sleep(FREEZE_SECONDS)
            send_signal(targets, signal.SIGCONT)
        elif part not in ("instance", "template"):
            for victim in victims:
                victim.popen.wait()
            # The survivor has to cope alone, where there is one.
            time.sleep(4 if part in ("worker", "scheduler") else 1)
            for victim in victims:
                victim.start()
        time.sleep(1)
        self.wait_until_whole()

    def _victims(self, part, dice):
        if part == "everything":
            return [process for processes in self.parts.values() for process in processes]
        victim = dice.choice(self.parts["worker" if part in ("instance", "template") else part])
        if part == "scheduler":
            victim = min(self.parts[part], key=lambda process: psutil.Process(process.pid).create_time())
        return [victim]
