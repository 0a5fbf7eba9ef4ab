"""Models of every kind in one repository, served by one `inferfleet up`."""

import json
import os
import re

import ml_dtypes
import numpy as np
import pytest

from inferfleet.runtime.telemetry.kernel import count_cores
from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, onnx_model, python_model
from support.waiting import wait_until

DOUBLE = "double (float[N, W] x) => (float[N, W] y) { y = Add(x, x) }"
# A window that no test outlasts: a batch runs only once it is full.
FULL_BATCHES = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
RESHAPED = """
default_model_filename: "scale.onnx"
input { name: "x" data_type: TYPE_FP32 dims: [ 4 ] reshape { shape: [ 2, 2 ] } }
input { name: "scale" data_type: TYPE_FP32 dims: [ 1 ] optional: true }
output { name: "y" data_type: TYPE_FP32 dims: [ 4 ] reshape { shape: [ 2, 2 ] } }
"""
WARMUP = """
max_batch_size: 4
model_warmup {
  name: "zeros" batch_size: 3 count: 2
  inputs { key: "x" value { data_type: TYPE_FP32 dims: [ 2 ] zero_data: true } }
}
model_warmup { name: "file" inputs { key: "x" value { data_type: TYPE_FP32 dims: [ 2 ] input_data_file: "x.bin" } } }
model_warmup { name: "random" inputs { key: "x" value { data_type: TYPE_FP32 dims: [ 2 ] random_data: true } } }
"""
REMEMBERS = """
    class TritonPythonModel:
        batches = []

        async def execute(self, requests):
            self.batches.append([request.inputs()[0].as_numpy().tolist() for request in requests])
            return [pb_utils.InferenceResponse(parameters={"batches": json.dumps(self.batches)}) for _ in requests]
"""
# Evaluates what a request's parameter says, so that one process serves every test of the backend.
EVALUATES = """
    from beside import GREETING

    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [-1]})
            config.add_input({"name": "extra", "data_type": "TYPE_STRING", "dims": [1], "optional": True})
            config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [-1]})
            config.add_output({"name": "text", "data_type": "TYPE_STRING", "dims": [1]})
            config.set_max_batch_size(8)
            config.set_dynamic_batching()
            return config

        def initialize(self, args):
            self.args = args

        def execute(self, requests):
            return [self.answer(request) for request in requests]

        def answer(self, request):
            names = {**vars(pb_utils), "np": np, "json": json, "request": request, "args": self.args}
            names |= {"config": json.loads(self.args["model_config"]), "greeting": GREETING}
            orders = json.loads(request.parameters())
            if "respond" in orders:
                return eval(orders["respond"], names)
            return pb_utils.InferenceResponse(parameters={"value": json.dumps(eval(orders["tell"], names))})
"""
FAILS = """
    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError("too cold")) for _ in requests]
"""


def write_onnx_models(repository):
    onnx_model(repository, "lone", "lone (float[N, 2] x, int64[N] n) => (float[N, 2] y) { y = Add(x, x) }")
    onnx_model(repository, "batched", DOUBLE, FULL_BATCHES)
    graph = """texts (string[N, 1] s, bfloat16[N, 1] b) => (string[N, 2] twice, float[N, 1] wide) {
        twice = Concat<axis = 1>(s, s)  wide = Cast<to = 1>(b) }"""
    onnx_model(repository, "texts", graph)
    graph = """halves (float16[N, W] h, bfloat16[N, W] b) => (bfloat16[N, W] h_as_b, float16[N, W] b_as_h) {
        h_as_b = Cast<to = 16>(h)  b_as_h = Cast<to = 10>(b) }"""
    onnx_model(repository, "halves", graph)
    graph = """scale (float[2, 2] x, float[1] scale) => (float[2, 2] y) <float[1] scale = {10}> {
        turned = Transpose(x)  y = Mul(turned, scale) }"""
    onnx_model(repository, "reshaped", graph, RESHAPED, "scale.onnx")


def write_python_models(repository):
    Puppet(repository, "versioned", "max_batch_size: 1 version_policy { specific { versions: [1, 2] } }", (1, 2, 3))
    Puppet(repository, "pair", "max_batch_size: 1 instance_group { kind: KIND_GPU count: 2 }")
    folder = python_model(repository, "warm", X_TO_Y + WARMUP, REMEMBERS)
    (folder / "warmup").mkdir()
    (folder / "warmup" / "x.bin").write_bytes(np.array([1, 2], "<f4").tobytes())
    folder = python_model(repository, "evaluates", 'parameters { key: "k" value { string_value: "v" } }', EVALUATES)
    (folder / "1" / "beside.py").write_text("GREETING = 'hello'")


