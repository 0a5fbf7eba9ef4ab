"""Keeps other sites' pages from using a fleet through a browser, which can reach loopback and may hold a key."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ...runtime.addresses import is_loopback
from ...schemas.errors import Code, InferenceError, quoted


class Hosts:
    """The names under which a gateway without keys answers.

    Any site can make its own name resolve to 127.0.0.1, and a browser then lets its pages call whatever listens there.
    """

    def __init__(self, listens_on: str, allowed: Sequence[str]) -> None:
        # A gateway that listens further is open to other machines anyway, and is called by names that it cannot know.
        self.are_checked = "*" not in allowed and (bool(allowed) or is_loopback(listens_on))
        self._names = frozenset(map(_name_in, (listens_on, "localhost", *allowed)))
        self._is_ours = lru_cache(256)(self._is_allowed)

    def require(self, host: str) -> None:
        if not self._is_ours(host):
            why = f"this gateway has no API keys, and does not answer to the host {quoted(host)}"
            raise InferenceError(Code.PERMISSION_DENIED, f"{why}; add that name to --allowed-hosts")

    def _is_allowed(self, host: str) -> bool:
        """Whether a Host header is safe.

        No site can be called by an address or under localhost, and only browsers must send the header.
        """
        name = _name_in(host)
        try:
            return bool(ipaddress.ip_address(name))
        except ValueError:
            return not name or name in self._names or name.endswith(".localhost")


def _name_in(host: str) -> str:
    return re.sub(r"^\[(.*)\](:\d*)?$|^([^:]*):\d*$", r"\1\3", host).removesuffix(".").lower()


def refuse_other_sites(headers: Mapping[str, str]) -> None:
    """Refuses a request that another site's page has made.

    Only browsers send these headers, and a page cannot set them. Over plain HTTP they send only the second.
    """
    if site := headers.get("sec-fetch-site"):
        is_foreign = site not in ("same-origin", "none")
    else:
        is_foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    if is_foreign:
        raise InferenceError(Code.PERMISSION_DENIED, "a page of another site cannot manage this fleet")
