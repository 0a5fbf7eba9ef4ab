"""Which worker loads a sleeping model, and when another joins it."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from ....schemas.fleet.signals import wanted_instances


class Home(NamedTuple):
    """A worker that could load a model."""

    worker: str
    has_room: bool = True
    has_files: bool = False


def rank_of(worker: str, model: str) -> str:
    """Orders the workers differently for each model. One that comes or goes moves only its own share of them."""
    return hashlib.sha256(f"{worker}/{model}".encode(errors="replace")).hexdigest()


def in_order(model: str, homes: Iterable[Home]) -> list[str]:
    """The workers, the one that should load the model first. All work out the same order."""
    return [h.worker for h in sorted(homes, key=lambda h: (not h.has_room, not h.has_files, rank_of(h.worker, model)))]


def needs_another(queued: int, instances: int, arrivals_per_second: float, capacity: float | None) -> bool:
    """Whether a model's queue, running requests included, is more than the `instances` that it can have now."""
    depth = queued - instances
    return depth > 0 and wanted_instances(depth, instances, arrivals_per_second, capacity, 0) > instances
