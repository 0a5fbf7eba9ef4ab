"""What is served is the configuration that was asked for, with its zeros and its reshapes."""

import json
import threading

import numpy as np
import pytest

from inferfleet.cli import check
from inferfleet.cli.options import build_parser
from inferfleet.runtime.process import StartError
from inferfleet.scheduler.repository.choices import Choices
from inferfleet.scheduler.repository.model_folder import read_model
from inferfleet.scheduler.repository.reading import Repositories
from inferfleet.schemas.config.ensemble import link_ensembles
from inferfleet.schemas.config.model_config import output_shape
from support.callers import body_of
from support.models import X_TO_Y, onnx_model, python_model, write_model
from support.waiting import PATIENCE, wait_until

NEGATE = "g (float[N, 1] x) => (float[N, 1] y) { y = Neg(x) }"
SCALAR = "data_type: TYPE_FP32 dims: 1 reshape { shape: [] }"
SCALARS = f'input {{ name: "x" {SCALAR} }} output {{ name: "y" {SCALAR} }}'
COLUMNS = SCALARS.replace("reshape { shape: [] }", "")
DECOUPLED = "model_transaction_policy { decoupled: true }"
# Answers with a 0-d array that holds its input's rank.
RANK = """
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                rank = pb_utils.Tensor("y", np.array(request.inputs()[0].as_numpy().ndim, np.float32))
                request.get_response_sender().send(pb_utils.InferenceResponse([rank]), 1)
"""
COMPLETES = """
    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [1]})
            config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [1]})
            config.set_max_batch_size(2)
            return config

        def initialize(self, args):
            assert not json.loads(args["model_config"])["parameters"]

        def execute(self, requests):
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]
"""
# Its input has the wrong name, so the model would not load if it ran.
SAMPLE_THAT_IS_OFF = 'model_warmup { batch_size: 0 inputs { key: "z" value { data_type: TYPE_FP32 zero_data: true } } }'


def name_config(folder, name, text):
    (folder / "configs").mkdir(exist_ok=True)
    (folder / "configs" / f"{name}.pbtxt").write_text(text)
    return folder


def step(model, version=-1):
    maps = 'input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }'
    return f'ensemble_scheduling {{ step {{ model_name: "{model}" model_version: {version} {maps} }} }}'


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    name_config(onnx_model(repository, "named", NEGATE, "max_batch_size: 2"), "prod", "max_batch_size: 3")
    name_config(onnx_model(repository, "plain", NEGATE, SAMPLE_THAT_IS_OFF), "other", "max_batch_size: 3")
    python_model(repository, "completes", "max_batch_size: 0", COMPLETES)
    python_model(repository, "scalar", f"{SCALARS} max_batch_size: 8", RANK)
    python_model(repository, "streamed", f"{SCALARS} {DECOUPLED}", RANK)
    write_model(repository, "through", f"{COLUMNS} max_batch_size: 8 {step('scalar')}", {})
    flags = ["--model-control-mode=explicit", "--load-model=*", "--model-config-name=prod"]
    shared_cluster.up(*flags, "--backend-config", "onnxruntime,default-max-batch-size=7")
    for folder in repository.iterdir():
        shared_cluster.wait_for(folder.name)
    return shared_cluster


def size_of(fleet, model):
    return fleet.get(f"/v2/models/{model}/config").json["max_batch_size"]


def test_the_named_configuration_is_served_where_there_is_one_and_a_load_can_replace_it(fleet):
    assert (size_of(fleet, "named"), size_of(fleet, "plain")) == (3, 7)
    for config, size in (({"max_batch_size": 0}, 0), ({}, 7), (None, 3)):
        body = {"parameters": {} if config is None else {"config": json.dumps(config)}}
        assert fleet.request("POST", "/v2/repository/models/named/load", body).status == 200
        wait_until(lambda size=size: size_of(fleet, "named") == size)


