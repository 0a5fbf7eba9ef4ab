"""Tensors, descriptions and bad requests."""

import grpc
import ml_dtypes
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from inferfleet.schemas.wire.tensor import DATATYPES
from support.waiting import PATIENCE

from .callers import comparable, ints, plain, values
from .repository import ENSEMBLES, MODELS

ROW = ints([1, 2, 3, 4])
SUMS = {"a": ROW, "b": ROW}
CONTENTS = {"BOOL": "bool", "INT64": "int64", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64", "BYTES": "bytes"}
CONTENTS |= {f"{sign}INT{bits}": f"{sign.lower()}int" for sign in ("", "U") for bits in (8, 16, 32)}


def extremes(datatype):
    if datatype == "BYTES":
        return np.array([[b"", "größe".encode()], [b'"\\\n', b"x" * 300]], object)
    if datatype == "BOOL":
        return np.array([[True, False], [False, True]])
    dtype = ml_dtypes.bfloat16 if datatype == "BF16" else triton_to_np_dtype(datatype)
    limits = np.iinfo(dtype) if "INT" in datatype else ml_dtypes.finfo(dtype)
    return np.array([[limits.min, limits.max], [0, 1]], dtype)


def raw_call(caller, request):
    with grpc.insecure_channel(caller.address) as channel:
        try:
            response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, timeout=PATIENCE)
        except grpc.RpcError as error:
            raise InferenceServerException(error.details(), str(error.code())) from None
    return plain(caller.library.InferResult(response))


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_as_raw_bytes(over_any, datatype):
    array = extremes(datatype)
    answer = over_any.agree(lambda c: c.infer("echo", {datatype: array}, outputs=c.outputs(f"{datatype}_out")))
    assert values(answer, f"{datatype}_out") == array.tolist()


@pytest.mark.parametrize("datatype", CONTENTS)
def test_every_datatype_as_json(over_http, datatype):
    array, name = extremes(datatype), f"{datatype}_out"
    answer = over_http.agree(
        lambda c: c.infer(
            "echo", c.inputs({datatype: array}, binary_data=False), outputs=c.outputs(name, binary_data=False)
        )
    )
    assert answer["outputs"][name]["shape"] == [2, 2]


@pytest.mark.parametrize("datatype", CONTENTS)
def test_every_datatype_as_typed_contents(over_grpc, datatype):
    array = extremes(datatype)
    contents = {f"{CONTENTS[datatype]}_contents": array.ravel().tolist()}
    tensor = {"name": datatype, "datatype": datatype, "shape": array.shape, "contents": contents}
    request = service_pb2.ModelInferRequest(model_name="echo", inputs=[tensor], outputs=[{"name": f"{datatype}_out"}])
    assert values(over_grpc.agree(lambda c: raw_call(c, request)), f"{datatype}_out") == array.tolist()


@pytest.mark.parametrize(
    ("datatype", "array"),
    [
        ("FP32", np.zeros((0, 3), np.float32)),
        ("FP32", np.array([[np.inf, -np.inf, -0.0]], np.float32)),
        ("BYTES", np.array([[b"\xff\x00", b"\x00"]], object)),
        ("UINT8", np.arange(6 << 20).astype(np.uint8).reshape(2, -1)),
    ],
    ids=["empty", "infinite", "not text", "over the default limit of gRPC"],
)
def test_unusual_tensors(over_both, datatype, array):
    def is_echoed(c):
        echo = c.call("infer", "echo", c.inputs({datatype: array}), outputs=c.outputs(f"{datatype}_out"))
        return np.array_equal(echo.as_numpy(f"{datatype}_out"), array)

    assert over_both.agree(is_echoed)


@pytest.mark.parametrize(("version", "total"), [("", 4), ("1", 2), ("2", 4)])
def test_versions_ids_and_batches(over_any, version, total):
    rows = ints([1, 2, 3, 4], [5, 6, 7, 8])
    answer = over_any.agree(
        lambda c: c.infer("add", {"a": rows, "b": rows}, model_version=version, request_id="größe 1")
    )
    assert values(answer, "sum")[0][0] == total and answer["id"] == "größe 1"


def test_a_subset_of_the_outputs(over_both):
    assert list(over_both.agree(lambda c: c.infer("add", SUMS, outputs=c.outputs("difference")))["outputs"]) == [
        "difference"
    ]


def test_reshape(over_both):
    answer = over_both.agree(lambda c: c.infer("scores", {"x": np.ones((3, 2, 2), np.float32)}))
    assert answer["outputs"]["x_out"]["shape"] == [3, 4]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(over_both, algorithm):
    names = (
        ["compression_algorithm"]
        if over_both.is_grpc
        else [f"{s}_compression_algorithm" for s in ("request", "response")]
    )
    over_both.agree(lambda c: c.infer("add", SUMS, **dict.fromkeys(names, algorithm)))


