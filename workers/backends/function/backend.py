"""Serves a function by wrapping it as a Python model, so that it is batched, streamed and cancelled as those are."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from importlib.util import find_spec
from typing import Any

import msgspec
import numpy as np

from ....runtime.process import spawn
from ....schemas.config.model_config import Config, blank_batching, drop_inference_limits, fill_batching_defaults
from ....schemas.config.predict import OUTPUT, describe_calls
from ....schemas.errors import ConfigError, LoadError
from ..base import Context
from ..pb_utils import TRITONSERVER_RESPONSE_COMPLETE_FINAL as FINAL
from ..pb_utils import InferenceRequest, InferenceResponse, Tensor, TritonError
from ..python.backend import PythonBackend
from ..python.loading import import_file
from .signature import FunctionSignature, encode, is_generator, is_torch_module

_CANCEL_CHECK_SECONDS = 0.5


class _Calls:
    """Calls a function once for each batch. One that does not ask for batches gets batches of one row."""

    def __init__(self, function: Callable[..., Any], signature: FunctionSignature, *, takes_batches: bool) -> None:
        self._function, self._signature, self._takes_batches = function, signature, takes_batches

    def execute(self, requests: list[InferenceRequest]) -> Any:
        async def finish(pending: Awaitable[Any]) -> list[InferenceResponse]:
            try:
                return self._respond(rows, await pending)
            except ValueError as error:
                return _refuse(requests, error)

        try:
            rows = [self._decode(request) for request in requests]
            returned = self._call([row for own in rows for row in own])
            return finish(returned) if inspect.isawaitable(returned) else self._respond(rows, returned)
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
        results, count = _as_list(returned) if self._takes_batches else [returned], sum(map(len, rows))
        if len(results) != count:
            raise TypeError(f"it returned {len(results)} results for a batch of {count}")
        remaining = iter(results)
        return [_response([next(remaining) for _ in own]) for own in rows]


class _Stream(_Calls):
    def execute(self, requests: list[InferenceRequest]) -> Any:
        sender = requests[0].get_response_sender()

        def send(result: Any) -> bool:
            """Returns whether the caller wants more."""
            sender.send(_response([result]))
            return not sender.is_cancelled()

        async def finish(results: AsyncIterator[Any]) -> None:
            try:
                async for result in results:
                    if not send(result):
                        break
                sender.send(flags=FINAL)
            except ValueError as error:
                sender.send(_refuse(requests, error)[0], FINAL)

        try:
            returned = self._call(self._decode(requests[0]))
            if isinstance(returned, AsyncIterator):
                return _until_cancelled(finish(returned), sender.is_cancelled)
            # A decorator may have made one value of the generator's.
            all(map(send, returned if isinstance(returned, Iterator) else [returned]))
            sender.send(flags=FINAL)
        except ValueError as error:
            sender.send(_refuse(requests, error)[0], FINAL)


async def _until_cancelled(work: Coroutine[Any, Any, None], is_cancelled: Callable[[], bool]) -> None:
    """Runs a stream, and interrupts it if its caller leaves while it waits for something else."""
    task = spawn(work, is_vital=False)
    while not (await asyncio.wait([task], timeout=_CANCEL_CHECK_SECONDS))[0]:
        if is_cancelled() and not task.cancelling():
            task.cancel()
    if not (task.cancelled() and is_cancelled()):
        task.result()


def _as_list(returned: Any) -> list[Any]:
    """A batch's results. A dict, a string or a table can be iterated too, but not by its rows."""
    results = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(results, list | tuple | Iterator):
        raise TypeError(f"it must return a list with a result for each item, not a {type(returned).__name__}")
    return list(results)


def _response(results: list[Any]) -> InferenceResponse:
    return InferenceResponse([Tensor(OUTPUT, np.array([[encode(result)] for result in results], object))])


def _refuse(requests: list[InferenceRequest], error: ValueError) -> list[InferenceResponse]:
    """Answers a lone request with 400. A batch fails, and is run again in parts."""
    if len(requests) > 1:
        raise error
    return [InferenceResponse(error=TritonError(str(error) or type(error).__name__, TritonError.INVALID_ARG))]


class FunctionBackend(PythonBackend):
    checks_requests = True

    def _target(self, config: Config, context: Context) -> Any:
        return _construct(_find(config, context))

    def _load(self, config: Config, context: Context) -> Any:
        name = config["name"]
        target = self._target(config, context)
        size = getattr(target, "max_batch_size", None)
        if not callable(target):
            raise LoadError(f"{name} must be a function, or a class with a __call__ method")
        if size is not None and (type(size) is not int or size < 1):
            raise LoadError(f"the max_batch_size of {name} must be a whole number above 0, not {size!r}")
        streams, takes_batches = is_generator(target), size is not None
        if config["max_batch_size"] > 1 and not takes_batches:
            raise ConfigError("max_batch_size", f"{name} takes no batches, since it has no attribute max_batch_size")
        if streams and takes_batches:
            raise LoadError(f"{name} is a generator, so it cannot have max_batch_size")
        signature = FunctionSignature(name, target, takes_batches=takes_batches, streams=streams)
        drop_inference_limits(config)
        describe_calls(config, signature.schemas)
        config["max_batch_size"] = config["max_batch_size"] or size or 1
        config["model_transaction_policy"] = {"decoupled": streams}
        if takes_batches:
            config.setdefault("dynamic_batching", blank_batching())
            fill_batching_defaults(config)
        return (_Stream if streams else _Calls)(target, signature, takes_batches=takes_batches)


def _find(config: Config, context: Context) -> Any:
    """Imports the model's file, and returns what has the model's name there."""
    # --model gives the file's own folder, and a repository the one above its version's.
    path = context.folder / config["default_model_filename"]
    path = path if path.is_file() else context.model_file(config)
    names, root = [path.stem.replace(".", "_")], path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        names, root = [root.name, *names], root.parent
    # Its neighbours may import it by its own name, unless a library has that.
    is_taken = len(names) == 1 and find_spec(names[0])
    module = import_file(path, f"inferfleet_{names[0]}" if is_taken else ".".join(names), [root, path.parent])
    if not hasattr(module, config["name"]):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise LoadError(f"{path} has no {config['name']!r}; it defines {own}")
    return getattr(module, config["name"])


def _construct(found: Any) -> Any:
    """Returns what is called for a request: an instance of a class, or the function itself."""
    target: Any = found() if inspect.isclass(found) else found
    if is_torch_module(target):
        # A new module is in training mode, where dropout is random and batch norm mixes callers' rows.
        target.eval()
    return target


BACKEND = FunctionBackend
