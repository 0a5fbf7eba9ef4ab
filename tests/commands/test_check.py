"""`inferfleet check`."""

import json
import subprocess
from pathlib import Path

import pytest

from inferfleet.cli import check
from inferfleet.cli.options import build_parser
from inferfleet.schemas.config.formats import FORMATS
from support.models import X_TO_Y, write_model
from support.processes import INFERFLEET

REAL_CONFIGS = Path(__file__).parents[3] / "shared" / "triton-configs"
ONNX = 'backend: "onnxruntime"' + X_TO_Y
MODEL = "class TritonPythonModel:\n    def execute(self, requests): ...\n"
PYTHON = {"model.py": MODEL}


def ensemble_of(step):
    maps = 'input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }'
    steps = f'step {{ model_name: "{step}" model_version: -1 {maps} }}'
    return f'platform: "ensemble" {X_TO_Y} ensemble_scheduling {{ {steps} }}'


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = check.run(build_parser().parse_args(["check", "--json", *map(str, arguments)]))
        return status, {model["name"]: model for model in json.loads(capsys.readouterr().out)["models"]}

    return run


def test_the_command_describes_each_model_and_fails_only_for_one_that_cannot_be_served(tmp_path):
    def command():
        return subprocess.run([*INFERFLEET, "check", "."], cwd=tmp_path, capture_output=True, text=True)

    tuned = 'optimization { cuda { graphs: true } }\nparameters { key: "\\033[2J" value {} }'
    write_model(tmp_path, "tuned", ONNX + tuned, {})
    ended = command()
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout.splitlines() == [
        f"tuned (onnxruntime) passes: {tmp_path}/tuned",
        "  ignored      optimization.cuda (line 4): CUDA graphs and stream settings are not used",
        "  ignored      parameters.\\x1b[2J: the onnxruntime backend does not read it",
        "  honoured     backend, input, output",
        "  batching     each request runs alone: max_batch_size is 0",
        f"  note         {tmp_path}/tuned/1/model.onnx is not there yet, and serving needs it",
        "",
        "1 of 1 pass",
    ]
    write_model(tmp_path, "plan", 'backend: "dali"', {"model.dali": ""})
    ended = command()
    assert ended.returncode == 1 and "plan (dali) CANNOT be served" in ended.stdout
    assert "the backend 'dali' is not supported" in ended.stdout and ended.stdout.endswith("1 of 2 pass\n")


def test_all_that_is_unsupported_is_listed_with_its_line(run, tmp_path):
    config = 'backend: "dali"\ninstance_group { passive: true }\nmodel_repository_agents { agents { name: "a" } }'
    status, models = run(write_model(tmp_path, "m", config, {}))
    remarks = [(remark["field"], remark["line"]) for remark in models["m"]["unsupported"]]
    assert (status, remarks) == (
        1,
        [("backend", 1), ("instance_group[0].passive", 2), ("model_repository_agents.agents[0]", 3)],
    )


@pytest.mark.parametrize(
    ("config", "files", "versions", "error"),
    [
        (ONNX, {}, (), None),
        (ONNX + "version_policy { specific { versions: 3 } }", {}, (), None),
        (X_TO_Y, {".gitkeep": ""}, (1,), None),
        (None, {"model.onnx": "version https://git-lfs"}, (1,), None),
        (ONNX, {"model.onnx": "<html>"}, (1,), "ONNX Runtime cannot load"),
        (ONNX, {"net.onnx": ""}, (1,), "default_model_filename can name one of ['net.onnx']"),
        (X_TO_Y, PYTHON, (1,), None),
        (X_TO_Y, {"weights.bin": ""}, (1,), "has none of model.savedmodel, model.plan, model.onnx"),
        ('backend: "python"', {}, (1,), "1/model.py is missing"),
        ('platform: "tensorflow_graphdef"', {}, (), "tensorflow_graphdef is not supported; convert"),
        (ONNX + 'output { name: "z" label_filename: "l.txt" }', {}, (), "l.txt does not exist"),
        ('name: "other"', PYTHON, (1,), "config.pbtxt:1: name: is 'other'"),
        ("\nmax_batch_sise: 1", PYTHON, (1,), "config.pbtxt:2: max_batch_sise"),
    ],
)
def test_weights_may_be_missing_and_nothing_else(run, tmp_path, config, files, versions, error):
    folder = write_model(tmp_path, "m", config, files, versions)
    status, models = run(tmp_path)
    assert (status, models) == run(folder)
    assert (status, models["m"]["passes"]) == ((1, False) if error else (0, True))
    assert error is None or error in models["m"]["error"]


