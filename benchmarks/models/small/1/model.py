import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        rows = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        y = np.concatenate(rows) + 1
        responses, start = [], 0
        for x in rows:
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", y[start : start + len(x)])]))
            start += len(x)
        return responses
