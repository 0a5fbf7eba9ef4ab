"""A run in which the workers have memory for only a few of the models that are being called."""

import asyncio
import random

import numpy as np

from chaos import checker
from chaos.callers import Callers, HttpLink
from chaos.fleet import FAULTS, RECOVERY_SECONDS, TENANTS, WITH_SEQUENCES, Fleet, shuffled_rounds
from chaos.report import costs_of_faults
from support.callers import body_of
from support.models import X_TO_Y, python_model
from support.pipelines import DECOUPLED, chain, ensemble
from support.waiting import wait_until

EVICTION_FAULTS = [*FAULTS, "kill template", "kill everything"]
_BUDGET_MIB, _BALLAST_MIB, _STREAMED = 140, 20, 10
_ADDERS = {f"plus{number}": number for number in range(1, 17)}
# What each model adds to its input. No two agree, so an answer from another model is a wrong one.
_ADDS = _ADDERS | {"pipeline": 14 + 15 + 16, "nested": 13 + 100}
_ADDER = """
    class TritonPythonModel:
        def execute(self, requests):
            sums = [request.inputs()[0].as_numpy() + %d for request in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", y)]) for y in sums]
"""
_NESTED = """
    class TritonPythonModel:
        def execute(self, requests):
            return [self.call([pb_utils.Tensor("x", request.inputs()[0].as_numpy() + 100)]) for request in requests]

        def call(self, inputs):
            return pb_utils.InferenceRequest(model_name="plus13", requested_output_names=["y"], inputs=inputs).exec()
"""
_STREAM = f"""
    import threading, time

    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                threading.Thread(target=self.count, args=(request,), daemon=True).start()

        def count(self, request):
            x, sender = request.inputs()[0].as_numpy(), request.get_response_sender()
            for number in range({_STREAMED}):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", x + number)]))
                time.sleep(0.05)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


class CrowdedFleet(Fleet):
    awake = ()

    def __init__(self, cluster):
        # Each eviction is logged at that level, and a log outlives its worker.
        super().__init__(cluster, worker_flags=("--memory-budget", f"{_BUDGET_MIB}MiB", "--log-level", "debug"))

    def write_models(self, repository):
        super().write_models(repository)
        for name, number in _ADDERS.items():
            python_model(repository, name, X_TO_Y + "max_batch_size: 8 dynamic_batching {}", _ADDER % number)
        python_model(repository, "nested", X_TO_Y + "max_batch_size: 8", _NESTED)
        python_model(repository, "stream", X_TO_Y + DECOUPLED, _STREAM)
        ensemble(repository, "pipeline", chain("plus14", "plus15", "plus16"), max_batch_size=8)
        for source in repository.glob("*/1/model.py"):
            source.write_text(f'{source.read_text()}\nBALLAST = b"x" * ({_BALLAST_MIB} << 20)\n')

    def wait_until_whole(self):
        super().wait_until_whole()
        wait_until(lambda: self._workers_heard() == 2, RECOVERY_SECONDS)

    def _workers_heard(self):
        return self.cluster.get("/v2/fleet/status").json.get("roles", {}).get("worker")

    def expected_instances(self):
        return sum(sample.value for sample in self.cluster.samples("inferfleet_instances_ready"))

    def evicted(self):
        return [event["model"] for worker in self.parts["worker"] for event in worker.events("evicting an instance")]

    def over_budget(self):
        """The MiB of each worker whose instances have more memory of their own than the budget."""
        sizes = [sum(map(checker.private_bytes, worker.instances())) >> 20 for worker in self.parts["worker"]]
        return [size for size in sizes if size > _BUDGET_MIB]


class ScatteredCallers(Callers):
    longest_sequence = 10

    def _loops(self, client, producer):
        return {
            "http": [
                *[(self._to_any, n, list(_ADDERS)) for n in range(4)],
                *[(self._to_any, n, ["pipeline", "nested"]) for n in range(2)],
                *[(self._steps_over_http, n, WITH_SEQUENCES[n // 2], TENANTS[n % 2]) for n in range(4)],
            ],
            "client": [(self._streams, client)] * 2,
        }

    async def _record(self, *what):
        """Rests after each call, so that a model in the middle of a sequence looks idle."""
        has_succeeded = await super()._record(*what)
        await asyncio.sleep(self._dice.uniform(0, 0.3))
        return has_succeeded

    async def _to_any(self, number, models):
        link, tenant = HttpLink(self._fleet.ports[number % 2]), TENANTS[number // 2]
        while self.is_running:
            value, model = self._value(), self._dice.choice(models)
            call = self._post(link, tenant, model, body_of(value))
            await self._record("http", tenant, model, value + _ADDS[model], call)

    async def _streams(self, client):
        async def read(value):
            stream = client.stream("stream", {"x": np.float32([value])}, timeout=self._timeout)
            numbers = [result["y"].item() async for result in stream]
            return value if numbers == list(range(value, value + _STREAMED)) else -1

        while self.is_running:
            value = self._value()
            await self._record("client", "", "stream", value, read(value))


async def run(cluster, seed, rounds, faults=EVICTION_FAULTS, timeout=60):
    """Returns what went wrong, and a report."""
    fleet, dice = CrowdedFleet(cluster), random.Random(seed)
    callers = ScatteredCallers(fleet, random.Random(seed), timeout)
    async with callers.calling(ways=("http", "client")):
        # A slow machine goes on until there has been something to check.
        chosen = shuffled_rounds(faults, dice, rounds, lambda: len(callers.outcomes) < 50)
        episodes = await fleet.storm(chosen, dice, callers)
    outcomes, evicted = callers.outcomes, fleet.evicted()
    problems = [
        *checker.check_answers(outcomes, episodes),
        *([] if evicted else ["untested: nothing was evicted"]),
        *checker.check_gone("memory", fleet.over_budget, timeout),
        *checker.check_leaks(fleet, timeout),
    ]
    total = f"{len(outcomes):,} requests, steps and streams; {sum(not one.error for one in outcomes):,} succeeded"
    evictions = f"{len(episodes)} faults; {len(evicted):,} evictions of {len(set(evicted))} models"
    return problems, f"{total}; {evictions}\n{costs_of_faults(outcomes, episodes)}"
