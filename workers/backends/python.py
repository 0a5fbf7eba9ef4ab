"""Triton's Python backend: a model.py with a TritonPythonModel class."""

import asyncio
import inspect
from typing import Any

from ...schemas.arrays import from_array
from ...schemas.config import Config
from ...schemas.errors import Code, InferenceError
from ...schemas.messages import Parameters, Request, pack
from ...schemas.sequences import server_tensors
from . import pb_utils
from .base import Backend, Context, Outcome, Result
from .python_loading import load_model

_CODES = {"INVALID_ARG": Code.INVALID_ARGUMENT, "UNSUPPORTED": Code.UNIMPLEMENTED}


class PythonBackend(Backend):
    def __init__(self, config: Config, context: Context) -> None:
        self._runner = asyncio.Runner()
        self._model = load_model(config, context)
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
