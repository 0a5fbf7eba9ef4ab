"""Triton's protocol extensions, through tritonclient on both protocols."""

import contextlib
import json
import os
import secrets
import time
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from support.callers import body_of
from support.models import X_TO_Y, Puppet, echo_model, python_model
from support.rpc import ExtraGateway
from support.waiting import wait_until

TALKER = """
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                pb_utils.Logger.log_verbose("verbose " + request.request_id())
                pb_utils.Logger.log_info("info " + request.request_id())
                pb_utils.Logger.log_error("error " + request.request_id())
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    echo_model(repository)
    shared_cluster.puppet = Puppet(repository)
    Puppet(repository, "counted", "max_batch_size: 2000 version_policy { all {} }", versions=(1, 2))
    config = "max_batch_size: 4" + X_TO_Y.replace('"y"', '"y" label_filename: "labels.txt"')
    (python_model(repository, "talker", config, TALKER) / "labels.txt").write_text("ant\n\nżubr\n")
    flags = ["--grpc-port", shared_cluster.grpc_port, "--allow-client-shm=true", "--max-request-bytes", 1 << 20]
    shared_cluster.top = shared_cluster.up(*flags)
    return shared_cluster


class Caller:
    """One tritonclient, with what differs between its protocols evened out."""

    def __init__(self, endpoints, protocol):
        self.is_grpc = protocol == "grpc"
        self.module = tritonclient.grpc if self.is_grpc else tritonclient.http
        self.client = endpoints.grpc_client() if self.is_grpc else endpoints.triton_client()

    def json(self, method, *arguments, **options):
        return getattr(self.client, method)(*arguments, **options, **({"as_json": True} if self.is_grpc else {}))

    def tensor(self, name, array, datatype="FP32"):
        return self.module.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)

    def classes(self, model, tensor, output, count):
        wanted = self.module.InferRequestedOutput(output, class_count=count)
        found = self.client.infer(model, [tensor], outputs=[wanted]).as_numpy(output)
        return np.vectorize(bytes.decode)(found).tolist()

    def through(self, source, target, shape=(1, 2), model="puppet", **options):
        """`source` and `target` are a region, a size and an offset."""
        given, wanted = self.module.InferInput("x", list(shape), "FP32"), self.module.InferRequestedOutput("y")
        given.set_shared_memory(*source)
        wanted.set_shared_memory(*target)
        outputs = [wanted, self.module.InferRequestedOutput("negated")]
        return self.client.infer(model, [given], outputs=outputs, **options)

    @contextlib.contextmanager
    def fails(self, status, code, cause):
        with pytest.raises(InferenceServerException) as raised:
            yield
        assert raised.value.status() == (f"StatusCode.{code}" if self.is_grpc else str(status))
        assert cause in raised.value.message()


@pytest.fixture(params=["http", "grpc"])
def caller(fleet, request):
    caller = Caller(fleet, request.param)
    with caller.client:
        yield caller


@pytest.fixture
def memory(fleet):
    """A file of sixteen floats in shared memory."""
    file = Path("/dev/shm", f"inferfleet-test-{secrets.token_hex(8)}")
    file.write_bytes(np.arange(16, dtype=np.float32).tobytes())
    yield file
    file.unlink(missing_ok=True)
    fleet.request("POST", "/v2/systemsharedmemory/unregister")


def test_classes_are_ranked_for_each_row_with_the_labels_that_exist(caller):
    scores = caller.tensor("x", np.float32([[0.5, 3, 2.25, 1], [7, np.nan, -1, 8]]))
    assert caller.classes("talker", scores, "y", 2) == [
        ["3.000000:1", "2.250000:2:żubr"],
        ["8.000000:3", "7.000000:0:ant"],
    ]
    assert np.shape(caller.classes("talker", scores, "y", 99)) == (2, 4)


def test_a_model_without_batches_is_ranked_as_a_whole(caller):
    scores = np.arange(60_000, dtype=np.int64).reshape(2, -1) - 59_999
    assert caller.classes("echo", caller.tensor("INT64", scores, "INT64"), "INT64_out", 2) == ["0:59999", "-1:59998"]
    with caller.fails(400, "INVALID_ARGUMENT", "unsupported type 'BOOL'"):
        caller.classes("echo", caller.tensor("BOOL", np.array([[True]]), "BOOL"), "BOOL_out", 1)


@pytest.mark.parametrize("count", [-1, "two", True, 1.5])
def test_a_count_of_classes_must_be_a_whole_number(fleet, count):
    response = fleet.infer("puppet", {**body_of(), "outputs": [{"name": "y", "parameters": {"classification": count}}]})
    assert (response.status, "'classification'" in response.json["error"]) == (400, True)


def test_statistics_count_requests_rows_batches_and_failures_by_version(caller):
    version, started = "2" if caller.is_grpc else "1", time.time()
    for rows in (3, 3, 1, 700):
        caller.client.infer("counted", [caller.tensor("x", np.ones((rows, 1), np.float32))], version)
    with caller.fails(400, "INVALID_ARGUMENT", "unexpected inference input"):
        caller.client.infer("counted", [caller.tensor("z", np.ones((1, 1), np.float32))], version)
    [found] = caller.json("get_inference_statistics", "counted", version)["model_stats"]
    assert (found["version"], int(found["inference_count"]), int(found["execution_count"])) == (version, 707, 4)
    counts = {name: int(duration.get("count", 0)) for name, duration in found["inference_stats"].items()}
    stages = dict.fromkeys(("success", "queue", "compute_input", "compute_infer", "compute_output"), 4)
    assert counts == {**stages, "fail": 1, "cache_hit": 0, "cache_miss": 0}
    batches = {int(batch["batch_size"]): batch["compute_infer"] for batch in found["batch_stats"]}
    assert {size: int(duration["count"]) for size, duration in batches.items()} == {1: 1, 3: 2, 1024: 1}
    assert sum(int(one["ns"]) for one in batches.values()) == int(found["inference_stats"]["compute_infer"]["ns"]) > 0
    assert started - 0.001 <= int(found["last_inference"]) / 1000 <= time.time()
    everything = caller.json("get_inference_statistics")["model_stats"]
    assert [entry["name"] for entry in everything] == ["counted", "counted", "echo", "puppet", "talker"]
    with caller.fails(400, "INVALID_ARGUMENT", "requested model 'nobody' is not available"):
        caller.client.get_inference_statistics("nobody")
    with caller.fails(400, "INVALID_ARGUMENT", "requested model version is not available"):
        caller.client.get_inference_statistics("counted", "3")


def test_log_settings_reach_running_instances_and_processes_that_start_later(fleet):
    def levels_said():
        name = secrets.token_hex(4)
        fleet.infer("talker", {**body_of(), "id": name})
        return [line["level"] for line in fleet.top.events() if line["event"].endswith(f" {name}")]

    usual = fleet.get("/v2/logging").json
    assert (usual["log_info"], usual["log_verbose_level"], levels_said()) == (True, 0, ["info", "error"])
    with fleet.grpc_client() as client:
        client.update_log_settings({"log_verbose_level": 2})
    changed = fleet.request("POST", "/v2/logging", {"log_info": False, "log_error": None}).json
    assert changed == {**usual, "log_info": False, "log_verbose_level": 2}
    wait_until(lambda: levels_said() == ["debug", "error"])
    later = ExtraGateway(fleet)
    assert later.get("/v2/logging").json == changed
    assert later.process.events("joined the fleet") and not later.process.events("gateway is ready")
    assert later.request("POST", "/v2/logging", {"log_info": True, "log_verbose_level": 0}).json == usual
    wait_until(lambda: levels_said() == ["info", "error"] and fleet.get("/v2/logging").json == usual)
    later.process.stop()


def test_a_caller_cannot_choose_a_log_file_and_a_refused_update_changes_nothing(fleet, caller, tmp_path):
    before = fleet.get("/v2/logging").json
    with caller.fails(501, "UNIMPLEMENTED", "log file location can not be updated"):
        caller.client.update_log_settings({"log_info": False, "log_file": str(tmp_path / "log")})
    with caller.fails(400, "INVALID_ARGUMENT", "invalid argument for log_format"):
        caller.client.update_log_settings({"log_info": False, "log_format": "fancy"})
    assert (fleet.get("/v2/logging").json, list(tmp_path.iterdir())) == (before, [])


def test_parameters_that_start_with_triton_are_reserved(fleet):
    response = fleet.infer("puppet", body_of(triton_enable_empty_final_response=True))
    assert (response.status, "are reserved for Triton usage" in response.json["error"]) == (400, True)


def test_the_index_can_list_only_what_is_ready_and_models_change_only_in_explicit_mode(fleet, caller):
    assert fleet.request("POST", "/v2/repository/index", {"ready": True}).json == fleet.index()
    for change in (caller.client.load_model, caller.client.unload_model):
        with caller.fails(503, "UNAVAILABLE", "explicit model load / unload is not allowed"):
            change("puppet")


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("repository/index", {"ready": 1}, 400, "expected a boolean"),
        ("repository/index", b"[", 400, "not valid JSON"),
        ("repository/models/puppet/load", {"parameters": []}, 400, "must be a map"),
        ("repository/models/puppet/load", {"parameters": {"file:1/a": "%%%"}}, 400, "not valid base64"),
        ("repository/models/puppet/load", {"parameters": {"config": 1}}, 400, "expected str"),
        ("repository/models/puppet/unload", {"parameters": {"unload_dependents": "yes"}}, 400, "expected bool"),
        ("repository/other/models/puppet/load", {}, 501, "'repository_name' specification is not supported"),
        ("logging", {"log_verbose_level": -1}, 400, "a whole number from 0"),
        ("logging", {"log_info": "yes"}, 400, "expect boolean for 'log_info'"),
        ("systemsharedmemory/register", {}, 400, "'region name'"),
        ("systemsharedmemory/region/a/register", {"key": "/a"}, 400, "'byte_size' must be a count of bytes"),
        ("models/puppet/generate", {}, 400, "missing required input(s) ['x']"),
        ("models/puppet/generate", {"x": 1, "parameters": 3}, 400, "Expected JSON object"),
        ("models/puppet/generate_stream", {"x": 1, "stop": ["a"]}, 400, "parameter 'stop' must be"),
        ("models/puppet/generate", {"x": 1, "refuse": "not today"}, 400, "not today"),
        ("models/nobody/generate_stream", {}, 404, "Request for unknown model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_over_http_names_its_cause(fleet, path, body, status, cause):
    response = fleet.request("POST", f"/v2/{path}", body)
    assert (response.status, cause in response.json["error"]) == (status, True), response.json


def test_generate_takes_tensors_and_parameters_by_name(fleet):
    found = fleet.request(
        "POST", "/v2/models/puppet/generate", {"id": "q", "x": 1, "parameters": {"colour": "red"}}
    ).json
    assert found.items() >= {"id": "q", "model_name": "puppet", "model_version": "1", "y": 2, "colour": "red"}.items()
    body = {"BYTES": "żółć\nb", "parameters": {"INT8": [[1, 2], [3, 4]]}}
    response = fleet.request("POST", "/v2/models/echo/versions/1/generate_stream", body)
    assert response.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    [event, end] = response.content.split(b"\n\n")
    expected = {"model_name": "echo", "model_version": "1", "BYTES_out": "żółć\nb", "INT8_out": [1, 2, 3, 4]}
    assert (json.loads(event.removeprefix(b"data: ")), end) == (expected, b"")


def test_tensors_go_in_and_out_through_shared_memory(caller, memory):
    caller.client.register_system_shared_memory("in", f"/{memory.name}", 16, offset=4)
    caller.client.register_system_shared_memory("out", memory.name, 32, offset=32)
    result = caller.through(("in", 8, 4), ("out", 16, 8))
    assert np.fromfile(memory, np.float32).tolist() == [*range(10), 3, 4, *range(12, 16)]
    assert result.as_numpy("negated").tolist() == [[-2, -3]]
    described = result.get_output("y")
    assert (
        list(described.shape) == [1, 2]
        if caller.is_grpc
        else described == {"name": "y", "datatype": "FP32", "shape": [1, 2]}
    )
    status = caller.json("get_system_shared_memory_status", "in")
    [region] = status["regions"].values() if caller.is_grpc else status
    assert (region["key"], int(region["offset"]), int(region["byte_size"])) == (f"/{memory.name}", 4, 16)
    with caller.fails(400, "ALREADY_EXISTS", "already in manager"):
        caller.client.register_system_shared_memory("in", memory.name, 4)
    caller.client.unregister_system_shared_memory("in")
    with caller.fails(404, "NOT_FOUND", "Unable to find shared memory region: 'in'"):
        caller.through(("in", 8, 4), ("out", 16, 8))


def test_offsets_and_sizes_are_checked_and_nothing_outside_them_is_written(caller, memory):
    before = memory.read_bytes()
    with caller.fails(400, "INVALID_ARGUMENT", "invalid args"):
        caller.client.register_system_shared_memory("a", memory.name, 64, offset=1)
    caller.client.register_system_shared_memory("a", memory.name, 32)
    for source, target, status, code, cause in [
        (("a", 8, 32), ("a", 8, 0), 400, "INVALID_ARGUMENT", "Invalid offset for shared memory region"),
        (("a", 8, 0), ("a", 8, 28), 400, "INVALID_ARGUMENT", "Invalid offset + byte size"),
        (("a", 8, -4), ("a", 8, 0), 400, "INVALID_ARGUMENT", "must be a count of bytes"),
        (("a", 4, 0), ("a", 8, 0), 400, "INVALID_ARGUMENT", "needs 8 bytes, got 4"),
        (("a", 8, 0), ("a", 4, 0), 500, "INTERNAL", "should be at least 8 bytes"),
    ]:
        with caller.fails(status, code, cause):
            caller.through(source, target)
    assert memory.read_bytes() == before
    os.truncate(memory, 2 << 20)
    caller.client.register_system_shared_memory("large", memory.name, 2 << 20)
    with caller.fails(400, "INVALID_ARGUMENT", "--max-request-bytes"):
        caller.through(("large", 2 << 20, 0), ("a", 8, 0), (1, 1 << 19))


def test_a_key_never_reaches_a_file_outside_shared_memory(caller, memory, tmp_path):
    (outside := tmp_path / "mine").write_bytes(bytes(64))
    for key in (str(outside), f"../..{outside}", "..", "/", "a\0b"):
        with caller.fails(400, "INVALID_ARGUMENT", "invalid shm key"):
            caller.client.register_system_shared_memory("a", key, 4)
    memory.unlink()
    memory.symlink_to(outside)
    with caller.fails(500, "INTERNAL", "Unable to open shared memory region"):
        caller.client.register_system_shared_memory("a", memory.name, 4)


def test_a_region_that_shrinks_fails_its_requests_and_nothing_else(fleet, caller, memory):
    caller.client.register_system_shared_memory("a", memory.name, 64)
    os.truncate(memory, 16)
    for source, target in [(("a", 8, 32), ("a", 8, 0)), (("a", 8, 0), ("a", 8, 32))]:
        with caller.fails(400, "INVALID_ARGUMENT", "has shrunk"):
            caller.through(source, target)
    caller.through(("a", 8, 0), ("a", 8, 8))
    assert np.fromfile(memory, np.float32).tolist() == [0, 1, 1, 2]
    [gateway] = [process for process in fleet.top.descendants() if process.cmdline()[-1] == "gateway"]
    caller.client.unregister_system_shared_memory()
    wait_until(lambda: str(memory) not in [file.path for file in gateway.open_files()])


def test_shared_memory_is_off_unless_it_is_allowed(fleet, memory):
    plain = ExtraGateway(fleet)
    assert set(fleet.get("/v2").json["extensions"]) - set(plain.get("/v2").json["extensions"]) == {
        "system_shared_memory"
    }
    for caller in (Caller(plain, "http"), Caller(plain, "grpc")):
        with caller.client:
            caller.client.unregister_system_shared_memory()
            assert not caller.json("get_system_shared_memory_status")
            with caller.fails(501, "UNIMPLEMENTED", "--allow-client-shm"):
                caller.client.register_system_shared_memory("a", memory.name, 4)
            given = caller.module.InferInput("x", [1, 1], "FP32").set_shared_memory("a", 4)
            with caller.fails(501, "UNIMPLEMENTED", "--allow-client-shm"):
                caller.client.infer("puppet", [given])
    plain.process.stop()


def test_tracing_and_cuda_memory_are_not_supported_and_can_be_cleaned_up(caller):
    assert not {"trace", "cuda_shared_memory"} & set(caller.json("get_server_metadata")["extensions"])
    assert "OFF" in str(caller.json("get_trace_settings", "puppet"))
    caller.client.update_trace_settings(settings={"trace_level": ["OFF"], "trace_rate": None})
    caller.client.unregister_cuda_shared_memory()
    assert not caller.json("get_cuda_shared_memory_status")
    with caller.fails(501, "UNIMPLEMENTED", "tracing is not supported"):
        caller.client.update_trace_settings(settings={"trace_level": ["TIMESTAMPS"]})
    with caller.fails(501, "UNIMPLEMENTED", "CUDA shared memory is not supported"):
        caller.client.register_cuda_shared_memory("a", b"aGFuZGxl", 0, 4)


def test_models_are_loaded_and_unloaded_through_a_gateway_that_stays_ready(cluster):
    puppet = Puppet(cluster.repository)
    python_model(cluster.repository, "broken", X_TO_Y, "raise ValueError('no weights')")
    cluster.up("--grpc-port", cluster.grpc_port, "--model-control-mode", "explicit")
    for size, caller in enumerate((Caller(cluster, "http"), Caller(cluster, "grpc")), 2):
        with caller.client:
            with pytest.raises(InferenceServerException, match="no weights"):
                caller.client.load_model("broken")
            assert caller.client.is_server_ready()
            tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
            config = {"max_batch_size": size, "input": [{"name": "x", **tensor}], "output": [{"name": "y", **tensor}]}
            caller.client.load_model("puppet", config=json.dumps(config))
            assert cluster.get("/v2/models/puppet/config").json["max_batch_size"] == size
            assert [
                entry["name"] for entry in cluster.request("POST", "/v2/repository/index", {"ready": True}).json
            ] == ["puppet"]
            result = caller.client.infer("puppet", [caller.tensor("x", np.float32([[1]]))])
            assert result.as_numpy("y").item() == 2
            caller.client.unload_model("puppet", unload_dependents=True)
            assert not caller.client.is_model_ready("puppet")
            source = (puppet.folder / "1/model.py").read_bytes()
            caller.client.load_model(
                f"sent{size}", config=json.dumps({**config, "backend": "python"}), files={"file:5/model.py": source}
            )
            assert caller.client.infer(f"sent{size}", [caller.tensor("x", np.float32([[1]]))]).as_numpy("y").item() == 6
            caller.client.unload_model(f"sent{size}")
    wait_until(lambda: puppet.has("finalized"))
