"""Opens the folders and buckets that --model-repository names."""

import os

from ...schemas.errors import LoadError, missing_extra
from ..process import StartError
from .folders import local_folders
from .stores import Folder, Store


def open_stores(repositories: list[str]) -> list[Store]:
    stores = [_open_bucket(place) if "://" in place else Folder(local_folders([place])[0]) for place in repositories]
    return list({store.place: store for store in stores}.values())


def _open_bucket(url: str) -> Store:
    try:
        from .buckets import Bucket
    except ModuleNotFoundError as error:
        if error.name != "obstore":
            raise
        message = str(missing_extra("obstore", "s3")).replace("this model", "a repository in object storage")
        raise StartError(f"--model-repository: {message}") from None
    try:
        return Bucket(url, os.environ)
    except LoadError as error:
        raise StartError(f"--model-repository: {error}") from None
