import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        # A request says how many seconds it takes.
        seconds = [request.inputs()[0].as_numpy() for request in requests]
        time.sleep(sum(float(own[0]) for own in seconds))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", own)]) for own in seconds]
