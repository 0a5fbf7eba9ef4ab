"""Two of each role, on brokers that keep their data, and the faults that can befall them."""

import contextlib
import os
import signal
import time

import psutil

from support.models import X_TO_Y, python_model
from support.ports import free_port
from support.sequences import STATE, Tally
from support.waiting import wait_until

STATELESS, MODELS = ("quick", "contested"), ("quick", "contested", "saved", "own")
# Of the HTTP callers, whose keys are their names. Plain producers are "cy", and the Python client has no tenant.
TENANTS = ("ann", "ben")
FAULTS = [
    f"{verb} {part}"
    for part in ("instance", "worker", "gateway", "scheduler", "nats", "redis")
    for verb in ("kill", "freeze")
]
# Longer than any limit after which the fleet takes a part for dead.
FREEZE_SECONDS = 6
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


class Fleet:
    def __init__(self, cluster):
        self.cluster, self.ports = cluster, [free_port(), free_port()]
        python_model(cluster.repository, "quick", X_TO_Y + "max_batch_size: 32 dynamic_batching {}", _QUICK)
        # It always has a backlog, in which requests are moved ahead.
        python_model(cluster.repository, "contested", X_TO_Y + "max_batch_size: 1", _SLOW)
        (keys := cluster.folder / "keys").write_text("infer ann tenant=ann\ninfer ben tenant=ben weight=3\n")
        batching = "max_sequence_idle_microseconds: 10000000 oldest { max_candidate_sequences: 200 }"
        for name, state in (("saved", STATE), ("own", "")):
            Tally(cluster.repository, name, f"{batching} {state}", max_batch_size=32, tombstone_microseconds=1_000_000)
        self.parts = {
            "nats": [cluster.nats()],
            "redis": [cluster.redis("--appendonly", "yes")],
            "scheduler": [cluster.scheduler(), cluster.scheduler()],
            "worker": [cluster.worker(), cluster.worker()],
            "gateway": [cluster.role("gateway", "--http-port", port, "--api-keys", keys) for port in self.ports],
        }
        # Nobody calls this one and nothing befalls it. It keeps the fleet's counters.
        self.observer = cluster.gateway()
        self.wait_until_whole()

    def wait_until_whole(self):
        def is_ready(port):
            with contextlib.suppress(OSError):
                return self.cluster.request("GET", "/v2/health/ready", port=port).status == 200

        wait_until(lambda: all(map(is_ready, self.ports)))
        for model in MODELS:
            self.cluster.wait_for(model, 2)

    @property
    def roles(self):
        return [*self.parts["gateway"], *self.parts["worker"], *self.parts["scheduler"], self.observer]

    def inflict(self, fault, dice):
        """Returns once it is over, and the fleet is whole again."""
        verb, part = fault.split()
        victim = dice.choice(self.parts["worker" if part == "instance" else part])
        if part == "scheduler":
            victim = min(self.parts[part], key=lambda process: psutil.Process(process.pid).create_time())
        targets = victim.descendants() if part == "instance" else [victim, *victim.descendants()]
        send_signal(targets, signal.SIGKILL if verb == "kill" else signal.SIGSTOP)
        if verb == "freeze":
            time.sleep(FREEZE_SECONDS)
            send_signal(targets, signal.SIGCONT)
        elif part != "instance":
            victim.popen.wait()
            # The survivor has to cope alone, where there is one.
            time.sleep(4 if part in ("worker", "scheduler") else 1)
            victim.start()
        time.sleep(1)
        self.wait_until_whole()
