"""Processes that a model starts: they behave as in plain Python, and end with their instance."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from support.callers import body_of
from support.models import X_TO_Y, python_model
from support.processes import Cluster, is_alive
from support.waiting import wait_until

# A request names the method to call, and its answer has what that returned.
PARENT = """
    import multiprocessing, os, signal, subprocess, sys, time
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing.shared_memory import SharedMemory

    import psutil

    forking = multiprocessing.get_context("fork")

    def orphan(**options):
        script = "trap '' TERM; sleep 300 >/dev/null & echo $!"
        return int(subprocess.check_output(["/bin/sh", "-c", script], **options))

    def fork(work):
        if not (pid := os.fork()):
            work()
        return pid

    def exit_status(work):
        return os.waitstatus_to_exitcode(os.waitpid(fork(work), 0)[1])

    def connections():
        return len(psutil.Process().net_connections("tcp"))

    class TritonPythonModel:
        def initialize(self, args):
            self.status_while_loading = exit_status(lambda: sys.exit(3))

        def execute(self, requests):
            result = json.dumps(getattr(self, json.loads(requests[0].parameters())["call"])())
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([[0]]))], parameters={"is": result})]

        def start_many(self):
            with ThreadPoolExecutor() as passing_thread:
                forked = passing_thread.submit(fork, lambda: time.sleep(300)).result()
            self.memory = SharedMemory(create=True, size=1)
            others = [orphan(), orphan(env={"PATH": os.defpath}), orphan(start_new_session=True)]
            daemon = fork(lambda: (os.setsid(), time.sleep(300)))
            return [os.getpid(), self.memory.name, forked, daemon, *others]

        def terminate(self):
            with forking.Pool(1) as pool:
                pool.apply_async(time.sleep, [300])
                pool_connections = forking.Pool(1).apply(connections)
            statuses = set()
            for _ in range(20):
                (child := forking.Process(target=time.sleep, args=[300])).start()
                child.terminate()
                child.join()
                statuses.add(child.exitcode)
            return [list(statuses), pool_connections, connections()]

        def leave(self):
            return [self.status_while_loading, exit_status(sys.exit)]
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("processes")) as cluster:
        python_model(cluster.repository, "parent", X_TO_Y + "max_batch_size: 1", PARENT)
        cluster.nats(), cluster.scheduler(), cluster.gateway()
        yield cluster


@pytest.fixture
def worker(fleet):
    worker = fleet.worker()
    wait_until(lambda: worker.events("instance is ready"))
    fleet.wait_for("parent")
    yield worker
    worker.stop()


def call(fleet, method):
    answer = fleet.infer("parent", body_of(call=method))
    assert answer.status == 200, answer.json
    return json.loads(answer.json["parameters"]["is"])


def guardians_of(worker):
    """Each reads a pipe that the worker writes."""
    ours, found = {os.path.realpath(link).split("/")[-1] for link in Path(f"/proc/{worker.pid}/fd").iterdir()}, []
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(OSError):
            is_guardian = "".join(process.info["cmdline"] or ()).endswith("guardian.py")
            found += [process] if is_guardian and os.readlink(f"/proc/{process.pid}/fd/0") in ours else []
    return found


def test_a_forked_child_is_an_ordinary_process(fleet, worker):
    assert call(fleet, "terminate") == [[-signal.SIGTERM], 0, 1]
    assert call(fleet, "leave") == [3, 0]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_that_a_model_started_outlives_its_instance_or_its_worker(fleet, worker, number):
    @contextlib.contextmanager
    def all_ending():
        instance, memory, *pids = call(fleet, "start_many")
        started = list(map(psutil.Process, pids))
        assert all(map(is_alive, started)) and Path("/dev/shm", memory).exists()
        yield instance
        wait_until(lambda: not any(map(is_alive, started)) and not Path("/dev/shm", memory).exists())

    with all_ending() as instance:
        os.kill(instance, signal.SIGKILL)
    with all_ending():
        (first,) = guardians_of(worker)
        first.kill()
        (second,) = wait_until(lambda: [guardian for guardian in guardians_of(worker) if guardian != first])
        os.kill(worker.pid, number)
    wait_until(lambda: not is_alive(second))
