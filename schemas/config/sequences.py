"""What a model's `sequence_batching` asks for, what marks a request as a step, and why sequences end."""

import hashlib
from collections.abc import Container
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from ..errors import InferenceError, invalid, quoted
from ..wire.names import escape, unescape
from .model_config import Config, data_type_of, datatype_of, parameter

SequenceId = int | str

MAX_ID_BYTES = 256
# Longer times are cut to this, so that a deadline stays exact in Redis's arithmetic.
LONGEST_SECONDS = 1e9
# What Triton's schema has no field for comes from `parameters`, with these defaults.
SAVE_STATE = "inferfleet_save_state"
COUNTS = {
    "inferfleet_backlog_size": 1024,
    "inferfleet_backlog_microseconds": 0,
    "inferfleet_tombstone_microseconds": 60_000_000,
}
ID_LIMITS = {"INT32": 1 << 31, "UINT32": 1 << 32, "INT64": 1 << 63, "UINT64": 1 << 64, "BYTES": 0}
_FLAG_TYPES = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}


class Reason(StrEnum):
    ENDED = "ended"
    EXPIRED = "expired"
    RESTARTED = "restarted"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    FAILED = "failed"
    REFUSED = "refused"
    STOPPED = "stopped"
    LOST = "lost"
    # It goes on, on another instance.
    MOVED = "moved"


_EXPLANATIONS: dict[str, str] = {
    Reason.ENDED: "sequence ended, with its END flag",
    Reason.EXPIRED: "sequence expired, after max_sequence_idle_microseconds without a step",
    Reason.CANCELLED: "sequence ended, because one of its steps was cancelled",
    Reason.TIMED_OUT: "sequence ended, because one of its steps timed out",
    Reason.FAILED: "sequence ended, because one of its steps failed",
    Reason.REFUSED: "sequence refused, because the backlog was full",
    Reason.STOPPED: "sequence ended, by an operator",
    Reason.LOST: "sequence lost, because its instance died or a broker failed",
}


class ControlInput(NamedTuple):
    name: str
    # START, END, READY or CORRID.
    kind: str
    datatype: str
    false_true: list[Any]


def controls_of(config: Config) -> list[ControlInput]:
    controls = []
    for entry in config["sequence_batching"]["control_input"]:
        control = entry["control"][0]
        field = next((field for field in _FLAG_TYPES if control[field]), None)
        datatype = _FLAG_TYPES[field] if field else datatype_of(control["data_type"])
        kind = control["kind"].removeprefix("CONTROL_SEQUENCE_")
        controls.append(ControlInput(entry["name"], kind, datatype, control[field] if field else []))
    return controls


def has_sequences(config: Config) -> bool:
    """Whether callers send steps, which a router puts in order."""
    return "sequence_batching" in config and not is_iterative(config)


def is_iterative(config: Config) -> bool:
    return config.get("sequence_batching", {}).get("iterative_sequence", False)


def server_tensors(config: Config, side: str) -> dict[str, Config]:
    """The model's inputs or outputs that callers do not see, by their paths in the configuration."""
    if "sequence_batching" not in config:
        return {}
    tensors = {
        f"sequence_batching.state[{index}]": {**state, "name": state[f"{side}_name"]}
        for index, state in enumerate(config["sequence_batching"]["state"])
    }
    for index, control in enumerate(controls_of(config) if side == "input" else ()):
        entry = {"name": control.name, "data_type": data_type_of(control.datatype), "dims": [1]}
        tensors[f"sequence_batching.control_input[{index}]"] = entry
    return tensors


def model_tensors(config: Config, side: str) -> dict[str, Config]:
    """All of a model's inputs or outputs by name: the callers' and the server's."""
    return {entry["name"]: entry for entry in (*server_tensors(config, side).values(), *config[side])}


def slots_of(config: Config) -> int:
    """How many sequences one instance holds."""
    candidates = config["sequence_batching"].get("oldest", {}).get("max_candidate_sequences", 0)
    return candidates or config["max_batch_size"] or 1


class Mark(NamedTuple):
    # See `key_of`.
    key: str
    is_start: bool
    is_end: bool


def key_of(sequence_id: SequenceId, tenant: str = "") -> str:
    """A sequence's name in the fleet. 7 and "7" are two sequences, "i7" and "s7"; tenant ann's 7 is "tann:i7"."""
    key = f"s{sequence_id}" if isinstance(sequence_id, str) else f"i{sequence_id}"
    return f"t{escape(tenant)}:{key}" if tenant else key


