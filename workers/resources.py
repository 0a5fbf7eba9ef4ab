"""Reads --rate-limit-resource, for the commands that take it."""

from ..runtime.process import StartError
from ..scheduler.policy.rate_limit import Counts, parse_limits


def read_limits(texts: list[str]) -> Counts:
    try:
        return parse_limits(texts)
    except ValueError as error:
        raise StartError(f"--rate-limit-resource: {error}") from None
