"""`inferfleet up`: the same roles and real brokers that a cluster runs, as children of one process."""

import argparse
import asyncio
import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...gateway.forwarding import check_patterns
from ...gateway.jobs.webhooks.rules import WebhookRules
from ...gateway.keys_file import KeysFile
from ...gateway.keys_format import KEY_VARIABLES
from ...gateway.options import GatewayOptions
from ...gateway.tls import server_context
from ...runtime.addresses import is_loopback
from ...runtime.logs import log
from ...runtime.process import (
    SPAWN_ERRORS,
    Child,
    StartError,
    describe_exit,
    first_of,
    host_and_port,
    require_free_port,
    restart_pause,
)
from ...runtime.settings import Settings
from ...runtime.storage.folders import local_folders
from ...runtime.storage.named import open_named
from ...runtime.storage.stores import StoreError
from ...runtime.telemetry.kernel import count_cores
from ...schemas.fleet.catalog import from_fields
from ...schemas.wire.names import Names
from ...workers.resources import read_limits
from ..gateway_processes import count_gateway_processes
from ..local_login import forget_login, save_login
from ..options import variable_for
from .brokers import Program, find_broker
from .data_folder import default_folder, has_room, lock_folder
from .models import Index, describe_models, require_all_loaded, settled_index
from .own_nats import Login, access_config, ask, move_streams, storage_config
from .stuck_nats import restart_when_stuck

# Waits for this process to end, by whatever means, then kills the children's process group, itself included.
_GUARDIAN = 'trap "" INT TERM HUP; read _; rm -rf "$1"; kill -9 0'
_STOP_GRACE_SECONDS = 5.0
_PURGE_SECONDS = 10.0
# Of the lists whose variables do not have one value on each line.
_SEPARATORS = {"models": ",", "allowed_hosts": ",", "webhook_hosts": ","}
_GATEWAY_VARIABLES = (*KEY_VARIABLES.values(), variable_for("webhook_secret"))
_ports_given: set[int] = set()


@dataclass
class _Part:
    name: str
    command: list[str]
    environment: dict[str, str]
    # Brokers are chatty, so their output is kept and shown only if they fail.
    output: Path | None = None
    timer_slack_ns: int = 0
    child: Child | None = None


def free_port() -> int:
    """Finds a free port, and never the same one twice, since whoever asked first may not be listening yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def _reachable(host: str) -> str:
    """The address at which this machine reaches a listener on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def _inherited() -> dict[str, str]:
    """The children's environment, without the gateway's keys and secret, or settings for other brokers."""
    withheld = {variable_for(name) for name in Settings.__dataclass_fields__ if name.startswith(("nats_", "redis_"))}
    withheld.update(_GATEWAY_VARIABLES)
    return {name: value for name, value in os.environ.items() if name not in withheld}


def _replace_file(file: Path, text: str) -> None:
    """Writes a file that only this user can read, so that no reader sees a part of it."""
    (draft := file.with_suffix(".new")).touch(0o600)
    draft.write_text(text, "utf-8")
    draft.replace(file)


def _checked_names(sources: list[str]) -> list[str]:
    """The names of the models of --model. A mistake in one ends the command before anything starts."""
    models = open_named(sources)
    for model in models:
        try:
            model.files(model.name)
        except StoreError as error:
            raise StartError(f"--model: {error}") from None
    return [model.name for model in models]