@pytest.mark.parametrize(
    ("config", "start", "error", "note"),
    [
        (X_TO_Y, "import subprocess; subprocess.Popen(['sleep', '600']); print('chatter')", None, None),
        ('output { name: "y" data_type: TYPE_FP32 dims: [ 1 ] }', "pass", None, None),
        ("", "pass", "the model has no input", None),
        (X_TO_Y, "if", "model.py:4: SyntaxError", None),
        (X_TO_Y, "use_cuda", "NameError: name 'use_cuda' is not defined", None),
        (X_TO_Y, "args['colour']", "KeyError: 'colour'", None),
        (X_TO_Y, "import os; os.environ['NO_SUCH_VARIABLE']", None, "NO_SUCH_VARIABLE"),
        (X_TO_Y, "import no_such_package", None, "no_such_package"),
        (X_TO_Y, "open('weights.bin')", None, "weights.bin"),
        (X_TO_Y, "import triton_python_backend_utils as pb; pb.is_model_ready('other')", None, "it calls the fleet"),
    ],
)
def test_a_python_model_is_started_and_fails_only_for_its_own_faults(run, tmp_path, config, start, error, note):
    source = f"{MODEL}    def initialize(self, args):\n        {start}"
    status, models = run(folder := write_model(tmp_path, "m", config, {"model.py": source}))
    assert status == bool(error) and (error is None or error in models["m"]["error"])
    assert [note in said for said in models["m"]["notes"]] == ([True] if note else [])
    assert not list(folder.rglob("*.pyc")) and run(folder, "--no-load")[0] == 0


def test_a_backend_in_python_passes_only_with_its_directory(run, tmp_path):
    write_model(tmp_path, "backends", None, PYTHON, versions=["mine"])
    folder = write_model(tmp_path, "m", 'backend: "mine" runtime: "model.py"' + X_TO_Y, {})
    assert "--backend-directory" in run(folder)[1]["m"]["error"]
    status, models = run(folder, f"--backend-directory={tmp_path}/backends")
    assert status == 0 and set(models["m"]["honoured"]) >= {"backend", "runtime"}


def test_the_rate_limiters_refusals_are_named(run, tmp_path):
    group = 'instance_group { rate_limiter { resources { name: "R" count: 2 global: %s } } }'
    write_model(tmp_path, "a", ONNX + group % "true", {})
    write_model(tmp_path, "b", ONNX + group % "false", {})
    assert run(tmp_path)[0] == 0
    assert "both global and device-specific" in run(tmp_path, "--rate-limit=execution_count")[1]["b"]["error"]
    limited = run(tmp_path / "a", "--rate-limit=execution_count", "--rate-limit-resource=R:1")
    assert "is limited to 1" in limited[1]["a"]["error"]


def test_a_model_may_have_a_number_for_a_name_and_stray_folders_are_passed_over(run, tmp_path):
    write_model(tmp_path, "7", None, PYTHON)
    for stray in (".git", "__MACOSX"):
        (tmp_path / stray).mkdir()
    assert list(run(tmp_path)[1]) == list(run(tmp_path / "7")[1]) == ["7"]


