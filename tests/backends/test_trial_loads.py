"""The load by which `inferfleet check` tells whether a model's file can be served."""

import pytest

from inferfleet.cli.check_load import try_load
from inferfleet.scheduler.repository.model_folder import preview_model
from support.backends.loading import load_error
from support.models import onnx_model, write_model

NEGATE = "g (float[N, 2] x) => (float[N, 2] y) { y = Neg (x) }"
LISTED = """backend: "onnxruntime" max_batch_size: 4 dynamic_batching {}
input { name: "x" data_type: TYPE_FP32 dims: 2 } output { name: "y" data_type: TYPE_FP32 dims: 2 }"""
WARMUP = """model_warmup { name: "w" batch_size: 1
inputs { key: "x" value { data_type: TYPE_FP32 dims: 2 input_data_file: "absent" } } }"""
ON_GPU = " instance_group { kind: KIND_GPU }"


def trial(folder):
    return try_load(preview_model(folder)[0], folder, "")


def test_a_model_that_loads_has_its_batching_told(tmp_path):
    found = trial(onnx_model(tmp_path, "m", NEGATE))
    assert found == ("requests are joined into batches: a test found its rows independent", "", "")


@pytest.mark.parametrize("config", [LISTED.replace('"y"', '"z"') + ON_GPU, LISTED + WARMUP])
def test_a_configuration_that_does_not_fit_gives_the_loads_own_error(tmp_path, config):
    folder = onnx_model(tmp_path, "m", NEGATE, config)
    assert trial(folder).error.endswith(load_error(folder))


def test_every_version_that_would_be_served_is_loaded(tmp_path):
    folder = onnx_model(tmp_path, "m", NEGATE, LISTED + " version_policy { all {} }")
    (folder / "1").rename(folder / "3")
    write_model(tmp_path, "m", None, {}, versions=[1])
    write_model(tmp_path, "m", None, {"model.onnx": "<html>"}, versions=[2])
    assert f"ONNX Runtime cannot load {folder}/2/model.onnx" in trial(folder).error


@pytest.mark.parametrize(
    ("config", "content", "cause"),
    [(LISTED, "version https://git-lfs", "git lfs pull"), (LISTED + ON_GPU, "<html>", "cannot load")],
)
def test_what_a_worker_may_have_and_this_machine_lacks_is_only_a_note(tmp_path, config, content, cause):
    found = trial(write_model(tmp_path, "m", config, {"model.onnx": content}))
    assert not found.error and cause in found.note and found.batching.endswith("the configuration says so")


@pytest.mark.parametrize(
    ("source", "error", "note"),
    [("raise ModuleNotFoundError", "", "inferfleet[cpu]"), ("import os; os._exit(3)", "ended with status 3", "")],
)
def test_a_missing_extra_is_a_note_and_a_crash_an_error(tmp_path, monkeypatch, source, error, note):
    (tmp_path / "onnxruntime.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = trial(onnx_model(tmp_path, "m", NEGATE, LISTED))
    assert error in found.error and note in found.note and bool(found.error) != bool(found.note)
