"""Each target takes any bytes, and raises only where a parser has broken a promise. Its seeds are good inputs."""

from fuzz.targets import backends, batch_command, jobs, messages, openai_routes, over_grpc, over_http, settings
from fuzz.targets.base import TARGETS

__all__ = [
    "TARGETS",
    "backends",
    "batch_command",
    "jobs",
    "messages",
    "openai_routes",
    "over_grpc",
    "over_http",
    "settings",
]
