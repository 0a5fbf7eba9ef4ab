"""Opens the link for a protocol, importing only that protocol's library."""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import cast

from ...runtime.process import StartError
from ...runtime.settings import Settings
from ...schemas.config.model_config import Config
from ..local_login import with_local_login
from .flags import KEY_VARIABLE
from .link import Failure, Link
from .over_http import HttpLink
from .target import Target, target_of


@contextlib.asynccontextmanager
async def connected(target: Target, settings: Settings, options: argparse.Namespace) -> AsyncIterator[Link]:
    """Opens a link for the block. A Failure that leaves the block ends the command, with the address."""
    connect = None
    if target.protocol == "nats":
        from .over_nats import NatsLink

        inbox = options.inbox or settings.reply_prefix
        if not inbox.startswith(settings.reply_prefix):
            raise StartError(f"--inbox must be under {settings.reply_prefix} (--reply-prefix), or no answer comes")
        settings = dataclasses.replace(settings, inbox_prefix=inbox)
        if target.api_key and not settings.has_nats_credentials:
            settings = settings.as_producer(target.api_key)
        link = NatsLink(target, with_local_login(settings))
        connect = link.connect
    elif target.protocol == "grpc":
        # Read as grpc is imported. Its errors reach us as statuses, and need no log beside that.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        from .over_grpc import GrpcLink

        link = GrpcLink(target)
    else:
        link = HttpLink(target, is_binary=getattr(options, "http_body", "binary") == "binary")
    try:
        if connect:
            await connect()
        yield link
    except Failure as failure:
        raise StartError(f"{link.address}: {failure}{_advice(str(failure), target)}") from None
    finally:
        await link.close()


@contextlib.asynccontextmanager
async def gateway_link(settings: Settings, options: argparse.Namespace) -> AsyncIterator[HttpLink]:
    """Opens a link to --url, for routes that are of no model."""
    target = target_of(argparse.Namespace(**vars(options), model="", model_version=None, timeout=None, protocol=None))
    if target.protocol != "http":
        raise StartError("--url must be http:// or https://")
    async with connected(target, settings, options) as link:
        yield cast(HttpLink, link)


def read_config(file: Path) -> Config:
    from ...scheduler.repository.model_folder import preview_config

    spec, _ = preview_config(file.absolute())
    if spec.error:
        raise StartError(f"--config: {spec.error}")
    return spec.config


def _advice(said: str, target: Target) -> str:
    """Suggests a flag for an error, since servers and libraries do not know this command's flags."""
    if target.protocol == "nats":
        return ""
    if said.startswith(("HTTP 401", "UNAUTHENTICATED")):
        return f"; give a key in {KEY_VARIABLE} or --api-key-file"
    if "CERTIFICATE_VERIFY_FAILED" in said:
        return "; check --ca and the host"
    if "closed at once" in said and not target.is_tls:
        return "; is that the gateway's HTTP port?"
    if "closed before the answer" in said or "Socket closed" in said:
        return "; does it want --client-cert?" if target.is_tls else f"; does it want {target.protocol}s://?"
    return ""
