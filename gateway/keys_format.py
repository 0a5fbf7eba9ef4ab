"""Parses API keys from their file and their variables. No message repeats any part of a line."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..schemas.wire.tenants import MAX_TENANT_BYTES, key_id
from .grants import Grant, Right

KEY_VARIABLES = {Right.INFER: "INFERFLEET_INFER_KEYS", Right.MANAGE: "INFERFLEET_MANAGE_KEYS"}
_RIGHTS = {"infer": Right.INFER, "manage": Right.MANAGE}
# Visible ASCII, which every client can put in a header.
_KEY = re.compile(r"[!-~]{1,1024}")


class KeysError(ValueError):
    """Keys cannot be read, for the reason in the message."""


class _Option(NamedTuple):
    pattern: str
    convert: Callable[[str], Any]
    expected: str


_COUNT = _Option(r"[1-9][0-9]{0,8}", int, "a whole number from 1 to 999999999")
_NUMBER = _Option(r"(?=.*[1-9])[0-9]{1,6}(\.[0-9]{1,6})?", float, "a number above 0 and below 1000000, as 2 or 0.5")
_OPTIONS = {
    "tenant": _Option(rf"[!-~]{{1,{MAX_TENANT_BYTES}}}", str, f"1 to {MAX_TENANT_BYTES} visible ASCII characters"),
    "weight": _NUMBER,
    # U+FFFD stands for bytes that are not UTF-8, and would silently name no model.
    "models": _Option(
        r"[^,\ufffd]+(,[^,\ufffd]+)*",
        lambda text: frozenset(text.split(",")),
        "names with commas and no spaces between",
    ),
    "max_priority": _COUNT,
    "max_concurrent": _COUNT,
    "rate": _NUMBER,
}


class KeyLine(NamedTuple):
    number: int
    key: str
    right: Right
    options: dict[str, Any]


def parse_keys(text: str | None, environment: Mapping[str, str]) -> dict[str, Grant]:
    """The grant of each key in a file's text, if there is a file, and in the variables.

    A key that is given twice has the higher of its rights, and the options of both lines.
    """
    rights = dict(_in_variables(environment))
    options: dict[str, dict[str, Any]] = {key: {} for key in rights}
    lines = [] if text is None else _in_text(text)
    for number, key, right, given in lines:
        rights[key] = max(right, rights.get(key, right))
        for name, value in given.items():
            if options.setdefault(key, {}).setdefault(name, value) != value:
                raise KeysError(f"--api-keys: line {number} gives its key a second value of '{name}'")
    tenants = {key: options.setdefault(key, {}).get("tenant") or key_id(key) for key in rights}
    weights = _weights_of(lines, tenants)
    return {
        key: Grant(rights[key], **options[key] | {"id": key_id(key), "tenant": name, "weight": weights.get(name, 1.0)})
        for key, name in tenants.items()
    }


def _weights_of(lines: list[KeyLine], tenants: Mapping[str, str]) -> dict[str, float]:
    first: dict[str, KeyLine] = {}
    for line in lines:
        if weight := line.options.get("weight"):
            earlier = first.setdefault(tenants[line.key], line)
            if earlier.options["weight"] != weight:
                raise KeysError(f"--api-keys: lines {earlier.number} and {line.number} give one tenant two weights")
    return {tenant: line.options["weight"] for tenant, line in first.items()}


def _in_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, Right]]:
    for right, variable in KEY_VARIABLES.items():
        text = environment.get(variable, "")
        keys = text.replace(",", " ").split()
        if text and not (keys and all(map(_KEY.fullmatch, keys))):
            raise KeysError(f"{variable} must hold keys of visible ASCII characters, with commas between them")
        yield from ((key, right) for key in keys)


def _in_text(text: str) -> list[KeyLine]:
    lines: list[KeyLine] = []
    for number, line in enumerate(text.splitlines(), 1):
        if (words := line.split()) and not words[0].startswith("#"):
            try:
                lines.append(KeyLine(number, _key_in(words), _RIGHTS[words[0]], parse_options(words[2:])))
            except KeysError as error:
                raise KeysError(f"--api-keys: line {number}: {error}") from None
    if not lines:
        raise KeysError("--api-keys: the file holds no key")
    return lines


def _key_in(words: list[str]) -> str:
    # An option in the place of a forgotten key would be a key that anyone can guess.
    if words[0] not in _RIGHTS or len(words) < 2 or words[1].startswith(tuple(f"{name}=" for name in _OPTIONS)):
        raise KeysError("it must begin with 'infer KEY' or 'manage KEY'")
    if not _KEY.fullmatch(words[1]):
        raise KeysError("a key is 1 to 1024 visible ASCII characters")
    return words[1]


def parse_options(words: list[str]) -> dict[str, Any]:
    """The options among the words that follow a key, up to a comment."""
    options: dict[str, Any] = {}
    for place, word in enumerate(words, 1):
        if word.startswith("#"):
            break
        name, _, value = word.partition("=")
        if (option := _OPTIONS.get(name)) is None:
            raise KeysError(f"option {place} must be NAME=VALUE, with one of the names {', '.join(_OPTIONS)}")
        if name in options:
            raise KeysError(f"'{name}' is given twice")
        if not re.fullmatch(option.pattern, value):
            raise KeysError(f"'{name}' must be {option.expected}")
        options[name] = option.convert(value)
    return options
