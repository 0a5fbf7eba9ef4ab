"""Which server is called, and with what credentials."""

import argparse
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from ...runtime.certificates import load_authority, load_identity
from ...runtime.process import StartError
from ...runtime.secret_files import read_secret
from ...runtime.settings import Settings
from ...schemas.urls import without_credentials
from .flags import KEY_VARIABLE

_PROTOCOLS = {"http": "http", "https": "http", "grpc": "grpc", "grpcs": "grpc"}
_PORTS = {"http": 8000, "grpc": 8001}


@dataclass(frozen=True)
class Target:
    protocol: str
    model: str
    version: int | None = None
    # Seconds, where the server is to be told.
    timeout: float | None = None
    host: str = "127.0.0.1"
    port: int = 0
    # Where a proxy puts the routes.
    path: str = ""
    is_tls: bool = False
    api_key: str = ""
    ca: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None
    # Whether its requests yield to live callers.
    is_background: bool = False

    def tls_context(self) -> ssl.SSLContext | None:
        if not self.is_tls:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        load_authority(context, self.ca, "--ca") if self.ca else context.load_default_certs()
        if self.client_cert and self.client_key:
            load_identity(context, self.client_cert, self.client_key, "--client-cert and --client-key")
        return context


def check_address(options: argparse.Namespace) -> None:
    """Refuses a --nats-url that would be ignored, since requests would go to whatever has this machine's HTTP port."""
    names_nats = options.nats_url != Settings.nats_url and "INFERFLEET_NATS_URL" not in os.environ
    if names_nats and not (options.protocol == "nats" or options.url):
        raise StartError("--nats-url needs --protocol nats; a gateway's address goes in --url")


def target_of(options: argparse.Namespace) -> Target:
    model = (options.model, options.model_version, options.timeout)
    if options.protocol == "nats" and not options.url:
        return Target("nats", *model, api_key=_api_key(options))
    usual = options.protocol or "http"
    given: str = options.url or f"127.0.0.1:{_PORTS[usual]}"
    try:
        url = urlsplit(given if "://" in given else f"{usual}://{given}")
        protocol, is_tls = _PROTOCOLS[url.scheme], url.scheme.endswith("s")
        port = url.port or (443 if is_tls else 80 if "://" in given and protocol == "http" else _PORTS[protocol])
        if not url.hostname or not re.fullmatch(r"[!-~]+", given):
            raise ValueError
    except (KeyError, ValueError):
        raise StartError(
            f"--url: {without_credentials(given)!r} is not a gateway's address, such as http://127.0.0.1:8000; "
            "NATS's goes in --nats-url"
        ) from None
    if options.protocol not in (None, protocol):
        raise StartError(f"--url is for {protocol}, and --protocol says {options.protocol}")
    if "@" in url.netloc or url.query:
        raise StartError(f"--url takes no credentials and no query; give a key in {KEY_VARIABLE} or --api-key-file")
    if bool(options.client_cert) != bool(options.client_key):
        raise StartError("--client-cert and --client-key go together")
    if (options.ca or options.client_cert) and not is_tls:
        raise StartError("--ca and --client-cert need a --url that starts with https:// or grpcs://")
    files = (options.ca, options.client_cert, options.client_key)
    return Target(protocol, *model, url.hostname, port, url.path.rstrip("/"), is_tls, _api_key(options), *files)


def _api_key(options: argparse.Namespace) -> str:
    file: Path | None = options.api_key_file
    key = read_secret(file, "--api-key-file") if file else os.environ.get(KEY_VARIABLE, "").strip()
    if key and not re.fullmatch(r"[!-~]+", key):
        raise StartError(f"{'--api-key-file' if file else KEY_VARIABLE} must hold one key, in visible ASCII")
    return key
