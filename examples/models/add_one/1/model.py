import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        """Gets a batch of requests, and returns one response for each, in order."""
        responses = []
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", x + 1)]))
        return responses
