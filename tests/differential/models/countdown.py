"""An iterative sequence: one answer for each time that its request is scheduled."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.left = {}

    def execute(self, requests):
        for request in requests:
            given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
            key = given["CORRID"]
            self.left[key] = (given["n"] if given["START"] else self.left[key]) - 1
            response = pb_utils.InferenceResponse([pb_utils.Tensor("left", np.array([self.left[key]], np.int32))])
            if self.left[key]:
                request.get_response_sender().send(response)
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            else:
                request.get_response_sender().send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
