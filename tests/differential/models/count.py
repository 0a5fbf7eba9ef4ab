"""Streams 0, 1, ... up to `n`. The parameter `ending` chooses how the stream ends."""

import json
import threading

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            n = pb_utils.get_input_tensor_by_name(request, "n").as_numpy().item()
            ending = json.loads(request.parameters()).get("ending")
            if ending == "raise":
                raise ValueError("cannot count")
            threading.Thread(target=count, args=(request.get_response_sender(), n, ending)).start()


def count(sender, n, ending):
    for i in range(n):
        response = pb_utils.InferenceResponse([pb_utils.Tensor("i", np.full((1, 4), i, np.int32))])
        sender.send(response, flags=FINAL if ending == "with the last" and i == n - 1 else 0)
    if ending == "error":
        error = pb_utils.TritonError("lost count", pb_utils.TritonError.INVALID_ARG)
        sender.send(pb_utils.InferenceResponse(error=error), flags=FINAL)
    elif ending != "with the last":
        sender.send(flags=FINAL)
