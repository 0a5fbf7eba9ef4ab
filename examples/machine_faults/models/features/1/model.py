import numpy as np
import triton_python_backend_utils as pb_utils

# Around the shaft's speed, around twice that, and where a bearing rings. In a second's spectrum, a bin is 1 Hz.
BANDS = [(20, 35), (42, 65), (250, 400)]


def features_of(vibration):
    """From [N, 1024] to [N, 5]. build.py trains on this same function."""
    centred = vibration - vibration.mean(axis=1, keepdims=True, dtype=np.float64)
    power = np.abs(np.fft.rfft(centred, norm="forward")) ** 2
    variance = centred.var(axis=1)
    # For a flat signal this is NaN, which trees take as a missing value.
    with np.errstate(invalid="ignore"):
        kurtosis = np.square(centred**2).mean(axis=1) / variance**2
    return np.float32([variance, kurtosis, *(power[:, low:high].sum(axis=1) for low, high in BANDS)]).T


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(pb_utils.get_input_tensor_by_name(request, "vibration").as_numpy()) for request in requests]

    def answer(self, vibration):
        if not np.isfinite(vibration).all():
            refusal = pb_utils.TritonError("'vibration' holds NaN or an infinity", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=refusal)
        return pb_utils.InferenceResponse([pb_utils.Tensor("features", features_of(vibration))])
