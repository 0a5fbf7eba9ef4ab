import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        time.sleep(0.005 + 0.002 * sum(map(len, inputs)))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]) for x in inputs]
