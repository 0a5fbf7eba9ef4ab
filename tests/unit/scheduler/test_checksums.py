"""The checksum agent, at a load and in `check`."""

import hashlib
import threading

import pytest

from inferfleet.cli.check import check
from inferfleet.scheduler.repository.reading import Repositories
from support.models import X_TO_Y, write_model

RIGHT = hashlib.md5(b"weights").hexdigest()
MODEL = "class TritonPythonModel:\n    def execute(self, requests): ..."


def model_with(repository, key, value, files, backend="python"):
    agent = f'agents {{ name: "checksum" parameters {{ key: "{key}" value: "{value}" }} }}'
    return write_model(repository, "m", f'{X_TO_Y} backend: "{backend}" model_repository_agents {{ {agent} }}', files)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("MD5:1/weights", RIGHT, ""),
        ("md5:./1/weights", RIGHT.upper(), ""),
        ("MD5:1/empty", hashlib.md5().hexdigest(), ""),
        ("MD5:1/weights", "0" * 32, "config.pbtxt:4: model_repository_agents.agents[0]: Mismatched MD5 hash for"),
        ("MD5:1/absent", RIGHT, "has no file '1/absent'"),
        ("MD5:1", RIGHT, "has no file '1'"),
        ("MD5:../outside", RIGHT, "has no file '../outside'"),
        ("1/weights", RIGHT, "must be MD5:<path>"),
    ],
)
def test_a_load_and_check_agree(tmp_path, key, value, reason):
    model_with(tmp_path, key, value, {"model.py": MODEL, "weights": "weights", "empty": ""})
    (tmp_path / "outside").write_text("weights")
    error = Repositories([str(tmp_path)], None, "test", 60, follows_files=False).read_all(threading.Event())["m"].error
    assert reason in error and bool(reason) == bool(error)
    assert (check([tmp_path])[0].error or "") == error


def test_check_needs_no_weights(tmp_path):
    assert check([model_with(tmp_path, "MD5:1/model.onnx", RIGHT, {}, "onnxruntime")])[0].passes
