"""A model.py that sums each sequence's x: in implicit state if its config has any, and otherwise in its own memory."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.folder, self.sums = Path(args["model_repository"]), {}

    def note(self, filename, value):
        with (self.folder / filename).open("a") as file:
            file.write(json.dumps(value, default=bytes.decode) + "\n")

    def execute(self, requests):
        given = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        self.note("batches", [{name: array.flat[:1].tolist()[0] for name, array in arrays.items()} for arrays in given])
        return [self.answer(request, arrays) for request, arrays in zip(requests, given, strict=True)]

    def answer(self, request, arrays):
        orders = json.loads(request.parameters() or "{}")
        while "gate" in orders and not (self.folder / orders["gate"]).exists() and not request.is_cancelled():
            time.sleep(0.002)
        if "die" in orders or arrays["x"].flat[0] == -signal.SIGKILL:
            os.kill(os.getpid(), signal.SIGKILL)
        if "raise" in orders:
            raise ValueError(orders["raise"])
        x = arrays["x"].sum(axis=-1, keepdims=True, dtype=np.int32)
        if "sum_in" in arrays:
            total = arrays["sum_in"] + x
            outputs = [pb_utils.Tensor("sum_out", total)]
            if "remember" in orders:
                self.sums[request.correlation_id()] = total
        else:
            key = request.correlation_id()
            is_start = request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
            total = self.sums[key] = x if is_start or not key else self.sums[key] + x
            outputs = []
        pid = np.full_like(total, os.getpid())
        return pb_utils.InferenceResponse([pb_utils.Tensor("sum", total), pb_utils.Tensor("pid", pid), *outputs])

    def sequence_ended(self, sequence_id, reason):
        self.sums.pop(sequence_id, None)
        self.note("ended", [sequence_id, reason])
