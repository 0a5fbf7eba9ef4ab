"""Starts roles by forking a process that has already imported them, which is most of what a start costs.

Each is still a process of its own that runs the real command. Its command line, environment and memory in /proc are
the launcher's, so tests that look at those, and tests of starting, use ordinary processes.
"""

import functools
import json
import os
import signal
import subprocess
import sys
import threading
import time

_asking = threading.Lock()


@functools.cache
def _launcher():
    """It ends when its input closes."""
    return subprocess.Popen([sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def _ask(*question):
    with _asking:
        _launcher().stdin.write(json.dumps(question).encode() + b"\n")
        return json.loads(_launcher().stdout.readline())


class Forked:
    """As much of `subprocess.Popen` as tests use."""

    def __init__(self, arguments, environment, folder, log_file):
        self.pid, self.returncode = _ask("start", arguments, environment, str(folder), str(log_file)), None

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask("poll", self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        give_up = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > give_up:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _become_role(arguments, environment, folder, log_file):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(log_file, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    sys.argv[1:] = arguments


def _serve():
    """Returns only in a child."""
    statuses = {}
    for line in sys.stdin.buffer:
        verb, *details = json.loads(line)
        if verb == "poll":
            (pid,) = details
            if pid not in statuses and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                statuses[pid] = os.waitstatus_to_exitcode(ended[1])
            answer = statuses.get(pid)
        elif answer := os.fork():
            statuses.pop(answer, None)
        else:
            return _become_role(*details)
        os.write(1, json.dumps(answer).encode() + b"\n")
    sys.exit()


if __name__ == "__main__":
    import gc

    from inferfleet.cli.main import main
    from inferfleet.runtime.process import prepare_role

    prepare_role("nats://")
    for module in ("gateway.service", "runtime.telemetry.metrics", "scheduler.service", "workers.supervisor.service"):
        __import__(f"inferfleet.{module}")
    gc.freeze()
    _serve()
    main()
