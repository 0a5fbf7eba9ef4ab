"""Decides which images' URLs an engine may be given.

An engine fetches a URL itself, from inside the operator's network, and may take one for the name of a file. Each has
its own parser, so only URLs that they all read alike can pass.
"""

import re
from collections.abc import Iterator
from typing import Any

from ....schemas.config.model_config import Config, parameter
from ....schemas.errors import ConfigError, invalid, quoted
from ....schemas.wire.generation import Generation

_HOST = r"[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*(?::[0-9]{1,5})?"
_DATA_URL = re.compile(r"data:image/[A-Za-z0-9.+-]+;base64,[A-Za-z0-9+/]++={0,2}")
# No "@" even in the path, since llama.cpp takes all that comes before one for a user's name.
_WEB_URL = re.compile(rf"https?://({_HOST})/[A-Za-z0-9._~:/?!$&'()*+,;=%-]*")


def read_image_hosts(config: Config) -> frozenset[str]:
    hosts = (parameter(config, "image_hosts") or "").replace(",", " ").split()
    if not all(re.fullmatch(_HOST, host) for host in hosts):
        raise ConfigError("parameters.image_hosts", "must list hosts, such as images.example.com, store.example:9000")
    return frozenset(host.lower() for host in hosts)


def images_in(generation: Generation) -> Iterator[tuple[str, str]]:
    """Yields each image's place in the request, and its URL."""
    messages: Any = generation.prompt if generation.is_chat else []
    for i, message in enumerate(messages):
        for j, part in enumerate(message["content"] if type(message["content"]) is list else ()):
            if part["type"] == "image_url":
                yield f"messages[{i}].content[{j}].image_url", part["image_url"]["url"]


def check_images(generation: Generation, hosts: frozenset[str]) -> None:
    for path, url in images_in(generation):
        if not (_DATA_URL.fullmatch(url) or ((found := _WEB_URL.fullmatch(url)) and found[1].lower() in hosts)):
            raise invalid(
                f"'{path}.url' cannot be {quoted(url)}: send the image itself, as data:image/png;base64,..., or an "
                "http(s) URL of a host in the model's parameter 'image_hosts', with '@' and the like percent-encoded"
            )