def test_an_ensemble_is_checked_against_its_steps_wherever_they_are(run, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    here.mkdir()
    for name, step in {"good": "near", "outer": "good", "split": "far", "slow": "plan", "odd": "ints"}.items():
        write_model(here, name, ensemble_of(step), {}, versions=())
    for name, config in {"near": ONNX, "plan": 'backend: "dali"', "ints": ONNX.replace("FP32", "INT8")}.items():
        write_model(here, name, config, {}, versions=())
    write_model(there, "far", X_TO_Y, PYTHON)
    errors = {name: model["error"] for name, model in run(here)[1].items() if model["error"]}
    assert errors.keys() == {"split", "slow", "odd", "plan"}
    assert "there is no model 'far'" in errors["split"] and "'dali' is not supported" in errors["slow"]
    assert "inconsistent data type" in errors["odd"]
    assert run(here, there)[1]["split"]["passes"]
    status, models = run(here / "outer")
    assert (status, list(models)) == (0, ["outer"])
    write_model(here, "near", ONNX, {"model.onnx": "<html>"})
    assert "ONNX Runtime cannot load" in run(here / "outer")[1]["outer"]["error"]


def test_a_single_file_needs_no_folder_and_its_steps_are_not_checked(run, tmp_path):
    (file := tmp_path / "draft.pbtxt").write_text('name: "pipe" ' + ensemble_of("absent"), "utf-16")
    status, models = run(file)
    assert status == 0 and "steps were not checked" in models["pipe"]["notes"][0]


def test_a_collection_of_configurations_is_checked_file_by_file(run, tmp_path):
    (tmp_path / "project").mkdir()
    for name in ("a", "b"):
        (tmp_path / "project" / f"{name}.pbtxt").write_text(ONNX)
    assert [(status, list(models)) for status, models in map(run, (tmp_path, tmp_path / "project"))] == [
        (0, ["a", "b"])
    ] * 2


def test_a_misnamed_version_and_a_missing_environment_are_noted(run, tmp_path):
    environment = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/env" } }'
    write_model(tmp_path, "m", X_TO_Y + environment, PYTHON, versions=(1, "02", "v3"))
    misnamed, missing = run(tmp_path)[1]["m"]["notes"]
    assert "['02', 'v3'] are passed over" in misnamed and f"{tmp_path}/m/env is not there" in missing


def test_a_model_from_the_hub_needs_no_files(run, tmp_path):
    config = 'backend: "llm" parameters { key: "model" value { string_value: "a/b" } }'
    report = run(write_model(tmp_path, "m", config, {}, versions=()))[1]["m"]
    assert (report["passes"], report["notes"], report["ignored"]) == (True, [], [])


def test_weights_given_as_a_configuration_are_refused_unread(run, tmp_path):
    (file := tmp_path / "model.onnx").write_bytes(bytes(3 << 20))
    assert "too large for a configuration" in run(file)[1]["model"]["error"]


@pytest.mark.parametrize(("name", "said"), [("absent", "does not exist"), (".", "holds no model")])
def test_a_path_with_nothing_to_check_is_a_usage_error(tmp_path, capsys, name, said):
    assert check.run(build_parser().parse_args(["check", str(tmp_path / name)])) == 2
    assert said in capsys.readouterr().err


@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="no collection of real configurations beside the checkout")
def test_a_real_configuration_fails_only_for_its_backend():
    files = sorted(REAL_CONFIGS.rglob("*.pbtxt"))
    reports = check.check(files)
    assert len(reports) == len(files) > 100
    for file, report in zip(files, reports, strict=True):
        if report.backend:
            assert report.passes == (report.backend in (*FORMATS, "ensemble")), report
        else:
            assert report.passes or "'custom' is not a known platform" in report.error, report
        for remark in (*report.ignored, *report.unsupported):
            assert remark.field.split(".")[-1] in file.read_text().split("\n")[remark.line - 1], (file, remark)
