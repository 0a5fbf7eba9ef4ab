"""A decoupled model.py that counts from 0, and does whatever else a request's parameters say."""

import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        self.folder = Path(args["model_repository"])

    def execute(self, requests):
        for request in requests:
            orders = json.loads(request.parameters())
            self.note(request.request_id(), "started")
            if orders.get("thread"):
                threading.Thread(target=self.count, args=(request, orders), daemon=True).start()
            else:
                self.count(request, orders)

    def note(self, request_id, what):
        with (self.folder / f"note-{request_id}").open("a") as file:
            file.write(f"{what}\n")

    def count(self, request, orders):
        sender, total = request.get_response_sender(), orders.get("count", 3)
        # One array for every response, as a careful model would keep it.
        y = np.zeros(orders.get("width", 1), np.float32)
        for number in range(total):
            while number == orders.get("gate_at") and not (self.folder / orders["gate"]).exists():
                if sender.is_cancelled():
                    break
                time.sleep(0.002)
            if sender.is_cancelled():
                self.note(request.request_id(), "cancelled")
                return sender.send(flags=FINAL)
            if number == orders.get("raise_at"):
                raise ValueError("out of words")
            if number == orders.get("forget_at"):
                return None
            y[:] = number
            is_last = number == total - 1 and orders.get("flag_the_last")
            error = pb_utils.TritonError("a bad one") if number == orders.get("error_at") else None
            response = pb_utils.InferenceResponse([pb_utils.Tensor("y", y)], error, {"pid": os.getpid()})
            sender.send(response, FINAL if is_last else 0)
            if orders.get("notes"):
                self.note(request.request_id(), number)
        if orders.get("die"):
            # What has been sent leaves on another thread.
            time.sleep(0.2)
            os._exit(1)
        if not orders.get("flag_the_last"):
            sender.send(flags=FINAL)
