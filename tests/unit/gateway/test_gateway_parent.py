"""A gateway's parent, with each of its processes played by an object in this one."""

import asyncio
import contextlib
import os
import pickle
import socket
from pathlib import Path

import pytest

from inferfleet.gateway.options import GatewayOptions
from inferfleet.gateway.processes import parent as module
from inferfleet.gateway.processes.child import GatewayProcess
from inferfleet.gateway.processes.pipe import Pipe
from inferfleet.runtime.process import StartError
from inferfleet.runtime.settings import Settings
from support.credentials import Certificates
from support.ports import free_port
from support.waiting import PATIENCE


class Played:
    """Stands in for `Child`. It joins at once, and exits only when it is killed."""

    def __init__(self, _command, stdin, pass_fds):
        self.start, self.ended = pickle.load(stdin), asyncio.Event()
        self.is_primary, self.pings = False, 0
        self.end = socket.socket(fileno=os.dup(pass_fds[0]))
        self.pipe = Pipe(self.end, self, list)
        self.pipe.tell("note_joined")

    def serve(self, is_primary):
        self.is_primary = is_primary

    def ping(self):
        self.pings += 1

    def take_connection(self, descriptor, _protocol):
        os.close(descriptor)

    def kill(self):
        self.pipe.close()
        self.ended.set()

    async def wait(self):
        await self.ended.wait()
        return -9

    async def stop(self, _patience):
        self.pipe.close()
        await self.ended.wait()


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def running(monkeypatch):
    @contextlib.asynccontextmanager
    async def run(options=None, **settings):
        played = []
        monkeypatch.setattr(module, "Child", lambda *a, **k: played.append(Played(*a, **k)) or played[-1])
        options = GatewayOptions(http_port=free_port(), grpc_port=0, **(options or {}))
        parent = module.GatewayParent(Settings(nats_url=f"nats://127.0.0.1:{free_port()}", **settings), options, 2)
        monkeypatch.setattr(parent, "_watch_fleet", asyncio.Event().wait)
        task = asyncio.create_task(parent.run())
        await until(lambda: any(one.is_primary for one in played))
        try:
            yield parent, played
        finally:
            task.cancel()
            await asyncio.wait([task])
            for one in played:
                one.kill()
            await parent.stop()

    return run


async def test_a_primary_that_hangs_is_replaced_and_another_takes_its_work(running, monkeypatch):
    monkeypatch.setattr(module, "_PING_SECONDS", 0.05)
    async with running() as (_, played):
        primary, other = sorted(played, key=lambda one: not one.is_primary)
        asyncio.get_running_loop().remove_reader(primary.end.fileno())
        await until(lambda: primary.ended.is_set() and len(played) > 2 and played[-1].pings > 1)
        assert other.is_primary and not other.ended.is_set()


async def test_callers_are_refused_once_every_process_has_drained_though_none_has_exited(running):
    async with running() as (parent, played):

        def is_refused():
            with socket.socket() as caller:
                return caller.connect_ex(("127.0.0.1", played[0].start.options.http_port))

        assert not is_refused()
        stopping = asyncio.create_task(parent.stop())
        await until(is_refused)
        assert not stopping.done()
    await stopping


async def test_a_process_stops_when_its_pipe_breaks(running):
    async with running() as (_, played):
        (ours, theirs), stop = socket.socketpair(), asyncio.Event()
        GatewayProcess(played[0].start, theirs, stop.set)
        ours.close()
        await until(stop.is_set)


async def test_processes_get_what_only_the_parent_can_read_and_the_names_of_credentials_that_may_change(
    running, tmp_path
):
    files, (reader, writer) = Certificates(tmp_path), os.pipe()
    os.write(writer, key := Path(files.key).read_bytes()), os.close(writer)
    with open(reader), open(files.cert) as opened:
        options = {"tls_cert": Path(files.cert), "tls_key": Path(f"/dev/fd/{reader}")}
        async with running(options, nats_ca=f"/dev/fd/{opened.fileno()}", nats_key=str(files.key)) as (_, played):
            settings, options = played[0].start[:2]
    assert options.tls_key.read_bytes() == key
    assert Path(settings.nats_ca).read_bytes() == Path(files.cert).read_bytes()
    assert settings.nats_key == str(files.key)


async def test_a_secret_in_place_of_its_file_is_not_shown():
    settings = Settings(nats_url=f"nats://127.0.0.1:{free_port()}", nats_token_file="s3cret" * 100)
    parent = module.GatewayParent(settings, GatewayOptions(http_port=free_port(), grpc_port=0), 2)
    with pytest.raises(StartError, match=r"^--nats-token-file: cannot read the file: File name too long$"):
        await parent._watch_fleet()
