"""One inference request, from its first byte to its last answer, whatever the protocol."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..client.call import Call, Chunk, OnEnd
from ..client.packing import MOST_BYTES_EACH, TICKET_SIZES, patience_in
from ..runtime.logs import log, shown_levels
from ..runtime.role import Role
from ..runtime.telemetry.stats import ARRIVALS, STAGES
from ..schemas.config.model_config import priority_levels
from ..schemas.config.queue_policy import NO_POLICY, Limits
from ..schemas.config.sequences import has_sequences
from ..schemas.config.signature import check_nulls
from ..schemas.errors import Code, InferenceError, invalid, quoted
from ..schemas.fleet.view import FleetView
from ..schemas.wire.messages import Answer, Parameters, Request
from ..schemas.wire.names import Lane
from ..schemas.wire.requests import OutputEntry, RequestBody, request_of
from ..schemas.wire.tensor import Buffer, Tensor, TensorEntry, WrongByteSize
from ..schemas.wire.traces import NOT_SAMPLED
from .budget import Claim
from .core import Core, Target, Terms
from .extensions.classification import classify, labels_of
from .extensions.regions import RegionSlice
from .grants import Grant

if TYPE_CHECKING:
    from ..runtime.telemetry import otel

_GATEWAY_STAGE = STAGES["gateway"]
_CLASSIFIED_INLINE_BYTES = 64 << 10
_NONE: Mapping[str, Any] = {}


def decoupled_refusal(endpoint: str) -> InferenceError:
    """In Triton's words."""
    return InferenceError(Code.UNIMPLEMENTED, f"{endpoint} doesn't support models with decoupled transaction policy")


def count_refusal(role: Role, model: str, version: int | None, error: InferenceError, tenant: str = "") -> None:
    """Counts a request that is refused before it has a target. A name that no repository has gets no counter."""
    # A key that may not use a model must not be able to make it look as if it failed.
    if error.code in (Code.PERMISSION_DENIED, Code.UNAUTHENTICATED):
        return
    if spec := (role.catalog.view.specs or {}).get(model):
        # One whose configuration is at fault has no versions.
        resolved = spec.version_for(version if version in spec.versions else None) or 0
        role.stats[model, resolved].count_refusal(error, tenant)


def continues_sequence(view: FleetView, model: str, parameters: Any) -> bool:
    """Whether a request is a step after a sequence's first. No quota refuses it, as later ones may be under way."""
    if type(parameters) is not dict or not parameters.get("sequence_id") or parameters.get("sequence_start"):
        return False
    specs, reached = view.specs or {}, [model]
    for name in reached:
        if spec := specs.get(name):
            if has_sequences(spec.config):
                return True
            reached += [step for step, _ in spec.steps if step not in reached]
    return False


def find_target(core: Core, grant: Grant, model: str, version: int | None, unstreamed_endpoint: str = "") -> Target:
    """Where a request goes. An `unstreamed_endpoint` refuses decoupled models. A refusal is counted as a failure."""
    if grant.models is not None:
        grant.require_model(model)
    try:
        target = core.target(model, version)
        if unstreamed_endpoint and target.is_decoupled:
            raise decoupled_refusal(unstreamed_endpoint)
    except InferenceError as error:
        count_refusal(core.role, model, version, error, grant.tenant)
        raise
    return target


def begin_trace(core: Core, target: Target, protocol: str, headers: Mapping[str, Any]) -> "otel.Span | None":
    if span := core.tracer and core.tracer.begin(f"infer {target.spec.name}", headers):
        span.note(model=target.spec.name, protocol=protocol)
    return span


