"""Hundreds of roles on one machine, on three NATS nodes. Each is a process of its own that runs the real command.

Their imports would not fit in memory, so roles and the workers' templates are all forked from this process. To save
more, workers have no guardians, and a template ends once it has forked its instance.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections import Counter
from types import SimpleNamespace

import psutil
from servers import HTTP

from inferfleet.cli.main import main as run_command
from inferfleet.cli.up.brokers import find_broker
from inferfleet.cli.up.fleet import free_port
from inferfleet.runtime.process import adopting_orphans, die_with_parent, prepare_role
from inferfleet.workers.__main__ import main as run_template
from inferfleet.workers.launch import PRELOADED
from inferfleet.workers.supervisor import guardian, launcher

_IMPORTED = ("gateway.service", "runtime.telemetry.metrics", "scheduler.service", "workers.supervisor.service")
_IMPORTED += ("workers.instance.process", *(f"workers.backends.{name}" for name in PRELOADED["python"]))
_STARTING_AT_ONCE = 40


def get(port, path):
    with HTTP.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
        return json.load(response)


def cpu_seconds(pid):
    """By the clock that clock_getcpuclockid(3) names."""
    return time.clock_gettime((~pid << 3) | 2)


def _fork(work):
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        die_with_parent(parent)
        work()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _fork_template():
    """Forks the template that this worker would otherwise start as a new interpreter."""
    ours, theirs = socket.socketpair()

    def be_template():
        ours.close()
        os.setpgid(0, 0)
        sys.argv[1:] = "template", "python", "nats", str(theirs.detach())
        run_template()

    def adopt(template, _):
        ours.setblocking(False)
        # No thread waits for it, since the worker collects it as an orphan. It ends when its socket closes.
        template.process, template._socket = SimpleNamespace(pid=pid, kill=ours.close), ours
        return template.process

    pid, launcher._Template._start = _fork(be_template), adopt
    theirs.close()
    guardian.Guardian.start = lambda _: None


class Fleet:
    def __init__(self, folder, repository):
        self._log, self._folder, self._repository = folder / "log", folder, repository
        # By the port on which each is watched, or called.
        self.nodes, self.gateways = {}, {}
        # Their models, by their ids.
        self.workers, self.instances = {}, {}
        self.scheduler, self.metrics_port, self._urls = 0, 0, ""

    def start(self, members, worker_flags):
        prepare_role("nats://")
        for module in _IMPORTED:
            importlib.import_module(f"inferfleet.{module}")
        importlib.import_module("numpy.random")
        gc.freeze()
        self._start_nodes()
        models = "--model-repository", self._repository
        self.scheduler = self._role("scheduler", *models, "--queue-replicas", 3, "--metrics-port", 0)
        for _ in range(max(1, members // 100)):
            ports = "--http-port", (port := free_port()), "--metrics-port", free_port(), "--grpc-port", 0
            self.metrics_port, self.gateways[port] = ports[3], self._role("gateway", *ports)
        while missing := members - 1 - len(self.gateways) - len(self.workers):
            for _ in range(min(missing, _STARTING_AT_ONCE)):
                model = "hot" if len(self.workers) % 100 == 10 else ("rare", "rare", "spare")[len(self.workers) % 3]
                self.workers[self._role("worker", *models, "--models", model, *worker_flags)] = model
            self._wait_for_instances(sum(model != "spare" for model in self.workers.values()))
            self._end_templates()

    def _end_templates(self):
        """Of a worker's children, the instance is the one with threads."""
        for one in psutil.process_iter(["ppid", "num_threads"]):
            if (model := self.workers.get(one.info["ppid"])) and one.info["num_threads"] > 1:
                self.instances[one.pid] = model
            elif model:
                os.kill(one.pid, signal.SIGKILL)

    def _wait_for_instances(self, count):
        give_up = time.monotonic() + 60
        while self._log.read_text().count("instance is ready") < count:
            if time.monotonic() > give_up:
                sys.exit(f"the fleet did not start:\n{self._log.read_text()[-3000:]}")
            time.sleep(0.1)

    def _start_nodes(self):
        program, routes = find_broker("nats-server"), [f"nats://127.0.0.1:{free_port()}" for _ in range(3)]
        ports = [free_port() for _ in routes]
        for port, route in zip(ports, routes, strict=True):
            flags = ["-js", "-sd", self._folder / str(port), "-a", "127.0.0.1", "-p", port, "-m", watch := free_port()]
            flags += ["--name", watch, "--cluster_name", "c", "--cluster", route, "--routes", ",".join(routes)]
            command, environment = [program.path, *map(str, flags)], {**program.environment, "GOMAXPROCS": "1"}
            self.nodes[watch] = subprocess.Popen(
                command, env=environment, stderr=subprocess.DEVNULL, preexec_fn=lambda: die_with_parent(os.getppid())
            ).pid
        self._urls = ",".join(f"nats://127.0.0.1:{port}" for port in ports)

    def _role(self, name, *flags):
        def be_role():
            log = os.open(self._log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            os.dup2(log, 1), os.dup2(log, 2)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if name == "worker":
                # Otherwise the brokers, who would have hosts of their own, wait their turn among hundreds.
                os.nice(10)
                _fork_template()
            sys.argv[1:] = map(str, [name, "--nats-url", self._urls, *flags])
            run_command()

        self._log.touch()
        return _fork(be_role)

    def logged(self):
        lines = self._log.read_text().splitlines()
        return dict(Counter(json.loads(line)["event"] if line.startswith("{") else line for line in lines))

    def kill_queue_leader(self):
        accounts = get(next(iter(self.nodes)), "/jsz?streams=true")["account_details"]
        (queue,) = [one for account in accounts for one in account["stream_detail"] if one["name"].endswith("_hot")]
        os.kill(self.nodes.pop(int(queue["cluster"]["leader"])), signal.SIGKILL)


@contextlib.contextmanager
def running(folder, repository, members, worker_flags):
    """Ends every process on leaving."""
    with adopting_orphans():
        try:
            (fleet := Fleet(folder, repository)).start(members, worker_flags)
            yield fleet
        finally:
            while everyone := psutil.Process().children(recursive=True):
                # Stopped first, so that none mends the loss of another.
                for number in (signal.SIGSTOP, signal.SIGKILL):
                    for one in everyone:
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(one.pid, number)
                with contextlib.suppress(ChildProcessError):
                    while os.waitpid(-1, os.WNOHANG)[0]:
                        pass
