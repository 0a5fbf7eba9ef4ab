"""deploy/nats/permissions.conf on a real broker, with a fleet whose every connection has a password and TLS."""

import asyncio
import contextlib
import json
import secrets
from pathlib import Path

import msgpack
import nats
import numpy as np
import pytest

from inferfleet.client import AsyncClient, InferenceError
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.queue.callers import Absence, Caller, Callers
from inferfleet.runtime.settings import Settings
from support.callers import PlainProducer, body_of, floats_in
from support.credentials import Certificates, as_windows_file
from support.models import Puppet
from support.pipelines import Streamer, X, numbers_in, read_all, stream_body
from support.processes import INFERFLEET
from support.sequences import PATIENT as PATIENT_SEQUENCES
from support.sequences import STATE, Tally, output, step
from support.waiting import PATIENCE, until, wait_until

PERMISSIONS = Path(__file__).parents[2] / "deploy" / "nats" / "permissions.conf"
PASSWORDS = {name: f"s3cret{secrets.token_hex(8)}" for name in ("fleet", "alice", "bob", "redis")}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.puppet, fleet.streamer = Puppet(fleet.repository), Streamer(fleet.repository)
    Tally(fleet.repository, "tally", f"{PATIENT_SEQUENCES} oldest {{}} {STATE}", save_state="true")
    tls = fleet.tls = Certificates(fleet.folder / "tls")
    with pytest.MonkeyPatch.context() as patch:
        for user, password in PASSWORDS.items():
            patch.setenv(f"NATS_{user.upper()}_PASSWORD", password)
        fleet.nats("-c", PERMISSIONS, *tls.nats_flags)
    redis_tls = ["--tls-cert-file", tls.cert, "--tls-key-file", tls.key, "--tls-ca-cert-file", tls.ca]
    fleet.redis("--port", 0, "--tls-port", fleet.redis_port, *redis_tls, "--requirepass", PASSWORDS["redis"])
    flags = ["--redis-url", fleet.redis_url.replace("redis:", "rediss:"), "--log-level=debug", "--shared-memory=no"]
    for broker, user in (("nats", "fleet"), ("redis", "redis")):
        flags += [f"--{broker}-ca", tls.ca, f"--{broker}-cert", tls.client_cert, f"--{broker}-key", tls.client_key]
        flags += [f"--{broker}-password-file", as_windows_file(fleet.folder / user, PASSWORDS[user])]
    fleet.roles = [start(*flags, "--nats-user=fleet") for start in (fleet.scheduler, fleet.worker, fleet.gateway)]
    wait_until(lambda: all(map(fleet.is_ready, ("puppet", "streamer", "tally"))), 120)
    return fleet


@pytest.fixture
async def connect(fleet):
    async with contextlib.AsyncExitStack() as stack:

        async def connect(user):
            async def note(error):
                producer.errors.append(str(error))

            connection = await nats.connect(
                fleet.nats_url,
                user=user,
                password=PASSWORDS[user],
                tls=fleet.tls.context(with_identity=True),
                inbox_prefix="_INBOX.fleet" if user == "fleet" else f"_INBOX.producer.{user}",
                error_cb=note,
            )
            stack.push_async_callback(connection.close)
            producer = PlainProducer(connection, "inferfleet")
            producer.errors = []
            return producer

        yield connect


def client_of(fleet, user, **changes):
    tls = {"ca": fleet.tls.ca, "cert": fleet.tls.client_cert, "key": fleet.tls.client_key}
    options = {"user": user, "password": PASSWORDS[user], "inbox_prefix": f"_INBOX.producer.{user}", **tls}
    return AsyncClient(fleet.nats_url, shared_memory=False, connect_timeout=PATIENCE, **options | changes)


async def test_a_plain_producer_can_infer_call_cancel_stream_and_step(fleet, connect):
    alice = await connect("alice")
    assert floats_in(await alice.ask("puppet", body_of(1.0))) == [2.0]
    called = await alice.connection.request("inferfleet.call.puppet", json.dumps(body_of(2.0)).encode(), PATIENCE)
    assert floats_in(json.loads(called.data)) == [3.0]
    assert "queues" in json.loads((await alice.connection.request("inferfleet.queues", b"", PATIENCE)).data)
    sent = await alice.send("puppet", {"id": "unwanted", **body_of(gate="never")})
    await until(lambda: "unwanted" in fleet.puppet.started)
    await alice.cancel("puppet", sent)
    assert (await sent)["error"]["code"] == "CANCELLED"
    # Far more chunks than an instance sends without an acknowledgement.
    chunks = await read_all(await alice.send("streamer", stream_body(count=400)))
    assert [floats_in(chunk) for chunk in chunks[:400]] == [[n] for n in range(400)]
    assert [output(await alice.ask("tally", step("hers", 2, start=n == 0))) for n in range(2)] == [2, 4]
    assert floats_in(await alice.ask("puppet.background", body_of(1.0))) == [2.0]
    assert output(await alice.ask("tally.background", step("hers", 2))) == 6
    assert alice.errors == []


