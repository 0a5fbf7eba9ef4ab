"""TensorRT itself. Its calls fail by returning None or False, and say why only to a logger."""

import ctypes
import importlib
import re
from collections import deque
from typing import Any

from ....runtime.logs import log
from ....schemas.errors import LoadError, missing_extra

try:
    # By name, or a type checker takes the module beside this one for it.
    trt: Any = importlib.import_module("tensorrt")
except ModuleNotFoundError:
    raise missing_extra("tensorrt", "tensorrt") from None
except (ImportError, OSError) as error:
    raise LoadError(f"tensorrt is installed, but cannot be imported: {error}") from None

if not hasattr(trt, "ExecutionContextAllocationStrategy"):
    raise missing_extra(f"a newer tensorrt than {trt.__version__}", "tensorrt")


class _Logger(trt.ILogger):
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors = deque[str](maxlen=8)

    def log(self, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
            self.errors.append(message.strip())
        elif severity == trt.ILogger.Severity.WARNING:
            log.warning("TensorRT warns", warning=message)


# TensorRT keeps the first logger that it is given, for the whole process.
LOGGER = _Logger()
trt.init_libnvinfer_plugins(LOGGER, "")


def take_errors() -> str:
    """What TensorRT has logged since the last call."""
    text = " | ".join(dict.fromkeys(LOGGER.errors))
    LOGGER.errors.clear()
    return text


def failure(what: str, kind: type[Exception] = RuntimeError) -> Exception:
    errors = take_errors() or "it gave no reason"
    is_out_of_memory = re.search(r"out ?of ?memory|ErrorMemoryAllocation", errors, re.IGNORECASE)
    return (MemoryError if is_out_of_memory else kind)(f"TensorRT {trt.__version__} cannot {what}: {errors}")


def start(kind: Any) -> Any:
    """Creates a Runtime or a Builder."""
    take_errors()
    try:
        made = kind(LOGGER)
    except TypeError:
        raise failure("start", LoadError) from None
    if any("CUDA initialization failure" in error for error in LOGGER.errors):
        # The bindings may then return an object around a null pointer. To use it or to free it ends the process.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
        raise failure("start; the NVIDIA driver may be too old for it", LoadError)
    return made
