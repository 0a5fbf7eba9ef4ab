import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            x, before = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("x", "sum"))
            total = x + before
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor(name, total) for name in ("y", "sum_next")]))
        return responses
