"""The models and callers of many_models.py. Each model adds its own number, so an answer from the wrong one shows."""

import asyncio
import contextlib
import itertools
import shutil
import time
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import onnx
import servers
from onnx import helper, numpy_helper

WIDTH = 16
# Each kind's hidden layers, and the rows that it makes of an input.
KINDS = {"tiny": ([], 1), "16mb": ([2000, 2000], 1), "busy": ([1024] * 5, 128)}
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, WIDTH], "data": [1.0] * WIDTH}]}
TENSORS = "".join(
    f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: [ 1, {WIDTH} ] }}\n'
    for side, name in (("input", "x"), ("output", "y"))
)
# The Triton that pip installs has only its Python backend.
IN_TRITON = """
import onnxruntime, triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(args["model_repository"] + "/1/model.onnx", options)

    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", *self.session.run(None, {"x": x}))]) for x in inputs]
"""


def onnx_model(kind, number):
    """Its layers average, so for an input of ones it answers 1 + number."""
    hidden, rows = KINDS[kind]
    weights = {"rows": np.int64([rows, 1]), "number": np.float32([number])}
    nodes = [helper.make_node("Tile", ["x", "rows"], ["h0"])]
    for layer, shape in enumerate(itertools.pairwise([WIDTH, *hidden, WIDTH])):
        weights[f"w{layer}"] = np.full(shape, 1 / shape[0], np.float32)
        nodes.append(helper.make_node("MatMul", [f"h{layer}", f"w{layer}"], [f"h{layer + 1}"]))
    nodes.append(helper.make_node("ReduceMean", nodes[-1].output, ["mean"], axes=[0]))
    nodes.append(helper.make_node("Add", ["mean", "number"], ["y"]))
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, WIDTH])] for name in "xy")
    graph = helper.make_graph(nodes, kind, x, y, [numpy_helper.from_array(w, name) for name, w in weights.items()])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def repository(kind, count, variant="plain"):
    """Models m0, m1 ..., which are kept in the user's cache. The variants link to the plain one's files."""
    folder = servers.CACHE / "many-models" / f"{kind}-{count}-{variant}"
    if not folder.exists():
        shutil.rmtree(scratch := folder.with_suffix(".part"), ignore_errors=True)
        for number in range(count):
            (version := scratch / f"m{number}" / "1").mkdir(parents=True)
            if variant == "plain":
                onnx.save(onnx_model(kind, number), version / "model.onnx")
            else:
                (version / "model.onnx").hardlink_to(Path(repository(kind, count), f"m{number}/1/model.onnx"))
            config = f'backend: "{"python" if variant == "triton" else "onnxruntime"}"\n{TENSORS}'
            config += "instance_group { kind: KIND_CPU }\n"
            if variant == "one-thread":
                config += 'parameters { key: "intra_op_thread_count" value { string_value: "1" } }\n'
            elif variant == "triton":
                (version / "model.py").write_text(IN_TRITON)
            (version.parent / "config.pbtxt").write_text(config)
        scratch.rename(folder)
    return folder


async def call(session, number):
    """Returns the seconds that it took. A failure or a wrong answer ends the benchmark."""
    started = time.monotonic()
    async with session.post(f"/v2/models/m{number}/infer", json=BODY) as response:
        answer = await response.json()
    assert response.status == 200 and abs(answer["outputs"][0]["data"][0] - 1 - number) < 0.01, (number, answer)
    return time.monotonic() - started


async def closed_loop(ask, numbers, callers, seconds=float("inf")):
    """The latencies of callers who each ask for the next of `numbers` when they have their answer."""
    numbers, latencies, until = iter(numbers), [], time.monotonic() + seconds

    async def caller():
        for number in numbers:
            started = time.monotonic()
            await ask(number)
            latencies.append(time.monotonic() - started)
            if time.monotonic() > until:
                break

    await asyncio.gather(*(caller() for _ in range(callers)))
    return latencies


class LruLoader:
    """What a user of Triton's explicit mode writes: it loads on demand, and unloads the least recently used."""

    def __init__(self, session, capacity):
        self._session, self.capacity = session, capacity
        self._loads, self._unloads, self._users = OrderedDict(), {}, Counter()
        self._changed = asyncio.Condition()

    async def manage(self, verb, number):
        async with self._session.post(f"/v2/repository/models/m{number}/{verb}") as response:
            assert response.status == 200, await response.text()

    async def _unload(self, number):
        await self.manage("unload", number)
        # Triton answers before the model's memory is free.
        while await self._state_of(number) == "UNLOADING":
            await asyncio.sleep(0.05)

    async def _state_of(self, number):
        async with self._session.post("/v2/repository/index") as response:
            return next(entry.get("state") for entry in await response.json() if entry["name"] == f"m{number}")

    async def _load(self, number, after):
        await asyncio.gather(*after)
        await self.manage("load", number)

    def _admit(self, number):
        if number not in self._loads:
            after = [self._unloads.pop(number)] if number in self._unloads else []
            if len(self._loads) >= self.capacity:
                if (unused := next((other for other in self._loads if not self._users[other]), None)) is None:
                    self._unloads.update((number, unload) for unload in after)
                    return False
                del self._loads[unused]
                self._unloads[unused] = asyncio.ensure_future(self._unload(unused))
                after.append(self._unloads[unused])
            self._loads[number] = asyncio.ensure_future(self._load(number, after))
        self._loads.move_to_end(number)
        self._users[number] += 1
        return True

    @contextlib.asynccontextmanager
    async def _loaded(self, number):
        async with self._changed:
            await self._changed.wait_for(lambda: self._admit(number))
        await self._loads[number]
        yield
        async with self._changed:
            self._users[number] -= 1
            self._changed.notify_all()

    async def call(self, number):
        async with self._loaded(number):
            await call(self._session, number)
