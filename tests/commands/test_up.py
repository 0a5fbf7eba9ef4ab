"""`inferfleet up` and the command line."""

import os
import pty
import re
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from inferfleet.cli.options import build_parser, variable_for
from inferfleet.cli.up.data_folder import default_folder
from support.callers import body_of, floats_in
from support.models import X_TO_Y, Puppet, python_model
from support.ports import free_port
from support.processes import INFERFLEET, Cluster, is_alive
from support.waiting import until, wait_until

FORKS = """
    import subprocess

    class TritonPythonModel:
        def initialize(self, args):
            self.helper = subprocess.Popen(["sleep", "1000"])

        def execute(self, requests): ...
"""


def test_it_says_what_is_ready_listens_on_loopback_and_stops_cleanly(cluster):
    puppet = Puppet(cluster.repository)
    Puppet(cluster.repository, "broken", "max_batch_sise: 8")
    up = cluster.up()
    for text in ("serving 1 of 2", "config.pbtxt:5: max_batch_sise", f"http://127.0.0.1:{cluster.http_port}", "disk"):
        assert text in up.log
    family = up.descendants()
    assert {"nats-server", "redis-server"} <= {process.name() for process in family}
    listeners = [c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"]
    assert set(listeners) == {"127.0.0.1"}
    assert cluster.is_ready() and cluster.infer("broken", body_of()).status == 503
    assert up.stop() == 0
    assert puppet.has("finalized") and not any(map(is_alive, family))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP, signal.SIGINT])
def test_nothing_outlives_it_not_even_what_a_model_started(cluster, number):
    python_model(cluster.repository, "forks", X_TO_Y, FORKS)
    (scratch := cluster.folder / "scratch").mkdir()
    up = cluster.up(environment={"TMPDIR": str(scratch)})
    family = up.descendants()
    assert "sleep" in {process.name() for process in family}
    os.kill(up.pid, number)
    wait_until(lambda: not any(map(is_alive, family)))
    assert not list(scratch.iterdir())


def test_two_run_side_by_side(cluster, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("other")) as other:
        Puppet(cluster.repository), Puppet(other.repository, versions=(2,))
        cluster.up(), other.up()
        assert [floats_in(fleet.infer("puppet", body_of(0)).json) for fleet in (cluster, other)] == [[1], [2]]


@pytest.mark.parametrize("flags", [[], ["--data-dir", "data"]])
async def test_queued_requests_outlive_a_killed_fleet_and_the_turning_on_of_keys(cluster, flags):
    puppet = Puppet(cluster.repository)
    Puppet(cluster.repository, "other")
    up = cluster.up(*flags, "--models", "other")
    async with cluster.producer() as producer:
        await producer.send("puppet", {**body_of(), "id": "kept"})
    family = up.descendants()
    up.kill()
    await until(lambda: not any(map(is_alive, family)))
    cluster.up(*flags, environment={"INFERFLEET_INFER_KEYS": "key"})
    await until(lambda: puppet.started == ["kept"])


def test_the_default_folder_is_that_of_one_fleet_only(tmp_path):
    def folder(repository, *flags):
        return default_folder(build_parser().parse_args(["up", "--model-repository", str(repository), *flags]))

    (link := tmp_path / "link").symlink_to(models := tmp_path / "models")
    assert folder(models) == folder(link, "--http-port=1", "--models=a")
    others = [folder(tmp_path / "b/models"), folder(models, "--nats-port=1"), folder(models, "--namespace=b")]
    assert len({folder(models), *others}) == 4
    assert "s3cret" not in str(folder("s3://me:s3cret@bucket"))


def test_without_a_data_dir_only_the_flags_say_what_is_loaded_and_logged(cluster):
    Puppet(cluster.repository)
    up = cluster.up("--model-control-mode=explicit")
    assert cluster.request("POST", "/v2/repository/models/puppet/load").status == 200
    assert cluster.request("POST", "/v2/logging", {"log_error": False}).status == 200
    (kept,) = re.findall(r"on disk, in (.*)", up.log)
    assert [Path(kept, broker).stat().st_mode & 0o077 for broker in ("nats", "redis")] == [0, 0]
    up.stop()
    cluster.up("--model-control-mode=explicit")
    assert not cluster.is_ready("puppet") and cluster.get("/v2/logging").json["log_error"]


