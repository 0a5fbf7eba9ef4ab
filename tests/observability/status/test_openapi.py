"""/openapi.json, against the route table and real answers. test_openai_api.py has the answers of OpenAI's routes."""

import re
from dataclasses import fields

import pytest
from openapi_spec_validator import validate

from inferfleet.gateway.http import routes
from inferfleet.gateway.http.app import _BESIDE_V1
from inferfleet.gateway.openai import app
from inferfleet.gateway.openai.batches.routes import ROUTES
from inferfleet.gateway.openapi.document import describe_api
from inferfleet.schemas.wire.chat import Chat
from inferfleet.schemas.wire.sampling import Sampling
from support.callers import body_of
from support.observability.openapi import Described

from .fleet import CALLER, MANAGER

NAMES = {"model": "puppet", "version": 1, "region": "r", "repository": "r", "job": "j", "file": "f", "batch": "b"}
BODIES = {"infer": {**body_of(), "id": "a", "outputs": [{"name": "y"}]}, "generate": {"x": [1, 2], "id": 7}}
BODIES |= {"generateStream": BODIES["generate"], "listModels": {"ready": False}, "setLogging": {"log_info": True}}
# With this fleet and these names, they cannot succeed.
REFUSED = {"getOpenAiModel": 404, "complete": 400, "chat": 400, "embed": 400, "predict": 400, "predictByVersion": 400}
REFUSED |= dict.fromkeys(("rerankV1", "rerankV2", "transcribe", "respond", "tokenize", "detokenize"), 400)
REFUSED |= dict.fromkeys(("listSystemMemoryByRegion", "listCudaMemoryByRegion"), 404)
REFUSED |= dict.fromkeys(("getJob", "getJobResult", "cancelJob", "deleteJob"), 404)
REFUSED |= dict.fromkeys(("getFile", "getFileContent", "deleteFile", "getBatch", "cancelBatch"), 404)
REFUSED |= dict.fromkeys(("createFile", "createBatch", "getWebhookSecret"), 400)
REFUSED |= dict.fromkeys(("loadByRepository", "unloadByRepository"), 501)
REFUSED |= {f"register{kind}Memory{by}": 501 for kind in ("System", "Cuda") for by in ("", "ByRegion")}


@pytest.fixture(scope="module")
def api(fleet):
    return Described(fleet, MANAGER)


def test_the_description_is_valid(api):
    validate(api.document)
    assert api.document == describe_api()


def spelled_out(pattern):
    """Every path that a route's pattern matches, with {} for each name and number."""
    pattern = re.sub(r"\[.*?\](\+|\{.*?\})", "{}", pattern).replace("\\.", ".")
    if not (group := re.search(r"\(\?(?::|P<\w+>)([^()]*)\)(\??)", pattern)):
        return {pattern}
    choices = group[1].split("|") + [""] * len(group[2])
    return {path for one in choices for path in spelled_out(pattern[: group.start()] + one + pattern[group.end() :])}


def test_the_routes_are_exactly_those_described():
    served = {
        (method.lower(), path)
        for _, methods, pattern in routes._PATHS
        for method in set(methods) - {"HEAD"}
        for path in spelled_out(pattern.replace(routes._NAME, "{}"))
    } | {("post", path) for path in _BESIDE_V1}
    paths = {path: item for path, item in describe_api()["paths"].items() if not path.startswith("/v1/")}
    assert {(method, re.sub(r"\{\w+\}", "{}", path)) for path, item in paths.items() for method in item} == served


def test_every_route_and_sampling_field_of_openai_is_described():
    assert {*app._GENERATING, *app._OTHERS} < describe_api()["paths"].keys()
    paths = {re.sub(r"\{\w+\}", "{}", path): set(item) for path, item in describe_api()["paths"].items()}
    assert all(paths[path] == set(map(str.lower, methods)) for path, methods in ROUTES.items())
    for request in ("CompletionRequest", "ChatRequest"):
        described = describe_api()["components"]["schemas"][request]["properties"]
        assert {field.name for field in fields(Sampling)} < described.keys()
    assert {field.name for field in fields(Chat)} < described.keys()


def test_every_operation_answers_as_described(api):
    for method, path, operation in api.operations():
        name = operation["operationId"]
        body = BODIES.get(name.removesuffix("ByVersion"))
        # The other tests need their models.
        names = NAMES | {"model": "absent"} if name == "unload" else NAMES
        response = api.call(method, path, body, **names)
        assert response.status == REFUSED.get(name, 200), (name, response.content)


def test_every_operation_needs_the_right_that_is_described(api):
    for method, path, operation in api.operations():
        rights = {right for way in operation["security"] for (right,) in way.values()}
        without, with_lesser = (api.call(method, path, headers=headers, **NAMES).status for headers in ({}, CALLER))
        assert (without == 401, with_lesser == 403) == (bool(rights), rights == {"manage"}), path


def test_failures_and_binary_answers_are_as_described(api):
    path = "/v2/models/{model}/infer"
    cases = [("absent", body_of()), ("broken", body_of()), ("puppet", {}), ("puppet", body_of(**{"raise": "no"}))]
    assert [api.call("post", path, body, model=model).status for model, body in cases] == [404, 503, 400, 500]
    response = api.call("post", path, body_of(binary_data_output=True), model="puppet")
    assert response.headers.get_content_type() == "application/octet-stream"
    assert all(name in response.headers for name in api.document["paths"][path]["post"]["responses"]["200"]["headers"])
    stream = api.call("post", "/v2/models/{model}/generate_stream", {"x": [1], "refuse": "no"}, model="puppet")
    assert (stream.status, stream.headers.get_content_type()) == (400, "text/event-stream")


def test_a_job_is_as_described(api):
    as_job = MANAGER | {"Prefer": "respond-async"}
    job = api.call("post", "/v2/models/{model}/infer", body_of(), as_job, model="puppet").json["id"]
    assert api.call("get", "/v2/jobs/{job}", None, MANAGER | {"Prefer": "wait=30"}, job=job).json["finished_at"]
    assert [one["id"] for one in api.call("get", "/v2/jobs").json["jobs"]] == [job]
    assert api.call("delete", "/v2/jobs/{job}", job=job).status == 204
