"""Callers that die or only seem to, for models that generate no text. Those that do are in llm/test_orphans.py."""

import asyncio
import signal

import numpy as np
import pytest

from inferfleet.client import AsyncClient
from inferfleet.runtime.queue.callers import MOST_ROUNDS, QUESTION_TOKEN
from support.callers import body_of, floats_in
from support.models import Puppet
from support.ports import free_port
from support.sequences import PATIENT, STATE, Tally, output, step
from support.waiting import until

MINUTE = 60_000_000


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    shared_cluster.puppet = Puppet(shared_cluster.repository, "puppet", "max_batch_size: 1")
    shared_cluster.tally = Tally(shared_cluster.repository, "tally", f"{PATIENT} {STATE}", max_batch_size=1)
    shared_cluster.nats(), shared_cluster.redis(), shared_cluster.scheduler()
    shared_cluster.gateway(), shared_cluster.worker()
    shared_cluster.wait_for("puppet"), shared_cluster.wait_for("tally")
    return shared_cluster


async def another_gateway(fleet):
    """Returns it, and a function that sends it a request."""
    port = free_port()
    gateway = fleet.role("gateway", "--http-port", port, "--metrics-port", 0)
    await until(lambda: gateway.events("gateway is ready"))
    return gateway, lambda model, body: asyncio.create_task(asyncio.to_thread(fleet.infer, model, body, port=port))


async def test_a_dead_gateways_requests_stop_and_those_of_a_frozen_one_or_a_plain_producer_do_not(fleet):
    (dead, to_dead), (frozen, to_frozen) = await asyncio.gather(another_gateway(fleet), another_gateway(fleet))
    lost = [to_dead("puppet", {"id": "running", **body_of(gate="never", timeout=MINUTE)})]
    await until(lambda: "running" in fleet.puppet.started)
    lost += [to_dead("puppet", {"id": "waiting", **body_of(timeout=MINUTE)}) for _ in range(2)]
    await until(lambda: fleet.depth("puppet") == 2)
    kept = to_frozen("puppet", {"id": "frozen", **body_of(timeout=MINUTE)})
    async with fleet.producer() as producer:
        await producer.send("puppet", {"id": "plain", **body_of(timeout=MINUTE)})
    await until(lambda: fleet.depth("puppet") == 4)

    frozen.popen.send_signal(signal.SIGSTOP)
    try:
        async with fleet.producer() as producer:
            questions = await producer.connection.subscribe(f"_INBOX.fleet.*.{QUESTION_TOKEN}")
            # For both gateways, and for longer than a generation's caller may be silent.
            await until(lambda: questions.pending_msgs > 2 * MOST_ROUNDS)
        dead.kill()
        await until(lambda: {"frozen", "plain"} <= set(fleet.puppet.started))
    finally:
        frozen.popen.send_signal(signal.SIGCONT)
    assert floats_in((await kept).json) == [2]
    assert (fleet.puppet.folder / "saw-cancel").exists() and "waiting" not in fleet.puppet.started
    await until(lambda: fleet.metric("nv_inference_request_failure", "puppet", reason="CANCELED") == 3)
    await asyncio.gather(*lost, return_exceptions=True)
    frozen.stop()


async def test_a_dead_gateways_step_does_not_get_a_slot(fleet):
    dead, to_dead = await another_gateway(fleet)
    assert output(fleet.infer("tally", step(1, start=True)).json) == 1
    lost = to_dead("tally", step(2, x=22, start=True, timeout=MINUTE))
    await until(lambda: fleet.metric("inferfleet_sequences_waiting", "tally") == 1)
    async with AsyncClient(fleet.nats_url) as client:
        kept = asyncio.create_task(client.infer("tally", {"x": np.int32([[3]])}, sequence_id=3, sequence_start=True))
        await until(lambda: fleet.metric("inferfleet_sequences_waiting", "tally") == 2)
        dead.kill()
        await until(lambda: fleet.metric("inferfleet_sequences_waiting", "tally") == 1)
        assert output(fleet.infer("tally", step(1, end=True)).json) == 2
        assert (await kept)["sum"].item() == 3
    assert fleet.tally.runs_of(22) == 0
    await asyncio.gather(lost, return_exceptions=True)
