"""The clients that users call."""

import asyncio
import contextlib
import functools
import re
import sys
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping, Sequence
from os import PathLike
from typing import Any, Self, TypedDict, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ..runtime.catalog_records import read_spec
from ..runtime.nats.access import Refused
from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..runtime.process import StartError
from ..runtime.settings import DEFAULT_NATS_URL, Settings
from ..schemas.errors import Code, InferenceError, invalid
from ..schemas.wire.messages import DEFAULT_TIMEOUT_SECONDS
from ..schemas.wire.names import (
    DEFAULT_NAMESPACE,
    DEFAULT_REPLY_PREFIX,
    is_reply_subject,
    producer_inbox,
)
from ..schemas.wire.traces import Parent, TraceFields, parent_in
from .call import Call
from .jobs import AsyncJobs, Jobs
from .own_packing import ClientPacking
from .producer import Producer
from .values import Parameter, Result, as_request, as_result, subject_for, whole_number

T = TypeVar("T")
_NUMBER = int | float | np.number


class Options(TypedDict, total=False):
    outputs: Sequence[str]
    version: int | str | None
    priority: int | None
    step_priority: int | None
    background: bool
    timeout: float | None
    parameters: Mapping[str, Parameter] | None
    request_id: str
    sequence_id: int | str
    sequence_start: bool
    sequence_end: bool
    traceparent: str | None


class Access(TypedDict, total=False):
    """For a broker that wants credentials or TLS. All but the first four name files."""

    api_key: str | None
    user: str | None
    password: str | None
    token: str | None
    nkey: str | PathLike[str] | None
    creds: str | PathLike[str] | None
    ca: str | PathLike[str] | None
    cert: str | PathLike[str] | None
    key: str | PathLike[str] | None


