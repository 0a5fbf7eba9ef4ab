"""Finds nats-server and redis-server, or on Debian and Ubuntu unpacks them into the user's cache, without root."""

import contextlib
import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ...runtime.process import StartError
from ...runtime.storage.folders import user_cache

_SBIN = ("/usr/local/sbin", "/usr/sbin", "/sbin")
_INSTALL_LINES = {
    "debian": "sudo apt-get install nats-server redis-server",
    "fedora": "sudo dnf install nats-server redis",
    "arch": "sudo pacman -S nats-server redis",
    "alpine": "sudo apk add nats-server redis",
    "darwin": "brew install nats-server redis",
}
_ANY_SYSTEM_LINE = (
    "a release from https://github.com/nats-io/nats-server/releases on your PATH, and your system's Redis package"
)


class Program(NamedTuple):
    path: str
    # What it needs added to its environment.
    environment: dict[str, str]


def find_broker(name: str) -> Program:
    if path := shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", os.defpath), *_SBIN])):
        return Program(path, {})
    system = _system()
    # Fedora's descendants, such as RHEL and Amazon Linux, do not share its package list.
    families = [system.get("ID", ""), *(like for like in system.get("ID_LIKE", "").split() if like != "fedora")]
    install = next((_INSTALL_LINES[family] for family in families if family in _INSTALL_LINES), _ANY_SYSTEM_LINE)
    if "debian" not in families:
        raise StartError(f"{name} is not installed. Install the brokers with: {install}")
    release = f"{system['ID']}-{system.get('VERSION_ID', 'testing')}-{platform.machine()}"
    try:
        root = user_cache() / "brokers" / release / name
        if not root.exists():
            _unpack(name, root)
    except (OSError, subprocess.SubprocessError) as error:
        said = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else ""
        detail = (said or str(error)).splitlines()[-1]
        # Older releases have no nats-server package.
        ways = f"{install} (or, where apt lacks them, with {_ANY_SYSTEM_LINE})"
        raise StartError(f"cannot unpack {name} ({detail}). Install the brokers with: {ways}") from None
    path = shutil.which(name, path=f"{root}/usr/bin{os.pathsep}{root}/usr/sbin")
    if path is None:
        raise StartError(f"{root} does not hold {name}. Delete that folder, or run: {install}")
    libraries = [str(folder) for pattern in ("usr/lib/*-linux-*", "lib/*-linux-*") for folder in root.glob(pattern)]
    return Program(path, {"LD_LIBRARY_PATH": os.pathsep.join(libraries)} if libraries else {})


def _system() -> dict[str, str]:
    with contextlib.suppress(OSError):
        return platform.freedesktop_os_release()
    return {"ID": sys.platform}


def _unpack(package: str, root: Path) -> None:
    root.parent.mkdir(parents=True, exist_ok=True)
    with open(root.parent / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=root.parent) as folder:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if root.exists():
            return
        print(f"{package} is not installed; unpacking the distribution's package into {root}", file=sys.stderr)
        scratch = Path(folder)
        try:
            _download(package, scratch, [])
        except subprocess.CalledProcessError:
            # The system's package lists are missing or stale, and updating those needs root.
            (scratch / "lists/partial").mkdir(parents=True)
            own_lists = ["-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
            _run(["apt-get", *own_lists, "update"], scratch)
            _download(package, scratch, own_lists)
        for archive in scratch.glob("*.deb"):
            _run(["dpkg-deb", "--extract", str(archive), "root"], scratch)
        (scratch / "root").rename(root)


def _download(package: str, folder: Path, apt_options: list[str]) -> None:
    """Downloads a package, and those of its dependencies that the system lacks."""
    plan = _run(["apt-get", *apt_options, "--simulate", "--no-install-recommends", "install", package], folder)
    lacking = re.findall(r"^Inst (\S+)", plan, re.MULTILINE)
    # redis-server is only a link to a program beside it, which is in redis-tools.
    linked = ["redis-tools"] if package == "redis-server" else []
    _run(["apt-get", *apt_options, "download", *{package, *linked, *lacking}], folder)


def _run(command: list[str], folder: Path) -> str:
    environment = {**os.environ, "LC_ALL": "C", "PATH": os.pathsep.join([os.environ.get("PATH", ""), os.defpath])}
    options = {"stdin": subprocess.DEVNULL, "cwd": folder, "env": environment, "timeout": 600}
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout
