"""Common mistakes in a repository are named."""

import pytest

from support.callers import body_of
from support.models import X_TO_Y, python_model, write_model

SLOPPY = """
    import sys

    class TritonPythonModel:
        def execute(self, requests):
            x = requests[0].inputs()[0].as_numpy()
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])] if x.any() else sys.exit(3)
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    python_model(repository, "sloppy", X_TO_Y + "max_batch_size: 1", SLOPPY)
    python_model(repository, "exits", X_TO_Y, "import sys; sys.exit(3)")
    (python_model(repository, "notepad", None, "") / "config.pbtxt.txt").write_text(X_TO_Y)
    write_model(repository, "pointer", None, {"model.onnx": "version https://git-lfs.github.com/spec/v1\n"})
    write_model(repository, "misnamed", 'backend: "onnxruntime"', {"resnet.onnx": ""})
    shared_cluster.process = shared_cluster.up()
    return shared_cluster


@pytest.mark.parametrize(
    ("model", "value", "cause"),
    [
        ("sloppy", 1, "it has ['Y'], and the model's outputs are ['y']"),
        ("sloppy", 0, "message: SystemExit: 3"),
        ("exits", 1, "model.py:4: SystemExit: 3"),
        ("notepad", 1, "config.pbtxt.txt must be named config.pbtxt"),
        ("pointer", 1, "is a Git LFS pointer"),
        ("misnamed", 1, "default_model_filename can name one of ['resnet.onnx']"),
    ],
)
def test_a_caller_is_told_the_mistake_and_the_log_stays_json(fleet, model, value, cause):
    assert cause in fleet.infer(model, body_of(value)).json["error"]
    assert "\nTraceback" not in fleet.process.log
