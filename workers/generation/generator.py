"""What a backend that generates text must do. It forms its own batches, so it is given requests one by one."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...schemas.errors import InferenceError
from ...schemas.wire.generation import Generation, Progress
from ...schemas.wire.messages import Request
from ..backends.base import Backend


@dataclass(eq=False)
class Run:
    # Its `max_tokens` is set, and within the model's ceiling and `max_length`.
    generation: Generation
    # None where the generator has no tokenizer.
    tokens: list[int] | None
    # For any thread. The last call has a `finish`, or is an error. Calls after an abort are dropped.
    emit: Callable[[Progress | InferenceError], None]
    # What the generator's `plan` gave, or for a task that generates nothing, its `convert`.
    plan: Any = None
    # For any thread: the model's seconds, prompt tokens and completion tokens that it has used since the last call.
    spend: Callable[[float, int, int], None] = lambda *_: None
    is_background: bool = False


class Load(NamedTuple):
    running: int = 0
    # Started here, and waiting or preempted.
    waiting: int = 0
    # The share of the KV cache that requests hold, from 0 to 1. None where it is not known.
    kv_use: float | None = None
    # Since the start. Prompt tokens count as they are computed or found in the cache.
    prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Generator(Backend):
    """Unless it says otherwise, a method is called on the event loop, and must not block."""

    # The most tokens of a prompt and its answer together. 0 where that is not known.
    max_length = 0
    # The model's own default, if it has one.
    default_max_tokens: int | None = None
    # Call it, on any thread, when `has_room` may have changed.
    on_change: Callable[[], object] = staticmethod(lambda: None)

    async def begin(self, to_model_thread: Callable[[Callable[[], None]], None]) -> None:
        """Before the first request. Work for the model's thread is watched for hangs, one call at a time."""

    def encode(self, generation: Generation) -> list[int] | None:
        """The prompt's tokens, or an InferenceError. It is called on other threads, several at once."""
        return None

    def plan(self, generation: Generation, tokens: list[int] | None) -> Any:
        """Prepares what a run needs, such as its grammar, or raises InferenceError.

        For a generation that `is_constrained` it is called on other threads, several at once.
        """
        return None

    @abstractmethod
    async def convert(self, generation: Generation) -> Progress:
        """The `token_ids` for the task `tokenize`, or the `text` for `detokenize`. Raises InferenceError."""

    @abstractmethod
    def has_room(self, run: Run | None) -> bool:
        """Whether this run could start without holding up others, or with None a small one. True when idle."""

    def has_spare_room(self, run: Run | None) -> bool:
        """As `has_room`, for background work, which should leave room for a live request. True when idle."""
        return self.has_room(run)

    @abstractmethod
    def start(self, run: Run) -> None: ...

    @abstractmethod
    def abort(self, run: Run) -> None:
        """Stops its work and frees what it holds. Does nothing for one that has ended."""

    @abstractmethod
    def runs(self) -> list[Run]:
        """Those that it is working on, by its own books."""

    @abstractmethod
    def load(self) -> Load: ...

    def cached_length(self, tokens: list[int], salt: str) -> int:
        """About how many of these tokens it would not have to compute. `salt` is a generation's `cache_scope`."""
        return 0

    def gather(self, requests: list[Request]) -> Any:
        raise TypeError("a generator takes no batches")

    run = scatter = gather  # pyright: ignore[reportAssignmentType]
