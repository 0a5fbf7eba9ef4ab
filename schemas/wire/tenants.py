"""Tenants: whose work a request is. The empty name is the one tenant of a fleet without keys."""

import hashlib
from typing import Any

from ..errors import invalid

MAX_TENANT_BYTES = 128
# A nested call for a batch of several tenants is of a tenant whose name starts so. No key's tenant has a space.
SHARED_PREFIX = "shared "
SHARED_ACCOUNT = "shared calls"


def key_id(api_key: str) -> str:
    """A name for a key that does not give it away: its user on NATS, and its tenant unless it names another."""
    return hashlib.sha256(api_key.encode(errors="surrogatepass")).hexdigest()[:16]


def account_of(tenant: str) -> str:
    """The name under which a tenant's work is counted: its own, or one for all the calls that tenants share."""
    return SHARED_ACCOUNT if tenant.startswith(SHARED_PREFIX) else tenant


def tenant_in(tenant: Any) -> str:
    """Checks a queued message's field `tenant`. Only the fleet's own user on NATS can write to a queue unchecked."""
    if type(tenant) is not str:
        return ""
    if len(tenant.encode()) > MAX_TENANT_BYTES:
        raise invalid(f"'tenant' must be a name of at most {MAX_TENANT_BYTES} bytes")
    return tenant
