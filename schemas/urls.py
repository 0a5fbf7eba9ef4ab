"""URLs as they may be shown."""

import re


def without_credentials(text: str) -> str:
    """Removes secrets from a list of URLs: each one's query, and all up to its last `@`, whatever that holds."""
    return ",".join(map(_one_without, re.split(r",(?=(?:nats|tls)://)", text)))


def _one_without(text: str) -> str:
    scheme, separator, rest = text.partition("://") if "://" in text else ("", "", text)
    return re.sub(r".*@", "", scheme) + separator + rest.rpartition("@")[2].partition("?")[0]
