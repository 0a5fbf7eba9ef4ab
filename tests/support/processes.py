"""Real brokers and roles, as child processes on free loopback ports."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys

import psutil

from inferfleet.cli.up.brokers import find_broker
from support.callers import Endpoints
from support.forking import Forked
from support.ports import free_port
from support.waiting import wait_until

INFERFLEET = [sys.executable, "-m", "inferfleet.cli"]
_numbers = itertools.count()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    def __init__(self, command, folder, environment=None, port=None, is_forked=False):
        """With a `port`, starting waits until it listens."""
        self._is_forked = is_forked
        self.command, self.port = list(map(str, command)), port
        self.log_file = folder / f"process-{next(_numbers)}.log"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("INFERFLEET_")}
        # Otherwise two gateways would want the same port.
        inherited["INFERFLEET_GRPC_PORT"] = "0"
        # One on any machine, as conftest.py says.
        inherited["INFERFLEET_GATEWAY_PROCESSES"] = os.environ.get("INFERFLEET_GATEWAY_PROCESSES", "1")
        # Where `up` keeps its queues.
        inherited["XDG_STATE_HOME"] = str(folder / "state")
        self._environment, self._folder = {**inherited, **(environment or {})}, folder
        self.start()

    def start(self):
        with self.log_file.open("a") as log:
            self.popen = (
                Forked(self.command[len(INFERFLEET) :], self._environment, self._folder, self.log_file)
                if self._is_forked
                else subprocess.Popen(self.command, env=self._environment, cwd=self._folder, stdout=log, stderr=log)
            )
        self.pid = self.popen.pid
        if self.port:
            wait_until(lambda: is_listening(self.port) or self.popen.poll() is not None)

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def events(self, event=None):
        lines = [json.loads(line) for line in self.log.splitlines() if line.startswith("{") and line.endswith("}")]
        return [line for line in lines if event in (None, line["event"])]

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def instances(self):
        return self._titled("instance")

    def templates(self):
        return self._titled("template")

    def _titled(self, word):
        found = []
        for process in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if word in process.cmdline() else []
        return found

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(60)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Cluster(Endpoints):
    """Brokers and roles that a test starts and kills one by one. It ends them all on leaving its `with`."""

    def __init__(self, folder, forks_roles=False):
        super().__init__(free_port(), free_port(), free_port())
        self.folder, self.repository = folder, folder / "models"
        self.repository.mkdir(exist_ok=True)
        self.redis_port, self.grpc_port = free_port(), free_port()
        self.processes, self._forks_roles = [], forks_roles

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            family = []
            with contextlib.suppress(psutil.NoSuchProcess):
                family = process.descendants() if process.popen.poll() is None else []
            process.kill()
            wait_until(lambda family=family: not any(map(is_alive, family)))
            # pytest shows it if the test failed.
            print(f"--- {' '.join(process.command[:5])}\n{process.log[-6000:]}")

    @property
    def redis_url(self):
        return f"redis://127.0.0.1:{self.redis_port}"

    def run(self, command, environment=None, port=None, is_forked=False):
        self.processes.append(Process(command, self.folder, environment, port, is_forked))
        return self.processes[-1]

    def nats(self, *flags, port=None):
        program, port = find_broker("nats-server"), port or self.nats_port
        flags = ["-js", "-sd", self.folder / f"nats-{port}", "-a", "127.0.0.1", "-p", port, *flags]
        return self.run([program.path, *flags], program.environment, port)

    def redis(self, *flags):
        program = find_broker("redis-server")
        flags = ["--bind", "127.0.0.1", "--port", self.redis_port, "--dir", self.folder, "--save", "", *flags]
        return self.run([program.path, *flags], program.environment, self.redis_port)

    def role(self, name, *flags, environment=None):
        brokers = ["--nats-url", self.nats_url, "--redis-url", self.redis_url]
        # Some variables are read as Python starts.
        is_forked = self._forks_roles and not environment
        return self.run([*INFERFLEET, name, *brokers, *flags], environment, is_forked=is_forked)

    def gateway(self, *flags):
        return self.role("gateway", "--http-port", self.http_port, "--metrics-port", self.metrics_port, *flags)

    def scheduler(self, *flags):
        return self.role("scheduler", "--model-repository", self.repository, "--metrics-port", 0, *flags)

    def worker(self, *flags, environment=None):
        return self.role("worker", "--model-repository", self.repository, *flags, environment=environment)

    def up(self, *flags, program=INFERFLEET, environment=None):
        ports = ["--http-port", self.http_port, "--metrics-port", self.metrics_port, "--nats-port", self.nats_port]
        process = self.run([*program, "up", "--model-repository", self.repository, *ports, *flags], environment)
        wait_until(lambda: "inferfleet is ready" in process.log or process.popen.poll() is not None, 120)
        assert process.popen.poll() is None, process.log
        return process


def limited_nats(cluster, server="", account=""):
    (cluster.folder / "limits.conf").write_text(
        f"jetstream {{ {server} }}\nno_auth_user: u\n"
        f"accounts {{ A {{ users: [{{ user: u, password: p }}], jetstream {{ {account or 'max_streams: -1'} }} }} }}"
    )
    return cluster.nats("-c", "limits.conf")