def test_each_child_that_dies_is_restarted(cluster):
    Puppet(cluster.repository)
    up = cluster.up()
    children = {name: p for p in psutil.Process(up.pid).children() for name in (p.name(), p.cmdline()[-1])}
    for victim in ("nats-server", "gateway", "worker", "scheduler"):
        children[victim].kill()
        wait_until(lambda victim=victim: up.events(f"{victim} ended; restarting it"))
        wait_until(lambda: cluster.is_ready("puppet") and cluster.infer("puppet", body_of()).status == 200)


def test_a_slow_load_is_named_while_the_others_serve(cluster):
    slow, _ = Puppet(cluster.repository, "slow"), Puppet(cluster.repository)
    slow.open("hold-loading")
    ports = ["--http-port", cluster.http_port, "--nats-port", cluster.nats_port, "--metrics-port", cluster.metrics_port]
    up = cluster.run([*INFERFLEET, "up", "--model-repository", cluster.repository, *ports])
    (said,) = wait_until(lambda: up.events("still loading; each model serves once it is ready"))
    assert "slow" in said["models"] and "inferfleet is ready" not in up.log
    assert floats_in(cluster.infer("puppet", body_of()).json) == [2]
    (slow.folder / "hold-loading").unlink()
    wait_until(lambda: "serving 2 of 2" in up.log)


def refusal(*arguments, **environment):
    ended = subprocess.run(
        [*INFERFLEET, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, "INFERFLEET_GRPC_PORT": "0", **environment},
    )
    assert ended.returncode and "Traceback" not in ended.stderr, ended.stderr
    return ended.stderr


def test_a_mistake_gets_one_line_that_names_it(cluster):
    folder = Puppet(cluster.repository).folder
    assert "is not a folder" in refusal("up", "--model-repository", cluster.folder / "absent")
    assert "is one model's folder" in refusal("up", "--model-repository", folder)
    ports = ["--http-port", cluster.http_port, "--nats-port", cluster.nats_port, "--metrics-port", 0]
    assert "has no model 'pupet'" in refusal("up", "--model-repository", folder.parent, "--models", "pupet", *ports)
    assert "(from INFERFLEET_HTTP_PORT)" in refusal("gateway", INFERFLEET_HTTP_PORT="eighty")
    assert "hunter2" not in refusal("gateway", "--nats-url", "http://me:hunter2@127.0.0.1")
    with socket.create_server(("127.0.0.1", cluster.http_port)):
        said = refusal("up", "--model-repository", cluster.repository, "--http-port", cluster.http_port)
    assert f"cannot listen on 127.0.0.1:{cluster.http_port}" in said and "--http-port" in said


def test_a_taken_grpc_port_is_named(cluster):
    flags = ["up", "--model-repository", cluster.repository, "--http-port", cluster.http_port, "--grpc-port"]
    assert "must differ" in refusal(*flags, cluster.http_port)
    with socket.create_server(("127.0.0.1", cluster.grpc_port)):
        said = refusal(*flags, cluster.grpc_port)
    assert f"cannot listen on 127.0.0.1:{cluster.grpc_port}" in said and "--grpc-port" in said


def test_a_tritonserver_command_line_starts_it_and_exit_on_error_stops_it(cluster):
    Puppet(cluster.repository)
    flags = ["--log-verbose", 1, "--backend-config=python,shm-default-byte-size=1", "--exit-on-error", "true"]
    flags += ["--allow-metrics=false", "--grpc-port", cluster.grpc_port]
    up = cluster.up(*flags)
    assert "warning: --backend-config has no effect" in up.log and "Metrics  off" in up.log
    assert f"gRPC     127.0.0.1:{cluster.grpc_port}" in up.log
    assert cluster.infer("puppet", body_of()).status == 200
    wait_until(lambda: any(event["level"] == "debug" for event in up.events()))
    assert up.stop() == 0
    Puppet(cluster.repository, "broken", "max_batch_sise: 8")
    up.start()
    assert up.popen.wait(120) == 1
    assert "--exit-on-error is set\n  broken: " in up.log and up.log.count("inferfleet is ready") == 1
    assert "needs --grpc-server-cert" in refusal("up", "--model-store", cluster.repository, "--grpc-use-ssl=1")


