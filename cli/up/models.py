"""Waits for the models of `up` to load, and says what came of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from math import inf

from ...runtime.logs import log
from ...runtime.process import StartError
from ...schemas.fleet.view import NO_GPU_WORKER, NO_WORKER, UNLOADED
from ...schemas.urls import without_credentials

Index = list[dict[str, str]]
_QUIET_SECONDS = 5.0
# The pause between two looks at the index grows with it, so that they take a small part of the gateway's time.
_LOOK_SECONDS_EACH = 1e-4
_MOST_LISTED = 50


def _is_wanted(entry: dict[str, str]) -> bool:
    """Whether an entry of the index is for a model that someone has asked to load."""
    return bool(entry.get("state")) and entry.get("reason") != UNLOADED


def _has_failed(entry: dict[str, str]) -> bool:
    """Whether a model failed to load. One that `--models` leaves to others has not, nor an ensemble that calls it."""
    return _is_wanted(entry) and entry["state"] != "READY" and not entry.get("reason", "").endswith(NO_WORKER)


async def settled_index(read: Callable[[], Awaitable[Index | None]], chosen: list[str]) -> Index:
    """Reads the repository index until no model is loading. `chosen` is `--models`."""

    def is_settled(entry: dict[str, str]) -> bool:
        is_expected = not chosen or entry["name"] in chosen
        # A worker that has no GPU for a model gives a reason of its own.
        awaits_worker = is_expected and entry.get("reason") in (NO_WORKER, NO_GPU_WORKER)
        return entry.get("state") != "LOADING" and not awaits_worker

    speak_at, pause = time.monotonic() + _QUIET_SECONDS, 0.025
    while (index := await read()) is None or not all(map(is_settled, index)):
        if index and time.monotonic() > speak_at:
            # In explicit mode each look lists the repositories.
            speak_at, pause = inf, 0.25
            loading = [entry["name"] for entry in index if not is_settled(entry)]
            log.info(
                "still loading; each model serves once it is ready", models=loading[:_MOST_LISTED], count=len(loading)
            )
        await asyncio.sleep(max(pause, _LOOK_SECONDS_EACH * len(index or ())))
    return index


def require_all_loaded(index: Index) -> None:
    if failed := list(filter(_has_failed, index)):
        reasons = dict.fromkeys(f"  {entry['name']}: {entry.get('reason', '')}" for entry in failed)
        raise StartError("\n".join(["failed to load all models, and --exit-on-error is set", *reasons]))


def describe_models(index: Index, places: list[str]) -> list[str]:
    """The first lines of the summary. Of many models it lists only those that are not ready."""
    wanted = list(filter(_is_wanted, index))
    repositories = ", ".join(without_credentials(r) if "://" in r else r for r in places)
    ready = sum(entry["state"] == "READY" for entry in wanted)
    width = max((len(entry["name"]) for entry in index), default=0)
    lines = [f"inferfleet is ready: serving {ready} of {len(wanted)} model versions in {repositories}", ""]
    listed = index if len(index) <= _MOST_LISTED else [entry for entry in wanted if entry["state"] != "READY"]
    for entry in listed[:_MOST_LISTED]:
        version = f"v{entry['version']}" if "version" in entry else ""
        state = f"{entry['state']}  {entry.get('reason', '')}" if _is_wanted(entry) else "not loaded"
        lines.append(f"  {entry['name']:{width}}  {version:4} {state}".rstrip())
    if len(index) > _MOST_LISTED:
        lines.append("  `inferfleet status` lists the models")
    return lines
