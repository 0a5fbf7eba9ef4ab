"""Instances that leak, get only bad requests, cannot be started, or never finish loading."""

import contextlib
import os
import resource

import psutil
import pytest

from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, parameters, python_model
from support.processes import Cluster
from support.sequences import PATIENT, Tally, output, step
from support.waiting import wait_until

NO_MEMORY = "CUDA out of memory"
# A request says what it leaks, or with which error every later one fails. The answer is the process's id.
LEAKY = """
    import os
    import resource

    import psutil

    class TritonPythonModel:
        def initialize(self, args):
            self.kept, self.trouble, self.is_decoupled = [], "", "stream" in args["model_name"]

        def execute(self, requests):
            responses = [self.answer(**json.loads(request.parameters() or "{}")) for request in requests]
            if not self.is_decoupled:
                return responses
            for request, response in zip(requests, responses):
                request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

        def answer(self, leak="", spoil="", returns=False):
            if not self.kept and leak == "memory":
                resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (300 << 20),) * 2)
            elif not self.kept and leak == "descriptors":
                resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40,) * 2)
            try:
                self.kept += [np.empty(40 << 20, np.uint8)] if leak == "memory" else []
                self.kept += [open(os.devnull) for _ in range(5 * (leak == "descriptors"))]
                if self.trouble:
                    raise RuntimeError(self.trouble)
            except Exception as error:
                if not returns:
                    raise
                return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
            self.trouble = spoil
            return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([os.getpid()]))])
"""
GARBLES = """
    import contextlib, os, stat, time

    class TritonPythonModel:
        def initialize(self, args):
            for descriptor in range(3, 256):
                with contextlib.suppress(OSError):
                    if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                        os.write(descriptor, b"meant for a file\\n")
            time.sleep(300)

        def execute(self, requests): ...
"""
CHAIN = """platform: "ensemble" ensemble_scheduling {
    step { model_name: "elsewhere" input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } }
}"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("health")) as cluster:
        for name in ("memory", "descriptors"):
            python_model(cluster.repository, name, X_TO_Y + "max_batch_size: 0", LEAKY)
        python_model(cluster.repository, "stream", X_TO_Y + "model_transaction_policy { decoupled: true }", LEAKY)
        Puppet(cluster.repository), Tally(cluster.repository, "tally", PATIENT)
        Puppet(cluster.repository, "stuck", parameters(load_microseconds=1_000_000)).open("hold-loading")
        python_model(cluster.repository, "garbles", X_TO_Y, GARBLES)
        # Its step says nothing of its tensors until it has loaded, and no worker loads it.
        python_model(cluster.repository, "elsewhere", "", GARBLES)
        (cluster.repository / "chain/1").mkdir(parents=True)
        (cluster.repository / "chain/config.pbtxt").write_text(X_TO_Y + CHAIN)
        cluster.nats(), cluster.redis(), cluster.scheduler(), cluster.gateway()
        cluster.staff = cluster.worker("--models", "memory,descriptors,stream,puppet,tally,stuck,garbles,chain")
        wait_until(cluster.is_ready)
        for name in ("memory", "descriptors", "stream", "puppet", "tally"):
            cluster.wait_for(name)
        yield cluster


def flat(**orders):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}], "parameters": orders}


def events(fleet, event, model):
    return [line for line in fleet.staff.events(event) if line["model"] == model]


def test_a_load_that_hangs_fails_and_the_fleet_is_ready_without_it(fleet):
    (entry,) = [entry for entry in fleet.index() if entry["name"] == "stuck"]
    assert entry["state"] == "UNAVAILABLE" and "did not load within 1 s" in entry["reason"]
    assert "--hang-timeout" in entry["reason"] and "inferfleet_load_microseconds" in entry["reason"]
    assert fleet.is_ready() and fleet.infer("stuck", flat()).status == 503


def test_an_ensemble_that_waits_for_a_step_does_not_keep_the_fleet_unready(fleet):
    (entry,) = [entry for entry in fleet.index() if entry["name"] == "chain"]
    assert entry["reason"] == "its step 'elsewhere' is not ready: no worker runs this model" and fleet.is_ready()


def test_a_model_that_writes_to_its_workers_socket_fails_alone(fleet):
    (entry,) = [entry for entry in fleet.index() if entry["name"] == "garbles"]
    assert entry["state"] == "UNAVAILABLE" and "a message that its worker cannot use" in entry["reason"]


@pytest.mark.parametrize(("leak", "returns"), [("memory", False), ("descriptors", True)])
def test_a_process_that_has_leaked_all_it_had_is_replaced_and_no_request_fails(fleet, leak, returns):
    pids = set()
    while len(pids) < 2:
        answer = fleet.infer(leak, flat(leak=leak, returns=returns))
        assert answer.status == 200, answer.json
        pids.update(floats_in(answer.json))
    assert leak in events(fleet, "replacing the instance's process", leak)[-1]["reason"]


async def test_a_process_that_fails_what_it_used_to_serve_is_replaced_each_time(fleet):
    async with fleet.producer() as producer:
        for _ in range(2):
            before = floats_in(await producer.ask("stream", flat(spoil=NO_MEMORY)))
            first, second, third = [await producer.ask("stream", flat(returns=True)) for _ in range(3)]
            assert first["error"]["message"] == second["error"]["message"] == NO_MEMORY
            assert floats_in(third) != before


def test_a_process_that_fails_every_request_for_any_reason_is_replaced(fleet):
    assert fleet.infer("memory", flat(spoil="the session is shut")).status == 200
    statuses = []
    wait_until(lambda: statuses.append(fleet.infer("memory", flat()).status) or statuses[-1] != 500)
    assert statuses[-1] == 200


def run_out(fleet, model, bodies):
    for body in bodies:
        body["parameters"] = {**body.get("parameters", {}), "raise": NO_MEMORY}
        assert NO_MEMORY in fleet.infer(model, body).json["error"]


def test_bad_requests_cost_the_good_ones_no_refusal_and_no_back_off(fleet):
    def pid():
        answer = fleet.infer("puppet", body_of())
        assert answer.status == 200, answer.json
        return answer.json["parameters"]["pid"]

    first = pid()
    for _ in range(5):
        run_out(fleet, "puppet", [body_of(width=width) for width in (9, 9, 9, 1)])
        assert pid() == first
    # These look like a leak. A fresh process fails them too, so there is no second one.
    for _ in range(2):
        run_out(fleet, "puppet", [body_of()] * 9)
        assert pid() != first
    assert len(events(fleet, "replacing the instance's process", "puppet")) == 1
    assert [fleet.infer("puppet", body_of(die=True)).status for _ in range(4)] == [500] * 4
    assert pid() and {line["restart_in_seconds"] for line in events(fleet, "instance died", "puppet")} == {0.1}
    assert not events(fleet, "the model keeps failing, so its breaker is open", "puppet")


def test_a_process_is_not_replaced_under_another_callers_live_sequence(fleet):
    assert output(fleet.infer("tally", step(1, 5, start=True)).json) == 5
    run_out(fleet, "tally", [step(number, start=True) for number in range(2, 8)])
    assert output(fleet.infer("tally", step(1, 2, end=True)).json) == 7
    assert not events(fleet, "replacing the instance's process", "tally")
    run_out(fleet, "tally", [step(number, start=True) for number in range(8, 11)])
    assert events(fleet, "replacing the instance's process", "tally")
    assert output(fleet.infer("tally", step(1, 3, start=True, end=True)).json) == 3


@contextlib.contextmanager
def without_descriptors(worker):
    process = psutil.Process(worker.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    taken = set(map(int, os.listdir(f"/proc/{worker.pid}/fd")))
    process.rlimit(resource.RLIMIT_NOFILE, (min(set(range(len(taken) + 1)) - taken), limits[1]))
    yield
    with contextlib.suppress(psutil.NoSuchProcess):
        process.rlimit(resource.RLIMIT_NOFILE, limits)


def test_a_worker_that_cannot_start_a_process_says_why_tries_again_and_can_stop(cluster):
    def wait_for_reason():
        wait_until(lambda: "cannot start a process: [Errno 24]" in str(cluster.get("/v2/models/puppet/ready")))

    Puppet(cluster.repository)
    cluster.nats()
    gateway, worker = cluster.gateway(), cluster.worker("--log-level", "debug")
    wait_until(lambda: gateway.events("gateway is ready") and worker.events("joined the fleet"))
    # It has not even made the instance's shared memory yet.
    with without_descriptors(worker):
        cluster.scheduler()
        wait_for_reason()
    cluster.wait_for("puppet")
    (instance,) = worker.instances()
    assert floats_in(cluster.infer("puppet", body_of()).json) == [2]
    with without_descriptors(worker):
        instance.kill()
        wait_for_reason()
        assert worker.stop() == 0


def test_up_tries_again_when_it_cannot_restart_a_role(cluster):
    Puppet(cluster.repository)
    up = cluster.up()
    (worker,) = [child for child in up.descendants() if child.cmdline()[-1] == "worker"]
    with without_descriptors(up):
        worker.kill()
        wait_until(lambda: any("Errno 24" in line["cause"] for line in up.events("worker ended; restarting it")))
    assert floats_in(cluster.infer("puppet", body_of()).json) == [2]
