"""Connections to Redis, with its password and TLS."""

from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ..secret_files import read_secret
from ..settings import Settings


def connect(settings: Settings, patience: float) -> Redis:
    file = settings.redis_password_file
    password = read_secret(file, "--redis-password-file") if file else settings.redis_password
    access: dict[str, Any] = {"password": password or None}
    if settings.redis_url.startswith("rediss:"):
        files = {
            "ssl_ca_certs": settings.redis_ca,
            "ssl_certfile": settings.redis_cert,
            "ssl_keyfile": settings.redis_key,
        }
        # Before version 6, redis-py checked no host name unless it was told to.
        access |= {"ssl_check_hostname": True, **{name: path for name, path in files.items() if path}}
    # A transaction must not be repeated unseen, and its caller has to fail quickly.
    return Redis.from_url(
        settings.redis_url,
        socket_timeout=patience,
        socket_connect_timeout=patience,
        retry=Retry(NoBackoff(), 0),
        **access,
    )
