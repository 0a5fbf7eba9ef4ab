"""Reads a backend's settings from the `parameters` of a configuration, where every value is a string."""

from collections.abc import Mapping
from typing import TypeVar

from ...schemas.config.model_config import SWITCH, Config, parameter
from ...schemas.errors import ConfigError, quoted

T = TypeVar("T")


def whole_number(config: Config, name: str, default: int = 0) -> int:
    if (text := parameter(config, name)) is None:
        return default
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise ConfigError(f"parameters.{name}", f"must be a whole number, not {quoted(text)}")
    return int(text)


def switch(config: Config, name: str, default: bool) -> bool:
    return choice(config, name, SWITCH, default)


def choice(config: Config, name: str, meanings: Mapping[str, T], default: T) -> T:
    """Reads a parameter that is one of `meanings`, in any case."""
    if (text := parameter(config, name)) is None:
        return default
    by_lower_case = {word.lower(): meaning for word, meaning in meanings.items()}
    if text.lower() not in by_lower_case:
        raise ConfigError(f"parameters.{name}", f"must be one of {', '.join(meanings)}, not {quoted(text)}")
    return by_lower_case[text.lower()]
