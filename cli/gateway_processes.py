"""How many processes a gateway has."""

import argparse
import sys

from ..runtime.telemetry.kernel import count_cores, memory_bytes

# Beyond this, the broker is the limit, and each process is one more member for all the others to hear.
_MOST_BY_DEFAULT = 8
_BYTES_EACH = 512 << 20


def default_count(cores: int, memory: int, has_models_beside: bool) -> int:
    """One for every two cores, or for every four where the models and the brokers run on the same ones."""
    return max(1, min(cores // (4 if has_models_beside else 2), memory // _BYTES_EACH, _MOST_BY_DEFAULT))


def count_gateway_processes(options: argparse.Namespace) -> int:
    if options.gateway_processes or sys.platform != "linux":
        return options.gateway_processes or 1
    return default_count(count_cores(), memory_bytes(), options.command == "up")
