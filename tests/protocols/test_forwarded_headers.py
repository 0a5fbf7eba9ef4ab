"""One `up` with keys and the loosest patterns, and a model that answers with its parameters."""

import json
import subprocess

import grpc
import pytest

from support.callers import body_of
from support.models import python_model
from support.ports import free_port
from support.processes import INFERFLEET
from support.rpc import OpenStream, message_of, stub_for
from support.waiting import PATIENCE

KEY = "s3cret-key"
HEADERS = {"authorization": f"Bearer {KEY}", "x-copy": KEY, "cookie": "s3cret-session"}
CONFIG = """
input { name: "x" data_type: TYPE_FP32 dims: [ 1, 1 ] }
output { name: "y" data_type: TYPE_STRING dims: [ 1 ] }
response_cache { enable: true }
"""
SOURCE = """
    class TritonPythonModel:
        def execute(self, requests):
            given = [np.array([request.parameters()], object) for request in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", text)]) for text in given]
"""
EMBEDDER_CONFIG = """
max_batch_size: 4
input { name: "text" data_type: TYPE_STRING dims: [ 1 ] }
output { name: "embedding" data_type: TYPE_FP32 dims: [ 1 ] }
"""
EMBEDDER = """
    class TritonPythonModel:
        def execute(self, requests):
            given = [np.float32([[json.loads(request.parameters())["size"]]]) for request in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("embedding", size)]) for size in given]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    python_model(shared_cluster.repository, "who", CONFIG, SOURCE)
    python_model(shared_cluster.repository, "embedder", EMBEDDER_CONFIG, EMBEDDER)
    flags = ["--http-header-forward-pattern=.*", "--grpc-header-forward-pattern=.*", "--log-level=debug"]
    up = shared_cluster.up(*flags, "--grpc-port", shared_cluster.grpc_port, environment={"INFERFLEET_INFER_KEYS": KEY})
    yield shared_cluster
    assert "s3cret" not in up.log


def infer(fleet, headers):
    return fleet.infer("who", body_of(team="body"), headers).json["outputs"][0]["data"][0]


def generate(fleet, headers):
    return fleet.request("POST", "/v2/models/who/generate", {"x": 1, "team": "body"}, headers).json["y"]


def generate_stream(fleet, headers):
    event = fleet.request("POST", "/v2/models/who/generate_stream", {"x": 1, "team": "body"}, headers).content
    return json.loads(event.removeprefix(b"data:"))["y"]


def unary(fleet, headers):
    with stub_for(fleet) as stub:
        response = stub.ModelInfer(message_of("who", team="body"), PATIENCE, list(headers.items()))
    return response.raw_output_contents[0][4:]


def stream(fleet, headers):
    with stub_for(fleet) as stub, OpenStream(stub, metadata=list(headers.items())) as call:
        call.send(*[message_of("who", team="body")] * 2)
        return call.finish()[1].infer_response.raw_output_contents[0][4:]


@pytest.mark.parametrize("route", [infer, generate, generate_stream, unary, stream])
def test_a_header_beats_the_body_for_its_own_request_only_and_no_credential_passes(fleet, route):
    seen = [json.loads(route(fleet, HEADERS | team)) for team in ({"team": "a"}, {"team": "b"}, {}, {"team": "a"})]
    assert [parameters["team"] for parameters in seen] == ["a", "b", "body", "a"]
    assert "s3cret" not in str(seen)


def test_over_http_a_name_keeps_its_case_and_still_beats_the_body(fleet):
    seen = json.loads(infer(fleet, HEADERS | {"Team": 'a "b"\\ '}))
    assert seen["Team"] == seen["team"] == 'a "b"\\ '


def test_openais_routes_forward_too(fleet):
    response = fleet.request("POST", "/v1/embeddings", {"model": "embedder", "input": "a"}, HEADERS | {"size": "3"})
    assert response.json["data"][0]["embedding"] == [3]


def test_a_reserved_name_is_refused_by_inference_only(fleet):
    headers = HEADERS | {"priority": "1"}
    response = fleet.infer("who", body_of(), headers)
    assert response.status == 400 and "reserved for Triton usage" in response.json["error"]
    with pytest.raises(grpc.RpcError, match="reserved for Triton usage"):
        unary(fleet, headers)
    assert fleet.request("GET", "/v2/models/who", None, headers).status == 200


@pytest.mark.parametrize(("command", "flag"), [("up", "--http"), ("gateway", "--grpc")])
def test_a_bad_pattern_stops_the_start(fleet, command, flag):
    where = ["--model-repository", fleet.repository] if command == "up" else ["--nats-url", fleet.nats_url]
    flags = [*where, f"--http-port={free_port()}", "--metrics-port=0", f"{flag}-header-forward-pattern=x-(team"]
    done = subprocess.run([*INFERFLEET, command, *flags], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode and f"{flag}-header-forward-pattern: 'x-(team' is not a valid pattern" in done.stderr
    assert "Traceback" not in done.stderr
