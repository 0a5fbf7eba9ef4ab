"""The files and batches of OpenAI's API, as they are stored beside jobs and as callers see them."""

from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct

from .jobs import Document, JobRecord, decode

# The kinds of their documents. A batch's task has the same kind.
FILE, BATCH, BATCH_KEY = "file", "batch", "batch-key"
# Its task and its key are stored before a batch is, and wait this long for it.
CREATION_SECONDS = 30.0
# A batch has this long after its window to write its files.
GRACE_SECONDS = 86_400.0
ENDPOINTS = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/embeddings")


class BatchStatus(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"

    @property
    def has_ended(self) -> bool:
        return self in (BatchStatus.COMPLETED, BatchStatus.FAILED, BatchStatus.EXPIRED, BatchStatus.CANCELLED)


def _are_within(possible: frozenset[str] | None, models: frozenset[str] | None) -> bool:
    return models is None or (possible is not None and possible <= models)


class FileRecord(JobRecord):
    filename: str
    purpose: str
    created_at: int
    # Its document is kept for longer while a batch needs it.
    expires_at: float
    # Those that the key which uploaded it may use, or those of its batch. None stands for all.
    possible_models: frozenset[str] | None = None

    def is_within(self, models: frozenset[str] | None) -> bool:
        return _are_within(self.possible_models, models)


def describe_file(document: Document) -> dict[str, Any]:
    file = decode(document.data, FileRecord)
    return {
        "id": document.id,
        "object": "file",
        "bytes": document.blob.size if document.blob else 0,
        "created_at": file.created_at,
        "expires_at": int(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


class BatchProblem(Struct, frozen=True):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class BatchTokens(Struct):
    input: int = 0
    cached: int = 0
    output: int = 0


class BatchKey(JobRecord):
    """Names the batch that an Idempotency-Key has made, since a batch's id tells its age and not its key."""

    batch_id: str
    # Of the request.
    digest: bytes
    created_at: float


class BatchPlan(JobRecord):
    """What the check of a batch's input found. Its document keeps the jobs, and its blob has an entry a line."""

    total: int
    refused: int
    # The model of every line that runs, if they have one.
    model: str | None
    # What its jobs take in the store without their results, about.
    request_bytes: int = 0


class BatchRecord(JobRecord):
    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    created_at: float
    expires_at: float
    # How long its output and error files are kept.
    output_seconds: float
    metadata: dict[str, str] | None = None
    webhook: str = ""
    # What its lines get from the request and the key that made it. None allows every model.
    headers: list[tuple[str, str]] = msgspec.field(default_factory=list)
    allowed_models: frozenset[str] | None = None
    max_priority: int = 0
    status: BatchStatus = BatchStatus.VALIDATING
    # When it got each later status.
    times: dict[BatchStatus, int] = msgspec.field(default_factory=dict)
    # Why it has failed, or cannot end yet.
    problem: BatchProblem | None = None
    # Why its last lines could not be submitted, or have no result.
    refusal: BatchProblem | None = None
    model: str | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    # The lines that will have no job.
    refused: int = 0
    # The lines up to this number have been submitted.
    last_line: int = 0
    reads_input: bool = True
    # The ids of its output and error files. They are chosen before either is written, and shown once it has ended.
    file_ids: tuple[str, str] | None = None
    tokens: BatchTokens | None = None
    request_bytes: int = 0

    @property
    def possible_models(self) -> frozenset[str] | None:
        return frozenset([self.model]) if self.model else self.allowed_models

    def is_within(self, models: frozenset[str] | None) -> bool:
        """Whether it can only be work for these models. None stands for all."""
        return _are_within(self.possible_models, models)

    def fail(self, problem: BatchProblem) -> None:
        self.status, self.problem, self.reads_input = BatchStatus.FAILED, problem, False

    def describe(self) -> dict[str, Any]:
        output_id, error_id = self.file_ids if self.file_ids and self.tokens else (None, None)
        problems = [msgspec.structs.asdict(problem) for problem in (self.problem, self.refusal) if problem]
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "model": self.model,
            "errors": {"object": "list", "data": problems} if problems else None,
            "input_file_id": self.input_file_id,
            "completion_window": self.completion_window,
            "status": self.status.value,
            "output_file_id": output_id if self.completed else None,
            "error_file_id": error_id if self.failed else None,
            "created_at": int(self.created_at),
            "expires_at": int(self.expires_at),
            **{f"{status}_at": self.times.get(status) for status in BatchStatus if status != BatchStatus.VALIDATING},
            "request_counts": {"total": self.total, "completed": self.completed, "failed": self.failed},
            "usage": self.tokens and _describe_tokens(self.tokens),
            "metadata": self.metadata,
        }


def _describe_tokens(tokens: BatchTokens) -> dict[str, Any]:
    return {
        "input_tokens": tokens.input,
        "input_tokens_details": {"cached_tokens": tokens.cached},
        "output_tokens": tokens.output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": tokens.input + tokens.output,
    }
