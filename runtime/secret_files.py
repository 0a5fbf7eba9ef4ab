"""Secrets that are given as files. No message names a file, since someone may have given the secret in its place."""

import os
from pathlib import Path
from typing import Literal

from ..schemas.text import EncodingError, decode_text
from .process import StartError


def read_secret_file(file: str | Path, flag: str, errors: Literal["strict", "replace"] = "strict") -> str:
    try:
        return decode_text(Path(os.path.expanduser(file)).read_bytes(), flag, errors)
    except OSError as error:
        raise StartError(f"{flag}: cannot read the file: {error.strerror}") from None
    except EncodingError:
        raise StartError(f"{flag}: the file is not UTF-8 text") from None


def read_secret(file: str | Path, flag: str) -> str:
    """The one secret that a file holds, without the space around it."""
    if not (secret := read_secret_file(file, flag).strip()):
        raise StartError(f"{flag}: the file is empty")
    return secret
