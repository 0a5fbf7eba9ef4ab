"""`inferfleet keys new`: makes an API key, and prints it or adds it to a file."""

import argparse
import codecs
import fcntl
import os
import secrets
import sys
from pathlib import Path

from ..gateway.keys_format import KeysError, parse_keys, parse_options
from ..schemas.text import EncodingError, decode_text
from ..schemas.wire.tenants import key_id

# Lines that are added to a file that Windows has saved must be in its encoding.
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def run(options: argparse.Namespace) -> str | None:
    """Returns why it failed, if it did."""
    key, words = secrets.token_hex(32), " ".join(options.options).split()
    line = " ".join(["manage" if options.manage else "infer", key, *words])
    try:
        parse_options(words)
        if options.file:
            _append(Path(os.path.expanduser(options.file)), line)
            print(f"added the key with the id {key_id(key)} to {options.file}", file=sys.stderr)
    except (KeysError, EncodingError) as error:
        return f"inferfleet keys: {str(error).replace('--api-keys', '--file', 1)}"
    except OSError as error:
        return f"inferfleet keys: cannot write to {options.file}: {error.strerror}"
    print(line if not options.file and (words or options.manage) else key)
    return None


def _append(path: Path, line: str) -> None:
    """Adds a line in one write, unless gateways would then refuse the file."""
    with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        text = decode_text(data := file.read(), path, "replace")
        added = ("" if not text or text.endswith("\n") else "\n") + line + "\n"
        parse_keys(text + added, {})
        encoding = _ENCODINGS.get(data[:2], "utf-8")
        file.write(added.replace("\n", "\r\n" if "\r\n".encode(encoding) in data else "\n").encode(encoding))