class Exchange(Claim):
    """It must be ended once, by `end` or by leaving its `with`."""

    __slots__ = ("_core", "_grant", "_level", "_started", "call", "classes", "spans", "target", "trace")
    call: Call

    def __init__(
        self, core: Core, target: Target, grant: Grant, protocol: str = "", headers: Mapping[str, Any] = _NONE
    ) -> None:
        """Without a `protocol` it has no span of its own."""
        self._core, self.target, self._grant, self.tenant = core, target, grant, grant.tenant
        self.trace = begin_trace(core, target, protocol, headers) if core.tracer and protocol else None
        self.model, self.size, self.is_background = target.spec.name, 0, grant.is_background
        # Its priority level, once it has been submitted.
        self._level: int | None = None
        # By output: how many classes are wanted, and where in shared memory it goes.
        self.classes: Mapping[str, int] = _NONE
        self.spans: Mapping[str, RegionSlice] = _NONE

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if error is None:
            self.end()
        elif (explained := self.end_with(error)) is not error:
            raise explained from None

    def end(self) -> None:
        """Frees what it holds."""
        self._core.budget.release(self)
        if self.trace:
            self.trace.end()
        if self._level is not None:
            self.target.admission.own[self._level] -= 1
            if self.tenant:
                self.target.admission.count(self.tenant, self._level, -1)
                if self._grant.has_quota:
                    self._core.quotas.release(self._grant)

    def end_with(self, error: BaseException) -> BaseException:
        """Cancels the request too, and returns the error as the caller should see it."""
        if self.trace:
            self.trace.fail(error)
        self.end()
        if self._level is not None:
            self.cancel()
        if not isinstance(error, InferenceError):
            return error
        if self._level is None:
            self.target.stats.count_refusal(error, self.tenant, is_background=self.is_background)
        return self._core.explain(self.target, error)

    def cancel(self) -> None:
        self._core.producer.cancel(self.call)
        if isinstance(answer := self.call.receiver, asyncio.Future) and answer.done() and not answer.cancelled():
            # Or asyncio would log that nobody read it.
            answer.exception()

    def parse(self, body: RequestBody, attached: Buffer | None = None) -> Request:
        """Makes the request that is queued. What the extensions add to it stays in the gateway."""
        if body.outputs:
            self._take_output_parameters(body.outputs)
        for entry in body.inputs:
            if entry.parameters and "shared_memory_region" in entry.parameters:
                self._read_shared_inputs(body.inputs)
                break
        try:
            request = request_of(body, attached, self._core.settings.limits)
        except WrongByteSize as error:
            # Triton's clients match on the first sentences.
            raise invalid(
                f"input byte size mismatch for input {quoted(error.tensor)} for model '{self.model}'. "
                f"Expected {error.expected}, got {error.found} ({error.message})"
            ) from None
        for name in request.parameters or ():
            if name.startswith("triton_"):
                raise invalid(f"parameter keys starting with 'triton_' are reserved for Triton usage: {quoted(name)}")
        return request

    def _take_output_parameters(self, outputs: list[OutputEntry]) -> None:
        self.classes, self.spans = classes, spans = {}, {}
        for entry in outputs:
            if not (parameters := entry.parameters):
                continue
            count = parameters.pop("classification", 0)
            if type(count) is not int or count < 0:
                raise invalid(f"invalid value for 'classification' parameter, expected >= 0, got {quoted(count)}")
            if count:
                classes[entry.name] = count
            if "shared_memory_region" in parameters:
                if count or parameters.get("binary_data"):
                    other = "classification" if count else "binary_data"
                    raise invalid(f"Output can't set both 'shared_memory_region' and '{other}'")
                spans[entry.name], entry.parameters = self._core.regions.span(self.tenant, parameters), None

    def _read_shared_inputs(self, inputs: list[TensorEntry]) -> None:
        left = self._core.settings.max_request_bytes
        for entry in inputs:
            if (parameters := entry.parameters) and "shared_memory_region" in parameters:
                span = self._core.regions.span(self.tenant, parameters)
                if entry.data is not None or "binary_data_size" in parameters:
                    raise invalid(f"input {quoted(entry.name)} must set only one of data and shared memory")
                if (left := left - span.size) < 0:
                    raise invalid("the inputs in shared memory are over the limit of --max-request-bytes")
                self._core.budget.grow(self, span.size)
                entry.data = span.read()

    def submit(self, request: Request, is_stream: bool = False, on_end: OnEnd | None = None) -> Call:
        core, target, self._started = self._core, self.target, time.monotonic()
        # Whatever the caller wrote.
        request.tenant = self.tenant
        if core.tracer:
            self._continue_trace(request)
        # Nulls are queued as NaN, so no instance could refuse them.
        fit = target.signature.check(request) if target.signature else check_nulls(target.config, request.inputs)
        grant = self._grant
        if grant.is_background:
            terms = self._background_terms(request)
        else:
            terms = self._terms_of(request.parameters) if request.parameters or grant.max_priority else target.terms
            try:
                target.admission.check(terms.level, terms.limits, terms.policy, self.tenant)
            except InferenceError:
                target.stats.row[ARRIVALS] += 1
                raise
        if self.tenant:
            if grant.has_quota:
                core.quotas.take(grant, not continues_sequence(core.view, self.model, request.parameters))
            target.admission.count(self.tenant, terms.level, 1)
        call = self.call = core.producer.open(self.model, terms.subject, request, terms.limits.total, is_stream, on_end)
        target.admission.own[terms.level] += 1
        self._level, call.step_priority, call.counters = terms.level, terms.step_priority, target.stats
        if grant.max_priority and core.has_levels:
            call.max_priority = grant.max_priority
        # A pack has one trace for all its requests.
        is_alone = is_stream or terms.patience is None or (core.tracer and request.trace is not NOT_SAMPLED)
        if not is_alone and fit and fit.input_bytes and fit.input_bytes <= MOST_BYTES_EACH:
            target.packer.send(call, (fit, request.outputs, terms.patience, self.tenant))
        elif not is_alone and fit and (fit.input_bytes or 0) in TICKET_SIZES:
            target.packer.send_by_ticket(call, (fit, request.outputs, terms.patience, self.tenant))
        else:
            core.producer.send(call)
        return call

    def _background_terms(self, request: Request) -> Terms:
        """Such a request has no priority, queue policy or admission: it waits for as long as its deadline allows."""
        spec, lane = self.target.spec, Lane(self.target.lane.version, is_background=True)
        request.parameters.pop("priority", None)
        limits = NO_POLICY.limits(request.parameters, self._grant.job_seconds or spec.default_timeout)
        if self._grant.job_seconds:
            limits = Limits(min(limits.total, self._grant.job_seconds))
            request.parameters = {**request.parameters, "timeout": max(1, int(limits.total * 1e6))}
        subject = self._core.settings.names.infer(spec.name, lane)
        return Terms(subject, spec.rank_of(lane).level, NO_POLICY, limits, 0, None)

    def _terms_of(self, parameters: Parameters) -> Terms:
        """Takes the priority out of the parameters. As in Triton, one that the model lacks means its default one."""
        spec, usual = self.target.spec, self.target.terms
        priority, levels = int(parameters.pop("priority", 0)), priority_levels(spec.config)
        if max_priority := self._grant.max_priority if self._core.has_levels else 0:
            asked = Lane(None, priority if 1 <= priority <= levels else None)
            priority = spec.lane_within(asked, max_priority).priority or priority
        if 1 <= priority <= levels:
            subject = self._core.settings.names.infer(spec.name, Lane(self.target.lane.version, priority))
            policy = spec.policy_at(priority)
            return Terms(subject, priority, policy, policy.limits(parameters, spec.default_timeout), 0, None)
        step_priority = 0 if levels else priority
        is_alone = step_priority or max_priority or spec.has_queue_policy
        patience = None if is_alone else patience_in(parameters)
        limits = usual.policy.limits(parameters, spec.default_timeout)
        return Terms(usual.subject, usual.level, usual.policy, limits, step_priority, patience)

    def _continue_trace(self, request: Request) -> None:
        if self.trace:
            self.trace.note(request_id=str(request.id))
        request.trace = self.trace.fields if self.trace else request.trace or NOT_SAMPLED

    def submit_for_chunks(self, request: Request) -> Call:
        """A model that is known to answer once keeps the plain way, on which it is retried if its instance dies."""
        return self.submit(request, self.target.is_decoupled or self.target.signature is None)

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        """Ends with exactly one final chunk. The model is held back while it is not read."""
        if self.target.signature and not self.target.is_decoupled:
            try:
                outcome = await self.call.answer
            except InferenceError as error:
                outcome = error
            yield await self._prepared(Chunk(outcome, True))
            return
        try:
            async with contextlib.aclosing(self._core.producer.stream(self.call)) as chunks:
                async for chunk in chunks:
                    yield await self._prepared(chunk)
        finally:
            self.cancel()

    async def _prepared(self, chunk: Chunk) -> Chunk:
        outcome, is_final = chunk
        if isinstance(outcome, InferenceError):
            if self.trace:
                self.trace.fail(outcome)
            return Chunk(self._core.explain(self.target, outcome.with_traceback(None)), is_final)
        if outcome and not self.target.is_decoupled:
            self.note_answer(outcome)
        if outcome and (self.classes or self.spans):
            try:
                return Chunk(await self.apply_extensions(outcome), is_final)
            except InferenceError as error:
                return Chunk(error.with_traceback(None), is_final)
        return chunk

    async def apply_extensions(self, answer: Answer) -> Answer:
        """An output that has gone into shared memory keeps its name, datatype and shape."""
        outputs: list[Tensor] = []
        for tensor in answer.outputs:
            if count := self.classes.get(tensor.name):
                labels = labels_of(self._core.view.specs or {}, self.model, tensor.name)
                arguments = (tensor, count, labels, bool(self.target.config["max_batch_size"]))
                is_small = len(tensor.data) < _CLASSIFIED_INLINE_BYTES
                tensor = classify(*arguments) if is_small else await asyncio.to_thread(classify, *arguments)
            elif span := self.spans.get(tensor.name):
                span.write(tensor.name, tensor.data)
                tensor = replace(tensor, data=b"")
            outputs.append(tensor)
        return replace(answer, outputs=outputs)

    def note_answer(self, answer: Answer) -> None:
        now, target = time.monotonic(), self.target
        target.packer.note(answer, now)
        if not self.is_background:
            target.stats.observe(_GATEWAY_STAGE, int((now - self._started) * 1e6))
        if "debug" in shown_levels:
            log.debug("answered", model=self.model, request_id=self.call.request.id, instance=answer.served["instance"])
