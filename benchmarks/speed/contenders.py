"""Starts each contender on some work with some settings, and tells where its CPU time goes."""

import contextlib
import json
import re
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import servers

from .callers import Load
from .work import MODELS, encoder


class Settings(NamedTuple):
    # 1 is no batching.
    batch: int = 64
    window_us: int = 0
    instances: int = 1
    # onnxruntime's, in each instance.
    threads: int = 1
    # The front end's, in Triton and mosec; 0 is their default.
    http_threads: int = 0
    # Any lengths share a batch, in order of arrival, and the model pads them to the longest.
    ragged: bool = False
    # inferfleet pads, and forms batches by length.
    by_length: bool = False


def _configured(text, settings):
    batching = f"dynamic_batching {{ max_queue_delay_microseconds: {settings.window_us} }}"
    text = re.sub(r"max_batch_size: \d+", f"max_batch_size: {settings.batch}", text)
    text = text.replace("dynamic_batching { }", batching if settings.batch > 1 else "")
    text = text.replace("oldest {", f"oldest {{ max_queue_delay_microseconds: {settings.window_us}")
    text = text.replace("count: 1", f"count: {settings.instances}")
    if settings.ragged:
        text = text.replace("dims: [ -1 ]", "dims: [ -1 ] allow_ragged_batch: true")
    parameters = {"threads": settings.threads} | ({"inferfleet_pad_inputs": "x=0"} if settings.by_length else {})
    return text + "".join(
        f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n' for k, v in parameters.items()
    )


@contextlib.contextmanager
def _repository(work, settings):
    with tempfile.TemporaryDirectory() as repository:
        if (folder := work.folder) == "three_steps":
            shutil.copytree(MODELS / folder, Path(repository, folder))
            Path(repository, folder, "1").mkdir()
            folder = "small"
        for name in work.loaded:
            config = shutil.copytree(MODELS / folder, Path(repository, name)) / "config.pbtxt"
            config.write_text(_configured(config.read_text(), settings))
        yield repository


@contextlib.contextmanager
def inferfleet(work, settings, *flags):
    with _repository(work, settings) as repository, servers.inferfleet(repository, *flags) as server:
        # It is ready with a model's first instance, and before slow models have loaded.
        give_up = time.monotonic() + 20 + len(work.loaded) + settings.instances
        while not _has_loaded(server, work, settings):
            if time.monotonic() > give_up:
                raise RuntimeError(f"{work.folder} did not load")
            time.sleep(0.1)
        yield server


def _has_loaded(server, work, settings):
    metrics = servers.HTTP.open(f"http://127.0.0.1:{server.metrics_port}/metrics").read().decode()
    counts = re.findall(r"^inferfleet_instances_ready\{.*\} (\d+)", metrics, re.M)
    return sum(map(int, counts)) >= len(work.loaded) * settings.instances + (work.folder == "three_steps")


def in_memory(work, settings):
    return inferfleet(work, settings, "--queue-storage=memory")


@contextlib.contextmanager
def triton(work, settings):
    flags = [f"--http-thread-count={settings.http_threads}"] if settings.http_threads else []
    with _repository(work, settings) as repository, servers.triton(repository, *flags) as server:
        yield server


def mosec(work, settings):
    environment = {
        "BENCHMARK_MODEL": work.folder,
        "BENCHMARK_ROUTE": f"/v2/models/{work.models[0]}/infer",
        "BENCHMARK_SETTINGS": json.dumps(settings._asdict()),
        **({"TOKIO_WORKER_THREADS": str(settings.http_threads)} if settings.http_threads else {}),
    }
    return servers.mosec(Path(__file__).with_name("mosec_service.py"), environment)


@contextlib.contextmanager
def bare(_, settings):
    """No server: sessions of onnxruntime in this process, for `in_a_loop`."""
    yield [encoder(settings.threads) for _ in range(settings.instances)], settings.batch


def in_a_loop(contender, work, _, seconds):
    (encoders, batch), started, cpu = contender, time.monotonic(), time.process_time()

    def rate(encode):
        count = 0
        while (elapsed := time.monotonic() - started) < seconds:
            count += len(encode(work.inputs[:batch]))
        return count / elapsed

    with ThreadPoolExecutor(len(encoders)) as threads:
        total = sum(threads.map(rate, encoders))
    elapsed = time.monotonic() - started
    return Load(round(total * elapsed), elapsed, time.process_time() - cpu)


def processes_of(server):
    """Each process of a contender, with its role."""
    if not isinstance(server, servers.Server):
        return {}
    top = psutil.Process(server.process.pid)
    return {process: _role(process.cmdline()) for process in (top, *top.children(recursive=True))}


def _role(command):
    program = Path(command[0]).name if command else ""
    names = {"nats-server": "NATS", "redis-server": "Redis", "tritonserver": "server", "mosec": "server"}
    if role := next((role for name, role in names.items() if program.startswith(name)), None):
        return role
    if "inferfleet.cli" in command or "inferfleet.gateway.processes" in command:
        # `up` itself only watches its children, as a worker does.
        return next((role for role in ("gateway", "scheduler") if role in command), "worker")
    return "worker" if program == "sh" else "instance"


def cpu_seconds(processes):
    """By role. This is the clock that clock_getcpuclockid(3) names, which also counts threads that have ended."""
    totals = Counter()
    for process, role in processes.items():
        totals[role] += time.clock_gettime(~process.pid << 3 | 2)
    return totals


def rows_and_batches(server, work):
    """How many the first model has run so far, where the contender tells."""
    if not getattr(server, "grpc_port", None):
        return 0, 0
    (counts,) = json.load(servers.HTTP.open(f"{server.url}/v2/models/{work.loaded[0]}/stats"))["model_stats"]
    return counts["inference_count"], counts["execution_count"]
