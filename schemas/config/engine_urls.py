"""Keeps secrets out of the configuration of a model that an outside engine serves, since anyone can read that."""

import re
from urllib.parse import urlsplit

from ..errors import ConfigError
from .model_config import Config, parameter

NO_METRICS = "none"
_HINT = "put the key in an environment variable of the worker, and that variable's name in api_key_variable"


def check_engine_urls(config: Config) -> None:
    """Refuses an engine's key, or a URL that may hold a secret. No message repeats a value."""
    if config["backend"] not in ("openai", "vllm"):
        return
    if parameter(config, "api_key") is not None:
        raise ConfigError("parameters.api_key", f"cannot be set; {_HINT}")
    variable = parameter(config, "api_key_variable")
    if variable is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
        raise ConfigError("parameters.api_key_variable", f"is not the name of a variable; {_HINT}")
    for name in ("base_url", "metrics_url"):
        url = parameter(config, name)
        if url is None or (name, url) == ("metrics_url", NO_METRICS):
            continue
        if re.search(r"[@?#]", url):
            raise ConfigError(f"parameters.{name}", f"cannot have a user, a password or a query; {_HINT}")
        if not _is_http(url):
            raise ConfigError(f"parameters.{name}", "must be an http or https URL, such as http://127.0.0.1:8000/v1")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.split() == [url]
    except ValueError:
        return False
