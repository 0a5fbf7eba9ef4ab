"""No task, timer or thread fails unnoticed."""

import ast
import asyncio
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from inferfleet.runtime.process import spawn
from support.waiting import PATIENCE, until

ROOT = Path(__file__).parents[3]
PACKAGES = ("schemas", "runtime", "client", "scheduler", "workers", "gateway", "cli")
# Every bare task and thread in the source. Anything else goes through `spawn` or `start_thread`.
BARE = {
    "runtime/process.py": {"ensure_future": 4, "Thread": 2},
    # In a task group, which raises what they raise.
    "cli/bench/driver.py": {"create_task": 2},
    # Whoever waits gets its exception.
    "runtime/storage/stores.py": {"Thread": 1},
    # These run in a user's program too, which is not ours to end.
    "client/api.py": {"Thread": 1},
    "runtime/telemetry/otel.py": {"Thread": 1},
    # It runs nothing.
    "workers/instance/monitoring/exhaustion.py": {"Thread": 1},
    # A script that imports nothing of ours.
    "workers/supervisor/guardian.py": {"Thread": 1},
}

SERVICE = """
import asyncio, sys, threading, uvloop
from inferfleet.runtime.alarm import Alarm
from inferfleet.runtime.logs import configure_logs
from inferfleet.runtime.process import spawn, start_thread, stop_signal
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.errors import invalid

def fail():
    raise KeyError("the cause")

async def failing():
    fail()

async def refusing():
    raise invalid("the cause")

async def main():
    configure_logs(Settings())
    stop_signal()
    loop = asyncio.get_running_loop()
    kept = {start}
    await asyncio.sleep({seconds})

uvloop.run(main())
"""


def run_service(start, seconds):
    program = SERVICE.format(start=start, seconds=seconds)
    ended = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, timeout=2 * PATIENCE)
    return ended.returncode, [json.loads(line) for line in ended.stderr.splitlines()]


@pytest.mark.parametrize(
    "start",
    [
        "spawn(failing())",
        "loop.call_later(0.01, fail)",
        "Alarm(fail).set(0)",
        "threading.Thread(target=fail).start()",
        "start_thread('ours', fail)",
    ],
)
def test_a_role_ends_when_its_background_work_fails(start):
    status, (line,) = run_service(start, PATIENCE)
    assert status == 1 and "Traceback" in line["exception"] and "the cause" in line["exception"]


def test_what_fails_for_one_request_is_logged_once_and_ends_nothing():
    start = "[(spawn(failing(), is_vital=False), spawn(refusing()), loop.call_soon(fail)) for _ in range(20)]"
    status, lines = run_service(f"{start}; [await asyncio.sleep(0.01) for _ in range(20)]", 0)
    assert status == 0 and len(lines) == 3
    assert all("Traceback" in line["exception"] and "the cause" in line["exception"] for line in lines)


async def test_a_users_loop_hears_only_of_failures_that_no_owner_takes():
    async def fail(cause):
        raise KeyError(cause)

    heard = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: heard.append(context["exception"].args))
    with pytest.raises(KeyError):
        await spawn(fail("awaited"))
    with pytest.raises(KeyError):
        await asyncio.wait_for(asyncio.shield(asyncio.gather(spawn(fail("awaited from afar")))), PATIENCE)
    spawn(asyncio.sleep(PATIENCE)).cancel()
    kept = spawn(fail("kept and never awaited"))
    await until(lambda: heard)
    assert heard == [kept.exception().args]


def test_background_work_is_started_with_spawn_or_start_thread():
    starters = {"ensure_future", "create_task", "Task", "Thread", "Timer", "start_new_thread"}

    def bare_in(path):
        called = (node.func for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))
        return Counter(name for one in called if (name := getattr(one, "attr", getattr(one, "id", ""))) in starters)

    files = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    assert {str(path.relative_to(ROOT)): found for path in files if (found := bare_in(path))} == BARE
