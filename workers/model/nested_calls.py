"""An instance's calls to other models. They go through the queues, with what is left of their parents' time."""

import asyncio
import time
from collections.abc import Callable, Hashable
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from ...client.call import Call, OnEnd
from ...client.packing import MOST_BYTES_EACH, Packer
from ...client.producer import Producer
from ...runtime.catalog import Catalog, new_member
from ...runtime.nats.bus import Bus
from ...runtime.process import wait_for_event
from ...runtime.queue.tickets import total_bytes
from ...runtime.telemetry.tracing import open_tracer
from ...schemas.config.model_config import Config, is_decoupled, priority_levels, runs_python
from ...schemas.config.sequences import has_sequences
from ...schemas.errors import Code, InferenceError, cancelled, expired
from ...schemas.fleet.catalog import ModelSpec, State
from ...schemas.wire.messages import Answer, Request
from ...schemas.wire.names import Lane, escape
from ...schemas.wire.tensor import Tensor
from ...schemas.wire.traces import NOT_SAMPLED, TraceFields, first_sampled
from ..instance.record import Record
from ..launch import Launch
from .parents import are_abandoned, priority_of, seconds_left, tenant_of

MAX_DEPTH = 32
_HELLO_SECONDS, _STOP_SECONDS = 1.0, 5.0
# A pack has one deadline, so calls that admission or triage might tell apart go alone.
_PACKED_SECONDS_LEFT = 10.0
# A step's last answer is as old as a whole trip through the ensemble.
_FRESH_SECONDS = 0.1
_layout_of_tensor = attrgetter("name", "datatype", "shape")

OnEnds = Callable[[dict[Record, Answer | InferenceError]], None]


class Callee(NamedTuple):
    """A model that can be called, as the catalog last showed it."""

    spec: ModelSpec
    version: int
    config: Config
    input_dims: dict[str, list[int]]
    priority_levels: int
    subject: str
    # None where its requests always go alone.
    packer: Packer | None


class _Route(Struct):
    """What the calls for alike requests share."""

    model: str
    subject: str
    tenant: str
    chain: list[str]
    step_priority: int
    max_priority: int
    trace: TraceFields | None
    # None where they go alone.
    packer: Packer | None


