"""Backends written in Python, from --backend-directory, and what else Triton tells or allows a model.py."""

import json

import pytest

from inferfleet.scheduler.repository.choices import Choices
from support.callers import body_of
from support.models import python_model, write_model

TEXT = 'output { name: "said" data_type: TYPE_STRING dims: [ 1 ] }\n'
BACKEND = """
import json, os
import numpy as np
import triton_python_backend_utils as pb_utils
import helper

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [-1, -1]})
        config.add_output({"name": "said", "data_type": "TYPE_STRING", "dims": [1]})
        return config

    def initialize(self, args):
        config, word = json.loads(args["model_config"]), open(os.path.join(pb_utils.get_model_dir(), "word")).read()
        self.said = json.dumps([helper.NAME, word, config["backend"], config["runtime"], config["parameters"]])

    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("said", np.array([self.said], object))]) for _ in requests]
"""
TELLS_ITS_KIND = """
    class TritonPythonModel:
        def initialize(self, args):
            self.said = [json.loads(args["model_config"])["instance_group"][0]["kind"], args["model_instance_kind"]]

        def execute(self, requests):
            said = pb_utils.Tensor("said", np.array([json.dumps([*self.said, int(np.array([[7]]))])], object))
            return [pb_utils.InferenceResponse([said]) for _ in requests]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet, repository = shared_cluster, shared_cluster.repository
    for name, runtime in {"mine": "", "vllm": "", "pytorch": "model.py"}.items():
        write_model(fleet.folder, "backends", None, {"model.py": BACKEND, "helper.py": f"NAME = {name!r}"}, [name])
        write_model(repository, name, f'backend: "{name}" runtime: "{runtime}"', {"word": "one"})
    versions = "version_policy { specific { versions: [ 1, 2, 3 ] } }"
    write_model(repository, "mine", f'backend: "mine" {versions}', {"word": "two"}, [2])
    write_model(repository, "other", 'backend: "other"', {"word": ""})
    python_model(repository, "no_input", TEXT + "instance_group { kind: KIND_GPU }", TELLS_ITS_KIND)
    fleet.up("--backend-directory", "backends", "--id=triton", environment={"CUDA_VISIBLE_DEVICES": ""})
    return fleet


def said(response):
    assert response.status == 200, response.content
    return json.loads(response.json["outputs"][0]["data"][0])


@pytest.mark.parametrize("name", ["mine", "vllm", "pytorch"])
def test_a_backends_model_py_serves_its_models_from_their_own_folders(fleet, name):
    answer = fleet.request("POST", f"/v2/models/{name}/versions/1/infer", body_of())
    assert said(answer) == [name, "one", name, "model.py", {}]
    assert fleet.get(f"/v2/models/{name}").json["platform"] == name


def test_the_listed_versions_that_are_there_are_served(fleet):
    assert (fleet.get("/v2/models/mine").json["versions"], said(fleet.infer("mine", body_of()))[1]) == (
        ["1", "2"],
        "two",
    )


def test_a_backend_that_is_not_there_names_the_flag(fleet):
    assert "--backend-directory" in fleet.infer("other", body_of()).json["error"]


def test_built_in_backends_go_first_and_a_name_cannot_leave_the_directory(fleet):
    choices = Choices(backend_directory=str(fleet.folder / "backends"))
    assert [choices.python_backend(name, "") for name in ("pytorch", "../backends/mine", "")] == [None] * 3


def test_a_model_needs_no_input_is_told_of_its_real_device_and_may_make_a_number_of_an_array(fleet):
    assert said(fleet.infer("no_input", {"inputs": []})) == ["KIND_CPU", "CPU", 7]


def test_the_server_takes_the_name_that_it_is_given(fleet):
    assert fleet.get("/v2").json["name"] == "triton"
