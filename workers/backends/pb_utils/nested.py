"""A model's calls to the fleet that serves it."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from ....runtime.process import spawn
from ....runtime.queue.tickets import total_bytes
from ....schemas.config.model_config import is_decoupled
from ....schemas.errors import Code, InferenceError
from ....schemas.fleet.catalog import State
from ....schemas.wire.arrays import from_array
from ....schemas.wire.messages import Answer, Request
from ....schemas.wire.names import Lane
from ....schemas.wire.streams import needs_a_stream
from ...model.forks import is_child
from .errors import TritonError, TritonModelException
from .responses import CODES, InferenceResponse
from .tensors import Tensor
from .text import text

if TYPE_CHECKING:
    from ....client.call import Call
    from ...model.host import Host
    from ...model.nested_calls import NestedCalls
    from .children import Children

T = TypeVar("T")
Started = Future["InferenceResponse | ResponseIterator"]

# A model may open several streams and read them one after another, so each is read ahead this far.
_AHEAD_BYTES, _BYTES_EACH = 64 << 20, 512
_NAMES = {code: name for name, code in CODES.items()} | {
    Code.RESOURCE_EXHAUSTED: "UNAVAILABLE",
    Code.DEADLINE_EXCEEDED: "UNAVAILABLE",
    Code.ABORTED: "INTERNAL",
}


@dataclass
class Serving:
    """Set by the backend. Empty in a unit test."""

    host: "Host | None" = None
    children: "Children | None" = None


@dataclass(slots=True)
class Batch:
    """One call of `execute`."""

    requests: list[Request]
    # Whether it keeps the instance from its next batch.
    blocks: bool = True
    is_over: bool = False


serving = Serving()
# The batch on whose behalf calls are made. Tasks that a model starts inherit it, and threads have none.
current_batch: ContextVar[Batch | None] = ContextVar("current_batch", default=None)


def _on_link(work: Callable[["NestedCalls"], Coroutine[Any, Any, T]]) -> Future[T]:
    if (host := serving.host) is None:
        advice = 'in a unit test, patch this function; start a child with multiprocessing\'s "fork" method'
        raise TritonModelException(f"there is no server to call: {advice}")

    async def run() -> T:
        return await work(await host.linked())

    return host.submit(run())


def start(
    model: str,
    version: int | None,
    like: Request,
    inputs: Sequence[Tensor],
    decoupled: bool,
    awaits_first: bool = False,
) -> Started:
    if serving.children and is_child():
        return _start_in_instance(serving.children, model, version, like, inputs, decoupled)
    tensors = [from_array(tensor.name(), tensor.as_numpy()) for tensor in inputs]
    # The model may write into its arrays while the call is on its way.
    request = Request([replace(t, data=bytes(t.data)) for t in tensors], like.id, like.outputs, like.parameters)
    request.trace = like.trace
    batch = current_batch.get() or Batch([], is_over=True)
    is_in_execute = not batch.is_over

    async def call_on(link: "NestedCalls") -> InferenceResponse | ResponseIterator:
        assert serving.host
        mine, open_records = {id(member) for member in batch.requests}, serving.host.open_records()
        # A task that has outlived its batch's requests is working for later ones.
        records = [record for record in open_records if id(record.request) in mine] or (
            [] if is_in_execute else open_records
        )
        try:
            if is_in_execute and not records and all(member.is_abandoned for member in batch.requests):
                raise InferenceError(Code.CANCELLED, "the request that it was made for has been cancelled")
            if is_decoupled(_config_of(link, model, version)) and not decoupled:
                raise InferenceError(Code.UNIMPLEMENTED, f"{needs_a_stream(model).message}: use exec(decoupled=True)")
            call = link.call(
                model, version, request, records, is_stream=decoupled, blocks=is_in_execute and batch.blocks
            )
        except InferenceError as error:
            return ResponseIterator.of(_as_response(error)) if decoupled else _as_response(error)
        if decoupled:
            responses = ResponseIterator.reading(link, call, has_begun := asyncio.Event())
            try:
                if awaits_first:
                    await has_begun.wait()
            except asyncio.CancelledError:
                link.producer.cancel(call)
                raise
            return responses
        try:
            return _as_response(await call.answer)
        except InferenceError as error:
            return _as_response(error)
        finally:
            link.release(call)

    return _on_link(call_on)


def _start_in_instance(
    children: "Children", model: str, version: int | None, like: Request, inputs: Sequence[Tensor], decoupled: bool
) -> Started:
    """Starts a forked child's call. A stream is read to its end before the child gets any of it."""
    request = Request([], like.id, like.outputs, like.parameters)
    copies = [Tensor(tensor.name(), tensor.as_numpy().copy()) for tensor in inputs]

    def call() -> InferenceResponse | ResponseIterator:
        responses = children.call_in_instance(_all_responses, model, version, request, copies, decoupled)
        return ResponseIterator.of(*responses) if decoupled else responses[0]

    started = (threads := ThreadPoolExecutor(1)).submit(call)
    threads.shutdown(wait=False)
    return started


