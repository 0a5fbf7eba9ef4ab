"""A pretend NVIDIA driver, and what tests of placement ask of a fleet."""

import json
import os
import subprocess
from pathlib import Path

from support.callers import body_of
from support.models import X_TO_Y, python_model

WHOLE_GPU = "GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"
MIG_SLICE = "MIG-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb"

_SOURCE = """
import os, pathlib

class TritonPythonModel:
    def initialize(self, args):
        device = int(args["model_instance_device_id"])
        self.place = {"on": f"{args['model_instance_kind']}{device}", "worker": os.getppid()}
        INSPECT
        pathlib.Path(args["model_repository"], f"placed-{os.getpid()}").write_text(json.dumps(self.place))

    def execute(self, requests):
        outputs = [pb_utils.Tensor("y", np.zeros((1, 1), np.float32))]
        return [pb_utils.InferenceResponse(outputs, parameters=self.place) for _ in requests]
"""


def pretend_driver(folder):
    """The environment of a process that has the GPUs of pretend_gpus.c."""
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("pretend_gpus.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library)
    paths = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": ":".join(paths), "CUDA_VISIBLE_DEVICES": "0,1"}


def telling_model(repository, name, group, inspect="pass"):
    """Says where it runs. `inspect` is one line that may add to `self.place`."""
    config = f"{X_TO_Y} max_batch_size: 1 instance_group {{ {group} }}"
    return python_model(repository, name, config, _SOURCE.replace("INSPECT", inspect))


def places(fleet, model):
    """Of every instance that has started."""
    return [json.loads(file.read_text()) for file in (fleet.repository / model).glob("placed-*")]


def place_of_answer(fleet, model):
    return fleet.infer(model, body_of()).json["parameters"]


def gpu_metrics(fleet):
    """By UUID, then by name."""
    found = {}
    for sample in fleet.samples():
        if uuid := sample.labels.get("gpu_uuid"):
            assert sample.name not in found.setdefault(uuid, {}), "a series is there twice"
            found[uuid][sample.name] = sample.value
    return found
