"""Where a model's files are."""

import inspect
from pathlib import Path

from .errors import TritonModelException

_version_folder: Path | None = None


def set_model_dir(folder: Path) -> None:
    global _version_folder
    _version_folder = folder


def get_model_dir() -> str:
    """The folder that holds model.py. With no server, that is the model.py from which the call comes."""
    if _version_folder:
        return str(_version_folder)
    for caller in inspect.stack(context=0):
        names = caller.frame.f_globals
        if getattr(names.get("TritonPythonModel"), "__module__", None) == names.get("__name__", ""):
            return str(Path(caller.filename).absolute().parent)
    raise TritonModelException("with no server, get_model_dir works only inside a TritonPythonModel's methods")
