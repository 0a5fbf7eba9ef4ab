"""A fleet of the tuning's own, on a copy of the model, so that nothing of the user's is changed."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from ...runtime.process import Child, StartError, describe_exit, spawn
from ...runtime.storage.folders import local_folders, require_repositories
from ...scheduler.repository.choices import Choices
from ...schemas.errors import quoted
from ..up.fleet import free_port

_READY_LINE = "inferfleet is ready"
_STOP_SECONDS = 15.0


@dataclass(frozen=True)
class TrialFleet:
    # The copy's.
    config_file: Path
    ports: dict[str, int]


def find_model(repositories: list[str], name: str) -> Path:
    require_repositories(repositories)
    folders = local_folders(repositories)
    if not repositories or len(folders) < len(repositories):
        raise StartError("--tune runs a copy of the model, so it needs a --model-repository that is a folder")
    # Among the folders' entries, so that a name cannot be a path.
    for folder in folders:
        if name in os.listdir(folder) and (folder / name).is_dir():
            return folder / name
    raise StartError(f"{', '.join(repositories)} has no model {quoted(name)}")


@contextlib.asynccontextmanager
async def trial_fleet(model: Path, helpers: list[Path], choices: Choices) -> AsyncIterator[TrialFleet]:
    """Runs a fleet for the block, with `helpers` loaded. `model` is left for the caller to load."""
    with tempfile.TemporaryDirectory(prefix="inferfleet-tune-") as scratch:
        repository, log_file = Path(scratch, "models"), Path(scratch, "up.log")
        for folder in {model, *helpers}:
            _copy(folder, repository / folder.name)
        ports = {name: free_port() for name in ("http", "grpc", "nats")}
        command = [sys.executable, "-P", "-m", "inferfleet.cli", "up"]
        command += [f"--model-repository={repository}", *(f"--{name}-port={port}" for name, port in ports.items())]
        command += ["--metrics-port=0", "--drain-timeout=1", "--model-control-mode=explicit", "--exit-on-error=true"]
        # A cache would answer the repeated inputs in the model's place.
        command += ["--cache-bytes=0", *(f"--load-model={folder.name}" for folder in helpers)]
        command += [
            f"--model-config-name={choices.model_config_name}",
            f"--backend-directory={choices.backend_directory}",
        ]
        command += [f"--backend-config={setting}" for setting in choices.backend_config]
        config_file = choices.config_file(repository / model.name)
        # The copy may be read-only, as its original was.
        config_file.parent.chmod(0o700)
        # The variables are meant for the user's fleet: its addresses, keys and folders.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("INFERFLEET_")}
        with log_file.open("w") as log:
            up = Child(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
        try:
            await _until_ready(up, log_file)
            yield TrialFleet(config_file, ports)
        finally:
            await up.stop(_STOP_SECONDS)


def _copy(source: Path, target: Path) -> None:
    """Copies a folder and follows its links, so that nothing written to the copy can reach the original."""
    try:
        shutil.copytree(source, target, ignore_dangling_symlinks=True)
        target.chmod(0o700)
    except OSError as error:
        raise StartError(f"cannot copy {source} to {target.parent} (TMPDIR moves that): {str(error)[:300]}") from None


async def _until_ready(up: Child, log_file: Path) -> None:
    ended = spawn(up.wait())
    try:
        while _READY_LINE not in (said := log_file.read_text(errors="replace")):
            if ended.done():
                last_lines = "\n".join(said.splitlines()[-5:])
                raise StartError(f"the fleet for tuning ended with {describe_exit(ended.result())}\n{last_lines}")
            await asyncio.wait([ended], timeout=0.05)
    finally:
        ended.cancel()
