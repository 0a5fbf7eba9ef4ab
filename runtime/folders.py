"""The layout of a model repository on disk."""

from pathlib import Path

from ..schemas.listing import VERSION_NAME
from .process import StartError


def version_folders(model_folder: Path) -> dict[int, Path]:
    """As in Triton, a name with a leading zero is not a version."""
    return {
        int(path.name): path for path in model_folder.iterdir() if VERSION_NAME.fullmatch(path.name) and path.is_dir()
    }


def local_folders(repositories: list[str]) -> list[Path]:
    """Those that are not in object storage."""
    return [Path(place).expanduser().absolute() for place in repositories if "://" not in place]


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
