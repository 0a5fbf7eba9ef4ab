"""A model's files as a store lists them, and the fingerprints that tell when they have changed."""

import re
from typing import NamedTuple

from .catalog import digest_of

VERSION_NAME = re.compile(r"0|[1-9][0-9]{0,17}")
_CONFIGURATION = re.compile(r"config\.pbtxt|configs/([^/]+\.pbtxt)?")
_LITTER = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


class File(NamedTuple):
    size: int
    # Changes with the contents: `object:` and its ETag, or `file:` and its time.
    tag: str


# By path within the model's folder. A path that ends in a slash is a folder.
Listing = dict[str, File]
FOLDER = File(0, "")


def is_safe_path(path: str) -> bool:
    """Whether a path stays inside the folder that it is joined to."""
    parts = path.removesuffix("/").split("/")
    return "\0" not in path and "\\" not in path and not any(part in ("", ".", "..") for part in parts)


def files_of_version(files: Listing, version: int) -> Listing:
    """A version's own files, and those that all versions share."""

    def belongs(path: str) -> bool:
        top, slash, _ = path.partition("/")
        return top == str(version) or not (slash and VERSION_NAME.fullmatch(top))

    return {path: file for path, file in files.items() if belongs(path)}


def is_model_file(path: str) -> bool:
    """False for what Python, editors and file managers leave behind."""
    return not any(part.startswith(".") or part.endswith("~") or part in _LITTER for part in path.split("/"))


def fingerprint(files: Listing) -> str:
    """A digest of a listing's model files."""
    kind = "object" if any(file.tag.startswith("object:") for file in files.values()) else "file"
    return kind + digest_of([(ascii(path), *file) for path, file in sorted(files.items()) if is_model_file(path)])


def version_listing(files: Listing, version: int) -> Listing:
    """One version's files, without the configuration, which is compared by its meaning."""
    return {path: file for path, file in files_of_version(files, version).items() if not _CONFIGURATION.fullmatch(path)}


def version_fingerprint(files: Listing, version: int) -> str:
    return fingerprint(version_listing(files, version))
