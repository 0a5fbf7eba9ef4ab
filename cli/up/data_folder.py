"""The folder in which `up` keeps its brokers' data."""

import argparse
import fcntl
import os
import re
import shutil
from pathlib import Path
from typing import IO

from ...runtime.process import StartError
from ...runtime.storage.folders import user_state
from ...runtime.storage.named import open_named
from ...schemas.fleet.catalog import digest_of
from ...schemas.urls import without_credentials

_ENOUGH_BYTES = 16 << 20


def default_folder(options: argparse.Namespace) -> Path:
    """This fleet's data folder: the same at the next `up`, and not that of other repositories or a fleet beside it."""
    places = sorted(
        without_credentials(place) if "://" in place else os.path.realpath(os.path.expanduser(place))
        for place in options.model_repository
    )
    places += sorted({named.place for named in open_named(options.model)})
    name = re.sub(r"[^A-Za-z0-9_-]", "", os.path.basename(places[0]))[:40]
    identity = digest_of([*map(os.fsencode, places), options.namespace])[:12]
    try:
        return user_state() / "fleets" / f"{name or 'models'}-{options.nats_port}-{identity}"
    except OSError as error:
        raise StartError(f"there is no place for the queues: {error.strerror}. Give --data-dir") from None


def lock_folder(folder: Path) -> IO[str]:
    """Keeps other fleets out for as long as the result is open, and other users out of the brokers' files."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for broker in ("nats", "redis"):
            (folder / broker).mkdir(exist_ok=True)
            (folder / broker).chmod(0o700)
    except BlockingIOError:
        raise StartError(f"--data-dir: another fleet is using {folder}") from None
    except OSError as error:
        raise StartError(f"--data-dir: cannot use {folder}: {error.strerror}") from None
    return lock


def has_room(folder: Path) -> bool:
    """Whether NATS can start there. On a full disk it would hang, or leave out the streams that it cannot write to."""
    return shutil.disk_usage(folder).free >= _ENOUGH_BYTES