def test_a_written_zero_wins_over_a_python_models_own_size(fleet):
    assert size_of(fleet, "completes") == 0
    assert fleet.infer("completes", body_of(rows=5)).json["outputs"][0]["shape"] == [5, 1]


@pytest.mark.parametrize("model", ["scalar", "through"])
def test_a_scalar_output_has_its_written_dimension(fleet, model):
    (y,) = fleet.infer(model, body_of()).json["outputs"]
    assert (y["shape"], y["data"]) == ([1], [1])


async def test_a_decoupled_model_is_given_a_scalar_and_its_callers_are_not(fleet):
    async with fleet.client() as client:
        results = [result async for result in client.stream("streamed", {"x": np.float32([5])}, timeout=PATIENCE)]
    assert [result["y"].tolist() for result in results] == [[0]]


@pytest.mark.parametrize(
    ("size", "dims", "reshape", "returned", "shape"),
    [
        (8, [1], [], (3,), (3, 1)),
        (8, [1], [], (), (1,)),
        (0, [1], [], (), (1,)),
        (0, [1], [], (1, 1), (1,)),
        (8, [4], [2, 2], (3, 1, 4), (3, 4)),
        (8, [-1, 1], [-1], (3, 5), (3, 5, 1)),
        (0, [1], [], (5,), (5,)),
    ],
)
def test_an_outputs_reshape(size, dims, reshape, returned, shape):
    assert output_shape({"max_batch_size": size}, {"dims": dims, "reshape": {"shape": reshape}}, returned) == shape


def test_polling_follows_the_named_configuration_and_no_other(tmp_path):
    folder = name_config(onnx_model(tmp_path / "models", "m", NEGATE, "max_batch_size: 2"), "other", "")
    repositories = Repositories([str(folder.parent)], None, "test", 60, follows_files=True, choices=Choices("prod"))
    stop = threading.Event()

    def settled():
        repositories.poll(stop)
        return repositories.poll(stop)["m"]

    first = repositories.read_all(stop)["m"]
    name_config(folder, "other", "max_batch_size: 5")
    assert settled().digest == first.digest
    name_config(folder, "prod", "")
    unwritten = settled()
    name_config(folder, "prod", "max_batch_size: 0")
    assert len({first.digest, unwritten.digest, settled().digest}) == 3
    name_config(folder, "prod", "\nmistake")
    assert settled().error.startswith(f"{folder}/configs/prod.pbtxt:2")
    (folder / "configs/prod.pbtxt").unlink()
    assert settled().digest == first.digest


def test_check_reads_the_named_configuration(tmp_path, capsys):
    name_config(python_model(tmp_path, "m", X_TO_Y, ""), "prod", "instance_group { passive: true }")
    for name, status in (("", 0), ("other", 0), ("prod", 1), ("../prod", 2)):
        options = build_parser().parse_args(["check", str(tmp_path), "--no-load", "--model-config-name", name])
        assert check.run(options) == status
    assert f"its configuration is {tmp_path}/m/configs/prod.pbtxt" in capsys.readouterr().out


def test_a_scheduler_refuses_the_settings_that_up_does():
    with pytest.raises(StartError, match="'tensorrt,plugins' is not supported"):
        Choices("", ["tensorrt,plugins=a.so"]).check()


def test_a_step_that_asks_for_version_zero_does_not_get_the_newest(tmp_path):
    python_model(tmp_path, "m", X_TO_Y + "version_policy { all {} }", "", versions=(0, 1))
    write_model(tmp_path, "pinned", X_TO_Y + step("m", 0), {})
    write_model(tmp_path, "unpinned", X_TO_Y + step("m", 0).replace("model_version: 0", ""), {})
    _, pinned, unpinned = link_ensembles([read_model(folder, 60) for folder in sorted(tmp_path.iterdir())])
    assert "model_version: cannot be 0" in pinned.error and not unpinned.error
