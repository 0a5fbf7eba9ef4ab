"""The kinds of value that flags take. Each turns text into a value, or says what is wrong with it."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..schemas.urls import without_credentials
from ..schemas.wire.limits import HIGHEST_NESTING, HIGHEST_RANK, LOWEST_NESTING
from ..schemas.wire.names import Names, is_reply_subject


def _checked(convert: Callable[[str], Any], is_valid: Callable[[Any], Any], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if is_valid(value := convert(text)):
                return value
        except (ValueError, KeyError):
            pass
        # What is shown may look right, when the fault is in what is left out.
        is_cut_short = re.search(r"://[^,]*[/?#\[\]].*@", text)
        hint = "; its password, which is not shown, has a character that a URL cannot hold" if is_cut_short else ""
        raise argparse.ArgumentTypeError(f"{without_credentials(text)!r} is not {wanted}{hint}")

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    return _checked(str.lower, choices.__contains__, f"one of {', '.join(choices)}")


def _between(lowest: int, highest: int) -> Callable[[str], int]:
    return _checked(int, lambda number: lowest <= number <= highest, f"a number from {lowest} to {highest}")


def _are_urls(text: str, *schemes: str) -> bool:
    urls = [urlsplit(url) for url in text.split(",")]
    return all(url.scheme in schemes and (url.hostname or url.path) and url.port != 0 for url in urls)


_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
boolean = _checked(lambda text: _TRUTH[text.lower()], lambda _: True, "true or false")
port = _checked(int, lambda n: 0 < n < 65536, "a port from 1 to 65535")
port_or_off = _checked(int, lambda n: 0 <= n < 65536, "a port from 1 to 65535, or 0 for none")
count = _checked(int, lambda count: count > 0, "a whole number above 0")
count_or_none = _checked(int, lambda count: count >= 0, "a whole number from 0")
version = _checked(int, lambda version: 0 <= version < 10**18, "a version number")
replicas = _between(1, 5)
rank = _between(1, HIGHEST_RANK)
nesting = _between(LOWEST_NESTING, HIGHEST_NESTING)
seconds = _checked(float, lambda seconds: 0 < seconds < 1e9, "a number of seconds above 0")
share = _checked(float, lambda share: 0 <= share <= 1, "a number from 0 to 1")
otlp_url = _checked(
    str,
    lambda text: "," not in text and "@" not in text and _are_urls(text, "http", "https"),
    "a URL such as http://collector:4318; credentials go in OTEL_EXPORTER_OTLP_HEADERS",
)
delimiter = _checked(
    lambda text: "\t" if text in ("tab", "\\t") else text,
    lambda text: len(text) == 1 and text not in '"\r\n',
    "one character, or `tab`",
)
namespace = _checked(str, Names, "1 to 32 letters, digits, '-' and '_'")
nats_url = _checked(str, lambda text: _are_urls(text, "nats", "tls"), "a URL such as nats://127.0.0.1:4222")
redis_url = _checked(
    str, lambda text: _are_urls(text, "redis", "rediss", "unix"), "a URL such as redis://127.0.0.1:6379"
)
reply_prefix = _checked(
    str,
    lambda text: text.endswith(".") and not text.startswith("$") and is_reply_subject(text + "x", ""),
    "the start of a subject, with its last dot, such as _INBOX.",
)


def inbox_prefix(text: str) -> str:
    """Parses an inbox prefix, with or without its last dot, as NATS clients take it."""
    return reply_prefix(text.removesuffix(".") + ".")


def _in_seconds(text: str) -> float:
    number = text.strip().rstrip("ums")
    return float(number) / {"us": 1e6, "ms": 1e3, "s": 1}[text.strip()[len(number) :]] if text.strip() != "0" else 0.0


def _in_bytes(text: str) -> int:
    import humanfriendly  # Slow to import, and every role starts through this module.

    try:
        # It would read Kubernetes's `8Gi` as 8 GB, and anything that starts with a G as gigabytes.
        is_size = re.fullmatch(r"[0-9.]+ ?([KMGT]i?)?B?", text, re.IGNORECASE)
        return humanfriendly.parse_size(re.sub("(?i)i$", "iB", text)) if is_size else 0
    except humanfriendly.InvalidSize:
        return 0


def _ends(text: str) -> tuple[int, int]:
    least, dash, most = text.partition("-")
    return int(least), int(most if dash else least)


duration = _checked(_in_seconds, lambda seconds: 0 < seconds < 1e6, "a time with its unit, such as 500us, 50ms or 2s")
duration_or_zero = _checked(_in_seconds, lambda seconds: 0 <= seconds < 1e6, "0, or a time such as 500us or 2ms")
size = _checked(_in_bytes, lambda size: 1 << 20 <= size < 1 << 60, "a size of 1MiB or more, such as 512MiB or 8GB")
rate = _checked(float, lambda rate: 0 < rate <= 1e6, "a rate above 0, of at most a million a second")
span = _checked(_ends, lambda ends: 0 < ends[0] <= ends[1] < 1e7, "a whole number above 0, or a range such as 4-256")


def several(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """Makes a parser of values with commas between them. They come back in order, each once."""
    return lambda text: sorted({parse(part) for part in text.split(",")})


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def path(text: str) -> Path:
    # Path's own method raises for a user that does not exist.
    return Path(os.path.expanduser(text))
