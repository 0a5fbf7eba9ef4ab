"""One model version's sequences in Redis. The transitions themselves are the Lua scripts beside this file."""

import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgpack
from redis.asyncio import Redis
from redis.exceptions import RedisError

from ...schemas.config.sequences import SequenceRule, origin_of
from ...schemas.wire.names import Names
from ..telemetry.vitals import redis_trips

T = TypeVar("T")

# How long a record outlasts its deadline when no router runs.
_GRACE_SECONDS = 600
_INHERITED = "inherited:"
_TRANSACTION, _COMMIT, _SURVEY = (
    Path(__file__).with_name(f"sequence_{name}.lua").read_text() for name in ("transaction", "commit", "survey")
)
# Lua's msgpack has only one kind of string, which holds any bytes.
_pack: Callable[[Any], bytes] = msgpack.Packer(use_bin_type=False).pack


class RedisAway(Exception):
    """Redis did not answer, or refused. The call may still have taken effect."""


class Deposed(Exception):
    """Another router has taken this table over."""


class TransactionResult(NamedTuple):
    number: int
    has_lost_data: bool
    live: int
    waiting: int
    # None while no sequence is live.
    seconds_to_next_due: float | None
    events: list[list[Any]]
    # For a router that takes over: each open stream's reply subject and record.
    open_streams: list[tuple[str, str]]


# A step's key, generation, queue and number, and the fields to store.
Commit = tuple[str, str, str, str, list[str | bytes]]


def commit_of(
    key: str,
    generation: str,
    queue: str,
    number: int,
    reply: str,
    is_own: bool,
    answer: bytes,
    state: bytes,
    ending: str,
) -> Commit:
    """`is_own` says that its producer is our own client. An empty `state` leaves the stored one as it is."""
    fields: list[str | bytes] = ["reply", reply, "answer", answer]
    producer, token = origin_of(reply) if is_own else ("", 0)
    if producer:
        fields += f"by:{producer}", str(token)
    if state:
        fields += "state", state
    if ending:
        fields += "ending", ending
    return key, generation, queue, str(number), fields


def milliseconds(seconds: float) -> int:
    return ceil(seconds * 1000)


def as_bytes(text: str) -> bytes:
    """Recovers the bytes of a string in a transaction's events."""
    return text.encode(errors="surrogateescape")


class SequenceTable:
    def __init__(self, redis: Redis, names: Names, rule: SequenceRule, version: int) -> None:
        self.key = names.sequence_table(rule.model, version)
        self._redis = redis
        self._transaction, self._commit = redis.register_script(_TRANSACTION), redis.register_script(_COMMIT)
        self._constants = {
            "idle": milliseconds(rule.idle_seconds),
            "tombstone": max(1, milliseconds(rule.tombstone_seconds)),
            "grace": milliseconds(_GRACE_SECONDS),
            "backlog_size": rule.backlog_size,
            "saves_state": rule.saves_state,
            # By escaped tenant, for sequences that start. 1 unless it is given.
            "weights": {},
        }

    async def transact(self, fields: dict[str, Any]) -> TransactionResult:
        """Runs sequence_transaction.lua on `fields`. Without `now` among them, it uses Redis's clock."""
        data = _pack({**self._constants, "token": secrets.token_hex(6), **fields})
        reply = await _ask(self._transaction([self.key], [data]))
        if not reply:
            raise Deposed
        number, has_lost_data, live, waiting, next_due, events, streams = msgpack.unpackb(
            reply, unicode_errors="surrogateescape"
        )
        seconds, pairs = None if next_due is False else next_due / 1000, zip(streams[::2], streams[1::2], strict=True)
        return TransactionResult(number, has_lost_data, live, waiting, seconds, events, list(pairs))

    async def commit(self, steps: Sequence[Commit], turn: int) -> list[int]:
        """Runs sequence_commit.lua. `turn` is the number of the router's latest transaction."""
        return msgpack.unpackb(await _ask(self._commit([self.key], [_pack(steps), turn])))

    async def survey_unpinned(self) -> list[tuple[str, int, bool]]:
        """Lists the live sequences that named no version, once this one is not the newest. See sequence_survey.lua."""
        return msgpack.unpackb(await _ask(self._redis.register_script(_SURVEY)([self.key])))

    async def inherited(self) -> dict[str, str]:
        """The sequences that format 1 left, each with the tenant that has claimed it, if one has."""
        reading = self._redis.pipeline()
        reading.hgetall(self.key)
        reading.zrange(f"{self.key}:due", 0, -1)
        table, live = await _ask(reading.execute())
        if table.get(b"format") == b"1":
            return dict.fromkeys(map(bytes.decode, live), "")
        fields = {name.decode(): value.decode() for name, value in table.items()}
        return {name.removeprefix(_INHERITED): value for name, value in fields.items() if name.startswith(_INHERITED)}

    async def read(self, keys: Sequence[str], *fields: str) -> list[list[bytes | None]]:
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            pipeline.hmget(f"{self.key}:id:{key}", list(fields))
        return await _ask(pipeline.execute())

    async def page(self, cursor: int) -> tuple[int, dict[str, float]]:
        """Some live sequences with the seconds to their deadlines, and the next page's cursor: 0 after the last."""
        seconds, microseconds = await _ask(self._redis.time())
        cursor, members = await _ask(self._redis.zscan(f"{self.key}:due", cursor, count=500))
        return cursor, {key.decode(): due / 1000 - seconds - microseconds / 1e6 for key, due in members}


async def delete_table(redis: Redis, key: str) -> None:
    """Deletes a table's keys. They can be matched by pattern, since escaped names hold no special characters."""
    cursor = None
    while cursor != 0:
        cursor, keys = await _ask(redis.scan(cursor or 0, match=f"{key}:*", count=1000))
        await _ask(redis.unlink(key, *keys))


async def _ask(call: Awaitable[T] | T) -> Any:
    began = time.monotonic()
    try:
        return await call  # pyright: ignore[reportGeneralTypeIssues]
    except (RedisError, OSError) as error:
        raise RedisAway(str(error) or type(error).__name__) from None
    finally:
        redis_trips.note(time.monotonic() - began)