@pytest.mark.parametrize("loaded", [[], ["--load-model=puppet"]])
def test_in_explicit_mode_it_waits_only_for_the_models_that_it_loads(cluster, loaded):
    Puppet(cluster.repository), Puppet(cluster.repository, "broken", "max_batch_sise: 8")
    up = cluster.up("--model-control-mode=explicit", "--exit-on-error", *loaded)
    assert f"serving {len(loaded)} of {len(loaded)} model" in up.log and up.log.count("not loaded") == 2 - len(loaded)
    assert cluster.is_ready("puppet") == bool(loaded)


def test_every_flag_has_a_variable(monkeypatch):
    values = {"DIR": "/here", "PORT": "7", "BOOL": "yes", "N": "3", "SECONDS": "9", "BYTES": "5", "A,B": "a,b"}
    values |= {
        "ADDRESS": "::1",
        "DEPTH": "9",
        "ENDPOINT": "http://127.0.0.1:7",
        "SHARE": "0.5",
        "NAME": "n",
        "PREFIX": "p.",
        "LEVEL": "error",
        "FORMAT": "text",
        "KIND": "memory",
        "MODE": "poll",
        "RULE": "execution_count",
        "FILE": "/here",
        "SIZE": "8GiB",
        "HOST[:PORT],...": "a,b:7",
        "[BACKEND,]NAME=VALUE": "a=b",
    }
    for command in ("up", "gateway", "worker", "scheduler"):
        flags = build_parser()._subparsers._group_actions[0].choices[command]._actions[1:]
        given = {f.option_strings[0]: values.get(f.metavar) or f"{f.dest[:-4]}://127.0.0.1:7" for f in flags}
        by_flags = build_parser().parse_args([command, *(f"{flag}={value}" for flag, value in given.items())])
        with monkeypatch.context() as patch:
            for flag, value in given.items():
                patch.setenv(variable_for(flag), value)
            assert build_parser().parse_args([command]) == by_flags


def test_the_table_of_flags_has_each_flag_with_its_commands():
    table = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text().partition("\n## check")[0]
    roles, commands = ("up", "gateway", "scheduler", "worker"), {}
    for role in roles:
        for action in build_parser()._subparsers._group_actions[0].choices[role]._actions[1:]:
            commands.setdefault(action.option_strings[0], []).append(role)
    rows = re.findall(r"^\| ([^|]+) \| (`--.*) \|$", table, re.MULTILINE)
    documented = [(flag, names.split(", ")) for names, flags in rows for flag in re.findall(r"--[\w-]+", flags)]
    assert sorted(documented) == sorted(commands.items())


def test_logs_are_readable_on_a_terminal(cluster):
    ours, theirs = pty.openpty()
    command = [*INFERFLEET, "worker", "--model-repository", cluster.repository, "--nats-url", cluster.nats_url]
    with subprocess.Popen(command, stderr=theirs) as worker, open(ours, "rb") as terminal:
        line = terminal.readline()
        worker.terminate()
    os.close(theirs)
    assert b"waiting for NATS" in line and b"\x1b[" in line and not line.startswith(b"{")


def test_a_command_that_finds_no_fleet_names_the_flag():
    url = f"nats://127.0.0.1:{free_port()}"
    status = subprocess.run([*INFERFLEET, "status", "--nats-url", url], capture_output=True, text=True)
    assert status.returncode == 1 and f"cannot reach NATS at {url}" in status.stderr
    assert "start the fleet, or give its --nats-url" in status.stderr
