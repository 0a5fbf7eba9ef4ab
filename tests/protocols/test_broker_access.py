"""Credentials and TLS, against real brokers. test_permissions.py runs a whole fleet with them."""

import asyncio
import signal
import subprocess
import sys
from argparse import ArgumentTypeError

import pytest
from redis.exceptions import RedisError

from inferfleet.cli import values
from inferfleet.cli.access import check_redis_access, warnings_about
from inferfleet.client import AsyncClient, InferenceError
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.process import StartError
from inferfleet.runtime.redis import access as redis_access
from inferfleet.runtime.settings import Settings
from support.credentials import Certificates, Nkey, as_windows_file
from support.processes import INFERFLEET
from support.waiting import PATIENCE, until

SECRET = "s3cret p@ss,word"


async def refusal(url, **access):
    """None if the client gets in. A silent wait would end as "cannot reach"."""
    try:
        async with AsyncClient(url, connect_timeout=PATIENCE, **access):
            return None
    except InferenceError as error:
        assert "s3cret" not in str(error)
        return str(error)


def configured(cluster, text):
    (cluster.folder / "nats.conf").write_text(text)
    return "-c", cluster.folder / "nats.conf"


async def test_a_password_or_a_token_admits_and_a_wrong_one_is_named_at_once(cluster):
    url, server = cluster.nats_url, cluster.nats("--user", "me", "--pass", SECRET)
    assert await refusal(url, user="me", password=SECRET) is None
    for wrong in ({}, {"user": "me", "password": "s3cret"}, {"token": SECRET}):
        assert (await refusal(url, **wrong)).startswith(f"UNAUTHENTICATED: NATS at {url} refused")
    assert (await refusal(url.replace("//", "//me:s3cret@"))).startswith(f"UNAUTHENTICATED: NATS at {url} refused")
    server.kill()
    cluster.nats("--auth", "s3cret")
    assert await refusal(url, token="s3cret") is await refusal(url.replace("//", "//s3cret@")) is None
    assert "UNAUTHENTICATED" in await refusal(url, token=SECRET)


async def test_an_nkey_admits(cluster, tmp_path):
    ours, other = Nkey(), Nkey()
    cluster.nats(*configured(cluster, f"authorization {{ users: [{{ nkey: {ours.public} }}] }}"))
    assert await refusal(cluster.nats_url, nkey=as_windows_file(tmp_path / "seed", ours.seed)) is None
    assert "UNAUTHENTICATED" in await refusal(cluster.nats_url, nkey=as_windows_file(tmp_path / "seed", other.seed))


async def test_a_creds_file_admits(cluster, tmp_path):
    operator, account, system = Nkey("OPERATOR"), Nkey("ACCOUNT"), Nkey("ACCOUNT")
    known = ", ".join(f"{one.public}: {operator.jwt_for(one)}" for one in (account, system))
    text = f"operator: {operator.jwt_for(operator)}\nsystem_account: {system.public}\n"
    cluster.nats(*configured(cluster, f"{text}resolver: MEMORY\nresolver_preload {{ {known} }}"))
    assert await refusal(cluster.nats_url, creds=as_windows_file(tmp_path / "a", account.creds_for(Nkey()))) is None
    strange = as_windows_file(tmp_path / "b", Nkey("ACCOUNT").creds_for(Nkey()))
    assert "UNAUTHENTICATED" in await refusal(cluster.nats_url, creds=strange)


async def test_tls_is_checked_in_both_directions(cluster, tmp_path):
    ours, other, url = Certificates(tmp_path / "a"), Certificates(tmp_path / "b"), cluster.nats_url
    server, identity = cluster.nats(*ours.nats_flags), {"cert": ours.client_cert, "key": ours.client_key}
    assert await refusal(url, ca=ours.ca, **identity) is None
    assert "cannot trust the certificate" in await refusal(url, ca=other.ca, **identity)
    assert "mismatch" in await refusal(url.replace("127.0.0.1", "localhost"), ca=ours.ca, **identity)
    for wrong in ({}, {"cert": other.client_cert, "key": other.client_key}):
        assert "wants a client certificate" in await refusal(url, ca=ours.ca, **wrong)
    server.kill()
    cluster.nats()
    assert "does not offer it" in await refusal(url, ca=ours.ca)
    assert "does not offer it" in await refusal(url.replace("nats:", "tls:"))


async def test_a_tls_connection_that_the_broker_ends_leaves_no_warning_from_asyncio(cluster, tmp_path, caplog):
    tls = Certificates(tmp_path)
    server = cluster.nats(*tls.nats_flags)
    bus = Bus(Settings(nats_url=cluster.nats_url, nats_ca=tls.ca, nats_cert=tls.cert, nats_key=tls.key), "test")
    await bus.connect()
    server.popen.terminate()
    await until(lambda: not bus.is_connected)
    await bus.close()
    assert "eof_received" not in caplog.text


