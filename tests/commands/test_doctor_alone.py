"""Each fault by itself, on a fleet of its own: its cause comes first of all. `make doctor` runs these."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support.callers import body_of
from support.gpu.placement import pretend_driver
from support.observability.ailments import (
    BATCHING,
    HEAVY,
    LIGHT,
    SEQUENCES,
    closed_loop,
    findings_of,
    patient,
    running,
    sequences,
)
from support.proxy import Proxy

pytestmark = pytest.mark.skipif(not os.environ.get("ON_QUIET_MACHINE"), reason="needs a quiet machine: make doctor")
SECONDS = 9


@pytest.fixture(autouse=True)
def two_cores():
    """So that a load means the same on any machine. Children inherit it."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    yield
    os.sched_setaffinity(0, cores)


async def first_under(cluster, load, *meanwhile):
    async with cluster.client() as client, running(load(client, "m"), *meanwhile):
        await asyncio.sleep(SECONDS)
        findings = await findings_of(cluster)
    return findings[0]["cause"] if findings else None


def over_http(cluster, callers, body, **options):
    body = json.dumps(body)

    async def call():
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.to_thread(cluster.infer, "m", body, **options)

    return lambda *_: asyncio.gather(*[call() for _ in range(callers)])


def process_of(up, word):
    return next(process for process in up.descendants() if word in process.cmdline() or word in process.name())


async def stop_now_and_then(process):
    for pause in itertools.cycle([0.4, 0.9, 0.6]):
        await asyncio.sleep(pause)
        process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(0.5)
        finally:
            process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("name", [*LIGHT, *HEAVY])
async def test_a_model_its_configuration_and_its_load(cluster, name):
    ailment = (LIGHT | HEAVY)[name]
    ailment.write(cluster.repository, "m")
    cluster.up()
    assert await first_under(cluster, ailment.load) == ailment.cause


@pytest.mark.parametrize(
    ("has", "callers", "cause"), [({"compute": 0.03}, 2, "cpu_saturation"), ({}, 8, None), ({"sleep": 0.01}, 4, None)]
)
async def test_other_programs_take_the_cores(cluster, has, callers, cause):
    patient(cluster.repository, "m", **has)
    cluster.up()
    for _ in range(6):
        cluster.run([sys.executable, "-c", "while True: pass"])
    assert await first_under(cluster, closed_loop(callers)) == cause


async def test_more_work_than_the_cores_can_do_is_not_a_want_of_instances(cluster):
    patient(cluster.repository, "m", "max_batch_size: 1 instance_group { count: 2 }", compute=0.03)
    cluster.up()
    assert await first_under(cluster, closed_loop(48)) == "cpu_saturation"


@contextlib.contextmanager
def under_a_quota(pid, share):
    """In a control group of this test's own."""
    old_style = Path("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").exists()
    group = Path("/sys/fs/cgroup", "cpu" if old_style else "", f"inferfleet-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a control group: {error}")
    try:
        if not (limit := group / ("cpu.cfs_quota_us" if old_style else "cpu.max")).exists():
            pytest.skip("control groups have no CPU controller here")
        limit.write_text(str(int(share * 100_000)))
        (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            if str(pid) in (group / "cgroup.procs").read_text().split():
                (group.parent / "cgroup.procs").write_text(str(pid))
        group.rmdir()


async def test_a_quota(cluster):
    patient(cluster.repository, "m", compute=0.02)
    with under_a_quota(cluster.up().events("instance is ready")[0]["pid"], 0.2):
        assert await first_under(cluster, closed_loop(4)) == "cpu_throttled"


async def test_a_small_model_that_keeps_a_gateway_busy_is_healthy(cluster):
    patient(cluster.repository, "m", BATCHING)
    cluster.up()
    assert await first_under(cluster, over_http(cluster, 6, body_of())) is None


async def test_large_json_bodies_starve_the_model(cluster):
    patient(cluster.repository, "m")
    cluster.up()
    assert await first_under(cluster, over_http(cluster, 6, body_of(0.123456, width=500_000))) == "starved_by_gateway"


async def test_work_on_the_cpu_starves_a_gpu(cluster):
    """The GPU is pretended, and says that it is 25% busy."""
    patient(cluster.repository, "m", "max_batch_size: 1 instance_group { kind: KIND_GPU gpus: [ 0 ] }", compute=0.03)
    cluster.up(environment=pretend_driver(cluster.folder))
    assert await first_under(cluster, closed_loop(24)) == "starved_by_preprocessing"


async def test_http_callers_who_hang_up_too_soon(cluster):
    patient(cluster.repository, "m", sleep=0.2)
    cluster.up()
    assert await first_under(cluster, over_http(cluster, 1, body_of(), patience=0.08)) == "timeout_too_short"


@pytest.mark.parametrize(("stopped", "cause"), [("gateway", "blocked_event_loop"), ("nats-server", "slow_nats")])
async def test_a_process_that_keeps_stopping(cluster, stopped, cause):
    patient(cluster.repository, "m", sleep=0.005)
    stopping = stop_now_and_then(process_of(cluster.up(), stopped))
    assert await first_under(cluster, over_http(cluster, 2, body_of()), stopping) == cause


async def test_a_model_that_scales_from_zero(cluster):
    patient(cluster.repository, "m", loading=2)
    cluster.up("--min-instances", 0, "--max-instances", 1)
    assert await first_under(cluster, closed_loop(4, 0.01)) == "cold_start"


@pytest.mark.parametrize(
    ("broker", "config", "load"),
    [
        ("nats", BATCHING, closed_loop(2)),
        ("redis", SEQUENCES, sequences(2)),
        ("redis", "max_batch_size: 1 response_cache { enable: true }", closed_loop(2)),
    ],
    ids=["nats", "sequences", "cache"],
)
async def test_a_distant_broker(cluster, broker, config, load):
    patient(cluster.repository, "m", config)
    cluster.nats(), cluster.redis()
    async with Proxy(getattr(cluster, f"{broker}_port")) as proxy:
        flags = [f"--{broker}-url", f"{broker}://127.0.0.1:{proxy.port}"]
        cluster.gateway(*flags), cluster.scheduler(*flags), cluster.worker(*flags)
        await asyncio.to_thread(cluster.wait_for, "m")
        proxy.delay = 0.02
        assert await first_under(cluster, load) == f"slow_{broker}"
