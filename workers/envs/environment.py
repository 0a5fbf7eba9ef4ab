"""`EXECUTION_ENV_PATH`: how an instance starts itself again inside its model's own Python environment."""

import contextlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from ...schemas.errors import LoadError
from .archives import unpacked

_START_SECONDS = 120
_OUR_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# It has to run on any Python that an environment may hold.
_PROBE = """
import json, sys, sysconfig
try:
    import importlib.metadata
    installed = importlib.metadata.version("inferfleet")
except Exception:
    installed = ""
print(json.dumps([list(sys.version_info[:2]), sysconfig.get_config_var("EXT_SUFFIX"), installed]))
"""
# conda-pack's activate runs the packages' own scripts. A folder made by `conda create -p` has only those.
_ACTIVATE = """
{ if [ -f "$0/bin/activate" ]; then . "$0/bin/activate"
else for script in "$0"/etc/conda/activate.d/*.sh; do [ -f "$script" ] && . "$script"; done; fi; } >&2
exec env -0
"""


class Command(NamedTuple):
    """What stands in for `python -m inferfleet.workers`."""

    arguments: list[str]
    variables: dict[str, str]


class _Interpreter(NamedTuple):
    version: list[int]
    extension_suffix: str
    inferfleet: str


def command_for(place: str, model_folder: str) -> Command:
    """Raises LoadError, which says what to do."""
    path = Path(place).absolute()
    if not os.path.exists(path):
        raise LoadError(f"{path} does not exist")
    root = _find_root(path if path.is_dir() else unpacked(path, Path(model_folder).name), path)
    variables = _activated(root)
    python, found = _find_interpreter(root, variables)
    if found is None:
        # Copying a folder loses links and permissions, and its packages still suit this interpreter.
        if (packages := root / f"lib/python{_OUR_PYTHON}/site-packages").is_dir():
            return _borrowing([sys.executable, "-S"], [str(packages)], variables)
        raise LoadError(
            f"{path} has no bin/python that runs here, and no packages for Python {_OUR_PYTHON}. "
            f"Make it again with Python {_OUR_PYTHON}"
        )
    if found.extension_suffix == sysconfig.get_config_var("EXT_SUFFIX"):
        return _borrowing([python], [], variables)
    if found.inferfleet == (ours := importlib.metadata.version("inferfleet")):
        return Command([python, "-P", "-u", "-m", "inferfleet.workers"], variables)
    remedy = f", or install inferfleet {ours} in it" if found.version >= [3, 11] else ""
    has = "Python {}.{}".format(*found.version) + (f" and inferfleet {found.inferfleet}" if found.inferfleet else "")
    raise LoadError(f"{path} has {has}. Make it again with the worker's Python {_OUR_PYTHON}{remedy}")


def _find_root(folder: Path, path: Path) -> Path:
    """`tar czf env.tar.gz env` puts it one level down."""
    for root in (folder, *(() if folder == path else sorted(folder.iterdir()))):
        if any(root.glob("lib/python*")):
            return root
    raise LoadError(f"{path} is not a Python environment: name a venv, a conda environment or a conda-pack archive")


def _activated(root: Path) -> dict[str, str]:
    # The worker's PYTHONPATH would come before the environment's packages.
    hidden = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_SHLVL")
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    prefix = {"VIRTUAL_ENV" if (root / "pyvenv.cfg").exists() else "CONDA_PREFIX": str(root)}
    if bash := shutil.which("bash"):
        # conda-pack's script does nothing where it finds its own prefix set.
        given = variables if (root / "bin/activate").exists() else variables | prefix
        if not (listed := _output_of([bash, "-c", _ACTIVATE, str(root)], given)):
            raise LoadError(f"the activation script of {root} failed; the worker's log has what it said")
        variables = dict(entry.split("=", 1) for entry in listed.split("\0") if "=" in entry)
    # A venv's script names the place where it was made.
    for name, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")):
        variables[name] = os.pathsep.join(filter(None, (str(root / folder), variables.get(name))))
    return variables | prefix | {"PYTHONNOUSERSITE": "1"}


def _find_interpreter(root: Path, variables: dict[str, str]) -> tuple[str, _Interpreter | None]:
    for python in (str(root / "bin/python3"), str(root / "bin/python")):
        with contextlib.suppress(ValueError, IndexError):
            found = _Interpreter(*json.loads(_output_of([python, "-I", "-c", _PROBE], variables).splitlines()[-1]))
            # A venv's link may lead to another Python on this host than the one it was made with.
            if any(root.glob("lib/python{}.{}*".format(*found.version))):
                return python, found
    return "", None


def _output_of(command: list[str], variables: dict[str, str]) -> str:
    """Empty if it fails."""
    try:
        return os.fsdecode(subprocess.check_output(command, env=variables, timeout=_START_SECONDS))
    except (OSError, subprocess.SubprocessError):
        return ""


def _borrowing(python: list[str], first: list[str], variables: dict[str, str]) -> Command:
    standard = {os.path.dirname(os.__file__), sysconfig.get_config_var("DESTSHARED")}
    ours = [folder for folder in sys.path if folder not in standard and os.path.isdir(folder)]
    script = Path(__file__).with_name("borrowing.py")
    return Command([*python, "-P", "-u", str(script), json.dumps([first, ours])], variables)
