"""The layout of a model repository on disk, and the folder for what is kept beside it."""

import errno
import os
import re
from pathlib import Path

from ...schemas.fleet.listing import VERSION_NAME
from ..process import StartError


def version_folders(model_folder: Path) -> dict[int, Path]:
    """A model's version folders, by number. As in Triton, a name with a leading zero is not a version."""
    return {
        int(path.name): path for path in model_folder.iterdir() if VERSION_NAME.fullmatch(path.name) and path.is_dir()
    }


def misnamed_versions(model_folder: Path) -> list[str]:
    names = (path.name for path in model_folder.iterdir() if path.is_dir())
    return sorted(name for name in names if re.fullmatch(r"(0|[vV]|[vV]ersion[_ -]?)[0-9]+", name))


def local_folders(repositories: list[str]) -> list[Path]:
    """The folders of the repositories that are not in object storage."""
    return [Path(os.path.expanduser(place)).absolute() for place in repositories if "://" not in place]


def require_repositories(repositories: list[str]) -> None:
    for root in local_folders(repositories):
        _require_repository(root)


def _require_repository(root: Path) -> None:
    try:
        if not root.is_dir():
            raise StartError(f"--model-repository: {root} is not a folder")
        is_a_model = any(
            (root / "config.pbtxt").exists() or any(folder.glob("model.*")) for folder in version_folders(root).values()
        )
    except OSError as error:
        raise StartError(f"--model-repository: cannot read {root}: {error.strerror}") from None
    if is_a_model:
        raise StartError(f"--model-repository: {root} is one model's folder; give the folder that holds it")


def user_cache() -> Path:
    """The user's cache folder, for what can be made again."""
    return _user_folder("XDG_CACHE_HOME", "~/.cache")


def user_state() -> Path:
    """The user's state folder, for what cannot be made again."""
    return _user_folder("XDG_STATE_HOME", "~/.local/state")


def _user_folder(variable: str, usual: str) -> Path:
    """An XDG folder. Raises OSError where there is none, as for a container's user that the system does not know."""
    place = os.environ.get(variable) or os.path.expanduser(usual)
    if place == usual:
        raise OSError(errno.ENOENT, "this user has no home folder")
    return Path(place, "inferfleet").absolute()


def require_cache_outside(cache: Path | None, repositories: list[str]) -> None:
    """Refuses a cache inside a repository, where its copies would be read as models and copied again."""
    if cache is None:
        return
    for root in local_folders(repositories):
        way = Path(os.path.relpath(os.path.realpath(cache), os.path.realpath(root))).parts
        # It starts with `..`, or with a hidden folder, which is no model.
        if not (way and way[0].startswith(".")):
            raise StartError(f"--repository-cache: {cache} is inside the repository {root}")