class NestedCalls:
    def __init__(self, bus: Bus, launch: Launch, tell_supervisor: Callable[[dict[str, Any]], None]) -> None:
        self.bus, self.producer = bus, Producer(bus)
        self.catalog = Catalog(bus, new_member("instance"), only_watches=True)
        self._launch, self._tell_supervisor = launch, tell_supervisor
        self._is_traced = open_tracer(bus.settings, "instance") is not None
        self._parents: dict[Call, list[Record]] = {}
        self._begun: dict[Call, tuple[float, _Route]] = {}
        self._callees: dict[tuple[str, int | None], Callee] = {}
        self._packers: dict[str, Packer] = {}
        # By model: how many calls have ended since the sampler last took these, and the seconds that they took.
        self.time_in_calls: dict[str, tuple[int, float]] = {}
        self._announced: set[str] = set()
        self._has_heard_own_worker = asyncio.Event()
        self.catalog.on_change.append(self._follow_catalog)

    async def start(self) -> None:
        await self.producer.start()
        await self.catalog.start()
        # Members answer a newcomer at once, and until they have, their models look absent.
        await wait_for_event(self._has_heard_own_worker, _HELLO_SECONDS)

    def _follow_catalog(self) -> None:
        self._callees.clear()
        if self.catalog.changed is None:
            self.producer.outbox.known_models = set(self.catalog.view.specs or ())
        if self._launch.name.partition("/")[0] in self.catalog.view.members:
            self._has_heard_own_worker.set()

    def callee(self, model: str, version: int | None) -> Callee:
        """Raises why the model cannot be called."""
        if (callee := self._callees.get((model, version))) is None:
            spec, resolved = self.catalog.view.resolve(model, Lane(version))
            config, subject = self.catalog.view.config_of(spec, resolved), self.bus.names.infer(model, Lane(version))
            packer = None
            if not (spec.has_queue_policy or is_decoupled(config)):
                packer = self._packers.setdefault(subject, Packer(self.producer, _FRESH_SECONDS))
            dims = {tensor["name"]: tensor["dims"] for tensor in config["input"]}
            callee = Callee(spec, resolved, config, dims, priority_levels(spec.config), subject, packer)
            self._callees[model, version] = callee
        return callee

    def config_of(self, model: str, version: int | None) -> Config:
        return self.callee(model, version).config

    def announce(self, model: str) -> None:
        """A worker that stops keeps the models that its instances call."""
        if model not in self._announced:
            self._announced.add(model)
            self._tell_supervisor({"calls": model})

    def announce_again(self) -> None:
        self._announced.clear()

    def call(
        self, model: str, version: int | None, request: Request, parents: list[Record], *, is_stream: bool, blocks: bool
    ) -> Call:
        """`blocks` says that this instance runs nothing else meanwhile. The caller must `release` the call."""
        if are_abandoned(parents):
            raise cancelled()
        route = self._route(model, version, request, parents, blocks)
        seconds = seconds_left(request, parents, self.callee(model, version).spec.default_timeout)
        call = self._open(route, request, parents, seconds, is_stream)
        self._begun[call] = time.monotonic(), route
        self._send(route, [call])
        return call

    def call_each(
        self, model: str, version: int | None, requests: list[Request], parents: list[Record], on_ends: OnEnds
    ) -> None:
        """Makes one call for each parent, with its deadline. The parents agree in their `CALL_TERMS`.

        `on_ends` is told later, and at once of all those whose outcomes have come together.
        """
        route, began_at = self._route(model, version, requests[0], parents[:1], False), time.monotonic()
        calls, outcomes = dict[Record, Call](), dict[Record, Answer | InferenceError]()

        def hear(parent: Record, outcome: Answer | InferenceError) -> None:
            if not outcomes:
                asyncio.get_running_loop().call_soon(tell)
            outcomes[parent] = outcome

        def tell() -> None:
            ended = outcomes.copy()
            outcomes.clear()
            for parent in ended.keys() & calls.keys():
                self._parents.pop(calls.pop(parent), None)
            self._note_ends(route, began_at, len(ended), next(reversed(ended.values())))
            on_ends(ended)

        for request, parent in zip(requests, parents, strict=True):
            if (seconds := parent.deadline - began_at) <= 0 or parent.request.is_abandoned:
                hear(parent, expired() if seconds <= 0 else cancelled())
            else:
                calls[parent] = self._open(route, request, [parent], seconds, False, partial(hear, parent))
        self._send(route, list(calls.values()))

    def _route(self, model: str, version: int | None, request: Request, parents: list[Record], blocks: bool) -> _Route:
        """Raises why the call cannot be made."""
        self.announce(model)
        if self._launch.is_limited:
            self._tell_supervisor({"waits_for": model})
        spec, resolved, _, _, levels, subject, packer = self.callee(model, version)
        tenant, chain, trace = tenant_of(request, parents), self._chain(parents, blocks), request.trace
        self._refuse_deadlock(model, resolved, chain)
        priority = int(request.parameters.get("priority", 0)) or min(filter(None, map(priority_of, parents)), default=0)
        # A call for a batch may be as urgent as any of its requests may.
        if max_priority := min([record.max_priority for record in parents], default=0):
            asked = Lane(None, priority if 1 <= priority <= levels else None)
            priority = spec.lane_within(asked, max_priority).priority or priority
        if parents and all(record.is_background for record in parents):
            # Live requests wait for an instance that is blocked, so its call passes the other background work.
            lane = Lane(version, is_ahead=blocks and not has_sequences(spec.config), is_background=True)
            subject, packer = self.bus.names.infer(model, lane), None
        elif 1 <= priority <= levels:
            subject = self.bus.names.infer(model, Lane(version, priority))
        if self._is_traced and trace is None:
            trace = first_sampled(record.request.trace for record in parents)
        has_parameters = not request.parameters.keys() <= {"timeout", "priority"}
        if has_parameters or priority or max_priority or blocks or not (trace is None or trace is NOT_SAMPLED):
            packer = None
        return _Route(model, subject, tenant, chain, 0 if levels else priority, max_priority, trace, packer)

    def _open(
        self,
        route: _Route,
        request: Request,
        parents: list[Record],
        seconds: float,
        is_stream: bool,
        on_end: OnEnd | None = None,
    ) -> Call:
        request.tenant, request.trace = route.tenant, route.trace
        request.parameters = {**request.parameters, "timeout": int(seconds * 1e6) or 1}
        request.parameters.pop("priority", None)
        call = self.producer.open(route.model, route.subject, request, seconds, is_stream, on_end)
        call.chain, call.step_priority, call.max_priority = route.chain, route.step_priority, route.max_priority
        self._parents[call] = parents
        return call

    def _send(self, route: _Route, calls: list[Call]) -> None:
        packer, earliest = route.packer, time.monotonic() + _PACKED_SECONDS_LEFT
        for layout, alike in groupby(calls, _layout_of):
            first, *_ = group = list(alike)
            is_packed = not first.stream_reader and _is_small(first.request.inputs)
            form = route.tenant, first.request.outputs, *route.chain, *layout
            for call in group:
                if packer and is_packed and call.deadline > earliest:
                    packer.send(call, form)
                else:
                    self.producer.send(call)

    def release(self, call: Call) -> None:
        """Cancels it, if it has not ended."""
        self._parents.pop(call, None)
        # An error that nobody has looked at would be reported as the instance's own.
        has_failed = call.answer.cancel() or call.answer.cancelled() or call.answer.exception()
        if begun := self._begun.pop(call, None):
            self._note_ends(begun[1], begun[0], 1, None if has_failed else call.answer.result())
        self.producer.cancel(call)

    def _note_ends(self, route: _Route, began_at: float, count: int, latest: object) -> None:
        now, (calls, seconds) = time.monotonic(), self.time_in_calls.get(route.model, (0, 0.0))
        self.time_in_calls[route.model] = (calls + count, seconds + count * (now - began_at))
        if route.packer and isinstance(latest, Answer):
            route.packer.note(latest, now)

    def stop(self, call: Call) -> None:
        """Cancels a stream. Once it has begun, a Python model is first only told so, and may end it itself."""
        spec = (self.catalog.view.specs or {}).get(call.model)
        if call.stream_reader and call.stream_reader.run and spec and runs_python(spec.config):
            self.bus.send(self.bus.names.internal("stop", escape(call.model)), call.stream_reader.run.encode())
            asyncio.get_running_loop().call_later(_STOP_SECONDS, self.producer.cancel, call)
        else:
            self.producer.cancel(call)

    def cancel_orphans(self) -> None:
        for call in [call for call, parents in self._parents.items() if are_abandoned(parents)]:
            del self._parents[call]
            self.producer.cancel(call)

    def _chain(self, parents: list[Record], blocks: bool) -> list[str]:
        """An entry for each model above the call: its name and version if it is blocked, or else an empty one."""
        above = max([record.chain for record in parents], key=len, default=())
        if len(above) >= MAX_DEPTH:
            raise InferenceError(Code.INVALID_ARGUMENT, f"calls from model to model are nested over {MAX_DEPTH} deep")
        return [*above, f"{self._launch.spec.name}/{self._launch.version}" if blocks else ""]

    def _refuse_deadlock(self, model: str, version: int, chain: list[str]) -> None:
        if not (waiting := chain.count(f"{model}/{version}")):
            return
        view = self.catalog.view
        reports = view.instances(model, version)
        # A worker that stops starts one for the call, and one that scales can start more.
        may_grow = any(member.bounds.get(model, [0, 0])[1] > waiting for member in view.members.values())
        may_grow |= any(report.state == State.DRAINING for report in reports)
        if not may_grow and waiting >= sum(report.state in (State.READY, State.LOADING) for report in reports):
            message = f"every instance of model '{model}' is waiting for this call, so none could run it"
            raise InferenceError(Code.UNAVAILABLE, f"{message}; raise the count in its instance_group")


def _layout_of(call: Call) -> list[Hashable]:
    return [*map(_layout_of_tensor, call.request.inputs)]


def _is_small(inputs: list[Tensor]) -> bool:
    """Whether they can be in a pack."""
    return 0 < total_bytes(inputs) <= MOST_BYTES_EACH and "BYTES" not in [tensor.datatype for tensor in inputs]
