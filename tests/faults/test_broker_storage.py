"""Health while a broker cannot store, and after it can again."""

import asyncio
import contextlib
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
from unittest.mock import Mock

import psutil
import pytest
import redis

from inferfleet.cli.options import build_parser
from inferfleet.cli.up import stuck_nats
from inferfleet.cli.up.brokers import find_broker
from inferfleet.cli.up.fleet import Fleet
from inferfleet.cli.up.own_nats import Login
from inferfleet.runtime.nats import jetstream
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.nats.storage_probe import probe
from inferfleet.runtime.process import StartError
from inferfleet.runtime.queue import dead_letters
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.wire.messages import pack
from inferfleet.schemas.wire.names import Names
from support.callers import body_of, floats_in
from support.models import Puppet
from support.ports import free_port
from support.processes import INFERFLEET
from support.sequences import PATIENT, STATE, Tally, output, step
from support.waiting import PATIENCE, until, wait_until

CANNOT_STORE = "NATS cannot store requests"


def findings(cluster):
    command = [*INFERFLEET, "doctor", "--nats-url", cluster.nats_url, "--json", "--slow-ms", "60000"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return {finding["cause"]: finding for finding in json.loads(done.stdout)["findings"]}


def why_unready(cluster, model="", port=None):
    path = f"/v2/models/{model}/ready" if model else "/v2/health/ready"
    response = cluster.request("GET", path, port=port)
    return "" if response.status == 200 else response.json["error"]


def complaints(role):
    return [line for line in role.events() if line["event"].startswith(CANNOT_STORE)]


def test_up_recovers_from_a_failed_write_with_what_was_queued(cluster):
    """Each release of nats-server fails in its own way: see runtime/nats/storage_probe.py."""
    Puppet(cluster.repository)
    Puppet(cluster.repository, "unserved")
    up = cluster.up("--models", "puppet", "--data-dir", "data")
    (broker,) = [process for process in up.descendants() if process.name() == "nats-server"]

    async def queue(model):
        async with cluster.producer() as producer:
            await producer.send(model, body_of())

    asyncio.run(queue("unserved"))
    # No file can grow beyond this, which fails a write as a full disk does, and needs no root.
    limits = broker.rlimit(resource.RLIMIT_FSIZE)
    broker.rlimit(resource.RLIMIT_FSIZE, (32 << 10, limits[1]))
    # This one passes no gateway. A client library would wait for ever to close its connection to a stuck broker.
    with socket.create_connection(("127.0.0.1", cluster.nats_port)) as link:
        data = pack(body_of(width=5000))
        link.sendall(b"CONNECT {}\r\nPUB inferfleet.infer.puppet %d\r\n%b\r\n" % (len(data), data))
        wait_until(lambda: complaints(up), 60)

    # The limit ends with the process, and a release that is not stuck keeps its process.
    with contextlib.suppress(psutil.NoSuchProcess):
        broker.rlimit(resource.RLIMIT_FSIZE, limits)
    wait_until(lambda: up.events("NATS stores requests again") and cluster.is_ready(), 90)
    assert floats_in(cluster.infer("puppet", body_of(width=20_000)).json) == [2] * 20_000
    wait_until(lambda: cluster.depth("unserved") == 1 and cluster.depth("puppet") == 0)


def test_callers_readiness_and_the_doctor_tell_of_a_store_that_cannot_be_written(cluster):
    Puppet(cluster.repository)
    broker = cluster.nats()
    gateway = cluster.gateway("--grpc-port", cluster.grpc_port)
    cluster.scheduler(), cluster.worker()
    cluster.wait_for("puppet")
    resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, (32 << 10, 32 << 10))

    def error():
        return cluster.infer("puppet", body_of(width=20_000, timeout=1_000_000)).json.get("error", "")

    wait_until(lambda: CANNOT_STORE in error() and CANNOT_STORE in why_unready(cluster), 60)
    assert not cluster.grpc_client().is_server_ready()
    # As a problem in the summary, or as the reason why a stuck broker gives none.
    wait_until(lambda: CANNOT_STORE in cluster.get("/v2/fleet/status").content.decode())
    assert len(complaints(gateway)) == 1 and str(cluster.folder) not in error()
    assert "Free space" in findings(cluster)["nats_cannot_store"]["remedy"]


async def test_up_restarts_a_stuck_broker_only_once_there_is_room(cluster, monkeypatch):
    cluster.nats()
    monkeypatch.setattr(stuck_nats, "_LASTING_SECONDS", -1)
    monkeypatch.setattr(stuck_nats, "has_room", has_room := Mock(return_value=False))
    monkeypatch.setattr(stuck_nats, "log", log := Mock())
    place, restart = ("127.0.0.1", cluster.nats_port, Login("", "", ""), Names(), cluster.folder), Mock()
    listening = asyncio.ensure_future(stuck_nats.restart_when_stuck(*place, restart))
    async with cluster.producer() as role, asyncio.timeout(PATIENCE):
        while has_room.call_count < 3:
            await role.connection.publish(Names().internal("stuck"))
            await role.connection.flush()
        assert not restart.called and log.error.call_count == 1
        has_room.return_value = True
        await role.connection.publish(Names().internal("stuck"))
        await until(lambda: restart.called)
    listening.cancel()


