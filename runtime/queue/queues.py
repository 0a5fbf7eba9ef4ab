"""A model's queue: one work-queue stream, with one pull consumer for each lane."""

import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from ...schemas.config.model_config import window_seconds
from ...schemas.config.sequences import has_sequences
from ...schemas.errors import Code, InferenceError
from ...schemas.fleet.catalog import ModelSpec
from ...schemas.wire.messages import Body, encode
from ...schemas.wire.names import Lane, split_subject
from ..nats import jetstream
from ..nats.bus import BROKER_ERRORS, Bus
from ..nats.stream_setup import Storage, ensure_stream, resize_stream

# A worker vouches for what its instances hold every second, so this only passes when a machine is lost.
ACK_WAIT_SECONDS = 3
# A backstop against unbounded memory, not an admission policy.
MAX_QUEUED = 250_000
# A queue whose oldest request is younger than this is moving, and its count is trusted.
_TRUSTED_SECONDS = 1.0
_FEW_MODELS = 32

# A sequence model's only consumer, which its router makes.
SEQUENCE_CONSUMER = "sequences"

ACK, HAND_BACK, STILL_WORKING = b"", b"-NAK", b"+WPI"
HAND_BACK_FOR_50_MS = b'-NAK {"delay": 50000000}'


async def ensure_stream_of(bus: Bus, storage: Storage, model: str, max_bytes: int) -> None:
    config = {
        "name": bus.names.stream(model),
        "subjects": bus.names.queue_subjects(model),
        "retention": "workqueue",
        "discard": "new",
        "max_msgs": MAX_QUEUED,
    }
    await ensure_stream(bus, storage, config, max_bytes)


async def resize_all(bus: Bus, max_bytes: int) -> None:
    for model in await queued_models(bus):
        await resize_stream(bus, bus.names.stream(model), max_bytes)


async def ensure_consumers(bus: Bus, spec: ModelSpec, *, in_memory: bool = False) -> None:
    """Those that it makes `in_memory` end with the broker's process, and the requests stay.

    Others rewrite a file at each delivery and acknowledgement, up to ten times a second.
    """
    if spec.error:
        return
    stream = bus.names.stream(spec.name)
    wanted = {lane.consumer: _consumer_config(bus, spec, lane) for lane in spec.lanes if not has_sequences(spec.config)}
    # One that is being deleted is listed as null.
    for consumer in filter(None, (await jetstream.call(bus, f"CONSUMER.LIST.{stream}"))["consumers"] or ()):
        name = consumer["name"]
        if name in wanted and all(consumer["config"].get(key) == value for key, value in wanted[name].items()):
            del wanted[name]
        elif name in wanted or (name == SEQUENCE_CONSUMER) != has_sequences(spec.config):
            # Some fields cannot be updated. The stream keeps the messages meanwhile.
            await jetstream.find(bus, f"CONSUMER.DELETE.{stream}.{name}")
    for config in wanted.values():
        await _create_consumer(bus, stream, {**config, "mem_storage": in_memory})


async def ensure_lane(bus: Bus, spec: ModelSpec, lane: Lane) -> None:
    """Makes the consumer of a lane that has one only on demand."""
    if not await consumer_of(bus, spec.name, lane):
        await _create_consumer(bus, bus.names.stream(spec.name), _consumer_config(bus, spec, lane))


async def _create_consumer(bus: Bus, stream: str, config: dict[str, Any]) -> None:
    operation = f"CONSUMER.DURABLE.CREATE.{stream}.{config['durable_name']}"
    await jetstream.call(bus, operation, {"stream_name": stream, "config": config})


async def remove_unused_lanes(bus: Bus, spec: ModelSpec) -> None:
    """Only once their instances have gone, since these acknowledge through them."""
    await delete_consumers(bus, spec.name, {SEQUENCE_CONSUMER, *(lane.consumer for lane in spec.lanes_and_twins)})


async def delete_consumers(bus: Bus, model: str, kept: Iterable[str] = ()) -> None:
    stream = bus.names.stream(model)
    for name in set(await jetstream.list_all(bus, f"CONSUMER.NAMES.{stream}", "consumers")).difference(kept):
        await jetstream.find(bus, f"CONSUMER.DELETE.{stream}.{name}")


async def delete_queue(bus: Bus, model: str) -> None:
    await jetstream.find(bus, f"STREAM.DELETE.{bus.names.stream(model)}")
    bus.used_streams.pop(bus.names.stream(model), None)


async def close_queue(bus: Bus, model: str) -> None:
    """It keeps what it holds, and accepts no more requests until `ensure_stream_of`."""
    stream = bus.names.stream(model)
    if info := await jetstream.find(bus, f"STREAM.INFO.{stream}"):
        # A stream must keep the subjects that its consumers read.
        await delete_consumers(bus, model)
        closed = {**info["config"], "subjects": [f"{bus.names.infer(model)}.closed"]}
        await jetstream.call(bus, f"STREAM.UPDATE.{stream}", closed)


