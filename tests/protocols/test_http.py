"""KServe v2 over HTTP, as tritonclient and curl speak it."""

import gzip
import json
import math
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.http import InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException

from inferfleet.schemas.wire.arrays import dtype_of
from inferfleet.schemas.wire.tensor import DATATYPES
from support.callers import body_of, floats_in
from support.models import Puppet, echo_model
from support.waiting import wait_until

LIMIT = 1 << 20


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    echo_model(shared_cluster.repository)
    shared_cluster.puppet = Puppet(shared_cluster.repository)
    shared_cluster.up("--max-request-bytes", LIMIT)
    return shared_cluster


@pytest.fixture
def triton(fleet):
    with fleet.triton_client() as client:
        yield client


def extremes_of(datatype):
    if datatype == "BYTES":
        return np.array([[b"", "żółć".encode()], [b"a\0b", b"two words"]], dtype=object)
    if datatype == "BOOL":
        return np.array([[True, False], [False, True]])
    if "INT" in datatype:
        limits = np.iinfo(dtype_of(datatype))
        return np.array([[limits.min, limits.max], [0, 1]], dtype_of(datatype))
    return np.array([[np.nan, np.inf], [-np.inf, -1.5]], dtype_of(datatype))


def echo(triton, datatype, array, binary=True, **options):
    given = InferInput(datatype, list(array.shape), datatype).set_data_from_numpy(array, binary_data=binary)
    wanted = InferRequestedOutput(f"{datatype}_out", binary_data=binary)
    return triton.infer("echo", [given], outputs=[wanted], **options).as_numpy(f"{datatype}_out")


def test_health_metadata_and_config_describe_the_model(triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("puppet") and triton.is_model_ready("puppet", "1")
    assert not triton.is_model_ready("puppet", "2") and not triton.is_model_ready("nobody")
    assert triton.get_server_metadata()["name"] == "inferfleet"
    metadata = triton.get_model_metadata("puppet")
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, -1]}]
    config = triton.get_model_config("puppet")
    assert (config["name"], config["backend"], config["max_batch_size"]) == ("puppet", "python", 8)
    assert {"name": "echo", "version": "1", "state": "READY"} in triton.get_model_repository_index()


@pytest.mark.parametrize("datatype", DATATYPES)
def test_binary_tensors_of_every_datatype_come_back_exactly(triton, datatype):
    array = extremes_of(datatype)
    back = echo(triton, datatype, array)
    assert (back.dtype, back.shape) == (array.dtype, array.shape)
    assert back.tolist() == array.tolist() if datatype == "BYTES" else back.tobytes() == array.tobytes()


@pytest.mark.parametrize("datatype", DATATYPES)
def test_json_tensors_of_every_datatype_come_back(fleet, datatype):
    array = extremes_of(datatype).ravel()
    data = [v.decode() for v in array] if datatype == "BYTES" else array.astype(array.dtype).tolist()
    tensor = {"name": datatype, "datatype": datatype, "shape": [2, 2], "data": data}
    (output,) = fleet.infer("echo", {"inputs": [tensor]}).json["outputs"]
    # NaN differs from itself, and its text does not.
    assert json.dumps(output) == json.dumps({**tensor, "name": f"{datatype}_out"})


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("datatype", ["FP32", "BYTES"])
def test_empty_tensors_come_back_empty(triton, datatype, binary):
    assert echo(triton, datatype, np.zeros((0, 3), dtype_of(datatype)), binary).shape == (0, 3)


def test_nested_json_is_read_row_by_row(fleet):
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [[1, 2], [3, math.inf]]}
    assert floats_in(fleet.infer("puppet", {"inputs": [tensor]}).json) == [2, 3, 4, math.inf]


def test_only_the_requested_outputs_come_back_each_in_its_own_form(triton):
    x = InferInput("x", [1, 2], "FP32").set_data_from_numpy(np.array([[1, 2]], np.float32))
    assert triton.infer("puppet", [x], outputs=[InferRequestedOutput("negated")]).get_output("y") is None
    wanted = [InferRequestedOutput("y", binary_data=False), InferRequestedOutput("negated")]
    result = triton.infer("puppet", [x], outputs=wanted, request_id="mine", parameters={"colour": "red"})
    assert result.get_output("y")["data"] == [2, 3]
    assert result.as_numpy("negated").tolist() == [[-1, -2]]
    response = result.get_response()
    assert (response["id"], response["parameters"]["colour"]) == ("mine", "red")


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
def test_bodies_may_be_compressed_both_ways(fleet, triton, encoding):
    array = np.arange(20_000, dtype=np.int32).reshape(2, -1)
    options = {"request_compression_algorithm": encoding, "response_compression_algorithm": encoding}
    assert (echo(triton, "INT32", array, **options) == array).all()
    response = fleet.infer("puppet", body_of(), {"Accept-Encoding": encoding})
    assert floats_in(json.loads(zlib.decompress(response.content, wbits=47))) == [2]


