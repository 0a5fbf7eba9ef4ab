"""Jobs as they are stored, and as callers see them."""

import hashlib
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from .errors import Code, InferenceError

FORMAT = 1
# An id is a name, which an idempotency key decides, and then digits that tell it from an earlier job of that name.
NAME_DIGITS, ID_DIGITS = 24, 32
# The kind of the document that keeps a group's jobs.
GROUP = "group"
encode = msgspec.msgpack.Encoder().encode
_BOUNDARY = re.compile(r'boundary="?([^";]+)')


class JobStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"

    @property
    def has_ended(self) -> bool:
        return self not in (JobStatus.QUEUED, JobStatus.RUNNING)


@dataclass(frozen=True)
class JobLimits:
    max_job_bytes: int = 256 << 20
    # Of one tenant.
    max_job_storage: int = 2 << 30
    max_waiting_jobs: int = 1_000_000
    job_timeout: float = 86_400.0
    job_retention: float = 86_400.0


class JobTooLarge(InferenceError):
    def __init__(self, limit: int) -> None:
        super().__init__(Code.INVALID_ARGUMENT, f"the job is over the limit of {limit} bytes (--max-job-bytes)")


class Blob(Struct, frozen=True):
    """Bytes that are stored in chunks, in their tenant's stream."""

    token: str
    size: int
    sequences: list[int]


class JobRequest(Struct, omit_defaults=True):
    """The HTTP request that a job repeats. It holds no credentials."""

    model: str
    path: str
    # Values are in Latin-1, as HTTP has them.
    headers: list[tuple[str, str]] = []
    body: bytes = b""
    max_priority: int = 0
    # How many of a batch's rows are its own, for its share of the batch's time.
    rows: int = 1
    webhook: str = ""
    # For whoever submits a group.
    label: str = ""

    def digest(self) -> bytes:
        """The same for a request that is sent again, for which a client may choose another boundary for its form."""
        kind = next((value for name, value in self.headers if name.lower() == "content-type"), "")
        boundary = _BOUNDARY.search(kind)
        digest = hashlib.sha256(encode([self.path, self.webhook]))
        digest.update(self.body.replace(boundary[1].encode("latin-1"), b"") if boundary else self.body)
        return digest.digest()


class JobRecord(Struct, kw_only=True):
    """What every stored record has."""

    format: int = FORMAT
    # Holds what is too large for the record itself.
    blob: Blob | None = None


class Submission(JobRecord):
    """What is known when a job is accepted. It is never written again."""

    id: str
    request: JobRequest
    created_at: float
    expires_at: float
    # The number of its entry in the queue.
    entry: int = 0
    digest: bytes = b""


class JobState(JobRecord):
    """How far a job has got. One that has never been taken has none stored."""

    status: JobStatus = JobStatus.QUEUED
    started_at: float | None = None
    finished_at: float | None = None
    error: str = ""
    # The member that runs it, and how many have died while they did.
    runner: str = ""
    lost_runners: int = 0
    # How often the fleet could not take it for the moment, and why it last could not.
    refusals: int = 0
    refusal: str = ""
    # How many of those came after the model had begun to answer.
    cut_streams: int = 0
    # The response, for one that has succeeded or failed.
    code: int = 0
    headers: list[tuple[str, str]] = []
    body: bytes = b""

    @property
    def size(self) -> int:
        """The bytes of its response."""
        return self.blob.size if self.blob else len(self.body)


class Document(JobRecord):
    """An object of another API that is stored beside a tenant's jobs, such as an uploaded file."""

    kind: str
    id: str
    data: bytes
    kept_until: float
    # Of the stored one that this was read from, or 0 for a new one.
    revision: int = 0


class QueueEntry(JobRecord):
    """A job's place in the queue, or a whole task."""

    id: str = ""
    data: bytes = b""
    created_at: float = 0.0


class Task(NamedTuple):
    tenant: str
    data: bytes
    created_at: float

    @classmethod
    def of(cls, tenant: str, entry: QueueEntry) -> "Task":
        return cls(tenant, entry.data, entry.created_at)


class JobBacklog(NamedTuple):
    model: str
    tenant: str
    group: str
    waiting: int
    # Handed to the model, so they count in its own queue too.
    running: int


class Job(Struct):
    """A job as it was last read or written."""

    tenant: str
    group: str
    submission: Submission
    # The numbers under which its submission and its state are stored. The second is 0 while it has none.
    sequence: int
    revision: int = 0
    state: JobState = msgspec.field(default_factory=JobState)

    @property
    def id(self) -> str:
        return self.submission.id

    @property
    def request(self) -> JobRequest:
        return self.submission.request

    @property
    def status(self) -> JobStatus:
        return self.state.status

    def expiry(self) -> JobState:
        """The end of a job whose time is over."""
        error = f"it did not end within {self.submission.expires_at - self.submission.created_at:.0f} s (--job-timeout)"
        return JobState(JobStatus.EXPIRED, error=f"{error}: {self.state.refusal}" if self.state.refusal else error)

    def describe(self) -> dict[str, Any]:
        state = self.state
        record = {"id": self.id, "model": self.request.model, "status": state.status.value}
        times = {"created_at": self.submission.created_at, "started_at": state.started_at}
        return record | times | {"finished_at": state.finished_at} | ({"error": state.error} if state.error else {})


R = TypeVar("R", bound=JobRecord)


def decode(data: bytes, kind: type[R]) -> R:
    if (record := msgspec.msgpack.decode(data, type=kind)).format > FORMAT:
        raise InferenceError(Code.UNAVAILABLE, "a later release has stored this job; upgrade this gateway")
    return record