def takes_turns(spec: ModelSpec) -> bool:
    """With a delay window, one instance pulls at a time; several would split a batch and each wait for the rest."""
    return window_seconds(spec.config) > 0


def _consumer_config(bus: Bus, spec: ModelSpec, lane: Lane) -> dict[str, Any]:
    return {
        "durable_name": lane.consumer,
        "filter_subject": bus.names.infer(spec.name, lane),
        "ack_policy": "explicit",
        "ack_wait": ACK_WAIT_SECONDS * 10**9,
        "max_deliver": -1,
        "max_ack_pending": -1,
        "max_waiting": 1 if takes_turns(spec) and not lane.is_on_demand else 8192,
    }


async def consumer_of(bus: Bus, model: str, lane: Lane) -> dict[str, Any] | None:
    info = await jetstream.find(bus, f"CONSUMER.INFO.{bus.names.stream(model)}.{lane.consumer}")
    # Of one that is being deleted, the broker says nothing, not even an error.
    return info if info and "delivered" in info else None


async def queued_models(bus: Bus) -> set[str]:
    """Every model that has a queue in this namespace."""
    streams = await jetstream.list_all(bus, "STREAM.NAMES", "streams", {"subject": bus.names.every("infer")})
    return {model for stream in streams if (model := bus.names.model_of(stream))}


async def with_queues(bus: Bus, models: set[str]) -> set[str]:
    """Leaves out the models that have no queue, where one list is cheaper than a look at each."""
    return models & await queued_models(bus) if len(models) > _FEW_MODELS else models


class QueueState(NamedTuple):
    """Counts include requests that are being run."""

    messages: int = 0
    first: int = 0
    last: int = 0
    # On the broker's clock.
    oldest_stored_at: float = 0.0
    by_lane: dict[Lane, int] = {}  # noqa: RUF012
    mean_bytes: int = 0
    # From 0 to 1, by its count or its bytes, whichever is nearer to its limit.
    fullness: float = 0.0


async def state_of(bus: Bus, model: str) -> QueueState:
    """The broker's count, checked by a read. After a full disk, nats-server 2.12 counts messages that it has lost."""
    state, stream = await counted_state_of(bus, model), bus.names.stream(model)
    if not state.messages or abs(time.time() - state.oldest_stored_at) < _TRUSTED_SECONDS:
        return state
    if (oldest := await jetstream.read_from(bus, stream, state.first)) is None:
        # The search may have stopped at a damaged message.
        return state if await jetstream.read(bus, stream, seq=state.last) else QueueState(last=state.last)
    most = max(0, state.last - oldest.sequence + 1)
    return state._replace(
        messages=min(state.messages, most),
        first=oldest.sequence,
        oldest_stored_at=oldest.stored_at,
        by_lane={lane: min(count, most) for lane, count in state.by_lane.items()},
    )


async def counted_state_of(bus: Bus, model: str) -> QueueState:
    """The broker's count alone."""
    info = await jetstream.look_into(bus, bus.names.stream(model), "STREAM.INFO", {"subjects_filter": ">"})
    if info is None:
        return QueueState()
    state = info["state"]
    lanes = [(split_subject(subject)[1], count) for subject, count in (state.get("subjects") or {}).items()]
    oldest = datetime.fromisoformat(state["first_ts"]).timestamp() if state["messages"] else 0.0
    by_lane = {lane: count for lane, count in lanes if lane is not None}
    mean_bytes = state["bytes"] // max(1, state["messages"])
    fullness = max(state["messages"] / MAX_QUEUED, state["bytes"] / (info["config"]["max_bytes"] or -1))
    return QueueState(state["messages"], state["first_seq"], state["last_seq"], oldest, by_lane, mean_bytes, fullness)


async def oldest_among(bus: Bus, model: str, lanes: Iterable[Lane], first: int) -> float | None:
    """When the oldest request of some lanes was stored, on the broker's clock. None is older than number `first`."""
    stream, subjects = bus.names.stream(model), [bus.names.infer(model, lane) for lane in lanes]
    found = [await jetstream.read(bus, stream, seq=first, next_by_subj=subject) for subject in subjects]
    return min((stored.stored_at for stored in found if stored), default=None)


async def queue_again(bus: Bus, subject: str, body: Body, is_json: bool, deadline: float) -> None:
    """Stores a copy of a request at the end of a lane, with the deadline that it has now."""
    try:
        parameters = {**(body.get("parameters") or {}), "timeout": max(1, int((deadline - time.monotonic()) * 1e6))}
        await jetstream.store(bus, subject, encode({**body, "parameters": parameters}, is_json))
    except (*BROKER_ERRORS, TypeError, ValueError) as error:
        raise InferenceError(Code.UNAVAILABLE, f"the request had to be queued again, which failed: {error}") from None
