"""`inferfleet doctor` on faults that are really caused, several to a fleet. test_doctor_alone.py has the rest."""

import asyncio
import subprocess
import time

from support.observability.ailments import (
    LIGHT,
    SEQUENCES,
    X,
    closed_loop,
    doctor,
    findings_of,
    patient,
    running,
    sequences,
)
from support.processes import INFERFLEET
from support.proxy import Proxy
from support.waiting import PATIENCE, until


def first_of(findings, model):
    return next((finding for finding in findings if finding["model"] == model), None)


async def once_named(fleet, causes, *flags):
    """The findings, as soon as each model's first has its cause. Evidence takes longer to gather on a busy machine."""
    deadline = time.monotonic() + PATIENCE
    while True:
        findings = await findings_of(fleet, *flags)
        named = {model: (first_of(findings, model) or {}).get("cause") for model in causes}
        if named == causes or time.monotonic() > deadline:
            assert named == causes
            return findings


async def test_each_models_own_fault_is_named_first_with_its_evidence_and_setting(cluster):
    for name, ailment in LIGHT.items():
        ailment.write(cluster.repository, name)
    cluster.up()
    assert "No request ended in the last 300 s" in await doctor(cluster)
    async with cluster.client() as client, running(*(ailment.load(client, name) for name, ailment in LIGHT.items())):
        await doctor(cluster, "--seconds", 5)
        findings = await once_named(cluster, {name: ailment.cause for name, ailment in LIGHT.items()})
    for name, ailment in LIGHT.items():
        if finding := first_of(findings, name):
            assert list(finding) == ["cause", "model", "evidence", "remedy"]
            assert ailment.names in finding["evidence"] + finding["remedy"]
    # The load has gone, and the fleet still knows.
    assert "delay_window in dawdling" in await doctor(cluster)
    assert cluster.metric("inferfleet_timeouts_total", "rushed") > 0
    collecting = {one.labels["process"]: one.value for one in cluster.samples("inferfleet_process_gc_seconds_total")}
    assert "/littering/" in max(collecting, key=lambda process: collecting[process])


async def test_faults_of_the_fleet_around_a_model(cluster):
    patient(cluster.repository, "plain", loading=1)
    patient(cluster.repository, "stateful", SEQUENCES)
    cluster.nats(), cluster.redis()
    for flags, complaint in [([], "no fleet answers at"), (["--seconds", "301"], "--seconds can be 300 at most")]:
        ended = subprocess.run([*INFERFLEET, "doctor", "--nats-url", cluster.nats_url, *flags], capture_output=True)
        assert ended.returncode == 1 and complaint in ended.stderr.decode()
    async with Proxy(cluster.nats_port) as nats, Proxy(cluster.redis_port) as redis, cluster.client() as client:
        flags = ["--nats-url", f"nats://127.0.0.1:{nats.port}", "--redis-url", f"redis://127.0.0.1:{redis.port}"]
        cluster.scheduler(*flags, "--metrics-port", cluster.metrics_port)
        await until(lambda: "scheduler is ready" in cluster.processes[-1].log)
        waiting = asyncio.ensure_future(client.infer("plain", X))
        async with running(closed_loop(1, timeout=0.5)(client, "plain")):
            await once_named(cluster, {"plain": "too_few_instances"})
        worker = cluster.worker(*flags)
        await waiting
        await once_named(cluster, {"plain": "cold_start"})
        await until(lambda: len(worker.events("instance is ready")) == 2)

        async with running(closed_loop(1, 0.02)(client, "plain")):
            # What is watched leaves out what came before.
            report = await doctor(cluster, "--seconds", 2)
            assert "plain: " in report and "cold_start" not in report
            async with running(sequences(2)(client, "stateful")):
                redis.delay = 0.1
                await once_named(cluster, {"stateful": "slow_redis"}, "--seconds", 4)
                trips = "inferfleet_redis_round_trip_seconds"
                await until(lambda: any(one.value >= 0.2 for one in cluster.samples(trips)))
            nats.delay, redis.delay = 0.1, 0
            await once_named(cluster, {"plain": "slow_nats"}, "--seconds", 4)
