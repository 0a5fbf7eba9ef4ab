import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        # A full batch takes 40 ms, so the capacity is 200 requests a second.
        time.sleep(0.016 + 0.003 * len(requests))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy() + 1)]) for r in requests]
