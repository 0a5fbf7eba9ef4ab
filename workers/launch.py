"""What a supervisor tells a new instance. It travels on their socket, so no URL shows in a process list."""

from dataclasses import dataclass
from enum import StrEnum

from ..runtime.settings import Settings
from ..schemas.fleet.catalog import ModelSpec
from .placement import Slot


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

    @property
    def digest(self) -> str:
        return self.spec.digest_for(self.version)