def test_a_raw_binary_body_is_the_only_input(fleet):
    response = fleet.infer("puppet", np.float32([1, 2]).tobytes(), {"Inference-Header-Content-Length": "0"})
    tensors = response.content[int(response.headers["Inference-Header-Content-Length"]) :]
    assert np.frombuffer(tensors, np.float32).tolist() == [2, 3, -1, -2]


def test_large_bodies_stay_apart_in_files_that_are_used_again_and_that_callers_leave_half_filled(fleet):
    def ask(number):
        first, second = np.full(70_000, number, np.int32), np.arange(number, number + 9000, dtype=np.int64)
        inputs = [
            {"name": kind, "datatype": kind, "shape": [1, x.size], "parameters": {"binary_data_size": x.nbytes}}
            for kind, x in (("INT32", first), ("INT64", second))
        ]
        tensors = wanted = first.tobytes() + second.tobytes()
        if number % 3 == 0:
            inputs.append({"name": "UINT8", "datatype": "UINT8", "shape": [1, 1], "data": [number]})
            wanted += bytes([number])
        text = json.dumps({"id": "x" * number, "inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        if number % 4 == 0:
            head = (
                f"POST /v2/models/echo/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text + tensors)}\r\n"
            )
            with socket.create_connection(("127.0.0.1", fleet.http_port)) as leaving:
                leaving.sendall(f"{head}Inference-Header-Content-Length: {len(text)}\r\n\r\n".encode() + bytes(9999))
        headers = {"Inference-Header-Content-Length": str(len(text))}
        assert number % 5 or "belong to no tensor" in fleet.infer("echo", text + tensors + b"!", headers).json["error"]
        response = fleet.infer("echo", text + tensors, headers)
        return response.content[int(response.headers["Inference-Header-Content-Length"]) :] == wanted

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(ask, range(60)))


def test_the_harmless_slips_that_triton_forgives_are_forgiven(fleet):
    text = json.dumps(body_of()).encode()
    slips = [
        (text + b"\0", {}),
        (gzip.compress(text), {"Content-Encoding": "deflate"}),
        (zlib.compress(text), {"Content-Encoding": "gzip"}),
        (body_of() | {"outputs": [{"name": "y", "parameters": []}]}, {}),
    ]
    assert [floats_in(fleet.infer("puppet", *slip).json) for slip in slips] == [[2]] * 4
    assert fleet.request("POST", "/v2/repository/index", b"null").json == fleet.index()


def test_a_chunked_body_with_a_byte_order_mark_is_read(fleet):
    chunks = iter([b"\xef\xbb\xbf", json.dumps(body_of(), indent=1).replace("\n", "\r\n").encode()])
    assert floats_in(fleet.infer("puppet", chunks).json) == [2]


def test_headers_say_who_served_and_how_long_each_stage_took(fleet):
    headers = fleet.infer("puppet", body_of(rows=3, sleep=0.01)).headers
    stages = dict(part.split(";dur=") for part in headers["Server-Timing"].split(", "))
    assert list(stages) == ["queue", "compute_input", "compute_infer", "compute_output"]
    assert float(stages["compute_infer"]) >= 10
    assert "/puppet/1/" in headers["Inferfleet-Instance"] and headers["Inferfleet-Batch-Size"] == "3"


def with_tensor(**changes):
    return {"inputs": [{**body_of()["inputs"][0], **changes}]}


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (with_tensor(name="z"), {}, "unexpected inference input 'z'"),
        (with_tensor(datatype="FP64"), {}, "expects 'FP32'"),
        (with_tensor(datatype="float"), {}, "'float' is not one of"),
        (with_tensor(shape=[1]), {}, "Expected [-1, -1]"),
        (with_tensor(shape=[1, 2]), {}, "needs 2 values, got 1"),
        (with_tensor(shape=[2, 2], data=[[1, 2, 3], [4]]), {}, "not all of one length"),
        (with_tensor(shape=[3, 2], data=[[1, 2, 3], [4, 5, 6]]), {}, "nested as [2, 3], but its shape is [3, 2]"),
        (with_tensor(shape=[1, -1]), {}, "whole numbers from 0"),
        (with_tensor(shape=[1 << 40, 1 << 40]), {}, "too large"),
        (with_tensor(data=["one"]), {}, "'one' is not a value of datatype FP32"),
        (body_of(rows=9), {}, "batch-size must be <= 8"),
        ({"inputs": []}, {}, "missing required input(s) ['x']"),
        ({"inputs": body_of()["inputs"] * 2}, {}, "given twice"),
        ({**body_of(), "outputs": [{"name": "z"}]}, {}, "unexpected inference output 'z'"),
        (body_of(timeout=-1), {}, "'timeout' must be a whole number"),
        (body_of(refuse="not today"), {}, "not today"),
        ({}, {}, "missing required field `inputs`"),
        (b"", {}, "not valid JSON"),
        (b'{"inputs": [', {}, "not valid JSON"),
        (b"[" * 100_000, {}, "--max-nesting"),
        (b"[]", {}, "Expected `object`, got `array`"),
        (b"{}", {"Inference-Header-Content-Length": "9"}, "the body has 2 bytes"),
        (b"{}", {"Inference-Header-Content-Length": "-1"}, "must be a count of bytes"),
        (b"{}", {"Content-Encoding": "gzip"}, "not valid gzip"),
        (gzip.compress(b"{}")[:-4], {"Content-Encoding": "gzip"}, "not one whole gzip stream"),
        (b"{}", {"Content-Encoding": "br"}, "'br' is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_with_the_cause(fleet, body, headers, cause):
    response = fleet.infer("puppet", body, headers)
    assert (response.status, cause in response.json["error"]) == (400, True), response.json


def test_what_does_not_exist_gets_404(fleet, triton):
    with pytest.raises(InferenceServerException, match="Request for unknown model: 'nobody'") as raised:
        triton.infer("nobody", [])
    assert raised.value.status() == "404"
    assert fleet.request("POST", "/v2/models/puppet/versions/7/infer", body_of()).status == 404
    assert fleet.infer("puppet.>", body_of()).status == 404
    assert fleet.get("/v3").status == 404
    assert fleet.get("/v2/models/puppet/infer").status == 405


def test_a_model_that_raises_gives_500_and_serves_on(fleet):
    response = fleet.infer("puppet", body_of(**{"raise": "out of ideas"}))
    message = "Failed to process the request(s) for model 'puppet', message: ValueError: out of ideas"
    assert (response.status, response.json["error"]) == (500, message)
    assert floats_in(fleet.infer("puppet", body_of()).json) == [2]


def test_a_body_over_the_limit_is_refused_before_it_is_sent_or_inflated(fleet):
    assert fleet.infer("puppet", None, {"Content-Length": str(100 * LIMIT)}).status == 413
    response = fleet.infer("puppet", gzip.compress(bytes(20 * LIMIT)), {"Content-Encoding": "gzip"})
    assert (response.status, "--max-request-bytes" in response.json["error"]) == (413, True)


def test_a_timeout_fires_while_the_model_runs(fleet):
    response = fleet.infer("puppet", body_of(gate="never", timeout=50_000))
    assert (response.status, response.json["error"]) == (504, "Request timeout expired")


def test_a_caller_who_leaves_cancels_the_request(fleet):
    body = json.dumps({**body_of(gate="never"), "id": "leaver"}).encode()
    (fleet.puppet.folder / "saw-cancel").unlink(missing_ok=True)
    cancelled = fleet.metric("nv_inference_request_failure", "puppet", reason="CANCELED")
    with socket.create_connection(("127.0.0.1", fleet.http_port)) as link:
        link.sendall(
            b"POST /v2/models/puppet/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body) + body
        )
        wait_until(lambda: "leaver" in fleet.puppet.started)
    wait_until(lambda: fleet.metric("nv_inference_request_failure", "puppet", reason="CANCELED") == cancelled + 1)
    wait_until(lambda: fleet.puppet.has("saw-cancel"))
