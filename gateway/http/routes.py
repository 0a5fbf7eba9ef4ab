"""What each HTTP path means."""

import functools
import re
from dataclasses import dataclass

_READ, _WRITE = ("GET", "HEAD"), ("POST",)
# A name from the Hugging Face hub has one slash.
_NAME = r"(?P<name>[^/]+(?:/[^/]+)??)"
_MODEL = rf"/v2/models/{_NAME}(?:/versions/(?P<version>[0-9]{{1,18}}))?"
_REPOSITORY = r"/v2/repository(?:/(?P<repository>[^/]+))?"
_REGION = r"(?:/region/(?P<name>[^/]+))?"
_JOB = r"/v2/jobs/(?P<name>[^/]+)"
# The first that matches counts.
_PATHS = (
    ("infer", _WRITE, _MODEL + "/infer"),
    ("generate", _WRITE, _MODEL + "/(?P<verb>generate|generate_stream)"),
    ("predict", _WRITE, _MODEL + "/predict"),
    ("statistics", _READ, "/v2/models/stats"),
    ("statistics", _READ, _MODEL + "/stats"),
    ("config", _READ, _MODEL + "/config"),
    ("ready", _READ, _MODEL + "/ready"),
    ("metadata", _READ, _MODEL),
    ("server", _READ, "/v2"),
    ("live", _READ, "/v2/health/live"),
    ("server_ready", _READ, "/v2/health/ready"),
    ("connected", _READ, "/v2/health/connected"),
    ("jobs", _READ, "/v2/jobs"),
    ("jobs", (*_READ, "DELETE"), _JOB),
    ("jobs", _READ, _JOB + "/(?P<verb>result)"),
    ("jobs", _WRITE, _JOB + "/(?P<verb>cancel)"),
    ("jobs", _READ, "/v2/webhooks/(?P<verb>secret)"),
    ("queues", _READ, "/v2/fleet/queues"),
    ("usage", _READ, "/v2/fleet/usage"),
    ("status", _READ, "/v2/fleet/status"),
    ("page", _READ, "/ui"),
    ("openapi", _READ, r"/openapi\.json"),
    ("index", _WRITE, _REPOSITORY + "/index"),
    ("change_model", _WRITE, f"{_REPOSITORY}/models/{_NAME}/(?P<verb>load|unload)"),
    ("logging", _READ + _WRITE, "/v2/logging"),
    ("trace", _READ + _WRITE, f"(?:/v2|{_MODEL})/trace/setting"),
    ("system_memory", _READ, f"/v2/systemsharedmemory{_REGION}/(?P<verb>status)"),
    ("system_memory", _WRITE, f"/v2/systemsharedmemory{_REGION}/(?P<verb>register|unregister)"),
    ("cuda_memory", _READ, f"/v2/cudasharedmemory{_REGION}/(?P<verb>status)"),
    ("cuda_memory", _WRITE, f"/v2/cudasharedmemory{_REGION}/(?P<verb>register|unregister)"),
)


@dataclass(frozen=True, slots=True)
class Route:
    action: str
    methods: tuple[str, ...]
    version: int | None
    # A model's, a region's or a job's.
    name: str = ""
    verb: str = ""
    repository: str = ""

    @property
    def model(self) -> str:
        """The model that the path names, if any."""
        return "" if self.action in ("system_memory", "cuda_memory", "jobs") else self.name


@functools.lru_cache(maxsize=1024)
def find_route(path: str) -> Route | None:
    for action, methods, pattern in _PATHS:
        if match := re.fullmatch(pattern + "/?", path):
            parts = match.groupdict("")
            version = parts.pop("version", "")
            return Route(action, methods, int(version) if version else None, **parts)
    return None
