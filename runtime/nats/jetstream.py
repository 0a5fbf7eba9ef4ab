"""The few JetStream calls that a fleet makes, in the forms that nats-server 2.9 has."""

import base64
import time
from collections.abc import AsyncIterator, Iterable
from datetime import datetime
from typing import Any, NamedTuple

import orjson
from msgspec import Struct
from nats import errors as nats_errors

from .bus import Bus

# A cluster that is electing a leader leaves calls unanswered.
_ANSWER_SECONDS = 2.0
# A stream that held a message so lately has not been removed for being idle.
_USED_SECONDS = 2.0
_STREAM_NOT_FOUND = 10059
_CONSUMER_NOT_FOUND = 10014
_MESSAGE_NOT_FOUND = 10037
_NOT_STORED = 10077
NOT_NOW = 10008
_NO_JETSTREAM = {"description": "JetStream does not answer; does nats-server run with --jetstream?"}
# By an error's code, the settings behind it, which the broker's own words leave out.
_SETTINGS = {
    10002: "the account's max_file or max_mem",
    10005: "the number of nodes that are up, and their max_file_store or max_memory_store",
    10023: "the server's max_file_store or max_memory_store",
    10026: "the account's max_consumers",
    10027: "the account's max_streams",
    10028: "the server's max_memory_store and the account's max_mem",
    10047: "the server's max_file_store, which follows its free disk unless it is set, and the account's max_file",
    10113: "the account's max_bytes_required",
    10121: "max_ack_pending",
    10122: "the account's disk_max_stream_bytes or memory_max_stream_bytes",
}


class JetStreamError(nats_errors.Error):
    def __init__(self, error: dict[str, Any]) -> None:
        self.code: int = error.get("err_code", 0)
        said: str = error.get("description", "unknown JetStream error")
        if self.code == _NOT_STORED:
            # What comes before the reason is a path on the broker's host, which callers need not learn.
            said = said.rpartition(": ")[2]
        # One code stands for a stream at its own limits and for a write that failed.
        self.is_full_stream = self.code == _NOT_STORED and said.startswith("maximum ")
        self.is_temporary = self.code == NOT_NOW
        super().__init__(f"{said} (see {_SETTINGS[self.code]} in NATS)" if self.code in _SETTINGS else said)


class Stored(NamedTuple):
    subject: str
    sequence: int
    # Seconds since 1970 on the broker's clock.
    stored_at: float
    data: bytes
    headers: dict[str, str] | None = None


class Delivery(Struct, gc=False):
    """What a delivered message's acknowledgement subject says."""

    attempt: int
    sequence: int
    stored_ns: int
    # Messages behind it that have never been delivered.
    pending: int
    # How many deliveries its consumer has made, this one included.
    position: int = 0

    @classmethod
    def parse(cls, ack_subject: str) -> "Delivery":
        tokens = ack_subject.split(".")
        # Later servers can put a domain and an account in front.
        attempt, sequence, position, stored_ns, pending = map(int, tokens[4:] if len(tokens) == 9 else tokens[6:11])
        return cls(attempt, sequence, stored_ns, pending, position)

    @property
    def identity(self) -> str:
        """The same on every delivery of one message, and different in a recreated stream."""
        return f"{self.sequence}@{self.stored_ns}"


def consumer_of(ack_subject: str) -> str:
    tokens = ack_subject.split(".")
    return tokens[3 if len(tokens) == 9 else 5]


def _checked(data: bytes) -> dict[str, Any]:
    reply = orjson.loads(data)
    if "error" in reply:
        raise JetStreamError(reply["error"])
    return reply


async def call(bus: Bus, operation: str, request: dict[str, Any] | None = None) -> dict[str, Any]:
    try:
        reply = await bus.request(
            f"$JS.API.{operation}", b"" if request is None else orjson.dumps(request), _ANSWER_SECONDS
        )
    except nats_errors.NoRespondersError:
        raise JetStreamError(_NO_JETSTREAM) from None
    return _checked(reply.data)


