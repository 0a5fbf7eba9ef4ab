"""Loads PEM files into a TLS context, or says what is wrong with them. `flags` names where they were given."""

import ssl
from pathlib import Path
from typing import NoReturn

from .process import StartError


def client_context(authority: str, certificate: str, key: str, broker: str) -> ssl.SSLContext:
    """The TLS context for the broker whose flags begin with `broker`, as in `--nats`.

    Without an authority, the system's are trusted.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority:
        load_authority(context, Path(authority), f"{broker}-ca")
    else:
        context.load_default_certs()
    if bool(certificate) != bool(key):
        raise StartError(f"{broker}-cert and {broker}-key go together")
    if certificate:
        load_identity(context, Path(certificate), Path(key), f"{broker}-cert and {broker}-key")
    return context


def load_identity(context: ssl.SSLContext, certificate: Path, key: Path, flags: str) -> None:
    def refuse_to_prompt() -> NoReturn:
        raise StartError(f"{flags}: the key must not be encrypted")

    for file in (certificate, key):
        _read(file, flags)
    try:
        context.load_cert_chain(certificate, key, refuse_to_prompt)
    except ssl.SSLError as error:
        is_mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        problem = "the key is not the certificate's" if is_mismatch else "need a certificate and its key, in PEM format"
        raise StartError(f"{flags}: {problem}") from None


def load_authority(context: ssl.SSLContext, file: Path, flags: str) -> None:
    _read(file, flags)
    try:
        context.load_verify_locations(file)
    except ssl.SSLError:
        raise StartError(f"{flags}: the file holds no certificate in PEM format") from None


def _read(file: Path, flags: str) -> None:
    """Checks that a file can be read, since OpenSSL's own error does not say which file it missed."""
    if "-----BEGIN" in str(file):
        raise StartError(f"{flags}: give the name of a file, not what it holds")
    try:
        file.open("rb").close()
    except OSError as error:
        raise StartError(f"{flags}: cannot read {file}: {error.strerror}") from None
