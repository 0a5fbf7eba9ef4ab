"""A model that returns its input, and has whatever ails it written in its parameters."""

import ctypes
import gc
import json
import threading
import time

import triton_python_backend_utils as pb_utils


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(1000))


def time_to_collect():
    began = time.thread_time()
    gc.collect()
    return time.thread_time() - began


def hold_the_interpreter():
    """As an extension does that forgets to release it."""
    while True:
        time.sleep(0.7)
        ctypes.PyDLL(None).usleep(400_000)


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.has = {name: json.loads(value["string_value"]) for name, value in parameters.items()}
        self.kept, self.batches, self.round = [], 0, 0
        time.sleep(self.has.get("loading", 0))
        if self.has.get("blocking_thread"):
            threading.Thread(target=hold_the_interpreter, daemon=True).start()
        if "collection" in self.has:
            # Made within a request, it would also be one very slow batch.
            self.litter()

    def litter(self):
        while time_to_collect() < self.has["collection"]:
            self.kept += [[] for _ in range(len(self.kept) or 200_000)]

    def execute(self, requests):
        has, inputs = self.has, [pb_utils.get_input_tensor_by_name(request, "x") for request in requests]
        seconds = has.get("sleep", 0) + has.get("each_request", 0) * len(requests)
        seconds += has.get("each_element", 0) * sum(x.as_numpy().size for x in inputs)
        seconds += 0 if self.batches else has.get("first_batch", 0)
        last_round, self.round = self.round, time.monotonic() // 2
        is_due = 0 < last_round < self.round
        time.sleep(seconds + has.get("every_two_seconds", 0) * is_due)
        compute(has.get("compute", 0))
        self.batches += 1
        if "leak" in has:
            self.kept.append(b"x" * has["leak"])
        if "collection" in has and is_due:
            # The instance has frozen what there was after loading.
            gc.unfreeze()
            self.litter()
        for x in inputs if "calls" in has else ():
            pb_utils.InferenceRequest(model_name=has["calls"], inputs=[x], requested_output_names=["y"]).exec()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x.as_numpy())]) for x in inputs]
