"""Which URLs may be called, how a call is signed, and when it is tried again.

The signature is that of Standard Webhooks 1.0.
"""

import base64
import hmac
import re
from typing import NamedTuple

from ....runtime.process import StartError
from ....runtime.secret_files import read_secret
from ....schemas.errors import invalid, quoted
from ...options import GatewayOptions

LONGEST_URL = 2048
RETRY_SECONDS = 24 * 3600
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 3600.0
_SHORTEST_SECRET = 32
_USUAL_PORTS = {"http": 80, "https": 443}
# Far narrower than what URL parsers take, so that none can find another host in it.
_HOST = r"(?P<host>[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(?::(?P<port>[1-9][0-9]{0,4}))?"
_URL = rf"(?P<scheme>https?)://{_HOST}(?P<target>[/?][\w.~%!$&'()*+,;=:@/?\[\]-]*)?"
_FLAGS = re.ASCII | re.IGNORECASE


class Receiver(NamedTuple):
    host: str
    port: int
    # Put together again from the parts that were checked.
    url: str


class WebhookRules:
    def __init__(self, options: GatewayOptions) -> None:
        """Raises StartError for settings that cannot work."""
        self._allowed = set(map(_allowed_by, options.webhook_hosts))
        self.is_on = bool(self._allowed)
        self._secrets = _secrets_in(options) if self.is_on else []

    def require_on(self) -> None:
        if not self.is_on:
            raise invalid("webhooks are off until the operator names the hosts that may be called (--webhook-hosts)")

    def receiver_of(self, url: str) -> Receiver:
        """Raises unless a URL may be called. No name is looked up."""
        self.require_on()
        if not (match := len(url) <= LONGEST_URL and re.fullmatch(_URL, url, _FLAGS)):
            wanted = f"an http or https URL of up to {LONGEST_URL} characters, escaped, with no user and no fragment"
            raise invalid(f"Inferfleet-Webhook must be {wanted}")
        scheme, host = match["scheme"].lower(), match["host"].lower()
        port = int(match["port"] or _USUAL_PORTS[scheme])
        if (host, port) not in self._allowed and not (port == _USUAL_PORTS[scheme] and (host, 0) in self._allowed):
            raise invalid(f"Inferfleet-Webhook: {quoted(f'{host}:{port}')} may not be called (--webhook-hosts)")
        return Receiver(host, port, f"{scheme}://{host}:{port}{match['target'] or '/'}")

    def secret_of(self, tenant: str) -> str:
        """The secret with which a tenant's receivers check their calls."""
        self.require_on()
        return "whsec_" + base64.b64encode(self._keys_of(tenant)[0]).decode()

    def signed_headers(self, tenant: str, event_id: str, body: bytes, now: float) -> dict[str, str]:
        content = b"%b.%d.%b" % (event_id.encode(), now, body)
        marks = [base64.b64encode(hmac.digest(key, content, "sha256")).decode() for key in self._keys_of(tenant)]
        signature = " ".join(f"v1,{mark}" for mark in marks)
        return {"webhook-id": event_id, "webhook-timestamp": str(int(now)), "webhook-signature": signature}

    def _keys_of(self, tenant: str) -> list[bytes]:
        """A tenant's own keys, from which neither the fleet's secrets nor another tenant's keys can be worked out."""
        return [hmac.digest(secret.encode(), b"webhooks of " + tenant.encode(), "sha256") for secret in self._secrets]


def next_pause(age: float, asked: float, chance: float) -> float | None:
    """Seconds until the next try of an event that is `age` seconds old, or None to give up.

    Waiting as long again doubles the pauses with no count of tries to store. `asked` is the receiver's Retry-After,
    and `chance`, from 0 to 1, spreads out events that failed together.
    """
    if age >= RETRY_SECONDS:
        return None
    return min(max(age, asked, _FIRST_PAUSE), _LONGEST_PAUSE) * (1 + chance / 4)


def _allowed_by(entry: str) -> tuple[str, int]:
    """A host, and its port or 0 for the scheme's own."""
    if not (match := re.fullmatch(_HOST, entry, _FLAGS)) or int(match["port"] or 0) > 65535:
        raise StartError("--webhook-hosts: each must be HOST or HOST:PORT, with no scheme, path or wildcard")
    return match["host"].lower(), int(match["port"] or 0)


def _secrets_in(options: GatewayOptions) -> list[str]:
    file = options.webhook_secret_file
    secrets = (read_secret(file, "--webhook-secret-file") if file else options.webhook_secret).split()
    if min(map(len, secrets), default=0) < _SHORTEST_SECRET:
        where = "--webhook-secret-file or INFERFLEET_WEBHOOK_SECRET"
        raise StartError(f"--webhook-hosts needs a secret of at least {_SHORTEST_SECRET} characters, in {where}")
    return secrets
