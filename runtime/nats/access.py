"""How a connection proves itself to NATS and checks NATS in turn, and what it means when either fails."""

import contextlib
import re
import ssl
from collections.abc import Callable
from typing import Any

from nats import errors as nats_errors
from nats.aio.client import RawCredentials

from ...schemas.errors import Code
from ..certificates import client_context
from ..process import StartError
from ..secret_files import read_secret
from ..settings import Settings

_SEED = re.compile(r"^\s*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)
_JWT = re.compile(r"^\s*(eyJ[\w-]+\.[\w-]+\.[\w-]+)\s*$", re.MULTILINE)
_VIOLATION = re.compile(r'permissions violation for (publish|subscription) to "(.*?)"', re.IGNORECASE)


class Refused(StartError):
    """NATS refused the connection, for a reason that trying again would not mend."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


def connect_options(settings: Settings) -> dict[str, Any]:
    """The arguments of nats-py's `connect`. Raises StartError for settings that cannot work."""
    ways = {
        "a password": settings.nats_password or settings.nats_password_file,
        "a token": settings.nats_token or settings.nats_token_file,
        "an nkey": settings.nats_nkey,
        "a creds file": settings.nats_creds,
    }
    if len(given := [way for way, value in ways.items() if value]) > 1:
        raise StartError(f"NATS takes one kind of credentials, and was given {' and '.join(given)}")
    if bool(settings.nats_user) != bool(ways["a password"]):
        raise StartError("--nats-user and a password go together")
    options: dict[str, Any] = {}
    if ways["a password"]:
        password = _secret(settings.nats_password, settings.nats_password_file, "--nats-password-file")
        options = {"user": settings.nats_user, "password": password}
    elif ways["a token"]:
        options = {"token": _secret(settings.nats_token, settings.nats_token_file, "--nats-token-file")}
    elif settings.nats_nkey:
        options = {"nkeys_seed_str": _seed_in(read_secret(settings.nats_nkey, "--nats-nkey"), "--nats-nkey")}
    elif settings.nats_creds:
        options = {"user_credentials": _tidy_creds(read_secret(settings.nats_creds, "--nats-creds"))}
    if settings.nats_ca or settings.nats_cert or settings.nats_key:
        options["tls"] = client_context(settings.nats_ca, settings.nats_cert, settings.nats_key, "--nats")
    return options


def _secret(value: str, file: str, flag: str) -> Callable[[], str]:
    """Returns a function that gives the secret. A file is read for each connection, so it can change under a role."""
    last = read_secret(file, flag) if file else value

    def read() -> str:
        nonlocal last
        with contextlib.suppress(StartError):
            last = read_secret(file, flag) if file else last
        return last

    return read


def _seed_in(text: str, flag: str) -> str:
    try:
        import nkeys  # noqa: F401  # pyright: ignore[reportUnusedImport]
    except ModuleNotFoundError:
        raise StartError(f"{flag} needs the package nkeys: pip install 'inferfleet[nkeys]'") from None
    if not (seed := _SEED.search(text)):
        raise StartError(f"{flag}: the file holds no user's seed, which is a line that begins with SU")
    return seed[1]


def _tidy_creds(text: str) -> RawCredentials:
    """Normalises a creds file. nats-py's reader keeps carriage returns, and hangs on a file without a JWT."""
    if not (jwt := _JWT.search(text)):
        raise StartError("--nats-creds: the file holds no user's JWT")
    return RawCredentials(f"BEGIN NATS USER JWT\n{jwt[1]}\nBEGIN USER NKEY SEED\n{_seed_in(text, '--nats-creds')}\n")


def refusal_of(error: Exception, address: str) -> Refused | None:
    """Turns a lasting connection error into Refused. None for an error that may pass by itself."""
    said = str(error).lower()
    if isinstance(error, ssl.SSLCertVerificationError):
        why = f"cannot trust the certificate of NATS at {address}: {error.verify_message}. Check --nats-ca and the host"
        return Refused(Code.UNAVAILABLE, why)
    if isinstance(error, ssl.SSLError) and "alert" in said and ("certificate" in said or "unknown ca" in said):
        why = f"NATS at {address} wants a client certificate that it trusts (--nats-cert, --nats-key)"
        return Refused(Code.UNAUTHENTICATED, why)
    if isinstance(error, nats_errors.SecureConnWantedError):
        return Refused(Code.UNAVAILABLE, f"TLS was asked for, and NATS at {address} does not offer it")
    if "authorization violation" in said or ("authentication" in said and "timeout" not in said):
        why = f"NATS at {address} refused the credentials, or wants some and got none"
        return Refused(Code.UNAUTHENTICATED, f"{why}; give --nats-user and its password, or in Python an api_key")
    return None


def denied_subject(error: Exception) -> str | None:
    """The subject that this user may not use, if that is the error. nats-py gives it in lower case."""
    return violation[2] if (violation := _VIOLATION.search(str(error))) else None