def write_broken_models(repository):
    onnx_model(repository, "misspelt", DOUBLE, "max_batch_size: 4\nmax_queue_delay: 1")
    onnx_model(repository, "mistyped", DOUBLE, 'input {\n name: "x"\n data_type: TYPE_INT32\n}')
    graph = "numbers (string[N] s) => (bfloat16[N] b) { f = Cast<to = 1>(s)  b = Cast<to = 16>(f) }"
    onnx_model(repository, "unreturnable", graph)
    python_model(repository, "cold", X_TO_Y + WARMUP, FAILS)
    python_model(repository, "raises", X_TO_Y, "raise KeyError('weights')")
    python_model(repository, "unparsable", X_TO_Y, "def execute(:")


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    for write in (write_onnx_models, write_python_models, write_broken_models):
        write(shared_cluster.repository)
    shared_cluster.up(environment={"CUDA_VISIBLE_DEVICES": ""})
    return shared_cluster


def tensor(name, datatype, values):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(values)), "data": values}


def outputs_of(response):
    assert response.status == 200, response.content
    return {output["name"]: np.reshape(output["data"], output["shape"]).tolist() for output in response.json["outputs"]}


def tell(fleet, expression, **fields):
    response = fleet.infer("evaluates", {**body_of(tell=expression), **fields})
    assert response.status == 200, response.content
    return json.loads(response.json["parameters"]["value"])


def test_a_lone_onnx_file_serves_with_an_inferred_configuration(fleet):
    config = fleet.get("/v2/models/lone/config").json
    assert (config["backend"], config["max_batch_size"]) == ("onnxruntime", 4)
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 0
    assert [(t["name"], t["dims"], t["format"]) for t in config["input"]] == [
        ("x", [2], "FORMAT_NONE"),
        ("n", [1], "FORMAT_NONE"),
    ]
    inputs = [tensor("x", "FP32", [[1, 2], [3, 4]]), tensor("n", "INT64", [[0], [0]])]
    assert outputs_of(fleet.infer("lone", {"inputs": inputs})) == {"y": [[2, 4], [6, 8]]}


async def test_callers_in_one_onnx_batch_each_get_their_own_rows(fleet):
    async with fleet.producer() as producer:
        answers = await producer.ask_all("batched", [body_of(1, 1, 2), body_of(2, 2, 2), body_of(3, 1, 2)])
    assert [floats_in(answer) for answer in answers] == [[2] * 2, [4] * 4, [6] * 2]
    assert [answer["served"]["batch_size"] for answer in answers] == [4, 4, 4]


def test_onnx_takes_and_gives_strings_also_beside_a_bf16_input(fleet):
    inputs = [tensor("s", "BYTES", [["grüß\0e"], [""]]), tensor("b", "BF16", [[1.5], [-2]])]
    outputs = outputs_of(fleet.infer("texts", {"inputs": inputs}))
    assert outputs == {"twice": [["grüß\0e"] * 2, ["", ""]], "wide": [[1.5], [-2]]}


async def test_an_onnx_string_that_is_not_utf8_is_refused_by_name(fleet):
    async with fleet.producer() as producer:
        answer = await producer.ask(
            "texts", {"inputs": [tensor("s", "BYTES", [[b"\xff"]]), tensor("b", "BF16", [[1]])]}
        )
    assert "input 's' is not UTF-8" in answer["error"]["message"] and answer["error"]["code"] == "INVALID_ARGUMENT"


@pytest.mark.parametrize("values", [[[1.5, -2.0], [0.25, np.inf]], [[]]], ids=["values", "empty"])
async def test_onnx_takes_and_gives_fp16_and_bf16(fleet, values):
    half, brain = np.array(values, np.float16), np.negative(values).astype(ml_dtypes.bfloat16)
    inputs = [
        {**tensor("h", "FP16", half), "data": half.tobytes()},
        {**tensor("b", "BF16", brain), "data": brain.tobytes()},
    ]
    async with fleet.producer() as producer:
        answer = await producer.ask("halves", {"inputs": inputs})
    assert "error" not in answer, answer
    assert [(output["datatype"], output["data"]) for output in answer["outputs"]] == [
        ("BF16", half.astype(ml_dtypes.bfloat16).tobytes()),
        ("FP16", brain.astype(np.float16).tobytes()),
    ]


def test_reshape_applies_in_both_directions_to_the_file_that_the_configuration_names(fleet):
    assert outputs_of(fleet.infer("reshaped", {"inputs": [tensor("x", "FP32", [1, 2, 3, 4])]})) == {
        "y": [10, 30, 20, 40]
    }


def test_an_optional_onnx_input_replaces_its_initializer(fleet):
    inputs = [tensor("x", "FP32", [1, 2, 3, 4]), tensor("scale", "FP32", [-1])]
    assert outputs_of(fleet.infer("reshaped", {"inputs": inputs})) == {"y": [-1, -3, -2, -4]}


