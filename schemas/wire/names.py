"""Every subject, stream and consumer name that a fleet uses."""

import hashlib
import re
from dataclasses import dataclass
from typing import NamedTuple

DEFAULT_NAMESPACE = "inferfleet"
DEFAULT_REPLY_PREFIX = "_INBOX."
# NATS allows 255 bytes in a stream's name, and the namespace takes its share.
MAX_ESCAPED_NAME = 150
MAX_REPLY_LENGTH = 256

# How the broker spells the reply subject of a request that comes from another account.
OTHER_ACCOUNT = "_R_."
_RESERVED = re.compile(rb"[^A-Za-z0-9_-]")
_ESCAPED = re.compile(rb"~([0-9A-F]{2})")
_LANE = re.compile(r"(?:\.v(0|[1-9][0-9]{0,17}))?(?:\.p([1-9][0-9]{0,17})|(\.background))?(\.late|\.ahead)?")
_LITERAL_SUBJECT = re.compile(r"[!-)+-\-/-=?-~]+(?:\.[!-)+-\-/-=?-~]+)*")


def escape(name: str) -> str:
    """One subject token for any name: `resnet.v2` is `resnet~2Ev2`."""
    return _RESERVED.sub(lambda byte: b"~%02X" % byte[0][0], name.encode(errors="surrogateescape")).decode()


def unescape(token: str) -> str:
    return _ESCAPED.sub(lambda pair: bytes([int(pair[1], 16)]), token.encode()).decode(errors="replace")


def is_reply_subject(subject: object, prefix: str) -> bool:
    """Whether the fleet may publish to a subject that a caller named: an empty publish can delete a stream."""
    return (
        type(subject) is str
        and subject.startswith((prefix, OTHER_ACCOUNT))
        and len(subject) <= MAX_REPLY_LENGTH
        and _LITERAL_SUBJECT.fullmatch(subject) is not None
    )


def producer_inbox(reply_prefix: str, user: str) -> str:
    """The start of the subjects on which a user of the permission set listens."""
    return f"{reply_prefix}producer.{user}."


class Lane(NamedTuple):
    """The part of a model's queue that one subject feeds and one consumer serves."""

    version: int | None = None
    priority: int | None = None
    # Where instances put requests that a queue policy delays.
    is_late: bool = False
    # Where the leader puts requests that are to pass older ones. This twin of a lane exists only once that is needed.
    is_ahead: bool = False
    # The lowest lane, which takes the place of a priority. It too exists only once it is needed.
    is_background: bool = False

    @property
    def is_on_demand(self) -> bool:
        """Whether its consumer is made, and pulled from, only once the leader has seen a request in it."""
        return self.is_ahead or self.is_background

    @property
    def ahead(self) -> "Lane":
        return self._replace(is_ahead=True)

    @property
    def ordinary(self) -> "Lane":
        return self._replace(is_ahead=False) if self.is_ahead else self

    @property
    def suffix(self) -> str:
        version = "" if self.version is None else f".v{self.version}"
        priority = ".background" if self.is_background else "" if self.priority is None else f".p{self.priority}"
        return version + priority + (".late" if self.is_late else ".ahead" if self.is_ahead else "")

    @property
    def consumer(self) -> str:
        return self.suffix[1:].replace(".", "_") or "default"


def split_subject(subject: str) -> tuple[str, Lane | None]:
    """The model and lane of `<namespace>.<verb>.<model>[.v<N>][.p<N>|.background]`; no lane for another ending."""
    token, dot, rest = subject.split(".", 2)[2].partition(".")
    match = _LANE.fullmatch(dot + rest)
    if match is None:
        return unescape(token), None
    version, priority = (None if number is None else int(number) for number in match.group(1, 2))
    return unescape(token), Lane(version, priority, match[4] == ".late", match[4] == ".ahead", bool(match[3]))