def test_a_url_that_its_password_breaks_is_refused_with_that_reason():
    with pytest.raises(ArgumentTypeError, match=r"^'redis://host:1' is not a URL .*; its password, which is not shown"):
        values.redis_url("redis://:s3cret#1@host:1")


async def test_settings_that_cannot_work_are_refused_before_connecting(cluster, tmp_path):
    certificates, garbage = Certificates(tmp_path), as_windows_file(tmp_path / "garbage", SECRET)
    for access, said in [
        ({"user": "me"}, "go together"),
        ({"token": SECRET, "creds": garbage}, "a token and a creds file"),
        ({"nkey": SECRET}, "'nkey': cannot read the file"),
        ({"nkey": garbage}, "holds no user's seed"),
        ({"creds": garbage}, "holds no user's JWT"),
        ({"ca": garbage}, "holds no certificate"),
        ({"cert": certificates.cert}, "go together"),
        ({"cert": certificates.cert, "key": certificates.client_key}, "not the certificate's"),
    ]:
        assert said in await refusal(cluster.nats_url, **access)
    with pytest.raises(TypeError, match="pasword"):
        AsyncClient(pasword=SECRET)
    with pytest.raises(ValueError, match="inbox_prefix"):
        AsyncClient(inbox_prefix="$JS.API")
    with pytest.raises(StartError, match="rediss://"):
        check_redis_access(Settings(redis_ca=certificates.ca))


async def test_a_password_can_be_changed_under_a_running_connection(cluster, tmp_path):
    def use(password):
        return configured(cluster, f"authorization {{ user: me, password: {password} }}")

    server, file = cluster.nats(*use("first")), as_windows_file(tmp_path / "password", "first")
    bus = Bus(Settings(cluster.nats_url, nats_user="me", nats_password_file=file), "test")
    await bus.connect()
    heard = asyncio.Queue()
    await bus.subscribe("still", heard.put_nowait)
    use("second")
    server.popen.send_signal(signal.SIGHUP)
    await until(lambda: "authorization violation" in str(bus.last_error).lower())
    as_windows_file(tmp_path / "password", "second")
    await until(lambda: bus.is_connected and bus.send("still") and heard.qsize())
    await bus.close()


def test_a_role_with_a_wrong_password_ends_and_says_why(cluster):
    cluster.nats("--user", "me", "--pass", SECRET)
    role = cluster.role("gateway", "--http-port", cluster.http_port, environment={"INFERFLEET_NATS_TOKEN": "s3cret"})
    assert role.popen.wait(PATIENCE) == 1
    assert "refused the credentials" in role.log and "s3cret" not in role.log and "Traceback" not in role.log


async def test_redis_takes_a_password_and_tls(cluster, tmp_path):
    ours, other = Certificates(tmp_path / "a"), Certificates(tmp_path / "b")
    tls = ["--tls-cert-file", ours.cert, "--tls-key-file", ours.key, "--tls-ca-cert-file", ours.ca]
    cluster.redis("--port", 0, "--tls-port", cluster.redis_port, *tls, "--requirepass", SECRET)
    good = {"redis_url": cluster.redis_url.replace("redis:", "rediss:"), "redis_password": SECRET, "redis_ca": ours.ca}
    good |= {"redis_cert": ours.client_cert, "redis_key": ours.client_key}

    async def ping(**changes):
        try:
            async with redis_access.connect(Settings(**good | changes), PATIENCE) as redis:
                return await redis.ping()
        except RedisError as error:
            assert "s3cret" not in str(error)
            return str(error).lower()

    assert await ping() is True
    assert await ping(redis_password="", redis_password_file=as_windows_file(tmp_path / "password", SECRET)) is True
    assert "invalid username-password" in await ping(redis_password="s3cret")
    assert "auth" in await ping(redis_password="")
    assert "certificate verify failed" in await ping(redis_ca=other.ca)
    assert "mismatch" in await ping(redis_url=good["redis_url"].replace("127.0.0.1", "localhost"))


def test_secrets_stay_out_of_help_and_of_printed_settings():
    variables = {f"INFERFLEET_{name}": "s3cret" for name in ("NATS_PASSWORD", "NATS_TOKEN", "REDIS_PASSWORD")}
    variables |= {"INFERFLEET_NATS_URL": "nats://me:s3cret@host", "PYTHONPATH": ":".join(sys.path)}
    shown = subprocess.check_output([*INFERFLEET, "worker", "--help"], env=variables, text=True)
    assert "--nats-password-file" in shown and "s3cret" not in shown
    settings = Settings("nats://s3cret@a,nats://me:s3,cret/@b", "redis://:s3cret@c", nats_token="s3cret")
    assert "cret" not in repr(settings) and Bus(settings, "test").address == "nats://a,nats://b"
    assert warnings_about(["--nats-url=nats://me:s3cret@host"]) and not warnings_about(["--nats-url", "nats://host"])
