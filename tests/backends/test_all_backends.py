"""One fleet serves every backend that runs on a CPU, alone and as one pipeline."""

import asyncio
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http

from inferfleet.gateway.http.large_json import LARGE_TEXT_BYTES
from support.backends import openvino_models, plugin_backends, tensorflow_models, tree_models
from support.callers import floats_in
from support.models import onnx_model, write_model
from support.pipelines import ensemble_config
from support.processes import INFERFLEET

X = np.random.default_rng(0).normal(size=(6, 4)).astype("f4")
WEIGHTS = np.random.default_rng(1).normal(size=(4, 4)).astype("f4")
NETWORKS = ["pytorch", "onnxruntime", "tensorflow", "openvino", "linear"]
TREES = ["xgboost", "lightgbm"]
DICE = ["die", "other_die"]
LIBRARIES = {"pytorch": "libtorch", "tensorflow": "libtensorflow", "openvino": "libopenvino"}
LIBRARIES |= {"onnxruntime": "onnxruntime_pybind", "xgboost": "libxgboost", "lightgbm": "lib_lightgbm"}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    """`own` has each framework's function for its model."""
    from support.backends import torch_models

    fleet, repository = shared_cluster, shared_cluster.repository
    exporters = {"pytorch": torch_models, "tensorflow": tensorflow_models, "openvino": openvino_models}
    fleet.own = {name: exporter.export_small(repository, name) for name, exporter in exporters.items()}
    fleet.own |= {name: tree_models.export_small(repository, name, name) for name in TREES}
    onnx_model(repository, "onnxruntime", "g (float[N, 4] x) => (float[N, 4] y) { y = Tanh (x) }")
    np.save(write_model(repository, "linear", 'backend: "linear"', {}) / "1/weights.npy", WEIGHTS)
    fleet.own |= {"onnxruntime": np.tanh, "linear": lambda x: x @ WEIGHTS}
    write_model(repository, "mistaken", 'backend: "mistaken"', {})
    write_model(repository, "unknown", 'backend: "dali"', {})
    onnx_model(repository, "to_be_built", "g (float[N, 4] x) => (float[N, 4] y) { y = Neg (x) }", 'backend: "tensorrt"')
    fleet.own["to_be_built"] = np.negative
    for name in DICE:
        config = torch_models.tensors("input", "x", dims="-1, 4") + torch_models.tensors("output", "y", dims="-1, 4")
        torch_models.script_model(repository, name, config, "def forward(self, x):\n    return torch.rand_like(x)")
    names = ["x", *NETWORKS[:-1], "y"]
    steps = [(model, {"x": names[index]}, {"y": names[index + 1]}) for index, model in enumerate(NETWORKS)]
    steps += [(model, {"input__0": "y"}, {"output__0": model}) for model in TREES]
    write_model(repository, "pipeline", ensemble_config(steps, outputs=("y", *TREES), max_batch_size=4), {})
    fleet.environment = plugin_backends.install(fleet.folder / "site")
    fleet.process = fleet.up(environment=fleet.environment)
    return fleet


@pytest.mark.parametrize("model", [*NETWORKS, *TREES, "to_be_built"])
async def test_each_backend_answers_as_its_framework_does(fleet, model):
    given, wanted = ("input__0", "output__0") if model in TREES else ("x", "y")
    async with fleet.client() as client:
        answers = await asyncio.gather(*(client.infer(model, {given: rows}) for rows in np.split(X, [1, 3])))
    np.testing.assert_allclose(np.concatenate([answer[wanted] for answer in answers]), fleet.own[model](X), atol=1e-5)


@pytest.mark.parametrize("model", [*TREES, "onnxruntime"])
async def test_null_is_a_missing_feature_for_trees_and_is_refused_by_other_models(fleet, model):
    name, rows = "input__0" if model in TREES else "x", [[None, 1, -1, 2], [0.5, None, None, 1]]
    body = {"inputs": [{"name": name, "datatype": "FP32", "shape": [2, 4], "data": rows}]}
    # So large that it is read in a process of its own.
    padded = json.dumps(body).encode() + b" " * LARGE_TEXT_BYTES
    async with fleet.producer() as producer:
        # The same shape has been accepted before.
        floats_in(fleet.infer(model, {"inputs": [body["inputs"][0] | {"data": [0] * 8}]}).json)
        answers = [fleet.infer(model, body).json, fleet.infer(model, padded).json, await producer.ask(model, body)]
    for answer in answers:
        if model in TREES:
            np.testing.assert_allclose(floats_in(answer), fleet.own[model](np.float32(rows)), atol=1e-5)
        else:
            assert "null is a missing value only for tree models" in str(answer["error"])


def test_a_pipeline_passes_through_them_all(fleet):
    y = X[:3]
    for model in NETWORKS:
        y = fleet.own[model](y)
    tensor = tritonclient.http.InferInput("x", [3, 4], "FP32").set_data_from_numpy(X[:3])
    with fleet.triton_client() as client:
        answer = client.infer("pipeline", [tensor])
    np.testing.assert_allclose(answer.as_numpy("y"), y, atol=1e-4)
    for model in TREES:
        np.testing.assert_allclose(answer.as_numpy(model).ravel(), fleet.own[model](y), atol=1e-4)


def test_a_framework_is_loaded_only_by_its_own_instance(fleet):
    models = {event["pid"]: event["model"] for event in fleet.process.events("instance is ready")}
    loaded = {}
    for process in set(fleet.process.descendants()) - set(fleet.process.templates()):
        maps = Path(f"/proc/{process.pid}/maps").read_text()
        if found := [name for name, library in LIBRARIES.items() if f"/{library}" in maps]:
            loaded[models.get(process.pid)] = found
    on_torch = {name: ["pytorch"] for name in DICE}
    assert loaded == {name: [name] for name in LIBRARIES} | {"to_be_built": ["onnxruntime"]} | on_torch


async def test_frameworks_that_can_be_forked_have_templates_whose_instances_draw_different_numbers(fleet):
    frameworks = sorted(template.cmdline()[-3] for template in fleet.process.templates())
    assert frameworks == ["onnxruntime", "openvino", "python", "pytorch"]
    async with fleet.client() as client:
        one, other = [(await client.infer(name, {"x": X}))["y"] for name in DICE]
    assert not np.array_equal(one, other)


def test_a_backend_that_is_missing_or_is_none_says_so(fleet):
    reasons = {entry["name"]: entry["reason"] for entry in fleet.index() if entry["state"] != "READY"}
    assert reasons.keys() == {"mistaken", "unknown"}
    assert "is plugin_backends:install, which is not a subclass of JoinedBackend" in reasons["mistaken"]
    assert (
        "config.pbtxt:1: backend: the backend 'dali' is not supported; the backends are brittle, fil, function, hub,"
        in reasons["unknown"]
    )


@pytest.mark.parametrize("is_installed", [True, False])
def test_check_knows_the_backends_of_installed_packages(fleet, is_installed):
    command = [*INFERFLEET, "check", "--json", fleet.repository / "linear"]
    done = subprocess.run(command, env=fleet.environment if is_installed else {}, capture_output=True)
    assert json.loads(done.stdout)["models"][0]["passes"] == is_installed
