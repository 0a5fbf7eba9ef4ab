"""Detects an engine that seems to work for callers who have gone.

A serving engine's KV use cycles: prompts come in, and requests end and free their blocks. An orphaned one's only
climbs. So does that of one long generation that is wanted, so this only says when to check the callers.
"""

from math import inf
from typing import NamedTuple

from ...schemas.config.model_config import Config, parameter
from ...schemas.errors import ConfigError, quoted

_SETTLE, _DEFAULT_SETTLE_SECONDS = "orphan_settle_seconds", 20.0
_CHECKS_PLAIN = "check_plain_producers"


def settle_seconds(config: Config) -> float:
    if (text := parameter(config, _SETTLE)) is None:
        return _DEFAULT_SETTLE_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not 0 < seconds < inf:
        raise ConfigError(f"parameters.{_SETTLE}", f"must be a positive number of seconds, not {quoted(text)}")
    return seconds


def checks_plain_producers(config: Config) -> bool:
    text = parameter(config, _CHECKS_PLAIN) or "true"
    if text.lower() not in ("true", "false"):
        raise ConfigError(f"parameters.{_CHECKS_PLAIN}", f"must be true or false, not {quoted(text)}")
    return text.lower() == "true"


class Reading(NamedTuple):
    running: int
    waiting: int
    # None where it is not known.
    kv_use: float | None
    # Both since the engine's start.
    prompt_tokens: int
    generated_tokens: int


def _is_serving(before: Reading, after: Reading) -> bool:
    if after.waiting or after.prompt_tokens != before.prompt_tokens:
        return True
    # Windowed layers free blocks all through a generation, so a fall counts only where a request has ended.
    has_fallen = before.kv_use is None or after.kv_use is None or after.kv_use < before.kv_use
    return has_fallen and after.running < before.running


class Detector:
    def __init__(self, settle: float) -> None:
        self._settle = settle
        # The reading with which the present stretch without a sign of serving began, and the latest.
        self._first: Reading | None = None
        self._last: Reading | None = None
        self._since = 0.0

    def is_suspicious(self, reading: Reading, now: float) -> bool:
        """Whether to look for orphans now: true once for each settle time without a sign of serving."""
        last, self._last = self._last, reading
        if self._first is None or last is None or not (last.running and reading.running) or _is_serving(last, reading):
            self._first, self._since = reading, now
            return False
        # llama.cpp has no figure for KV use, and counts tokens only as a request ends.
        is_working = reading.kv_use != 0 or reading.generated_tokens > self._first.generated_tokens
        if now < self._since + self._settle or not is_working:
            return False
        self._first, self._since = reading, now
        return True
