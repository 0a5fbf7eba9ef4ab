"""The one error type that crosses the wire, and its status codes."""

from enum import StrEnum
from typing import Any


class Code(StrEnum):
    """gRPC status names."""

    CANCELLED = "CANCELLED"
    UNKNOWN = "UNKNOWN"
    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    NOT_FOUND = "NOT_FOUND"
    ALREADY_EXISTS = "ALREADY_EXISTS"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    RESOURCE_EXHAUSTED = "RESOURCE_EXHAUSTED"
    ABORTED = "ABORTED"
    UNIMPLEMENTED = "UNIMPLEMENTED"
    INTERNAL = "INTERNAL"
    UNAVAILABLE = "UNAVAILABLE"
    UNAUTHENTICATED = "UNAUTHENTICATED"


class InferenceError(Exception):
    """A request failed. `code` is a gRPC status name and `message` names the cause."""

    def __init__(self, code: Code, message: str, *, retry_after: float = 0.0) -> None:
        super().__init__(code, message)
        self.retry_after = retry_after
        self.code = code
        self.message = message
        # Which instance failed it, and its timings, where one did.
        self.served: dict[str, Any] = {}
        # An instance only passes it on, and no model has failed. It then names no instance, so a job is tried again.
        self.is_the_fleets = False

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    def within(self, context: str) -> "InferenceError":
        """The error to pass on in place of this one, whose message follows `context`."""
        # Its frames are in a cycle with it, and would keep the request's tensors until the collector runs.
        self.__traceback__ = None
        error = InferenceError(self.code, context + self.message)
        error.served, error.is_the_fleets = self.served, self.code is Code.UNAVAILABLE and not self.served
        return error


class QuotaExceeded(InferenceError):
    """An API key is over a limit of its own. HTTP tells that from an overloaded fleet, and gRPC does not."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(Code.RESOURCE_EXHAUSTED, message, retry_after=retry_after)


class LoadError(Exception):
    """A model cannot be served, for the reason in the message."""


class ConfigError(LoadError):
    """A fault in one field of a model's configuration. `field` is a path such as `input[0].dims`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


def invalid(message: str) -> InferenceError:
    return InferenceError(Code.INVALID_ARGUMENT, message)


def unknown_model(model: str, version: int | None = None) -> InferenceError:
    # Triton's clients match on the first four words.
    which = "" if version is None else f" version {version}"
    return InferenceError(Code.NOT_FOUND, f"Request for unknown model: {quoted(model)}{which} is not found")


def bad_subject(subject: str) -> InferenceError:
    return invalid(f"subject {quoted(subject)} must end in <model>[.v<N>][.p<N>]")


def expired() -> InferenceError:
    return InferenceError(Code.DEADLINE_EXCEEDED, "Request timeout expired")


def cancelled() -> InferenceError:
    return InferenceError(Code.CANCELLED, "the caller cancelled the request")


def quoted(value: object) -> str:
    """A caller's value as it may appear in a message: escaped and short."""
    if isinstance(value, str | bytes):
        return repr(value[:100]) + ("..." if len(value) > 100 else "")
    if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 200):
        return repr(value)
    return {dict: "a map", list: "a list", int: "a huge number"}.get(type(value), "a value of an unknown type")


def missing_extra(what: str, extra: str) -> LoadError:
    return LoadError(
        f"this model needs {what}. Install it with: pip install 'inferfleet[{extra}]' "
        f"(in a checkout: pip install '.[{extra}]')"
    )