def test_a_request_gets_the_version_that_it_names_or_the_newest_that_is_served(fleet):
    assert fleet.get("/v2/models/versioned").json["versions"] == ["1", "2"]
    answers = [fleet.infer(f"versioned{path}", body_of(10)).json for path in ("/versions/1", "/versions/2", "")]
    assert [(answer["model_version"], floats_in(answer)) for answer in answers] == [
        ("1", [11]),
        ("2", [12]),
        ("2", [12]),
    ]


def test_a_version_that_the_policy_leaves_out_is_not_found(fleet):
    assert fleet.infer("versioned/versions/3", body_of()).status == 404


async def test_count_gives_that_many_processes_which_share_the_cores_whatever_other_models_there_are(fleet):
    fleet.wait_for("pair", instances=2)
    started = fleet.repository / "pair" / "batches"
    async with fleet.producer() as producer:
        first = await producer.send("pair", body_of(gate="gate"))
        wait_until(started.exists)
        second = await producer.ask("pair", body_of())
        started.with_name("gate").touch()
        seen = [(await first)["parameters"], second["parameters"]]
    assert seen[0]["pid"] != seen[1]["pid"]
    share = str(max(1, count_cores() // 2))
    assert {parameters["threads"] for parameters in seen} == {os.environ.get("OMP_NUM_THREADS", share)}


def test_kind_gpu_runs_on_the_cpu_with_one_warning(fleet):
    assert floats_in(fleet.infer("pair", body_of(1)).json) == [2]
    warnings = [event for event in fleet.processes[0].events() if "KIND_GPU" in event["event"]]
    assert [(event["level"], event["model"]) for event in warnings] == [("warning", "pair")]


def test_warmup_samples_run_before_the_first_request_and_are_not_counted(fleet):
    *fixed, [[random]], first = json.loads(fleet.infer("warm", body_of(7)).json["parameters"]["batches"])
    assert fixed == [[[[0, 0]]] * 3, [[[0, 0]]] * 3, [[[1, 2]]]]
    assert len(set(random)) == 2 and all(0 <= value <= 1 for value in random)
    assert first == [[[7]]]
    assert wait_until(lambda: fleet.metric("nv_inference_count", "warm")) == 1


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("misspelt", "config.pbtxt:2: max_queue_delay: "),
        ("mistyped", "config.pbtxt:3: input[0].data_type: is TYPE_INT32, but the model has TYPE_FP32"),
        ("unreturnable", "config.pbtxt: output: ONNX Runtime cannot return BF16"),
        ("cold", "config.pbtxt:6: model_warmup[0]: sample 'zeros' failed: too cold"),
        ("raises", "1/model.py:4: KeyError: 'weights'"),
        ("unparsable", "1/model.py:4: SyntaxError: "),
    ],
)
def test_a_broken_model_says_where_in_the_index_and_to_its_callers(fleet, model, reason):
    [entry] = [entry for entry in fleet.index() if entry["name"] == model]
    assert entry["state"] == "UNAVAILABLE"
    assert entry["reason"].startswith(f"{fleet.repository / model}/{reason}")
    response = fleet.infer(model, body_of())
    assert (response.status, fleet.is_ready(model)) == (503, False)
    assert reason in response.json["error"]


def test_broken_models_do_not_stop_the_others(fleet):
    unready = {entry["name"] for entry in fleet.index() if entry["state"] != "READY"}
    assert unready == {"misspelt", "mistyped", "unreturnable", "cold", "raises", "unparsable"}
    assert fleet.is_ready()


def test_initialize_is_given_tritons_arguments(fleet):
    args = tell(fleet, "args")
    assert json.loads(args.pop("model_config")) == fleet.get("/v2/models/evaluates/config").json
    assert args == {
        "model_name": "evaluates",
        "model_version": "1",
        "model_repository": str(fleet.repository / "evaluates"),
        "model_instance_name": "evaluates_0",
        "model_instance_kind": "CPU",
        "model_instance_device_id": "0",
    }


