"""What a supervisor tells a new instance. It travels on their socket, so no URL shows in a process list."""

from dataclasses import dataclass
from enum import StrEnum

from ..runtime.settings import Settings
from ..schemas.fleet.catalog import ModelSpec
from .placement import Slot

# By framework, the backends' modules that its template imports. Any other backend's instance is forked from Python's
# template, and imports its framework afterwards: TensorFlow and CUDA, for two, do not survive a fork.
PRELOADED = {
    "python": ("python.backend", "function.backend", "ensemble.backend"),
    "onnxruntime": ("onnx.backend",),
    "openvino": ("openvino",),
    "pytorch": ("pytorch.backend",),
    "llm": ("llm.backend",),
}
# A template's first words, unless they are the reason why it cannot.
CAN_FORK = "it can fork"
# Holds the place of an instance's mark in a template's environment.
NO_MARK = "-" * 16


class Fate(StrEnum):
    """What has become of the model version that an instance runs."""

    CANDIDATE = "candidate"
    SERVING = "serving"
    REPLACED = "replaced"
    UNLOADED = "unloaded"


@dataclass(frozen=True)
class Launch:
    settings: Settings
    spec: ModelSpec
    version: int
    folder: str
    slot: Slot
    threads: int
    # Its name in answers and logs, unique in the fleet.
    name: str
    # Whether it needs a turn from the rate limiter for each batch.
    is_limited: bool = False
    # Whether its worker may run several instances of this version, which can then share their weights.
    has_peers: bool = False
    # Its worker's flags.
    memory_budget: int | None = None
    gpu_memory_budget: int | None = None

    @property
    def digest(self) -> str:
        return self.spec.digest_for(self.version)
