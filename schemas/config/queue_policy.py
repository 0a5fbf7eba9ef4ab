"""Triton's queue policies, and the time limits that a request has under one."""

from math import inf
from typing import Any, NamedTuple

from msgspec import Struct

from .model_config import Config


class Limits(Struct, frozen=True, gc=False):
    """A request's time limits, in seconds from when it was stored."""

    # To its answer.
    total: float
    # To the start of its batch.
    in_queue: float = inf


class QueuePolicy(NamedTuple):
    max_size: int = 0
    timeout: float = inf
    # A request that waits too long goes behind the others of its level, and is not refused.
    delays: bool = False
    allows_override: bool = False

    @classmethod
    def of(cls, config: Config, level: int) -> "QueuePolicy":
        batching = config.get("dynamic_batching", {})
        policy = batching.get("priority_queue_policy", {}).get(str(level)) or batching.get("default_queue_policy")
        if not policy:
            return cls()
        timeout = policy["default_timeout_microseconds"] / 1e6 or inf
        return cls(
            policy["max_queue_size"], timeout, policy["timeout_action"] == "DELAY", policy["allow_timeout_override"]
        )

    def limits(self, parameters: Any, default_seconds: float) -> Limits:
        """Works out a request's time limits. A `timeout` of zero means none, as in Triton."""
        microseconds = parameters.get("timeout") if type(parameters) is dict else None
        if type(microseconds) is not int or not 0 < microseconds < 1 << 64:
            return Limits(default_seconds, self.timeout)
        if self.delays and self.allows_override:
            return Limits(default_seconds, min(self.timeout, microseconds / 1e6))
        return Limits(microseconds / 1e6, self.timeout)


NO_POLICY = QueuePolicy()
