"""Where an engine is, from a model's parameters."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ....schemas.config.engine_urls import NO_METRICS, check_engine_urls
from ....schemas.config.model_config import Config, parameter
from ....schemas.errors import ConfigError


@dataclass(frozen=True)
class Address:
    # With no slash at its end. The API's routes follow it.
    base_url: str
    key: str = field(default="", repr=False)
    # None is the engine's usual place, and "" is nowhere.
    metrics_url: str | None = None
    # A Unix socket to connect to, whatever host the URLs name.
    socket_path: str | None = None

    @property
    def origin(self) -> str:
        parts = urlsplit(self.base_url)
        return f"{parts.scheme}://{parts.netloc}"

    def headers_for(self, url: str) -> dict[str, str]:
        """The headers for a URL. The key goes to the engine alone, even where its metrics are elsewhere."""
        return {"Authorization": f"Bearer {self.key}"} if self.key and url.startswith(f"{self.origin}/") else {}

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "***") if self.key else text


def read_address(config: Config) -> Address:
    check_engine_urls(config)
    if not (base_url := parameter(config, "base_url")):
        raise ConfigError("parameters", "the openai backend needs base_url, such as http://127.0.0.1:8000/v1")
    parts, metrics_url = urlsplit(base_url), parameter(config, "metrics_url")
    base_url = parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()
    return Address(base_url, _read_key(config), "" if metrics_url == NO_METRICS else metrics_url)


def _read_key(config: Config) -> str:
    if (variable := parameter(config, "api_key_variable")) is None:
        return ""
    key = os.environ.get(variable, "").strip()
    # The name is not repeated, in case it is the key itself.
    if not key:
        raise ConfigError("parameters.api_key_variable", "names a variable that is not set in the worker")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("parameters.api_key_variable", "names a variable with characters that no header can hold")
    return key