def test_a_producer_can_bench_with_its_own_inbox_and_a_configuration(fleet):
    tls = ["--nats-ca", fleet.tls.ca, "--nats-cert", fleet.tls.client_cert, "--nats-key", fleet.tls.client_key]
    flags = ["puppet", "--protocol=nats", "--nats-user=bob", *tls, "--inbox=_INBOX.producer.bob"]
    flags += ["--config", fleet.puppet.folder / "config.pbtxt", "--rate=50", "--seconds=0.2"]
    command = [*INFERFLEET, "bench", "--nats-url", fleet.nats_url, *flags]
    bench = fleet.run(command, {"INFERFLEET_NATS_PASSWORD": PASSWORDS["bob"]})
    assert bench.popen.wait(PATIENCE) == 0 and "10 in 0.2 s, 0 failed" in bench.log, bench.log


def test_a_command_that_looks_into_the_fleet_tells_a_producer_that_it_may_not(fleet):
    tls = ["--nats-ca", fleet.tls.ca, "--nats-cert", fleet.tls.client_cert, "--nats-key", fleet.tls.client_key]
    command = [*INFERFLEET, "status", "--nats-url", fleet.nats_url, "--nats-user=bob", *tls]
    status = fleet.run(command, {"INFERFLEET_NATS_PASSWORD": PASSWORDS["bob"]})
    assert status.popen.wait(PATIENCE) == 1
    assert status.log.startswith("inferfleet status: this NATS user lacks the permission"), status.log


async def test_the_python_client_sends_and_fetches_large_tensors_and_streams(fleet):
    x = np.arange(400_000, dtype=np.float32).reshape(1, -1)
    async with client_of(fleet, "bob") as bob:
        assert ((await bob.infer("puppet", {"x": x}))["y"] == x + 1).all()
        assert await numbers_in(bob.stream("streamer", X, parameters={"count": 400})) == list(range(400))
        assert await numbers_in(bob.stream("streamer", X, parameters={"width": 300_000})) == [0, 1, 2]
    with pytest.raises(InferenceError, match=r"PERMISSION_DENIED.*set inbox_prefix"):
        await client_of(fleet, "bob", inbox_prefix="_INBOX.producer.alice").infer("puppet", {"x": x})
    async with client_of(fleet, "bob", namespace="Other") as bob:
        with pytest.raises(InferenceError, match=r"PERMISSION_DENIED.*may not publish to Other\.infer\.puppet"):
            await bob.infer("puppet", {"x": x}, timeout=PATIENCE)


async def test_a_producers_jobs_are_its_own(fleet, connect):
    x = np.arange(400_000, dtype=np.float32).reshape(1, -1)
    async with client_of(fleet, "alice") as alice, client_of(fleet, "bob") as bob:
        hers, his = [await one.jobs.submit("puppet", {"x": x}, idempotency_key="same") for one in (alice, bob)]
        for action in (bob.jobs.get, bob.jobs.result, bob.jobs.cancel, bob.jobs.delete):
            with pytest.raises(InferenceError, match="NOT_FOUND"):
                await action(hers.id)
        assert [job.id for job in await bob.jobs.list()] == [his.id] != [hers.id]
        assert ((await alice.jobs.result(hers.id, PATIENCE))["y"] == x + 1).all()
    plain = (await connect("bob")).connection

    async def ask(action, **body):
        return msgpack.unpackb((await plain.request(f"inferfleet.jobs.{action}", msgpack.packb(body), PATIENCE)).data)

    assert (await ask("get", job=hers.id, tenant="alice"))["error"]["code"] == "NOT_FOUND"
    ticket = {"id": "a" * 16, "size": 4, "holder": "_INBOX.producer.alice.holder"}
    assert "'holder' must be" in (await ask("submit.puppet", **body_of(), ticket=ticket))["error"]["message"]


async def test_the_fleet_can_tell_which_producers_are_alive(fleet, connect):
    alice, tls = await connect("alice"), fleet.tls
    await alice.connection.subscribe("_INBOX.producer.alice.here")
    files = {"nats_ca": tls.ca, "nats_cert": tls.client_cert, "nats_key": tls.client_key}
    bus = Bus(Settings(fleet.nats_url, nats_user="fleet", nats_password=PASSWORDS["fleet"], **files), "test")
    await bus.connect()
    await (callers := Callers(bus)).start()
    async with client_of(fleet, "bob") as bob:
        here, gone = (Caller(f"_INBOX.producer.alice.{name}", False) for name in ("here", "gone"))
        ended = Caller(f"{bob._link[1]._answers}7", True)
        verdicts = {}
        async with asyncio.timeout(PATIENCE):
            while not (gone in verdicts and ended in verdicts):
                verdicts |= callers.check([caller for caller in (here, gone, ended) if caller not in verdicts])
                await asyncio.sleep(0.25)
    await bus.close()
    assert verdicts == {gone: Absence.GONE, ended: Absence.GAVE_UP}