class Fleet:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._keys = KeysFile(options.api_keys)
        self._has_keys = bool(self._keys.grants)
        self._login = Login.of(options, self._has_keys or bool(options.tls_client_ca))
        gateway = from_fields(GatewayOptions, vars(options))
        self._has_tls = server_context(gateway, "http/1.1") is not None
        check_patterns(gateway)
        WebhookRules(gateway)
        self._check_ports()
        read_limits(options.rate_limit_resource)
        folders = local_folders(options.model_repository)
        named = _checked_names(options.model)
        unknown = [
            name
            for name in options.models
            if name not in named and not any((folder / name).is_dir() for folder in folders)
        ]
        if unknown and len(folders) == len(options.model_repository):
            raise StartError(
                f"--models: {', '.join(options.model_repository + options.model)} has no model {unknown[0]!r}"
            )
        self._is_on_disk = options.queue_storage == "file"
        if options.data_dir and not self._is_on_disk:
            raise StartError("--queue-storage memory keeps nothing, so it takes no --data-dir")
        kept = (options.data_dir or default_folder(options)) if self._is_on_disk else None
        self._has_earlier_run = bool(kept and not options.data_dir and kept.exists())
        self._data_lock = lock_folder(kept) if kept else None
        if kept and not has_room(kept):
            raise StartError(f"no space is left on the disk of {kept}. Free some, or give another --data-dir")
        nats, redis = find_broker("nats-server"), find_broker("redis-server")
        scratch = Path(tempfile.mkdtemp(prefix="inferfleet-"))
        self._guardian = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDIAN, "inferfleet-guardian", str(scratch)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            process_group=0,
        )
        self._nats_url = f"nats://{host_and_port(_reachable(options.nats_host), options.nats_port)}"
        self._data = (kept or scratch).absolute()
        self._data_lock = self._data_lock or lock_folder(scratch)
        # NATS cannot have a token beside users.
        self._keys_log_in = self._has_keys and not self._login.token
        self._redis_password = secrets.token_hex(32) if self._login.is_needed else ""
        # It takes no password, and shows the inboxes, which are secrets.
        self._monitor_port = 0 if self._login.is_needed else free_port()
        self._redis_port = free_port()
        self._redis_url = f"redis://127.0.0.1:{self._redis_port}"
        self._scratch, self._storage_config = scratch, storage_config(nats, self._data / "nats")
        self._write_access()
        self._brokers = [self._nats_part(nats, scratch), self._redis_part(redis, scratch)]
        if self._login.is_generated:
            save_login(self._nats_url, self._login.user, self._login.password)
        keys, processes = options.api_keys and scratch / "keys", count_gateway_processes(options)
        self._gateway = self._role("gateway", metrics_port=0, api_keys=keys, gateway_processes=processes)
        self._gateway.environment |= {name: os.environ.get(name, "") for name in _GATEWAY_VARIABLES}
        self._worker = self._role("worker", metrics_port=0, cpu_fallback=True)
        self._scheduler = self._role("scheduler", queue_replicas=1)
        self._has_started = False

    def _write_access(self) -> None:
        """Writes NATS's configuration and the gateway's keys.

        The gateway reads a copy, so that it has the last good keys even if it restarts while their file is broken.
        """
        options, logins = self._options, self._keys.grants if self._keys_log_in else ()
        config = access_config(self._login, logins, options.namespace, options.reply_prefix) + self._storage_config
        monitoring = f"http: 127.0.0.1:{self._monitor_port}\n" if self._monitor_port else ""
        _replace_file(self._scratch / "nats.conf", config + monitoring)
        if options.api_keys:
            _replace_file(self._scratch / "keys", self._keys.text + "\n")

    async def _follow_keys(self) -> None:
        def pass_on(_: object) -> None:
            try:
                self._write_access()
            except OSError as error:
                log.error("cannot pass the changed API keys on; save their file again", reason=str(error))
            else:
                # It reads its configuration again, and drops the connections of users who are gone.
                if self._keys_log_in and (nats := self._brokers[0].child):
                    nats.send_signal(signal.SIGHUP)

        await self._keys.follow(pass_on)
        await asyncio.Future()

    def _nats_part(self, server: Program, scratch: Path) -> _Part:
        options, store = self._options, self._data / "nats"
        move_streams(store, self._keys_log_in)
        flags = ["-c", f"{scratch}/nats.conf", "-a", options.nats_host, "-p", str(options.nats_port)]
        # The broker shares this machine, and Go's spare threads would spin on the cores that the models need.
        threads = {"GOMAXPROCS": os.environ.get("GOMAXPROCS") or str(max(1, count_cores() // 2))}
        command, environment = [server.path, *flags], threads | server.environment
        # Go's monitor thread asks to be woken every 20 us while there is work, at a quarter of the broker's CPU.
        return _Part("nats-server", command, environment, scratch / "nats.log", timer_slack_ns=500_000)

    def _redis_part(self, server: Program, scratch: Path) -> _Part:
        # Not a flag, which a process list would show.
        (scratch / "redis.conf").write_text(f'requirepass "{self._redis_password}"\n')
        flags = [f"{scratch}/redis.conf", "--bind", "127.0.0.1", "--port", str(self._redis_port), "--save", ""]
        flags += ["--dir", f"{self._data}/redis", "--appendonly", "yes" if self._is_on_disk else "no"]
        return _Part("redis-server", [server.path, *flags], server.environment, scratch / "redis.log")

    def _check_ports(self) -> None:
        options = self._options
        listeners = [
            (options.host, options.http_port, "--http-port"),
            (options.host, options.grpc_port, "--grpc-port"),
            (options.nats_host, options.nats_port, "--nats-port"),
            (options.host, options.metrics_port, "--metrics-port"),
        ]
        listeners = [(host, port, flag) for host, port, flag in listeners if port]
        if len({port for _, port, _ in listeners}) < len(listeners):
            raise StartError("--http-port, --grpc-port, --nats-port and --metrics-port must differ")
        for listener in listeners:
            require_free_port(*listener)
        _ports_given.update(port for _, port, _ in listeners)

    def _role(self, name: str, **overrides: Any) -> _Part:
        values = {**vars(self._options), "nats_url": self._nats_url, "redis_url": self._redis_url, **overrides}
        login = self._login
        values |= {"nats_user": login.user, "nats_password": login.password, "nats_token": login.token}
        values |= {"nats_password_file": None, "nats_token_file": None, "redis_password": self._redis_password}
        environment = {
            variable_for(key): _SEPARATORS.get(key, "\n").join(value) if isinstance(value, list) else str(value)
            for key, value in values.items()
            if value is not None and key not in ("command", "version", "webhook_secret")
        }
        return _Part(name, [sys.executable, "-P", "-m", "inferfleet.cli", name], environment)

    async def run(self) -> None:
        watches = self._restart_nats_when_stuck(), self._follow_keys()
        await first_of(*map(self._keep, self._brokers), self._run_roles(), *watches)

    async def _restart_nats_when_stuck(self) -> None:
        def kill() -> None:
            # One that is deadlocked does not end on SIGTERM. `_keep` starts the next.
            if child := self._brokers[0].child:
                child.kill()

        options = self._options
        host, names = _reachable(options.nats_host), Names(options.namespace)
        await restart_when_stuck(host, options.nats_port, self._login, names, self._data, kill)

    async def _run_roles(self) -> None:
        if self._has_earlier_run:
            await self._forget_earlier_run()
        await first_of(*map(self._keep, (self._scheduler, self._worker, self._gateway)), self._announce_and_wait())

    async def _forget_earlier_run(self) -> None:
        """Forgets what an earlier run loaded and logged, as Triton does, unless --data-dir is given.

        Queued work is kept.
        """
        names = Names(self._options.namespace)
        records = json.dumps({"filter": names.internal("catalog", ">")})
        # If NATS stays silent, the roles say why.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PURGE_SECONDS):
                while await self._ask(f"$JS.API.STREAM.PURGE.{names.catalog_stream}", records) is None:
                    await asyncio.sleep(0.01)

    async def _announce_and_wait(self) -> None:
        await self._announce_when_ready()
        await asyncio.Future()

    async def stop(self) -> None:
        if self._has_started:
            log.info("stopping once running requests have finished", drain_timeout=self._options.drain_timeout)
        # Callers get their answers before the workers go, and workers hand back before the brokers go.
        for parts in ([self._gateway], [self._worker], [self._scheduler], self._brokers):
            await asyncio.gather(
                *(part.child.stop(self._options.drain_timeout + _STOP_GRACE_SECONDS) for part in parts if part.child)
            )
        if self._login.is_generated:
            forget_login(self._nats_url)
        self._guardian.communicate()

    async def _run_once(self, part: _Part) -> tuple[str, str]:
        """Runs one child process. Returns how it ended, and the last lines of its output."""
        with part.output.open("w") if part.output else contextlib.nullcontext() as output:
            part.child = Child(
                part.command,
                timer_slack_ns=part.timer_slack_ns,
                env={**_inherited(), **part.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=self._guardian.pid,
            )
        cause = describe_exit(await part.child.wait())
        return cause, "\n".join(part.output.read_text(errors="replace").splitlines()[-5:]) if part.output else ""

    async def _keep(self, part: _Part) -> None:
        pause = 0.1
        while True:
            started = time.monotonic()
            try:
                cause, said = await self._run_once(part)
            except SPAWN_ERRORS as error:
                cause, said = f"an error ({error})", ""
            if not self._has_started:
                raise StartError(f"{part.name} ended with {cause} while starting\n{said}".strip())
            pause = restart_pause(pause, time.monotonic() - started)
            log.warning(f"{part.name} ended; restarting it", cause=cause, **({"output": said} if said else {}))
            await asyncio.sleep(pause)

    async def _announce_when_ready(self) -> None:
        index = await settled_index(self._read_index, self._options.models)
        if self._options.exit_on_error:
            require_all_loaded(index)
        print(self._summary(index), flush=True)

    async def _read_index(self) -> Index | None:
        """Asks a gateway for the repository index over NATS, since HTTP may want a key. None while none knows it."""
        data = await self._ask(Names(self._options.namespace).internal("index"))
        self._has_started |= bool(data)
        return json.loads(zlib.decompress(data)) if data else None

    async def _ask(self, subject: str, body: str = "") -> bytes | None:
        options = self._options
        host = _reachable(options.nats_host)
        return await ask(host, options.nats_port, self._login, options.reply_prefix, subject, body)

    def _summary(self, index: Index) -> str:
        options = self._options
        lines = describe_models(index, options.model_repository + options.model)
        addresses = {
            "HTTP": f"{'https' if self._has_tls else 'http'}://{host_and_port(options.host, options.http_port)}",
            "gRPC": host_and_port(options.host, options.grpc_port) if options.grpc_port else "off",
            "Callers": self._who_may_call(),
            "NATS": f"{self._nats_url}  (subjects {options.namespace}.infer.<model>; {self._who_may_use_nats()})",
            "Metrics": f"http://{host_and_port(options.host, options.metrics_port)}/metrics"
            if options.metrics_port
            else "off",
            "Redis": self._redis_url + ("  (only the roles have its password)" if self._redis_password else ""),
            "Queues": f"on disk, in {self._data}" if self._is_on_disk else "in memory, so a crash loses them",
        }
        return "\n".join([*lines, "", *(f"  {name:8} {place}" for name, place in addresses.items()), ""])

    def _who_may_use_nats(self) -> str:
        if self._monitor_port:
            return f"monitoring http://127.0.0.1:{self._monitor_port}"
        return "producers log in with an API key" if self._keys_log_in else "it needs the fleet's credentials"

    def _who_may_call(self) -> str:
        needs = {"an API key": self._has_keys, "a client certificate": self._options.tls_client_ca}
        if any(needs.values()):
            return "need " + " and ".join(what for what, is_needed in needs.items() if is_needed)
        who = "anyone on this machine" if is_loopback(self._options.host) else "ANYONE who reaches these ports"
        return f"{who} (--api-keys asks for keys)"
