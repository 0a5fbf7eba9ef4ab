"""Judges one instance from outside, since its model may hold the interpreter for as long as it likes."""

import contextlib
from math import inf
from pathlib import Path
from typing import NamedTuple

from ...schemas.config.model_config import HANG_LIMIT, LOAD_LIMIT, Config, environment_of, is_ensemble, parameter

_LOAD_IN_HANGS = 3
# A limit that suits a quick batch would not even let Python start.
_LEAST_LOAD_SECONDS = 20.0
# For a load that may build an engine, download a checkpoint or unpack an environment.
_LONG_LOAD_SECONDS = 3600.0


class TimeLimits(NamedTuple):
    hang_seconds: float
    load_seconds: float

    @classmethod
    def of(cls, config: Config, hang_timeout: float) -> "TimeLimits":
        hang = _number(config, HANG_LIMIT) / 1e6 or hang_timeout
        # An ensemble only waits for its steps, which have limits of their own.
        usual = inf if is_ensemble(config) else max(_LOAD_IN_HANGS * max(hang, hang_timeout), _LEAST_LOAD_SECONDS)
        extra = max(_LONG_LOAD_SECONDS * _may_load_long(config), _number(config, "startup_timeout"))
        return cls(hang, _number(config, LOAD_LIMIT) / 1e6 or usual + extra)

    @property
    def load_failure(self) -> str:
        return (
            f"it did not load within {self.load_seconds:g} s. That limit follows --hang-timeout, "
            f"unless the model sets the parameter {LOAD_LIMIT}"
        )


def _number(config: Config, name: str) -> float:
    text = parameter(config, name) or ""
    return float(text) if text.isdecimal() else 0.0


def _may_load_long(config: Config) -> bool:
    accelerators = config.get("optimization", {}).get("execution_accelerators", {}).get("gpu_execution_accelerator", ())
    engines = {config["backend"], *(accelerator["name"] for accelerator in accelerators)}
    return bool(engines & {"tensorrt", "hub", "llm", "vllm", "openai"} or environment_of(config, "."))


def _is_stopped(pid: int) -> bool:
    """Whether a signal has stopped the process. A debugger's stop has another letter, and does not count."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T")
    return False


class Health:
    def __init__(self, hang_seconds: float) -> None:
        self._hang_seconds = hang_seconds
        self._was_stopped = False

    def reason_to_kill(self, pid: int, busy_since: float, now: float) -> str:
        was_stopped, self._was_stopped = self._was_stopped, _is_stopped(pid)
        if was_stopped and self._was_stopped:
            return "a freeze"
        return f"a hang of over {self._hang_seconds:g} s" if 0 < busy_since < now - self._hang_seconds else ""