def split_key(key: str) -> tuple[str, SequenceId]:
    """The tenant and the id that `key_of` was given."""
    tenant, _, key = key[1:].partition(":") if key[0] == "t" else ("", "", key)
    return unescape(tenant), key[1:] if key[0] == "s" else int(key[1:])


def id_in(key: str) -> SequenceId:
    return split_key(key)[1]


@dataclass(frozen=True)
class SequenceRule:
    model: str
    idle_seconds: float
    backlog_size: int
    backlog_seconds: float
    tombstone_seconds: float
    # All its state is implicit and in Redis, so any instance can carry a sequence on.
    saves_state: bool
    # The datatype of its CORRID control, if it has one.
    id_datatype: str = ""

    @classmethod
    def of(cls, config: Config) -> "SequenceRule":
        batching = config["sequence_batching"]
        size, backlog_us, tombstone_us = (int(parameter(config, name) or usual) for name, usual in COUNTS.items())
        return cls(
            config["name"],
            min(batching["max_sequence_idle_microseconds"] / 1e6, LONGEST_SECONDS),
            size,
            backlog_us / 1e6 or LONGEST_SECONDS,
            min(tombstone_us / 1e6, LONGEST_SECONDS),
            bool(batching["state"]) and (parameter(config, SAVE_STATE) or "true").lower() == "true",
            next((control.datatype for control in controls_of(config) if control.kind == "CORRID"), ""),
        )

    def mark(self, parameters: Any, tenant: str = "") -> Mark:
        given = parameters if type(parameters) is dict else {}
        sequence_id = given.get("sequence_id")
        is_start, is_end = given.get("sequence_start", False), given.get("sequence_end", False)
        if sequence_id and (type(is_start) is not bool or type(is_end) is not bool):
            raise invalid("the parameters sequence_start and sequence_end must be true or false")
        return Mark(self.key_for(sequence_id, tenant), is_start, is_end)

    def key_for(self, sequence_id: Any, tenant: str = "") -> str:
        """Raises for an id that the model does not take."""
        if not sequence_id:
            raise invalid(
                f"inference request to model '{self.model}' must specify a non-zero or non-empty correlation ID, "
                "as the parameter sequence_id"
            )
        if type(sequence_id) is int and 0 < sequence_id < ID_LIMITS.get(self.id_datatype, 1 << 64):
            return key_of(sequence_id, tenant)
        takes_strings = self.id_datatype in ("", "BYTES")
        if type(sequence_id) is str and takes_strings and len(sequence_id.encode()) <= MAX_ID_BYTES:
            return key_of(sequence_id, tenant)
        kinds = [f"a string of at most {MAX_ID_BYTES} bytes"] if takes_strings else []
        kinds += [] if self.id_datatype == "BYTES" else [f"a positive {self.id_datatype or 'UINT64'}"]
        raise invalid(
            f"model '{self.model}' takes a sequence_id that is {' or '.join(kinds)}, not {quoted(sequence_id)}"
        )

    def id_for_model(self, key: str, taken: Container[SequenceId]) -> SequenceId:
        """The id under which a model knows a sequence, which is none of the `taken` ones.

        A model keeps its own state by id, so a tenant's sequence gets an id that is derived from its whole key.
        """
        tenant, sequence_id = split_key(key)
        digest, is_derived = key.encode(), bool(tenant)
        while is_derived or sequence_id in taken:
            digest, is_derived = hashlib.sha256(digest).digest(), False
            if isinstance(sequence_id, str):
                sequence_id = digest[:16].hex()
            else:
                sequence_id = 1 + int.from_bytes(digest) % (ID_LIMITS.get(self.id_datatype, 1 << 63) - 1)
        return sequence_id

    def not_started(self, key: str, reason: str) -> InferenceError:
        """The error for a step whose sequence is not live. `reason` is why it ended, where that is known."""
        # Up to the colon, these are Triton's words.
        explanation = _EXPLANATIONS.get(reason, reason)
        return invalid(
            f"inference request for sequence {quoted(id_in(key))} to model '{self.model}' must specify the START flag "
            f"on the first request of the sequence{f': {explanation}' if explanation else ''}"
        )


def origin_of(reply: str) -> tuple[str, int]:
    """The producer and number in a reply subject.

    Our producers number replies, which shows a step that is sent again.
    """
    producer, _, token = reply.rpartition(".")
    return (producer, int(token)) if token.isdecimal() and len(token) < 15 else ("", 0)