async def _call_all(bus: Bus, operation: str, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Makes many calls in one round trip. An error is left in its reply."""
    replies = await bus.request_all(f"$JS.API.{operation}", list(map(orjson.dumps, requests)), _ANSWER_SECONDS)
    return [orjson.loads(reply.data) if reply.data else {"error": _NO_JETSTREAM} for reply in replies]


async def find(bus: Bus, operation: str, request: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """As `call`, but None where the stream or consumer does not exist."""
    try:
        return await call(bus, operation, request)
    except JetStreamError as error:
        if error.code in (_STREAM_NOT_FOUND, _CONSUMER_NOT_FOUND):
            return None
        raise


async def list_all(bus: Bus, operation: str, field: str, request: dict[str, Any] | None = None) -> list[Any]:
    """Every page of a list of streams or consumers."""
    items: list[Any] = []
    while (page := await find(bus, operation, {**(request or {}), "offset": len(items)})) and page[field]:
        items += page[field]
        if len(items) >= page["total"]:
            break
    return items


async def store(bus: Bus, subject: str, data: bytes, timeout: float = 5.0) -> int:
    """Returns the message's number."""
    return _checked((await bus.request(subject, data, timeout)).data)["seq"]


async def store_all(bus: Bus, subject: str, messages: list[bytes], headers: list[dict[str, str]]) -> list[bool]:
    """Returns for each whether it was stored."""
    replies = await bus.request_all(subject, messages, _ANSWER_SECONDS, headers)
    return [bool(reply.data) and "error" not in orjson.loads(reply.data) for reply in replies]


async def look_into(bus: Bus, stream: str, operation: str, request: dict[str, Any]) -> dict[str, Any] | None:
    """As `find`, for a call about a stream's messages. Where it has none, only STREAM.INFO has a reply.

    nats-server 2.9.10 crashes if a stream's contents are asked for while someone else is creating it.
    """
    if bus.used_streams.get(stream, (0, 0.0)) < (epoch := bus.epoch, now := time.monotonic()):
        info = await find(bus, f"STREAM.INFO.{stream}")
        if info is None or not info["state"]["messages"]:
            return info if operation == "STREAM.INFO" else None
        bus.used_streams[stream] = epoch, now + _USED_SECONDS
    if (reply := await find(bus, f"{operation}.{stream}", request)) is None:
        bus.used_streams.pop(stream, None)
    return reply


async def read(bus: Bus, stream: str, **selector: Any) -> Stored | None:
    """Read one message and leave it where it is."""
    # A direct get is cheaper, but a replica may answer it, and a producer's headers can pass for its status.
    try:
        reply = await look_into(bus, stream, "STREAM.MSG.GET", selector)
    except JetStreamError as error:
        if error.code == _MESSAGE_NOT_FOUND:
            return None
        raise
    return None if reply is None else _stored(reply["message"])


async def read_all(bus: Bus, stream: str, sequences: Iterable[int]) -> list[Stored]:
    """Reads those of these messages that are still stored, from a stream that has just been looked into."""
    return await _read_each(bus, stream, [{"seq": sequence} for sequence in sequences])


async def read_last_of_each(bus: Bus, stream: str, subjects: list[str], at_once: int) -> AsyncIterator[Stored]:
    """Yields the latest message on each subject that has one. A round trip reads `at_once` of them."""
    for start in range(0, len(subjects), at_once):
        selectors = [{"last_by_subj": subject} for subject in subjects[start : start + at_once]]
        for stored in await _read_each(bus, stream, selectors):
            yield stored


async def subjects_in(bus: Bus, stream: str, pattern: str) -> list[str]:
    """The subjects that match a pattern and have a message. The broker lists 100,000 at most."""
    info = await look_into(bus, stream, "STREAM.INFO", {"subjects_filter": pattern})
    return list(info["state"].get("subjects") or ()) if info else []


async def _read_each(bus: Bus, stream: str, selectors: list[dict[str, Any]]) -> list[Stored]:
    replies = await _call_all(bus, f"STREAM.MSG.GET.{stream}", selectors)
    for reply in replies:
        if "error" in reply and reply["error"].get("err_code") != _MESSAGE_NOT_FOUND:
            raise JetStreamError(reply["error"])
    return [_stored(reply["message"]) for reply in replies if "error" not in reply]


def _stored(message: dict[str, Any]) -> Stored:
    stored_at = datetime.fromisoformat(message["time"]).timestamp()
    lines = base64.b64decode(message["hdrs"]).decode(errors="replace").split("\r\n") if "hdrs" in message else ()
    headers = {name: value for name, _, value in (line.partition(": ") for line in lines[1:])}
    return Stored(message["subject"], message["seq"], stored_at, base64.b64decode(message.get("data", "")), headers)


async def read_from(bus: Bus, stream: str, sequence: int) -> Stored | None:
    """The first message at or after `sequence`."""
    return await read(bus, stream, seq=sequence, next_by_subj=">")


async def delete(bus: Bus, stream: str, sequence: int) -> bool:
    """Returns whether this call removed it."""
    return (await delete_all(bus, stream, [sequence]))[0]


def drop_replaced(bus: Bus, stream: str, sequence: int) -> None:
    """Asks for the removal of a message that a later one on its subject has replaced, and does not wait.

    `max_msgs_per_subject` would do it, but nats-server 2.9 can come back from a kill with both and remove the later.
    """
    bus.send(f"$JS.API.STREAM.MSG.DELETE.{stream}", b'{"seq":%d,"no_erase":true}' % sequence, bus.new_inbox())


async def delete_all(bus: Bus, stream: str, sequences: Iterable[int]) -> list[bool]:
    """Returns for each whether this call removed it."""
    requests = [{"seq": sequence, "no_erase": True} for sequence in sequences]
    return ["error" not in reply for reply in await _call_all(bus, f"STREAM.MSG.DELETE.{stream}", requests)]
