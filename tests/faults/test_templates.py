"""Instances are forked from templates, and are none the worse for it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from inferfleet.runtime.settings import Settings
from inferfleet.runtime.telemetry.kernel import count_cores
from inferfleet.schemas.fleet.catalog import ModelSpec
from inferfleet.workers.launch import Launch
from inferfleet.workers.ledger import Ledger
from inferfleet.workers.placement import Slot
from inferfleet.workers.supervisor import launcher
from support.callers import body_of, floats_in
from support.models import X_TO_Y, onnx_model, python_model
from support.processes import is_alive
from support.waiting import until, wait_until

SECRETS = {
    "INFERFLEET_REDIS_PASSWORD": "redis-s3cret",
    "AWS_SECRET_ACCESS_KEY": "bucket-s3cret",
    "HF_TOKEN": "hub-s3cret",
    "DATABASE": "postgres://me:url-s3cret@localhost/db",
}
# Its answer has the value of the request's expression.
EVALUATES = """
    import os, random, time
    from threadpoolctl import threadpool_info

    def burn(seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            np.ones((200, 200)).sum()
        return threadpool_info()[0]["num_threads"]

    class TritonPythonModel:
        def execute(self, requests):
            result = json.dumps(eval(json.loads(requests[0].parameters())["expression"]))
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([[0]]))], parameters={"is": result})]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    for name in ("one", "other"):
        python_model(fleet.repository, name, X_TO_Y + "max_batch_size: 1", EVALUATES)
    onnx_model(fleet.repository, "double", "g (float[N, 1] x) => (float[N, 1] y) { y = Add(x, x) }")
    fleet.nats(), fleet.scheduler(), fleet.gateway()
    fleet.the_worker = fleet.worker(environment=SECRETS | {"OPENBLAS_NUM_THREADS": str(count_cores())})
    for name in ("one", "other", "double"):
        fleet.wait_for(name)
    return fleet


def evaluate(fleet, model, expression):
    answer = fleet.infer(model, body_of(expression=expression))
    assert answer.status == 200, answer.json
    return json.loads(answer.json["parameters"]["is"])


def memory_of(process):
    with open(f"/proc/{process.pid}/mem", "rb", 0) as memory:
        for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
            bounds, permissions, *_ = line.split()
            start, end = (int(bound, 16) for bound in bounds.split("-"))
            if permissions.startswith("rw"):
                with contextlib.suppress(OSError):
                    yield os.pread(memory.fileno(), end - start, start)


def test_a_template_holds_no_thread_connection_file_or_secret(fleet):
    templates = fleet.the_worker.templates()
    assert sorted(template.cmdline()[-3] for template in templates) == ["onnxruntime", "python"]
    for template in templates:
        assert template.num_threads() == 1 and not template.net_connections("inet")
        assert {file.path for file in template.open_files()} <= {str(fleet.the_worker.log_file)}
        for part in memory_of(template):
            assert b"-s3cret" not in part and fleet.nats_url.encode() not in part
    assert evaluate(fleet, "one", "dict(os.environ)").items() >= SECRETS.items()


def test_an_instance_is_its_workers_child_with_a_group_a_mark_and_random_numbers_of_its_own(fleet):
    expression = "[os.getpid(), os.environ['_INFERFLEET_INSTANCE'], random.random(), np.random.random()]"
    one, other = (evaluate(fleet, name, expression) for name in ("one", "other"))
    assert all(ours != theirs for ours, theirs in zip(one, other, strict=True))
    instance = psutil.Process(one[0])
    assert instance in fleet.the_worker.instances() and instance.environ()["_INFERFLEET_INSTANCE"] == one[1]
    assert (instance.ppid(), os.getpgid(instance.pid)) == (fleet.the_worker.pid, instance.pid)