def test_up_does_not_start_on_a_full_disk(cluster, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=4096))
    flags = ["--model-repository", cluster.repository, "--data-dir", cluster.folder / "data", "--grpc-port", 0]
    flags += ["--http-port", cluster.http_port, "--metrics-port", 0, "--nats-port", cluster.nats_port]
    with pytest.raises(StartError, match=r"no space is left on the disk of .*data"):
        Fleet(build_parser().parse_args(["up", *map(str, flags)]))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_role_serves_on_when_its_log_cannot_be_written(cluster):
    Puppet(cluster.repository)
    cluster.nats(), cluster.scheduler(), cluster.worker()
    gateway = [*INFERFLEET, "gateway", "--nats-url", cluster.nats_url, "--http-port", cluster.http_port]
    cluster.run(["sh", "-c", 'exec "$@" 2>/dev/full', "sh", *gateway, "--metrics-port", cluster.metrics_port])
    cluster.wait_for("puppet")
    assert floats_in(cluster.infer("puppet", body_of()).json) == [2]


async def test_an_account_at_its_limit_and_a_full_redis_are_unready_and_a_full_queue_is_not(cluster, monkeypatch):
    def allow(size):
        account = f"users: [{{ user: u, password: p }}], jetstream {{ max_file: {size} }}"
        config = f"jetstream {{ store_dir: store }}\nno_auth_user: u\naccounts {{ A {{ {account} }} }}"
        (cluster.folder / "account.conf").write_text(config)

    Puppet(cluster.repository), Puppet(cluster.repository, "unserved")
    Tally(cluster.repository, "tally", f"{PATIENT} {STATE}")
    allow("1GB")
    # A reload refuses a store that a flag has named.
    server, flags = find_broker("nats-server"), ["-c", "account.conf", "-a", "127.0.0.1", "-p", cluster.nats_port]
    broker = cluster.run([server.path, *flags], server.environment, cluster.nats_port)
    gateway, other_port = cluster.gateway(), free_port()
    cluster.role("gateway", "--http-port", other_port, "--metrics-port", 0)
    scheduler = cluster.scheduler("--max-queue-bytes", 200_000)
    cluster.redis(), cluster.worker("--models", "puppet,tally")
    cluster.wait_for("puppet"), cluster.wait_for("tally")
    await (bus := Bus(Settings(cluster.nats_url), "test")).connect()

    async with cluster.producer() as producer:
        await producer.send("unserved", body_of(width=20_000))
        refused = cluster.infer("unserved", body_of(width=20_000))
        assert refused.status == 503 and "maximum bytes" in refused.json["error"]
        assert await probe(bus, "unserved") is None and cluster.is_ready() and not complaints(gateway)

        allow("100KB"), broker.popen.send_signal(signal.SIGHUP)
        await until(lambda: "Reloaded server configuration" in broker.log)
        assert "max_file" in cluster.infer("unserved", body_of()).json["error"]
        await until(lambda: all("max_file" in why_unready(cluster, port=port) for port in (None, other_port)))
        assert "max_file" in (await probe(bus, "tally")).reason
        assert "max_file" in findings(cluster)["nats_cannot_store"]["evidence"]
        monkeypatch.setattr(dead_letters, "log", log := Mock())
        await dead_letters.keep(bus, jetstream.Stored("inferfleet.infer.puppet", 1, 0, pack(body_of())), "it died")
        assert "max_file" in log.error.call_args.kwargs["reason"]

        allow("1GB"), broker.popen.send_signal(signal.SIGHUP)
        await until(lambda: not why_unready(cluster) and not why_unready(cluster, port=other_port))
        assert len(complaints(gateway)) == 1

        with redis.Redis(port=cluster.redis_port) as store:
            assert output(cluster.infer("tally", step(2, start=True)).json) == 1
            store.config_set("maxmemory", 1)
            assert "maxmemory" in cluster.infer("tally", step(2)).json["error"]
            await until(lambda: "maxmemory" in why_unready(cluster, "tally"))
            assert cluster.is_ready() and cluster.is_ready("puppet")
            assert findings(cluster)["redis_cannot_store"]["model"] == "tally"
            first = cluster.get("/v2/fleet/status").json["problems"][0]
            assert (first["title"], first["models"]) == ("Redis cannot store sequences", ["tally"])
            store.config_set("maxmemory", 0)
        await until(lambda: cluster.is_ready("tally"))
        assert output(cluster.infer("tally", step(3, start=True)).json) == 1

        # The probes have left nothing behind, are counted as nobody's bad request, and have stopped.
        assert await probe(bus, "tally") is await probe(bus, "puppet") is None
        probes = await producer.connection.subscribe("inferfleet.infer.*.probe")
        assert findings(cluster).keys() <= {"too_few_instances"} and not probes.pending_msgs
        assert await producer.stored("puppet") == await producer.stored("tally") == 0
        assert cluster.metric("nv_inference_request_failure", "puppet") == 0
        assert not scheduler.events("refused an invalid message")
    await bus.close()


def test_the_doctor_names_a_jetstream_that_is_off(cluster):
    (cluster.folder / "off.conf").write_text("no_auth_user: u\naccounts { A { users: [{ user: u, password: p }] } }")
    cluster.nats("-c", "off.conf")
    assert "JetStream" in findings(cluster)["nats_cannot_store"]["evidence"]
