"""A model's queue: one work-queue stream, with one pull consumer for each lane."""

from dataclasses import dataclass
from typing import Any

from ..schemas.catalog import ModelSpec
from ..schemas.config import window_seconds
from ..schemas.names import Lane, split_subject
from ..schemas.sequences import has_sequences
from . import jetstream
from .bus import Bus
from .logs import log

# A worker vouches for what its instances hold every second, so this only passes when a machine is lost.
ACK_WAIT_SECONDS = 4
# A backstop against unbounded memory, not an admission policy.
MAX_QUEUED = 1_000_000

# A sequence model's only consumer, which its router makes.
SEQUENCE_CONSUMER = "sequences"

ACK, HAND_BACK, STILL_WORKING = b"", b"-NAK", b"+WPI"


@dataclass(frozen=True)
class Storage:
    kind: str = "file"
    replicas: int = 1


async def ensure_stream(bus: Bus, storage: Storage, config: dict[str, Any]) -> None:
    name = config["name"]
    wanted = {**config, "storage": storage.kind, "num_replicas": storage.replicas}
    found = await jetstream.find(bus, f"STREAM.INFO.{name}")
    if found is None:
        await jetstream.call(bus, f"STREAM.CREATE.{name}", wanted)
        return
    if found["config"]["storage"] != storage.kind:
        # NATS cannot change this in place, and making the stream again would lose what it holds.
        wanted["storage"] = found["config"]["storage"]
        log.warning("a stream keeps the storage it was made with", stream=name, storage=wanted["storage"])
    if any(found["config"].get(key) != value for key, value in wanted.items()):
        await jetstream.call(bus, f"STREAM.UPDATE.{name}", {**found["config"], **wanted})


async def ensure_queue(bus: Bus, storage: Storage, spec: ModelSpec) -> None:
    stream, subject = bus.names.stream(spec.name), bus.names.infer(spec.name)
    config = {
        "name": stream,
        # Subjects that no lane serves are stored too, so that the scheduler can say what is wrong with them.
        "subjects": [subject, f"{subject}.>"],
        "retention": "workqueue",
        "discard": "new",
        "max_msgs": MAX_QUEUED,
    }
    await ensure_stream(bus, storage, config)
    if spec.error:
        return
    wanted = {lane.consumer: _consumer_config(bus, spec, lane) for lane in spec.lanes if not has_sequences(spec.config)}
    for consumer in (await jetstream.call(bus, f"CONSUMER.LIST.{stream}"))["consumers"] or []:
        name = consumer["name"]
        if name in wanted and all(consumer["config"].get(key) == value for key, value in wanted[name].items()):
            del wanted[name]
        elif name != SEQUENCE_CONSUMER or not has_sequences(spec.config):
            # Some fields cannot be updated. The stream keeps the messages meanwhile.
            await jetstream.find(bus, f"CONSUMER.DELETE.{stream}.{name}")
    for name, config in wanted.items():
        await jetstream.call(bus, f"CONSUMER.DURABLE.CREATE.{stream}.{name}", {"stream_name": stream, "config": config})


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
        "max_waiting": 1 if takes_turns(spec) else 8192,
    }


async def queued_models(bus: Bus) -> set[str]:
    """Every model that has a queue in this namespace."""
    models: set[str] = set()
    while True:
        page = await jetstream.call(bus, "STREAM.LIST", {"subject": bus.names.every("infer"), "offset": len(models)})
        before = len(models)
        for stream in page["streams"] or []:
            subject = stream["config"]["subjects"][0]
            if (
                subject.count(".") >= 2
                and bus.names.stream(model := split_subject(subject)[0]) == stream["config"]["name"]
            ):
                models.add(model)
        if len(models) in (before, page["total"]):
            return models


async def stored_by_lane(bus: Bus, model: str) -> dict[Lane, int]:
    """Requests in the queue, those being run included."""
    info = await jetstream.find(bus, f"STREAM.INFO.{bus.names.stream(model)}", {"subjects_filter": ">"})
    counts: dict[str, int] = (info["state"].get("subjects") or {}) if info else {}
    lanes = {subject: split_subject(subject)[1] for subject in counts}
    return {lane: counts[subject] for subject, lane in lanes.items() if lane is not None}
