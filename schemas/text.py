"""Decodes the files that people write: configurations, labels, keys, inputs."""

import re
from typing import Literal

import webencodings

_REMEDY = "save the file as UTF-8"


class EncodingError(ValueError):
    """A file is in an encoding that is not read. The message names the file and the encoding wanted."""


def decode_text(data: bytes, name: object, errors: Literal["strict", "replace"] = "strict") -> str:
    """Decodes UTF-8, or UTF-16 with a byte-order mark, and turns every line ending into a line feed.

    `replace` is for a format whose comments may hold any bytes, and whose parser checks the rest.
    """
    try:
        text, _ = webencodings.decode(data, webencodings.UTF8, errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise EncodingError(f"{name}:{line} is not valid UTF-8; {_REMEDY}") from None
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise EncodingError(f"{name}:{line}: has a zero byte, so it is not text; {_REMEDY}")
    return re.sub(r"\r\n?", "\n", text)
