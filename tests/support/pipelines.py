"""Models that stream, and ensembles."""

from pathlib import Path

import msgpack
import numpy as np

from support.models import X_TO_Y, write_model
from support.waiting import PATIENCE

DECOUPLED = "model_transaction_policy { decoupled: true }\n"
X = {"x": np.ones(1, np.float32)}


class Streamer:
    """The model in streamer.py, and a test's hold on it."""

    def __init__(self, repository, name="streamer", config=""):
        source = Path(__file__).parent.joinpath("model_code/streamer.py").read_text()
        self.folder = write_model(repository, name, X_TO_Y + DECOUPLED + config, {"model.py": source})

    def notes(self, request_id):
        file = self.folder / f"note-{request_id}"
        return file.read_text().split("\n")[:-1] if file.exists() else []

    def open(self, gate):
        (self.folder / gate).touch()


def stream_body(request_id="", **parameters):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1.0]}
    return {"id": request_id, "inputs": [tensor], "parameters": parameters}


async def read(sent, acknowledge=True):
    """As docs/reference/nats.md tells a plain producer to."""
    message = await sent.subscription.next_msg(PATIENCE)
    if message.reply and acknowledge:
        await message.respond(b"")
    return msgpack.unpackb(message.data)


async def read_all(sent, acknowledge=True):
    bodies = [await read(sent, acknowledge)]
    while "chunk" in bodies[-1] and not bodies[-1].get("final"):
        bodies.append(await read(sent, acknowledge))
    return bodies


async def numbers_in(stream):
    return [int(result["y"].flat[0]) async for result in stream]


def ensemble_config(steps, inputs=("x",), outputs=("y",), max_batch_size=0, extra=""):
    """A step is a model's name, its input_map and its output_map. Every tensor is a vector of FP32."""
    lines = ['platform: "ensemble"', f"max_batch_size: {max_batch_size}", extra]
    for side, names in (("input", inputs), ("output", outputs)):
        lines += [f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: [ -1 ] }}' for name in names]
    lines.append("ensemble_scheduling {")
    for model, *maps in steps:
        name, _, version = model.partition("@")
        pairs = [
            f'{side}_map {{ key: "{own}" value: "{theirs}" }}'
            for side, mapping in zip(("input", "output"), maps, strict=True)
            for own, theirs in mapping.items()
        ]
        lines.append(f'step {{ model_name: "{name}" model_version: {version or -1} {" ".join(pairs)} }}')
    return "\n".join([*lines, "}"])


def ensemble(repository, name, steps, **options):
    """With no version folder, as Git leaves one."""
    return write_model(repository, name, ensemble_config(steps, **options), {}, versions=())


def chain(*models):
    """Steps that each take the one before's y as their x."""
    names = ["x", *(f"t{number}" for number in range(1, len(models))), "y"]
    return [(model, {"x": names[number]}, {"y": names[number + 1]}) for number, model in enumerate(models)]
