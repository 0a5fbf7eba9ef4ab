"""Triton's Python backend: a model.py with a TritonPythonModel class."""

import asyncio
import importlib.util
import inspect
import json
import sys
from pathlib import Path
from typing import Any

from ...schemas.arrays import from_array
from ...schemas.config import Config, fill_batching_defaults, parameter
from ...schemas.config_rules import check_complete
from ...schemas.errors import Code, ConfigError, InferenceError, LoadError, missing_extra
from ...schemas.messages import Parameters, Request, pack
from ...schemas.sequences import server_tensors
from . import pb_utils
from .base import Backend, Context, Outcome, Result

_CODES = {"INVALID_ARG": Code.INVALID_ARGUMENT, "UNSUPPORTED": Code.UNIMPLEMENTED}
_EXTRAS = {"onnxruntime": "cpu", "tensorrt": "gpu", "torch": "torch"}


class PythonBackend(Backend):
    def __init__(self, config: Config, context: Context) -> None:
        if parameter(config, "EXECUTION_ENV_PATH"):
            raise ConfigError(
                "parameters", "EXECUTION_ENV_PATH is not supported; install its packages beside inferfleet"
            )
        self._runner = asyncio.Runner()
        try:
            self._model = _start_model(config, context)
        except ModuleNotFoundError as error:
            if error.name in _EXTRAS:
                raise missing_extra(error.name, _EXTRAS[error.name]) from None
            raise
        self._outputs = {t["name"] for t in (*config["output"], *server_tensors(config, "output").values())}
        self._is_async = inspect.iscoroutinefunction(self._model.execute)

    def gather(self, requests: list[Request]) -> list[pb_utils.ReceivedRequest]:
        return [pb_utils.ReceivedRequest(request) for request in requests]

    def run(self, batch: list[pb_utils.ReceivedRequest]) -> Any:
        responses = self._model.execute(batch)
        return self._runner.run(responses) if self._is_async else responses

    def scatter(self, produced: Any, requests: list[Request]) -> list[Outcome]:
        if not isinstance(produced, list | tuple) or len(produced) != len(requests):
            got = f"{len(produced)}" if isinstance(produced, list | tuple) else type(produced).__name__
            raise TypeError(f"execute must return a list of {len(requests)} responses, one for each request, not {got}")
        return [
            _outcome(response, request, self._outputs) for response, request in zip(produced, requests, strict=True)
        ]

    def end_sequence(self, sequence_id: int | str, reason: str) -> None:
        if hasattr(self._model, "sequence_ended"):
            self._model.sequence_ended(sequence_id, reason)

    def close(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()


def _start_model(config: Config, context: Context) -> Any:
    model_class = _import_model_class(context.model_file(config), context.folder)
    if hasattr(model_class, "auto_complete_config"):
        draft = pb_utils.ModelConfig(json.dumps(config))
        config.update((model_class.auto_complete_config(draft) or draft).as_dict())
        fill_batching_defaults(config)
    check_complete(config)
    model = model_class()
    if hasattr(model, "initialize"):
        model.initialize(
            {
                "model_config": json.dumps(config),
                "model_instance_kind": context.slot.kind,
                "model_instance_name": context.slot.name,
                "model_instance_device_id": str(context.slot.device),
                "model_repository": str(context.folder),
                "model_version": str(context.version),
                "model_name": config["name"],
            }
        )
    return model


def _import_model_class(path: Path, model_folder: Path) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise LoadError(f"{path} is missing, or is not a Python file")
    sys.modules["triton_python_backend_utils"] = pb_utils
    sys.path[:0] = [str(path.parent), str(model_folder)]
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        # It has no frame in the file at fault, so its traceback would not say where.
        if not error.filename:
            raise
        raise LoadError(f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}") from None
    if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
        raise LoadError(f"{path} needs a class TritonPythonModel with an execute method")
    return module.TritonPythonModel


def _outcome(response: Any, request: Request, known: set[str]) -> Outcome:
    if not isinstance(response, pb_utils.InferenceResponse):
        return InferenceError(Code.INTERNAL, f"execute returned {type(response).__name__}, not an InferenceResponse")
    if (error := response.error()) is not None:
        name = error.code().name
        return InferenceError(_CODES.get(name) or Code[name], error.message())
    try:
        wanted = request.outputs
        outputs = [from_array(t.name(), t.as_numpy()) for t in response.output_tensors() if t.name() in wanted]
        if len(outputs) < len(wanted) and (strays := {t.name() for t in response.output_tensors()} - known):
            raise ValueError(f"it has {sorted(strays)}, and the model's outputs are {sorted(known)}")
        parameters = response._parameters
        return Result(outputs, _sendable(parameters) if parameters else None)
    except (TypeError, AttributeError, ValueError, OverflowError) as problem:
        return InferenceError(Code.INTERNAL, f"execute returned a response that cannot be sent: {problem}")


def _sendable(parameters: Any) -> Parameters:
    if not isinstance(parameters, dict):
        raise TypeError(f"parameters must be a dict, not {type(parameters).__name__}")
    for name, value in parameters.items():
        if type(name) is not str or type(value) not in (str, bool, int, float):
            raise TypeError(f"parameter {name!r} must be a str, int, float or bool, not {type(value).__name__}")
    pack(parameters)  # Raises here, for this request alone, on a huge number or half of a surrogate pair.
    return dict(parameters)


BACKEND = PythonBackend