def _all_responses(*call: Any) -> list[InferenceResponse]:
    result = start(*call).result()
    return [result] if isinstance(result, InferenceResponse) else list(result)


def _config_of(link: "NestedCalls", model: str, version: int | None) -> dict[str, Any]:
    try:
        return link.config_of(model, version)
    except InferenceError as error:
        # Models match on Triton's words, which differ between its releases.
        message = f"Model '{model}' is not ready. Error when running inference: {error.message}"
        raise InferenceError(error.code, message) from None


def _as_response(outcome: Answer | InferenceError | None) -> InferenceResponse:
    if outcome is None:
        return InferenceResponse([])
    if isinstance(outcome, InferenceError):
        code = getattr(TritonError, _NAMES.get(outcome.code, outcome.code.name))
        return InferenceResponse([], TritonError(outcome.message, code))
    response = InferenceResponse(list(map(Tensor._received, outcome.outputs)))
    response._parameters = outcome.parameters
    return response


class ResponseIterator:
    """The last response may be empty. As in Triton, one that has been read to its end can be read again."""

    def __init__(self) -> None:
        self._responses: list[tuple[InferenceResponse, int]] = []
        self._position = self._unread_bytes = 0
        self._has_ended = self._was_read = False
        self._changed = threading.Condition()
        self._on_read: Callable[[], object] = lambda: None
        self._cancel: Callable[[], object] = lambda: None

    @classmethod
    def of(cls, *responses: InferenceResponse) -> "ResponseIterator":
        self = cls()
        self._responses, self._has_ended = [(response, 0) for response in responses], True
        return self

    @classmethod
    def reading(cls, link: "NestedCalls", call: "Call", has_begun: asyncio.Event) -> "ResponseIterator":
        self, loop, has_room = cls(), asyncio.get_running_loop(), asyncio.Event()
        self._on_read = lambda: loop.call_soon_threadsafe(has_room.set)
        # A model that is held back by this reader would never get to ask whether it is cancelled.
        self._cancel = lambda: loop.call_soon_threadsafe(
            link.producer.cancel if self._unread_bytes > _AHEAD_BYTES else link.stop, call
        )
        call.answer.add_done_callback(lambda _: has_room.set())

        async def read() -> None:
            async for outcome, is_final in link.producer.stream(call):
                size = _BYTES_EACH + (total_bytes(outcome.outputs) if isinstance(outcome, Answer) else 0)
                with self._changed:
                    self._responses.append((_as_response(outcome), size))
                    self._unread_bytes, self._has_ended = self._unread_bytes + size, is_final
                    self._changed.notify_all()
                has_begun.set()
                while self._unread_bytes > _AHEAD_BYTES and not call.answer.done():
                    has_room.clear()
                    await has_room.wait()
            link.release(call)

        spawn(read())
        return self

    def __iter__(self) -> "ResponseIterator":
        if self._was_read:
            self._position, self._was_read = 0, False
        return self

    def __next__(self) -> InferenceResponse:
        with self._changed:
            self._changed.wait_for(lambda: self._has_ended or self._position < len(self._responses))
            if self._position == len(self._responses):
                self._was_read = True
                raise StopIteration
            response, size = self._responses[self._position]
            self._position, self._unread_bytes = self._position + 1, self._unread_bytes - size
            if self._unread_bytes + size > _AHEAD_BYTES:
                self._on_read()
        return response

    def cancel(self) -> None:
        """Cancels the call. As in Triton, a Python model that has begun to answer may still send more."""
        self._cancel()


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    if serving.children and is_child():
        return serving.children.call_in_instance(is_model_ready, model_name, model_version)
    name, version = text(model_name, "model_name"), text(model_version, "model_version")
    if version and not version.isdecimal():
        raise TritonModelException(f"version should be an integral value > 0, not {version!r}")

    async def look(link: "NestedCalls") -> bool:
        try:
            found = link.catalog.view.resolve(name, Lane(int(version) if version else None))
        except InferenceError:
            return False
        return link.catalog.view.status(*found).state is State.READY

    return _on_link(look).result()


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    parameters = {**({"config": text(config, "config")} if config else {}), **(files or {})}
    _manage("load_model", text(model_name, "model_name"), parameters)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _manage("unload_model", text(model_name, "model_name"), {"unload_dependents": bool(unload_dependents)})


def _manage(action: str, model: str, parameters: dict[str, Any]) -> None:
    from ....client import management

    if serving.children and is_child():
        return serving.children.call_in_instance(_manage, action, model, parameters)
    try:
        _on_link(lambda link: getattr(management, action)(link.bus, link.catalog, model, parameters)).result()
    except InferenceError as error:
        raise TritonModelException(error.message) from None
