"""Asks the fleet to load or unload a model."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgpack
from nats.errors import MaxPayloadError, NoRespondersError

from ..runtime.catalog import Catalog
from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..runtime.process import spawn
from ..runtime.storage import uploads
from ..schemas.config.sequences import has_sequences
from ..schemas.errors import Code, InferenceError, invalid, quoted
from ..schemas.fleet.catalog import ModelSpec, State
from ..schemas.fleet.listing import is_safe_path
from ..schemas.fleet.view import FleetView, Status, worst_of
from ..schemas.wire.messages import pack

# As Triton's repository extension names them: `config`, `file:<path>` (bytes) and `unload_dependents`.
ControlParameters = Mapping[str, bool | int | str | bytes]

# A scheduler that is gone is noticed sooner. This is for one that waits for a store, or for an ensemble to drain.
_ANSWER_SECONDS = 3600.0
# For the catalog to forget a scheduler that has died, so that the next one takes over.
_TAKEOVER_SECONDS = 8.0
# For an instance that an update has removed to finish its batch and finalize. A long batch does not hold a load up.
_REMOVAL_SECONDS = 5.0
# For an instance that has been replaced to hear so. Until then it would answer new requests with the old model.
_REPLACEMENT_SECONDS = 1.0
_LOOK_SECONDS = 0.25
_INDEX_SECONDS = 2.0
_MOST_FILES = 1000
_UNLOADED_MEANWHILE = Status(State.FAILED, "it was unloaded meanwhile")


async def load_model(bus: Bus, catalog: Catalog, model: str, parameters: ControlParameters) -> None:
    """Returns once `catalog` shows the model ready, with all its instances. Raises InferenceError."""
    _check_types("load", parameters)
    _require_explicit(catalog.view)
    files = await _upload(bus, catalog, model, parameters)
    try:
        await _order(bus, catalog, verb="load", model=model, config=parameters.get("config"), files=files)
    except InferenceError as error:
        # After any other error the scheduler may still use them.
        for subject in uploads.subjects_of(bus.names, files) if error.code is Code.INVALID_ARGUMENT else ():
            with contextlib.suppress(*BROKER_ERRORS):
                await uploads.discard(bus, subject)
        raise
    while (status := _outcome(catalog.view, model)).state is State.LOADING:
        if model in catalog.view.desired.candidates and not catalog.view.schedulers:
            raise _no_scheduler()
        await _next_change(bus, catalog)
    if status.state is State.READY:
        await _wait_while(bus, catalog, lambda view: _is_adding(view, model), _ANSWER_SECONDS)
        await _wait_while(bus, catalog, lambda view: _is_removing(view, model), _REMOVAL_SECONDS)
        await _wait_while(bus, catalog, lambda view: _is_replacing(view, model), _REPLACEMENT_SECONDS)
        status = _outcome_of_instances(catalog.view, model)
    if status.state is State.FAILED:
        # Triton has one phrase for a configuration that it cannot read, and another for a model that does not start.
        raise invalid(f"failed to load {quoted(model)}, load failed for model {quoted(model)}: {status.reason}")
    if status.state is not State.READY:
        raise InferenceError(Code.UNAVAILABLE, f"model {quoted(model)} is not ready yet: {status.reason}")


async def unload_model(bus: Bus, catalog: Catalog, model: str, parameters: ControlParameters) -> None:
    """Returns once `catalog` no longer serves the model. Raises InferenceError."""
    _check_types("unload", parameters)
    _require_explicit(catalog.view)
    await _order(bus, catalog, verb="unload", model=model, dependents=parameters.get("unload_dependents", False))


async def refresh_index(bus: Bus, catalog: Catalog) -> None:
    """In explicit mode, has the repositories listed again, if a scheduler and its stores answer soon."""
    if catalog.view.desired.mode == "explicit":
        with contextlib.suppress(InferenceError, TimeoutError):
            async with asyncio.timeout(_INDEX_SECONDS):
                await _order(bus, catalog, verb="list")


async def _upload(bus: Bus, catalog: Catalog, model: str, parameters: ControlParameters) -> uploads.Manifest:
    # These are the words that Triton's clients match on.
    files, failed = {}, f"failed to load {quoted(model)}, failed to poll from model repository"
    for name, content in parameters.items():
        if name.startswith("file:"):
            # As in Triton, a leading slash stands for the model's folder.
            path = name.removeprefix("file:").removeprefix("/")
            if not path.isprintable() or not is_safe_path(path) or path[-1] == "/":
                raise invalid(f"{failed}: the parameter {quoted(name)} must name a path inside the model's folder")
            files[path] = content
    if not files:
        return {}
    if "config" not in parameters:
        raise invalid(f"{failed}: file: parameters need the parameter config too")
    if len(files) > _MOST_FILES:
        raise invalid(f"a load takes at most {_MOST_FILES} file: parameters")
    if not catalog.view.schedulers:
        raise _no_scheduler()
    try:
        return await uploads.upload(bus, catalog.storage, files)
    except BROKER_ERRORS as error:
        raise InferenceError(Code.UNAVAILABLE, f"NATS did not store the model's files: {error}") from None


def _check_types(action: str, parameters: ControlParameters) -> None:
    for name, value in parameters.items():
        kind = bytes if name.startswith("file:") else {"config": str, "unload_dependents": bool}.get(name)
        if kind and type(value) is not kind:
            raise invalid(f"invalid value type for {action} parameter {quoted(name)}, expected {kind.__name__}")


def _require_explicit(view: FleetView) -> None:
    view.require_specs()
    if view.desired.mode != "explicit":
        # Triton says this in both of the other modes.
        message = "explicit model load / unload is not allowed if polling is enabled"
        raise InferenceError(Code.UNAVAILABLE, message)


def _no_scheduler() -> InferenceError:
    return InferenceError(Code.UNAVAILABLE, "no scheduler is running, so models cannot be loaded or unloaded")


async def _next_change(bus: Bus, catalog: Catalog) -> None:
    await catalog.next_change(_LOOK_SECONDS)
    if not bus.is_connected or not catalog.is_heard:
        raise InferenceError(Code.UNAVAILABLE, "lost the connection to NATS; the change may still be made")


async def _wait_while(bus: Bus, catalog: Catalog, condition: Callable[[FleetView], bool], patience: float) -> None:
    gives_up_at = time.monotonic() + patience
    while condition(catalog.view) and time.monotonic() < gives_up_at:
        await _next_change(bus, catalog)


async def _order(bus: Bus, catalog: Catalog, **order: Any) -> None:
    """Returns once `catalog` has the desired state that resulted. An order does no harm if it is repeated."""
    try:
        data = pack(order)
    except UnicodeError:
        raise invalid("a model's name and config must be valid Unicode") from None
    gives_up_at = time.monotonic() + _TAKEOVER_SECONDS
    while (answer := await _ask_schedulers(bus, catalog, data)).get("ask_again"):
        if time.monotonic() > gives_up_at:
            raise InferenceError(Code.UNAVAILABLE, "the scheduler that is in charge does not answer")
        await _next_change(bus, catalog)
    if "code" in answer:
        raise InferenceError(Code(answer["code"]), answer["message"])
    while catalog.view.desired.revision < answer["revision"]:
        await _next_change(bus, catalog)


async def _ask_schedulers(bus: Bus, catalog: Catalog, data: bytes) -> dict[str, Any]:
    for scheduler in reversed(catalog.view.schedulers):
        asking = spawn(bus.request(bus.names.control(scheduler.id), data, _ANSWER_SECONDS), is_vital=False)
        try:
            epoch = bus.epoch
            while scheduler.id in catalog.view.members and not asking.done():
                if bus.epoch != epoch:
                    raise ConnectionError
                await asyncio.wait([asking], timeout=_LOOK_SECONDS)
            if asking.done():
                return msgpack.unpackb(asking.result().data)
        except NoRespondersError:
            continue
        except MaxPayloadError:
            raise invalid(f"the request is over NATS's max_payload of {bus.max_payload} bytes") from None
        except (*BROKER_ERRORS, ConnectionError):
            raise InferenceError(Code.UNAVAILABLE, "NATS does not answer; the change may still be made") from None
        finally:
            asking.cancel()
    raise _no_scheduler()


def _outcome(view: FleetView, model: str) -> Status:
    """LOADING while it is too early to say."""
    desired, names = view.desired, [model]
    if model not in desired.wanted:
        return _UNLOADED_MEANWHILE
    if not view.workers_are_current:
        return Status(State.LOADING)
    statuses: list[Status] = []
    for name in names:
        names += [step for step in dict(desired.wanted[name].steps) if step in desired.wanted and step not in names]
        spec, candidate = desired.serving[name], desired.candidates.get(name)
        if rejection := desired.rejections.get(name):
            own = [Status(State.FAILED, rejection.reason)]
        elif candidate:
            # Whether it has passed or failed is for the scheduler to say.
            trial = view.candidate_status(candidate)
            own = [trial if trial.state in (State.ABSENT, State.TRIPPED) else Status(State.LOADING)]
        else:
            own = [view.status(spec, version) for version in spec.versions or [None]]
        statuses += [Status(state, why if name == model else f"its step '{name}': {why}") for state, why in own]
    return worst_of(statuses)


def _with_steps(view: FleetView, model: str) -> list[ModelSpec]:
    """What serves of a model and, recursively, of its steps."""
    serving = view.desired.serving
    names = [model] if model in serving else []
    for name in names:
        names += [step for step in dict(serving[name].steps) if step in serving and step not in names]
    return [serving[name] for name in names]


def _is_adding(view: FleetView, model: str) -> bool:
    """Whether an instance is loading for the first time. One that keeps restarting would hold a load up for ever."""
    digests = {digest for spec in _with_steps(view, model) for digest in spec.digests}
    return any(r.digest in digests and r.state == State.LOADING and not r.error for r in view.reports())


def _is_removing(view: FleetView, model: str) -> bool:
    """Whether an instance that an update has removed is still there. One with sequences stays until they end."""
    digests = {digest for spec in _with_steps(view, model) if not has_sequences(spec.config) for digest in spec.digests}
    return any(report.digest in digests and report.state == State.DRAINING for report in view.reports())


def _is_replacing(view: FleetView, model: str) -> bool:
    """Whether an instance of what served before is still there. A sequence model's gets no new sequences anyway."""
    serving = {spec.name: spec.digests for spec in _with_steps(view, model) if not has_sequences(spec.config)}
    return any(report.model in serving and report.digest not in serving[report.model] for report in view.reports())


def _outcome_of_instances(view: FleetView, model: str) -> Status:
    if model not in view.desired.wanted:
        return _UNLOADED_MEANWHILE
    for spec in _with_steps(view, model):
        if reason := view.failure_among(spec):
            return Status(State.FAILED, f"an instance of '{spec.name}' failed, and the others serve: {reason}")
    return Status(State.READY)
