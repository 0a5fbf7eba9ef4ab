"""Another package's backends. `install` puts them where an instance finds them."""

import json
import os
import shutil
import time

import numpy as np

from inferfleet.workers.cuda import faults
from inferfleet.workers.plugin import Declared, JoinedBackend, complete_config


class Linear(JoinedBackend):
    """The one in docs/reference/backends.md."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.weights = np.load(context.model_file(config) / "weights.npy")
        width, height = self.weights.shape
        complete_config(config, [Declared("x", "FP32", [-1, width])], [Declared("y", "FP32", [-1, height])])

    def run(self, batch):
        return {"y": batch.inputs["x"] @ self.weights}


class Brittle(JoinedBackend):
    """Negates x, and ends its process at a negative value."""

    def __init__(self, config, context):
        super().__init__(config, context)
        complete_config(config, [Declared("x", "FP32", [-1, 1])], [Declared("y", "FP32", [-1, 1])])

    def run(self, batch):
        if (batch.inputs["x"] < 0).any():
            os._exit(3)
        return {"y": -batch.inputs["x"]}


class PretendGpu(JoinedBackend):
    """Echoes x, and notes each batch as it is launched. Its rows say what happens then."""

    overlaps = True
    # Each waits for a file that is named after it.
    GATED, KILLS, TOO_LARGE, FITS_ALONE, MOST_ROWS = range(100, 200), -1, -2, -3, 4

    def __init__(self, config, context):
        super().__init__(config, context)
        self.folder, self.error, self.on_device = context.folder, "", []
        faults._sticky_error = lambda: self.error

    def run(self, batch):
        rows = batch.inputs["x"][:, 0].astype(int).tolist()
        with (self.folder / "batches").open("a") as file:
            file.write(json.dumps(rows) + "\n")
        if len(rows) > self.MOST_ROWS or self.TOO_LARGE in rows or (self.FITS_ALONE in rows and self.on_device):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        self.on_device.append(rows)
        return rows, batch.inputs["x"]

    def wait(self, produced):
        rows, x = produced
        while any(row in self.GATED and not (self.folder / str(row)).exists() for row in rows):
            time.sleep(0.002)
        self.on_device.remove(rows)
        if self.KILLS in rows:
            self.error = "CUDA_ERROR_ILLEGAL_ADDRESS"
        if self.error:
            raise RuntimeError("an illegal memory access was encountered")
        return {"y": x}


def install(folder):
    """Returns the environment for a process that is to have the package."""
    (about := folder / "plugin_backends-1.dist-info").mkdir(parents=True)
    shutil.copy(__file__, folder)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin-backends\nVersion: 1\n")
    entries = {"linear": "Linear", "brittle": "Brittle", "pretend_gpu": "PretendGpu", "mistaken": "install"}
    lines = [f"{name} = plugin_backends:{target}" for name, target in entries.items()]
    (about / "entry_points.txt").write_text("\n".join(["[inferfleet.backends]", *lines]))
    return {"PYTHONPATH": str(folder)}
