"""Serves a function by wrapping it as a Python model, so that it is batched, streamed and cancelled as those are."""

import inspect
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import msgspec
import numpy as np

from ....schemas.config.model_config import Config, blank_batching, drop_inference_limits, fill_batching_defaults
from ....schemas.config.predict import OUTPUT, describe_calls
from ....schemas.errors import LoadError
from ..base import Context
from ..pb_utils import TRITONSERVER_RESPONSE_COMPLETE_FINAL as FINAL
from ..pb_utils import InferenceRequest, InferenceResponse, Tensor, TritonError
from ..python.backend import PythonBackend
from ..python.loading import import_file
from .signature import FunctionSignature, encode


class _Calls:
    """Calls a function once for each batch. One that does not ask for batches gets batches of one row."""

    def __init__(self, function: Callable[..., Any], signature: FunctionSignature, *, takes_batches: bool) -> None:
        self._function, self._signature, self._takes_batches = function, signature, takes_batches

    def execute(self, requests: list[InferenceRequest]) -> Any:
        try:
            rows = [self._decode(request) for request in requests]
            return self._respond(rows, self._call([row for own in rows for row in own]))
        except ValueError as error:
            return _refuse(requests, error)

    def _decode(self, request: InferenceRequest) -> list[Any]:
        try:
            rows = [self._signature.decode(text) for text in request.inputs()[0].as_numpy().flat]
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        if not rows:
            raise ValueError("the request has no rows")
        return rows

    def _call(self, rows: list[Any]) -> Any:
        return self._function(rows) if self._takes_batches else self._function(**msgspec.structs.asdict(rows[0]))

    def _respond(self, rows: list[list[Any]], returned: Any) -> list[InferenceResponse]:
        results, count = list(returned) if self._takes_batches else [returned], sum(map(len, rows))
        if len(results) != count:
            raise TypeError(f"it returned {len(results)} results for a batch of {count}")
        remaining = iter(results)
        return [_response([next(remaining) for _ in own]) for own in rows]


class _AsyncCalls(_Calls):
    async def execute(self, requests: list[InferenceRequest]) -> Any:
        try:
            rows = [self._decode(request) for request in requests]
            return self._respond(rows, await self._call([row for own in rows for row in own]))
        except ValueError as error:
            return _refuse(requests, error)


class _Stream(_Calls):
    def execute(self, requests: list[InferenceRequest]) -> None:
        sender = requests[0].get_response_sender()
        try:
            for result in self._call(self._decode(requests[0])):
                sender.send(_response([result]))
                if sender.is_cancelled():
                    break
            sender.send(flags=FINAL)
        except ValueError as error:
            sender.send(_refuse(requests, error)[0], FINAL)


class _AsyncStream(_Calls):
    async def execute(self, requests: list[InferenceRequest]) -> None:
        sender = requests[0].get_response_sender()
        try:
            async for result in self._call(self._decode(requests[0])):
                sender.send(_response([result]))
                if sender.is_cancelled():
                    break
            sender.send(flags=FINAL)
        except ValueError as error:
            sender.send(_refuse(requests, error)[0], FINAL)


def _response(results: list[Any]) -> InferenceResponse:
    return InferenceResponse([Tensor(OUTPUT, np.array([[encode(result)] for result in results], object))])


def _refuse(requests: list[InferenceRequest], error: ValueError) -> list[InferenceResponse]:
    """Answers a lone request with 400. A batch fails, and is run again in parts."""
    if len(requests) > 1:
        raise error
    return [InferenceResponse(error=TritonError(str(error), TritonError.INVALID_ARG))]


class FunctionBackend(PythonBackend):
    def _load(self, config: Config, context: Context) -> Any:
        name = config["name"]
        target = _find(config, context)
        size = getattr(target := target() if inspect.isclass(target) else target, "max_batch_size", None)
        if not callable(target):
            raise LoadError(f"{name} must be a function, or a class with a __call__ method")
        if size is not None and (type(size) is not int or size < 1):
            raise LoadError(f"the max_batch_size of {name} must be a whole number above 0, not {size!r}")
        function = target if inspect.isroutine(inspect.unwrap(target)) else target.__call__
        kind = _kind_of(function)
        streams, takes_batches = kind in (_Stream, _AsyncStream), size is not None
        if streams and takes_batches:
            raise LoadError(f"{name} is a generator, so it cannot have max_batch_size")
        signature = FunctionSignature(name, function, takes_batches=takes_batches, streams=streams)
        drop_inference_limits(config)
        describe_calls(config, signature.schemas)
        config["max_batch_size"], config["model_transaction_policy"] = size or 1, {"decoupled": streams}
        if takes_batches:
            config.setdefault("dynamic_batching", blank_batching())
            fill_batching_defaults(config)
        return kind(function, signature, takes_batches=takes_batches)


def _find(config: Config, context: Context) -> Any:
    """Imports the model's file, and returns what has the model's name there."""
    # --model gives the file's own folder, and a repository the one above its version's.
    path = context.folder / config["default_model_filename"]
    path = path if path.is_file() else context.model_file(config)
    # Its neighbours may import it by its own name, unless a library has that.
    stem = path.stem.replace(".", "_")
    module = import_file(path, f"inferfleet_{stem}" if find_spec(stem) else stem, [path.parent])
    if not hasattr(module, config["name"]):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise LoadError(f"{path} has no {config['name']!r}; it defines {own}")
    return getattr(module, config["name"])


def _kind_of(function: Callable[..., Any]) -> type[_Calls]:
    """How to call a function. A decorator may hide that what it wraps is a generator or a coroutine."""
    for one in (function, inspect.unwrap(function)):
        if inspect.isasyncgenfunction(one):
            return _AsyncStream
        if inspect.isgeneratorfunction(one):
            return _Stream
        if inspect.iscoroutinefunction(one):
            return _AsyncCalls
    return _Calls


BACKEND = FunctionBackend
