"""What a backend is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...schemas.config import Config
from ...schemas.messages import Request
from ..outcomes import Outcome, Pending, Result
from ..placement import Slot

if TYPE_CHECKING:
    from ..host import Host

__all__ = ["Backend", "Context", "Outcome", "Result"]


@dataclass(frozen=True)
class Context:
    folder: Path
    version: int
    slot: Slot
    threads: int
    host: "Host"

    def model_file(self, config: Config) -> Path:
        return self.folder / str(self.version) / config["default_model_filename"]


class Backend(ABC):
    """A batch goes through `gather`, `run` and `scatter`, which are timed apart. All run on the loading thread.

    Requests have been checked and reshaped, and name the outputs that they want. If any step raises, the batch is
    split until the request at fault stands alone.
    """

    # Whether a model can keep state of its own from one run to the next.
    may_keep_state = True
    # It only calls other models, so its batches run on the event loop, and no request can have killed it.
    only_forwards = False
    # The model's own word on whether it is ready, if it has one. It is called on another thread.
    is_ready: Callable[[], object] | None = None

    @abstractmethod
    def __init__(self, config: Config, context: Context) -> None:
        """Load the model, and complete `config` in place with what the model says about itself."""

    @abstractmethod
    def gather(self, requests: list[Request]) -> Any:
        """Turn requests into the model's input."""

    @abstractmethod
    def run(self, batch: Any) -> Any: ...

    @abstractmethod
    def scatter(self, produced: Any, requests: list[Request]) -> Sequence[Outcome | Pending]:
        """One for each request, in order. A pending request must have been given an outlet by the host."""

    def end_sequence(self, sequence_id: int | str, reason: str) -> None:  # noqa: B027
        """Called once for each sequence that started here, between batches."""

    def close(self) -> None:  # noqa: B027
        """Called once, when the instance stops in good order."""