@dataclass(frozen=True)
class Names:
    namespace: str = DEFAULT_NAMESPACE

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}", self.namespace):
            raise ValueError(f"a namespace is 1 to 32 letters, digits, '-' and '_', not {self.namespace!r}")

    def infer(self, model: str, lane: Lane | None = None) -> str:
        return f"{self.namespace}.infer.{escape(model)}{lane.suffix if lane else ''}"

    def queue_subjects(self, model: str) -> list[str]:
        """Subjects that no lane serves are stored too, so that the leader can say what is wrong with them."""
        return [subject := self.infer(model), f"{subject}.>"]

    def cancel(self, model: str) -> str:
        return f"{self.namespace}.cancel.{escape(model)}"

    def every(self, verb: str) -> str:
        return f"{self.namespace}.{verb}.>"

    def unchecked(self, verb: str, rest: str = ">") -> str:
        """Where the permission set puts what producers publish, for a gateway to check."""
        return f"{self.namespace}.unchecked.{verb}.{rest}"

    def internal(self, *tokens: str) -> str:
        """A subject that only the fleet's own roles use."""
        return ".".join((self.namespace, "fleet", *tokens))

    def turn(self, model: str, lane: Lane) -> str:
        return self.internal("turn", escape(model), lane.consumer)

    @property
    def queues(self) -> str:
        return f"{self.namespace}.queues"

    def length(self, model: str) -> str:
        return self.internal("length", escape(model))

    def drop(self, model: str) -> str:
        return self.internal("drop", escape(model))

    def overtaking(self, model: str) -> str:
        return self.internal("overtaking", escape(model))

    def holdings(self, worker: str) -> str:
        return self.internal("holdings", worker)

    def store_usage(self, member: str) -> str:
        return self.internal("store-usage", member)

    def tenant_counts(self, member: str) -> str:
        return self.internal("tenant-counts", member)

    def gpus(self, worker: str) -> str:
        return self.internal("gpus", worker)

    def count_tokens(self, model: str, version: int | None) -> str:
        return self.internal("count-tokens", escape(model), str(version))

    def control(self, scheduler: str) -> str:
        return self.internal("control", scheduler)

    def upload(self, key: str) -> str:
        return self.internal("upload", key)

    def router(self, model: str) -> str:
        return self.internal("router", escape(model))

    def inquiries(self, model: str) -> str:
        return self.internal("sequences", escape(model))

    def orders(self, address: str) -> str:
        return self.internal("orders", address)

    def checkpoint(self, model: str, version: int) -> str:
        return self.internal("witness", escape(model), str(version))

    def sequence_table(self, model: str, version: int) -> str:
        """The Redis key of a model version's sequence table."""
        return f"{self.namespace}:sequences:{escape(model)}:{version}"

    def stream(self, model: str) -> str:
        return f"{self._stream_prefix}_{escape(model)}"

    def model_of(self, stream: str) -> str | None:
        """The model whose queue has this name, if it is one of this namespace."""
        model = unescape(stream.removeprefix(self.stream("")))
        return model if self.stream(model) == stream else None

    @property
    def catalog_stream(self) -> str:
        return f"{self._stream_prefix}-catalog"

    @property
    def marks_stream(self) -> str:
        return f"{self._stream_prefix}-begun"

    @property
    def upload_stream(self) -> str:
        return f"{self._stream_prefix}-uploads"

    @property
    def dead_letter_stream(self) -> str:
        return f"{self._stream_prefix}-dead-letters"

    @property
    def usage_stream(self) -> str:
        return f"{self._stream_prefix}-usage"

    @property
    def job_queue_stream(self) -> str:
        return f"{self._stream_prefix}-job-queue"

    def job_stream(self, tenant: str) -> str:
        """A tenant's name may be too long for a stream's."""
        return f"{self._stream_prefix}-jobs-{hashlib.sha256(tenant.encode()).hexdigest()[:24]}"

    @property
    def _stream_prefix(self) -> str:
        # The first underscore ends the namespace, so that two namespaces never share a queue.
        return self.namespace.replace("_", "~5F")
