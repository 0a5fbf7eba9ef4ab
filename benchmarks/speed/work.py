"""The requests of each kind of work, and their right answers. Every model takes `x` and gives `y`."""

import functools
import json
import os
import runpy
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np

MODELS = Path(__file__).parents[1] / "models"


@dataclass
class Work:
    # A folder of MODELS, and the names under which callers ask for it in turn.
    folder: str
    models: list[str]
    # A request's id is its place here. Loads send whole passes, so every side gets the same mix.
    inputs: list[np.ndarray]
    answers: list[np.ndarray]
    is_binary: bool = False
    # More copies of the model, which are loaded and which nobody asks for.
    bystanders: int = 0

    @property
    def loaded(self):
        """The models of the repository, apart from an ensemble itself."""
        if self.folder == "three_steps":
            return small(3).models
        return small(len(self.models) + self.bystanders).models if self.bystanders else self.models

    def body(self, number, tensor):
        return {"id": str(number), "inputs": [tensor]}

    def http_request(self, number):
        """Its body, and the headers that it needs."""
        x = self.inputs[number]
        tensor = {"name": "x", "datatype": "FP32" if x.dtype == np.float32 else "INT64", "shape": x.shape}
        tensor |= {"parameters": {"binary_data_size": x.nbytes}} if self.is_binary else {"data": x.ravel().tolist()}
        text = json.dumps(self.body(number, tensor), separators=(",", ":")).encode()
        if self.is_binary:
            return text + x.tobytes(), {"Inference-Header-Content-Length": len(text)}
        return text, {"Content-Type": "application/json"}

    def check(self, number, y):
        np.testing.assert_allclose(np.ravel(y), self.answers[int(number)].ravel(), atol=1e-4, rtol=1e-4)


class Steps(Work):
    """Each request is the next step of a sequence that sums its inputs, and `answers` are the sums so far."""

    @property
    def have_started(self):
        return self.answers[0].any()

    def body(self, number, tensor):
        marks = {"sequence_id": number + 1, "sequence_start": not self.have_started}
        return super().body(number, tensor) | {"parameters": marks}

    def check(self, number, y):
        """Takes a sequence's answers in order, so a step that was skipped or applied twice shows."""
        total = self.answers[int(number)]
        total += self.inputs[int(number)]
        assert y == total.ravel().tolist(), f"sequence {number} has the sum {y}, not {total}"


def sequences(model, count=64):
    inputs = [np.full((1, 16), 1 + number % 7, np.float32) for number in range(count)]
    # The name keeps sides with different counts from sharing a server, and so their sequences.
    return Steps(model, [f"{model}{count}"], inputs, list(map(np.zeros_like, inputs)))


def _rows():
    return [np.arange(16, dtype=np.float32).reshape(1, 16) / 4 + number for number in range(16)]


def small(copies=1, bystanders=0):
    models = [f"small{number}" for number in range(copies)]
    return Work("small", models, _rows(), [x + 1 for x in _rows()], bystanders=bystanders)


def sleeper():
    return Work("sleeper", ["sleeper"], _rows(), [x + 1 for x in _rows()])


def three_steps():
    return Work("three_steps", ["three_steps"], _rows(), [x + 3 for x in _rows()])


def images(height=224):
    dice = np.random.default_rng(0)
    inputs = [dice.random((1, 3, height, 224), np.float32) + number for number in range(2)]
    return Work("images", ["images"], inputs, [x.mean(axis=(2, 3)) for x in inputs], is_binary=True)


@functools.cache
def minilm():
    return _sentences([32] * 32)


@functools.cache
def mixed_lengths(count=128):
    return _sentences(log_normal_lengths(count))


def log_normal_lengths(count):
    """With a median of 24 and a sigma of 0.8, clipped to 4..256."""
    logs = [NormalDist(np.log(24), 0.8).inv_cdf((number + 0.5) / count) for number in range(count)]
    return np.random.default_rng(0).permutation(np.exp(logs).round().clip(4, 256).astype(int))


def _sentences(lengths):
    dice, encode = np.random.default_rng(0), encoder(threads=1)
    inputs = [dice.integers(1000, 20000, (1, length)) for length in lengths]
    return Work("minilm", ["minilm"], inputs, [encode([x])[0] for x in inputs])


def encoder(threads):
    if "MINILM_ONNX" not in os.environ:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        from huggingface_hub import hf_hub_download

        os.environ["MINILM_ONNX"] = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return runpy.run_path(str(MODELS / "minilm/1/encoder.py"))["Encoder"](threads)
