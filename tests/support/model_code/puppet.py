"""A model.py that returns x + 1, notes each batch in a file, and does whatever else a request's parameters say."""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.folder, self.version = Path(args["model_repository"]), int(args["model_version"])
        self.args = args
        while (self.folder / "hold-loading").exists():
            time.sleep(0.005)

    def execute(self, requests):
        with (self.folder / "batches").open("a") as file:
            file.write(json.dumps([request.request_id() for request in requests]) + "\n")
        return [self.answer(request, len(requests)) for request in requests]

    def answer(self, request, requests):
        orders = json.loads(request.parameters())
        while "gate" in orders and not (self.folder / orders["gate"]).exists():
            if request.is_cancelled():
                (self.folder / "saw-cancel").touch()
                break
            time.sleep(0.002)
        time.sleep(orders.get("sleep", 0))
        if "hold_interpreter" in orders:
            # PyDLL keeps the interpreter's lock for the whole call.
            ctypes.PyDLL(None).sleep(orders["hold_interpreter"])
        if "die" in orders:
            os.kill(os.getpid(), signal.SIGKILL)
        if "raise" in orders:
            raise ValueError(orders["raise"])
        if "refuse" in orders:
            error = pb_utils.TritonError(orders["refuse"], pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        seen = {"pid": os.getpid(), "requests": requests, "saw_id": request.request_id(), **orders}
        seen["threads"] = os.environ["OMP_NUM_THREADS"]
        outputs = [pb_utils.Tensor("y", x + self.version), pb_utils.Tensor("negated", -x)]
        return pb_utils.InferenceResponse(outputs, parameters=seen)

    def finalize(self):
        (self.folder / "finalized").touch()
