"""What a backend is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...runtime.logs import log
from ...schemas.config.formats import choose_file
from ...schemas.config.hub import SOURCE
from ...schemas.config.model_config import Config
from ...schemas.errors import LoadError
from ...schemas.wire.messages import Request
from ..model.outcomes import Outcome, Pending
from ..placement import Slot

if TYPE_CHECKING:
    from ..model.host import Host


def similar_files(missing: Path) -> list[str]:
    """The names of the files beside a missing one that have its suffix."""
    return sorted(file.name for file in missing.parent.glob(f"[!.]*{missing.suffix}")) if missing.suffix else []


@dataclass(frozen=True)
class Context:
    folder: Path
    version: int
    slot: Slot
    threads: int
    host: "Host"
    has_peers: bool = False
    memory_budget: int | None = None
    gpu_memory_budget: int | None = None

    @property
    def version_folder(self) -> Path:
        return self.folder / str(self.version)

    def model_file(self, config: Config) -> Path:
        """The model's file or folder, which is there. For a model that names none, it is the version's folder."""
        files = self.version_folder
        path = files / choose_file(config, lambda name: (files / name).exists())
        if not path.exists():
            hint = f"; default_model_filename can name one of {others}" if (others := similar_files(path)) else ""
            raise LoadError(f"{path} does not exist{hint}")
        if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise LoadError(f"{path} is a Git LFS pointer; fetch the model with: git lfs pull")
        return path

    def hub_folder(self, config: Config) -> Path:
        """The folder of a model in the hub's format: the one that --model gave, or its version's in a repository."""
        if SOURCE not in config["parameters"]:
            return self.model_file(config)
        if not self.folder.is_dir():
            raise LoadError(f"this worker needs --model for '{config['name']}' too")
        return self.folder

    def fall_back_to_cpu(self, why: LoadError) -> None:
        """Warns that a backend cannot use its GPU and will run on the CPU. Raises where the model insists on a GPU."""
        if not self.slot.may_use_cpu:
            raise why
        log.warning("running on the CPU, though there is a GPU", reason=str(why))


class Backend(ABC):
    """A batch goes through `gather`, `run` with `wait`, and `scatter`, which are timed apart, on the loading thread.

    Requests have been checked and reshaped, and name the outputs that they want. If any step raises, the batch is
    split until the request at fault stands alone.
    """

    # Whether a model can keep state of its own from one run to the next.
    may_keep_state = True
    # It has been seen to do so, and its sequences' implicit state is therefore not the whole of their state.
    has_own_state = False
    # It only calls other models, so its batches run on the event loop, and no request can have killed it.
    only_forwards = False
    # Whether a request's rows can be run apart, and their results joined.
    takes_any_rows = False
    # Its INVALID_ARGUMENT is a caller's mistake, and does not count as the model's failure, as Triton's would.
    checks_requests = False
    # Two batches may be under way at once. Then only `run` is on the loading thread, and only it sees one at a time.
    overlaps = False
    # Where it can tell: the same for replicas of one model, and different for another.
    identity = ""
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

    def wait(self, produced: Any) -> Any:
        """Waits for a batch's result, for a backend whose `run` only starts the work."""
        return produced

    @abstractmethod
    def scatter(self, produced: Any, requests: list[Request]) -> Sequence[Outcome | Pending]:
        """Splits the result into an outcome for each request, in order. A pending one must have a response queue."""

    def free_memory(self) -> None:  # noqa: B027
        """Frees what it can after a batch has run out of memory, before that is tried in parts."""

    def end_sequence(self, sequence_id: int | str, reason: str) -> None:  # noqa: B027
        """Forgets a sequence. It is called once for each that started here, between batches."""

    def close(self) -> None:  # noqa: B027
        """Releases the model. It is called once, when the instance stops in good order."""