def test_nested_json_data_and_a_json_answer(over_http):
    inputs = [{"name": name, "datatype": "INT32", "shape": [1, 4], "data": ROW.tolist()} for name in "ab"]
    over_http.agree(
        lambda c: c.post("/v2/models/add/infer", {"id": "7", "inputs": inputs, "outputs": [{"name": "sum"}]})
    )


def test_health(over_any):
    calls = [("is_server_live",), ("is_server_ready",), ("is_model_ready", "add"), ("is_model_ready", "add", "1")]
    calls += [("is_model_ready", "add", "3"), ("is_model_ready", "absent")]
    assert over_any.agree(lambda c: [c.call(*call) for call in calls]) == [True] * 4 + [False] * 2


@pytest.mark.parametrize("model", [*MODELS, *ENSEMBLES])
def test_metadata(over_both, model):
    assert over_both.agree(lambda c: c.call("get_model_metadata", model))["name"] == model


@pytest.mark.parametrize("model", [*MODELS, *ENSEMBLES])
def test_config(over_both, model):
    over_both.agree(lambda c: comparable(c.call("get_model_config", model)))


def test_metadata_and_config_of_one_version(over_any):
    assert over_any.agree(lambda c: c.call("get_model_metadata", "add", "1"))["versions"] == ["1"]
    over_any.agree(lambda c: comparable(c.call("get_model_config", "add", "1")))


@pytest.mark.parametrize("method", ["get_model_metadata", "get_model_config", "get_inference_statistics", "infer"])
@pytest.mark.parametrize(("model", "version"), [("absent", ""), ("add", "3")])
def test_an_unknown_model(over_both, method, model, version):
    def calls(c):
        return c.call(method, model, *([c.inputs(SUMS)] if method == "infer" else []), model_version=version)

    over_both.refuse(
        calls, *([] if method == "get_inference_statistics" else ["Request for unknown model", f"'{model}'"])
    )


@pytest.mark.parametrize(
    ("inputs", "phrase"),
    [
        ({"a": ROW}, "expected 2 inputs but got 1 inputs for model 'add'. Got input(s) ['a'], but missing required"),
        ({"a": ROW, "c": ROW}, "unexpected inference input 'c' for model 'add'"),
        (
            {"a": ROW, "b": ROW.astype(np.int64)},
            "inference input 'b' data-type is 'INT64', but model 'add' expects 'INT32'",
        ),
        ({"a": ROW, "b": ROW[:, :3]}, "unexpected shape for input 'b' for model 'add'. Expected [-1,"),
        ({"a": ROW, "b": ROW.repeat(2, 0)}, "batch size"),
        (dict.fromkeys("ab", ROW.repeat(9, 0)), "inference request batch-size must be <= 8 for 'add'"),
        ({"a": -ROW, "b": ROW}, "a is negative"),
    ],
    ids=["missing", "unknown", "datatype", "shape", "uneven", "too many rows", "refused by the model"],
)
def test_bad_inputs(over_both, inputs, phrase):
    over_both.refuse(lambda c: c.infer("add", inputs), phrase)


def test_an_unknown_output(over_any):
    over_any.refuse(
        lambda c: c.infer("add", SUMS, outputs=c.outputs("product")),
        "unexpected inference output 'product' for model 'add'",
    )


def test_a_version_that_is_not_a_number(over_both):
    over_both.refuse(lambda c: c.infer("add", SUMS, model_version="latest"))


@pytest.mark.parametrize("body", [b"", {"inputs": [{"name": "a"}]}], ids=repr)
def test_a_malformed_body(over_http, body):
    over_http.refuse(lambda c: c.post("/v2/models/add/infer", body))


@pytest.mark.parametrize(
    ("raw", "contents"),
    [
        ([bytes(12)], {}),
        ([bytes(20)], {}),
        ([], {"int_contents": [1]}),
        ([bytes(16)], {"int_contents": [1] * 4}),
        ([], {"fp32_contents": [1] * 4}),
    ],
    ids=["too short", "too long", "too few", "both kinds", "another type"],
)
def test_contents_that_do_not_fit(over_grpc, raw, contents):
    tensor = {"name": "INT32", "datatype": "INT32", "shape": [1, 4], **({"contents": contents} if contents else {})}
    request = service_pb2.ModelInferRequest(
        model_name="echo", inputs=[tensor], raw_input_contents=raw, outputs=[{"name": "INT32_out"}]
    )
    over_grpc.refuse(lambda c: raw_call(c, request))


def test_bytes_that_do_not_fill_the_shape(over_both):
    def send(caller):
        short, whole = caller.inputs({"a": ROW[:, :2], "b": ROW})
        return caller.call("infer", "add", [short.set_shape([1, 4]), whole])

    over_both.refuse(send, "input byte size mismatch for input 'a' for model 'add'. Expected 16, got 8")
