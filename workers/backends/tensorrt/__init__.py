"""TensorRT. Only `backend` and what it imports need the library."""

from ....schemas.config.model_config import Config
from ....schemas.errors import LoadError
from ..base import Backend, Context


def load(config: Config, context: Context) -> Backend:
    """Loads the TensorRT backend. Without a GPU, ONNX Runtime runs the file that an engine would be built from."""
    if context.slot.kind != "CPU":
        from .backend import TensorRtBackend

        return TensorRtBackend(config, context)
    if (path := context.model_file(config)).suffix != ".onnx":
        raise LoadError(f"{path} is a TensorRT engine, which needs a GPU")
    from ..onnx.backend import load as load_onnx

    return load_onnx(config, context)


BACKEND = load
