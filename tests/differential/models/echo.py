"""Returns each input under its name with `_out`."""

import triton_python_backend_utils as pb_utils


def renamed(tensor):
    # Triton has no numpy type for BF16.
    if tensor.name() == "BF16":
        return pb_utils.Tensor.from_dlpack("BF16_out", tensor.to_dlpack())
    return pb_utils.Tensor(f"{tensor.name()}_out", tensor.as_numpy())


class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([renamed(tensor) for tensor in request.inputs()]) for request in requests]