class AsyncClient:
    """Connects on first use. Many `infer` calls may be in flight at once; cancelling one cancels its request."""

    def __init__(
        self,
        url: str = DEFAULT_NATS_URL,
        *,
        namespace: str = DEFAULT_NAMESPACE,
        reply_prefix: str = DEFAULT_REPLY_PREFIX,
        inbox_prefix: str | None = None,
        connect_timeout: float = 5.0,
        shared_memory: bool = True,
        **access: Unpack[Access],
    ) -> None:
        if unknown := access.keys() - Access.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        inbox_prefix = inbox_prefix.rstrip(".") + "." if inbox_prefix else reply_prefix
        if not is_reply_subject(inbox_prefix + "x", reply_prefix):
            raise ValueError(f"inbox_prefix must be the start of a literal subject under {reply_prefix}")
        api_key = (access.pop("api_key", None) or "").strip()
        given: dict[str, Any] = {f"nats_{name}": str(value) for name, value in access.items() if value is not None}
        self._settings = Settings(
            url,
            namespace=namespace,
            reply_prefix=reply_prefix,
            inbox_prefix=inbox_prefix,
            shared_memory=shared_memory,
            **given,
        )
        if api_key:
            if self._settings.has_nats_credentials and not access.get("cert"):
                raise ValueError("api_key takes the place of NATS's other credentials, so give only one kind")
            self._settings = self._settings.as_producer(api_key)
        self._connect_timeout = connect_timeout
        self._connecting = asyncio.Lock()
        self._link: tuple[Bus, Producer] | None = None
        self._packing: ClientPacking
        self.jobs = AsyncJobs(self._connect)

    async def __aenter__(self) -> Self:
        await self._connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels whatever is still in flight."""
        if self._link:
            (bus, producer), self._link = self._link, None
            producer.cancel_all()
            await bus.close()

    async def infer(self, model: str, inputs: Mapping[str, ArrayLike], **options: Unpack[Options]) -> Result:
        """Run `model` once. `timeout` is in seconds. Raises InferenceError."""
        producer, call = await self._open(model, inputs, False, **options)
        packing = self._packing
        try:
            packing.send(call)
            packing.note(call, answer := await call.answer)
            return as_result(call.request.id, answer)
        finally:
            producer.cancel(call)

    async def stream(
        self, model: str, inputs: Mapping[str, ArrayLike], **options: Unpack[Options]
    ) -> AsyncGenerator[Result, None]:
        """Each answer of a decoupled model. Closing the generator cancels the request. Raises InferenceError."""
        producer, call = await self._open(model, inputs, True, **options)
        try:
            producer.send(call)
            async for outcome, _ in producer.stream(call):
                if isinstance(outcome, InferenceError):
                    raise outcome
                if outcome is not None:
                    yield as_result(call.request.id, outcome)
        finally:
            producer.cancel(call)

    async def _open(
        self,
        model: str,
        inputs: Mapping[str, ArrayLike],
        is_stream: bool,
        *,
        outputs: Sequence[str] = (),
        version: int | str | None = None,
        priority: int | None = None,
        step_priority: int | None = None,
        background: bool = False,
        timeout: float | None = None,
        parameters: Mapping[str, Parameter] | None = None,
        request_id: str = "",
        sequence_id: int | str = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
        traceparent: str | None = None,
    ) -> tuple[Producer, Call]:
        lane = whole_number("version", version), whole_number("priority", priority)
        subject = subject_for(self._settings.namespace, model, *lane, background)
        timeout = DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout
        if not isinstance(timeout, _NUMBER) or not 0 < timeout < 1e9:
            raise invalid(f"timeout must be a positive number of seconds, not {timeout!r}")
        if sequence_id:
            flags = {"sequence_start": bool(sequence_start), "sequence_end": bool(sequence_end)}
            parameters = {"sequence_id": sequence_id, **flags, **(parameters or {})}
        request = as_request(inputs, request_id, outputs, parameters)
        request.parameters.setdefault("timeout", max(1, int(timeout * 1e6)))
        request.trace = _trace_of(traceparent)
        carried = whole_number("step_priority", step_priority) or 0
        # The lock is fair, so requests are sent in the order of the calls.
        producer = await self._connect()
        call = producer.open(model, subject, request, timeout, is_stream)
        call.step_priority = carried
        return producer, call

    async def _connect(self) -> Producer:
        async with self._connecting:
            if self._link is None:
                bus = Bus(self._settings, "inferfleet client", quiet=True)
                try:
                    self._link = (bus, await self._start(bus))
                except BaseException:
                    await bus.close()
                    raise
            return self._link[1]

    async def _start(self, bus: Bus) -> Producer:
        try:
            if not await bus.connect_within(self._connect_timeout):
                raise InferenceError(Code.UNAVAILABLE, bus.why_unreachable)
        except StartError as error:
            # Its message names flags, and here they are arguments.
            message = re.sub(r"--nats-(\w+)", r"'\1'", str(error))
            raise InferenceError(error.code if isinstance(error, Refused) else Code.INVALID_ARGUMENT, message) from None
        producer, denied = Producer(bus), list[str]()
        bus.on_denied[:] = [denied.append]
        await producer.start()
        with contextlib.suppress(*BROKER_ERRORS):
            # nats-py's first ping overtakes the subscriptions.
            await bus.flush()
            await bus.flush()
        if denied:
            why = f"this NATS user may not subscribe under {self._settings.inbox_prefix}; set inbox_prefix to its own"
            raise InferenceError(Code.PERMISSION_DENIED, why)
        bus.on_denied[:] = [producer.outbox.fail_denied]
        self._packing = ClientPacking(producer)
        # Under the permission set the catalog is out of reach, and a gateway says whether the model exists.
        if not self._settings.inbox_prefix.startswith(producer_inbox(self._settings.reply_prefix, "")[:-1]):
            producer.outbox.has_model = functools.partial(read_spec, bus)
        return producer


def _trace_of(traceparent: str | None) -> TraceFields | None:
    """Without one, the current span, if the program has imported OpenTelemetry."""
    if traceparent is not None:
        parent = parent_in({"traceparent": traceparent})
        return parent.fields if parent else None
    if (api := sys.modules.get("opentelemetry.trace")) and (own := api.get_current_span().get_span_context()).is_valid:
        return Parent(own.trace_id, own.span_id, own.trace_flags.sampled, own.trace_state.to_header()).fields
    return None


class Client:
    """The same as AsyncClient, for code without an event loop. Threads may share one."""

    def __init__(
        self,
        url: str = DEFAULT_NATS_URL,
        *,
        namespace: str = DEFAULT_NAMESPACE,
        reply_prefix: str = DEFAULT_REPLY_PREFIX,
        inbox_prefix: str | None = None,
        connect_timeout: float = 5.0,
        shared_memory: bool = True,
        **access: Unpack[Access],
    ) -> None:
        self._client = AsyncClient(
            url,
            namespace=namespace,
            reply_prefix=reply_prefix,
            inbox_prefix=inbox_prefix,
            connect_timeout=connect_timeout,
            shared_memory=shared_memory,
            **access,
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="inferfleet client", daemon=True)
        self._thread.start()
        self.jobs = Jobs(self._client.jobs, self._wait)

    def __enter__(self) -> Self:
        try:
            self._wait(self._client.__aenter__())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels whatever is still in flight."""
        if not self._loop.is_closed():
            self._wait(self._client.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def infer(self, model: str, inputs: Mapping[str, ArrayLike], **options: Unpack[Options]) -> Result:
        """Run `model` once. `timeout` is in seconds. Raises InferenceError."""
        return self._wait(self._client.infer(model, inputs, **options))

    def stream(
        self, model: str, inputs: Mapping[str, ArrayLike], **options: Unpack[Options]
    ) -> Generator[Result, None, None]:
        """Each answer of a decoupled model. Closing the generator cancels the request. Raises InferenceError."""
        results = self._client.stream(model, inputs, **options)

        async def read() -> Result | None:
            return await anext(results, None)

        async def close() -> None:
            # After an interruption it is still running, and the cancelled read ends it.
            with contextlib.suppress(RuntimeError):
                await results.aclose()

        try:
            while (result := self._wait(read())) is not None:
                yield result
        finally:
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(close(), self._loop)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop.is_closed():
            work.close()
            raise RuntimeError("this client is closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            # Reached with work outstanding when the waiting thread is interrupted.
            future.cancel()
