"""Asks the fleet to load or unload a model."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any

import msgpack
from nats.errors import MaxPayloadError, NoRespondersError

from ..runtime.catalog import Catalog
from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..runtime.process import spawn
from ..runtime.storage import uploads
from ..schemas.errors import Code, InferenceError, invalid, quoted
from ..schemas.fleet.catalog import State
from ..schemas.fleet.listing import is_safe_path
from ..schemas.fleet.view import FleetView, Status, worst_of
from ..schemas.wire.messages import pack

# As Triton's repository extension names them: `config`, `file:<path>` (bytes) and `unload_dependents`.
ControlParameters = Mapping[str, bool | int | str | bytes]

# A scheduler that is gone is noticed sooner. This is for one that waits for a store, or for an ensemble to drain.
_ANSWER_SECONDS = 3600.0
# For the catalog to forget a scheduler that has died, so that the next one takes over.
_TAKEOVER_SECONDS = 8.0
_LOOK_SECONDS = 0.25
_INDEX_SECONDS = 2.0
_MOST_FILES = 1000


async def load_model(bus: Bus, catalog: Catalog, model: str, parameters: ControlParameters) -> None:
    """Returns once `catalog` shows the model ready. Raises InferenceError."""
    _check_types("load", parameters)
    _require_explicit(catalog.view)
    files = await _upload(bus, catalog, parameters)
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


async def _upload(bus: Bus, catalog: Catalog, parameters: ControlParameters) -> uploads.Manifest:
    files = {}
    for name, content in parameters.items():
        if name.startswith("file:"):
            path = name.removeprefix("file:")
            if not path.isprintable() or not is_safe_path(path) or path[-1] == "/":
                raise invalid(f"the parameter {quoted(name)} must name a path inside the model's folder")
            files[path] = content
    if not files:
        return {}
    if "config" not in parameters:
        raise invalid("file: parameters need the parameter config too")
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
        return Status(State.FAILED, "it was unloaded meanwhile")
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