def test_blas_has_every_core_until_another_model_is_busy_too(fleet):
    def threads_of(*models):
        with ThreadPoolExecutor() as pool:
            return set(pool.map(lambda model: evaluate(fleet, model, "burn(0.3)"), models))

    wait_until(lambda: threads_of("one") == {count_cores()})
    wait_until(lambda: threads_of("one", "other") == {max(1, count_cores() // 2)})
    wait_until(lambda: threads_of("one") == {count_cores()})


def test_a_templates_death_harms_no_instance_and_the_next_start_replaces_it(fleet):
    worker, pid = fleet.the_worker, evaluate(fleet, "one", "os.getpid()")
    for template in (templates := worker.templates()):
        template.kill()
    wait_until(lambda: not any(map(is_alive, templates)))
    assert evaluate(fleet, "one", "os.getpid()") == pid and floats_in(fleet.infer("double", body_of(2)).json) == [4]
    os.kill(pid, signal.SIGABRT)
    (death,) = wait_until(lambda: worker.events("instance died"))
    assert (death["model"], death["reason"]) == ("one", "signal 6 (Aborted)")
    assert evaluate(fleet, "one", "os.getpid()") != pid and len(worker.templates()) == 1


@pytest.fixture
async def starter():
    """A launcher, and a function that has it start a process which waits for its model."""
    made, ledger, started = launcher.Launcher(), Ledger.create(), []
    launch = Launch(
        Settings(), ModelSpec("m", config={"backend": "python", "platform": ""}), 1, "", Slot("", ""), 1, ""
    )

    async def start():
        started.append(await made.start(launch, ledger.descriptor))
        return started[-1][0]

    yield made, start
    for child, control, _ in started:
        control.close()
        await child.wait()
    for pid in template_pids(made):
        os.kill(pid, signal.SIGKILL)
    ledger.close()


def template_pids(made):
    return [template.process.pid for template in made._templates.values() if template.process]


async def test_a_frozen_template_is_replaced_and_one_without_instances_is_ended(starter, monkeypatch):
    made, start = starter
    first = await start()
    (frozen,) = template_pids(made)
    os.kill(frozen, signal.SIGSTOP)
    monkeypatch.setattr(launcher, "UNUSED_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(launcher, "_FORK_SECONDS", 0.1)
        # On a slow machine the new template may not answer in that time either.
        with contextlib.suppress(TimeoutError):
            (await start()).kill()
    second = await start()
    made.check()
    (template,) = template_pids(made)
    await until(lambda: not psutil.pid_exists(frozen))
    first.kill(), second.kill()
    await until(lambda: made.check() or not psutil.pid_exists(template))


@pytest.mark.parametrize(
    "code", ["threading.Thread(target=time.sleep, args=[300]).start()", "self.held = socket.socket()", "1 / 0"]
)
async def test_a_template_whose_imports_make_forking_unsafe_is_the_instance_itself(
    starter, monkeypatch, tmp_path, code
):
    (tmp_path / "sitecustomize.py").write_text(
        "import socket, sys, threading, time\n"
        "class Finder:\n"
        "    def find_spec(self, name, *_):\n"
        f"        if name.endswith('ensemble.backend'): {code}\n"
        "sys.meta_path.insert(0, Finder())\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    made, start = starter
    assert is_alive(psutil.Process((await start()).pid)) and not template_pids(made)


def test_the_hubs_library_is_not_imported_ahead_without_a_variable_that_it_would_read(monkeypatch):
    config = {"backend": "llm", "platform": ""}
    monkeypatch.setattr(os, "environ", {"HF_TOKEN": "t", "HF_HOME": "/hub", "HF_ENDPOINT": "http://localhost"})
    assert launcher.framework_of(config) == "llm"
    for name, value in [("HF_TOKEN_PATH", "/token"), ("HF_ENDPOINT", "http://me:word@localhost")]:
        monkeypatch.setattr(os, "environ", {name: value})
        assert launcher.framework_of(config) == "python"


def test_an_orphan_that_was_adopted_by_chance_does_not_stay_a_zombie():
    with subprocess.Popen([sys.executable, "-S", "-c", ""], process_group=0) as stray:
        wait_until(lambda: launcher.Launcher().check() or not psutil.pid_exists(stray.pid))
