"""The password that a locked `up` makes for its NATS, kept where this user's other commands find it."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from urllib.parse import urlsplit

from ..runtime.logs import log
from ..runtime.settings import Settings
from ..runtime.storage.folders import user_state

_FORMAT = 1
_THIS_MACHINE = ("127.0.0.1", "::1", "localhost")


def _file_of(nats_url: str) -> Path:
    return user_state() / "logins" / str(urlsplit(nats_url).port or 4222)


def save_login(nats_url: str, user: str, password: str) -> None:
    try:
        (file := _file_of(nats_url)).parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(file, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as saved:
            json.dump({"format": _FORMAT, "nats_url": nats_url, "nats_user": user, "nats_password": password}, saved)
    except OSError as error:
        log.warning("status and doctor cannot log in, unless up is given --nats-user and a password", reason=str(error))


def forget_login(nats_url: str) -> None:
    with contextlib.suppress(OSError):
        _file_of(nats_url).unlink()


def with_local_login(settings: Settings) -> Settings:
    """Adds the login of the `up` that the settings lead to, unless they have credentials of their own."""
    if settings.has_nats_credentials or "," in settings.nats_url:
        return settings
    with contextlib.suppress(OSError, ValueError):
        saved = json.loads(_file_of(settings.nats_url).read_bytes())
        is_same_server = urlsplit(settings.nats_url).hostname in (*_THIS_MACHINE, urlsplit(saved["nats_url"]).hostname)
        if saved.pop("format") == _FORMAT and is_same_server:
            return dataclasses.replace(settings, **saved)
    return settings
