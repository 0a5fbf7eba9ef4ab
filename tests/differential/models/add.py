"""The sum, times the model's version, and the difference. It refuses a negative `a`."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        if "broken" in args["model_config"]:
            raise ValueError("cannot start")
        self.version = int(args["model_version"])

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        a, b = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in "ab")
        if (a < 0).any():
            return pb_utils.InferenceResponse(
                error=pb_utils.TritonError("a is negative", pb_utils.TritonError.INVALID_ARG)
            )
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("sum", (a + b) * self.version), pb_utils.Tensor("difference", a - b)]
        )