def test_auto_complete_config_declares_tensors_and_batching(fleet):
    config = fleet.get("/v2/models/evaluates/config").json
    assert [(t["name"], t["optional"]) for t in config["input"]] == [("x", False), ("extra", True)]
    assert (config["max_batch_size"], config["dynamic_batching"]["preferred_batch_size"]) == (8, [8])


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("greeting", "hello"),
        ("request.request_id()", "r1"),
        ("request.requested_output_names() == {'y', 'text'}", True),
        ("request.is_cancelled()", False),
        ("[(t.name(), t.shape(), t.triton_dtype(), t.is_cpu()) for t in request.inputs()]", [["x", [1, 1], 11, True]]),
        ("get_input_tensor_by_name(request, 'x').as_numpy().flags.writeable", True),
        ("get_input_tensor_by_name(request, 'extra')", None),
        ("config['parameters']", {"k": {"string_value": "v"}}),
        ("get_input_config_by_name(config, 'x')['dims']", [-1]),
        ("triton_string_to_numpy(get_output_config_by_name(config, 'text')['data_type']) is np.object_", True),
        ("[numpy_to_triton_type(np.int64), triton_to_numpy_type(9) is np.int64]", [9, True]),
        ("using_decoupled_model_transaction_policy(config)", False),
        ("deserialize_bytes_tensor(serialize_byte_tensor(np.array(['é'])))[0].decode()", "é"),
    ],
)
def test_a_python_model_sees_its_request_and_configuration_as_in_triton(fleet, expression, value):
    assert tell(fleet, expression, id="r1") == value


def test_a_python_model_gets_parameters_with_their_types_and_without_the_reserved_ones(fleet):
    own = {"tell": "json.loads(request.parameters())", "n": 1, "on": True, "ratio": 0.5}
    assert tell(fleet, "", parameters={**own, "timeout": 30_000_000}) == own


def test_a_python_model_gets_an_optional_string_input_as_bytes(fleet):
    inputs = [tensor("x", "FP32", [[1]]), tensor("extra", "BYTES", [["é"]])]
    assert tell(fleet, "list(get_input_tensor_by_name(request, 'extra').as_numpy()[0, 0])", inputs=inputs) == [195, 169]


def test_a_caller_gets_the_outputs_that_it_names(fleet):
    body = body_of(respond="InferenceResponse([Tensor('y', np.ones((1, 1), 'f4')), Tensor('text', np.array([['é']]))])")
    assert outputs_of(fleet.infer("evaluates", body)) == {"y": [[1]], "text": [["é"]]}
    assert outputs_of(fleet.infer("evaluates", {**body, "outputs": [{"name": "text"}]})) == {"text": [["é"]]}


def test_a_response_parameter_may_have_a_name_that_requests_reserve(fleet):
    response = fleet.infer("evaluates", body_of(respond="InferenceResponse(parameters={'priority': 'high'})"))
    assert response.json["parameters"] == {"priority": "high"}


@pytest.mark.parametrize(
    ("respond", "code", "message"),
    [
        ("InferenceResponse(error=TritonError('why'))", "INTERNAL", "^why$"),
        ("InferenceResponse([], TritonError('why', TritonError.INVALID_ARG))", "INVALID_ARGUMENT", "^why$"),
        ("InferenceResponse([], TritonError('why', TritonError.UNSUPPORTED))", "UNIMPLEMENTED", "^why$"),
        *(
            (f"InferenceResponse([], TritonError('why', TritonError.{code}))", code, "^why$")
            for code in ("UNKNOWN", "NOT_FOUND", "UNAVAILABLE", "ALREADY_EXISTS", "CANCELLED")
        ),
        ("1 / 0", "INTERNAL", "message: ZeroDivisionError"),
        ("None", "INTERNAL", "None in place of an InferenceResponse"),
        ("Tensor('y', [1])", "INTERNAL", "needs a numpy array, not list"),
        ("InferenceResponse([Tensor('y', np.ones(1, complex))])", "INTERNAL", "complex128 has no tensor datatype"),
        ("InferenceResponse(parameters={'k': [1]})", "INTERNAL", "found type <class 'list'>, for 'k'"),
        ("InferenceResponse(parameters={'k': chr(0xD800)})", "INTERNAL", "cannot be sent"),
        ("InferenceResponse(parameters={'k': 2**64})", "INTERNAL", "cannot be sent"),
    ],
)
async def test_a_python_models_error_reaches_its_own_caller_with_its_code(fleet, respond, code, message):
    async with fleet.producer() as producer:
        failure, neighbour = await producer.ask_all("evaluates", [body_of(respond=respond), body_of(tell="1")])
    assert failure["error"]["code"] == code
    assert re.search(message, failure["error"]["message"])
    assert neighbour["parameters"] == {"value": "1"}


def test_a_lone_instance_has_every_core_and_is_finalized_when_the_fleet_stops(cluster):
    puppet = Puppet(cluster.repository)
    up = cluster.up(environment={"CUDA_VISIBLE_DEVICES": ""})
    threads = cluster.infer("puppet", body_of()).json["parameters"]["threads"]
    assert threads == os.environ.get("OMP_NUM_THREADS", str(count_cores()))
    assert not puppet.has("finalized")
    assert up.stop() == 0
    assert puppet.has("finalized")