async def test_a_producer_hears_nothing_of_others_and_reaches_nothing_inside(fleet, connect):
    alice, bob = await connect("alice"), await connect("bob")
    unheard = [">", "_INBOX.>", "_INBOX.*.*.>", "_INBOX.producer.bob.>", "_INBOX.fleet.>", "inferfleet.>", "$SYS.>"]
    subscriptions = [await alice.connection.subscribe(subject) for subject in unheard]
    subscriptions.append(await alice.connection.subscribe("inferfleet.call.>", queue="gateways"))
    closed = ["$JS.API.INFO", "$JS.API.STREAM.MSG.GET.inferfleet_puppet", "$JS.ACK.inferfleet_puppet.default.1.1.1.1.1"]
    closed += ["$JS.API.CONSUMER.MSG.NEXT.inferfleet_puppet.default", "$SYS.REQ.ACCOUNT.PING.CONNZ"]
    closed += ["inferfleet.fleet.hello", "_INBOX.producer.bob.x"]
    for subject in closed:
        await alice.connection.publish(subject, reply="_INBOX.producer.alice.x")
    await until(lambda: len(alice.errors) == len(subscriptions) + len(closed))
    assert all("permissions violation" in error for error in alice.errors)
    assert floats_in(await bob.ask("puppet", body_of())) == floats_in(fleet.infer("puppet", body_of()).json) == [2.0]
    assert not any(subscription.pending_msgs for subscription in subscriptions)


async def test_no_subject_that_a_producer_names_borrows_the_fleets_rights(fleet, connect):
    alice, bob, inside = await connect("alice"), await connect("bob"), await connect("fleet")
    held = [await bob.send("puppet", body_of(gate="later")) for _ in range(3)]
    watched = await inside.connection.subscribe("inferfleet.fleet.watched")
    await inside.stored("puppet")
    before = (await inside.connection.jetstream().stream_info("inferfleet_puppet")).state.first_seq
    for subject in (watched.subject, *(f"$JS.API.STREAM.{verb}.inferfleet_puppet" for verb in ("PURGE", "DELETE"))):
        for entry in ("infer.puppet", "call.puppet", "queues"):
            await alice.connection.publish(
                f"inferfleet.{entry}", msgpack.packb({**body_of(), "reply": subject}), subject
            )
        ticket = {"id": "a" * 16, "holder": subject, "size": 4}
        held.append(await alice.send_refused("puppet", {**body_of(), "ticket": ticket}))
    held.insert(0, await alice.send("puppet", body_of(), headers={"Nats-Rollup": "all"}))
    assert (await inside.connection.jetstream().stream_info("inferfleet_puppet")).state.first_seq == before
    fleet.puppet.open("later")
    assert [floats_in(await sent) for sent in held[:4]] == [[2.0]] * 4
    assert [(await sent)["error"]["code"] for sent in held[4:]] == ["INVALID_ARGUMENT"] * 3
    assert not watched.pending_msgs


async def test_what_one_stream_shows_of_the_fleets_inboxes_does_not_lead_to_another(fleet, connect):
    alice = await connect("alice")
    runs = [(await read_all(await alice.send("streamer", stream_body())))[0]["run"] for _ in range(2)]
    holder, fetches = await alice.connection.subscribe(alice.connection.new_inbox()), []
    for _ in range(2):
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "parameters": {"binary_data_size": 4}}
        sent = await alice.send(
            "puppet", {"inputs": [tensor], "ticket": {"id": "a" * 16, "holder": holder.subject, "size": 4}}
        )
        await (ask := await holder.next_msg(PATIENCE)).respond(np.float32([5]).tobytes())
        assert floats_in(await sent) == [6.0]
        fetches.append(ask.reply.rpartition(".")[2])
    assert runs[0][:8] != runs[1][:8] and fetches[0][:8] != fetches[1][:8]


async def test_no_secret_is_in_a_log_a_command_line_or_the_catalog(fleet, connect):
    inside = (await connect("fleet")).connection
    members = await inside.subscribe("inferfleet.fleet.member.*")
    await inside.publish("inferfleet.fleet.hello")
    heard = [(await members.next_msg(PATIENCE)).data for _ in fleet.roles]
    stored = [file.read_bytes() for file in fleet.folder.glob("nats-*/jetstream/**/*catalog/msgs/*.blk")]
    commands = [" ".join(process.cmdline()) for role in fleet.roles for process in role.descendants()]
    assert stored and len(commands) >= 3
    assert "s3cret" not in str([heard, stored, commands, [(role.log, role.command) for role in fleet.roles]])
    assert "lacks the permission" not in "".join(role.log for role in fleet.roles)
