"""What the tests know of the fleet that they share."""

import time

from support.callers import body_of
from support.waiting import wait_until

INFER_KEY, MANAGE_KEY = "a-key-to-infer", "a-key-to-manage"
CALLER, MANAGER = ({"Authorization": f"Bearer {key}"} for key in (INFER_KEY, MANAGE_KEY))
HOSTILE = "<img src=x onerror=alert(1)>"
# Markup, and what would clear a terminal.
HOSTILE_ID = '"></td><script>alert(2)</script>\x1b[2J'


def status(fleet):
    return fleet.request("GET", "/v2/fleet/status", headers=MANAGER).json


def model_in(summary, name):
    return next(model for model in summary["models"] if model["name"] == name)


def send_slow_request(fleet):
    """Returns once the summary has it among the slowest, with some seconds to spare."""

    def is_listed():
        summary = status(fleet)
        return any(one["id"] == HOSTILE_ID and summary["at"] - one["ended_at"] < 15 for one in summary["slowest"])

    if not is_listed():
        # No two are the same, or the cache would answer.
        body = {**body_of(time.monotonic(), rows=3, sleep=0.3), "id": HOSTILE_ID}
        assert fleet.infer(HOSTILE, body, CALLER).status == 200
        wait_until(is_listed)


def start_sequence(fleet):
    """Always the same one."""
    x = {"name": "x", "datatype": "INT32", "shape": [1, 1], "data": [1]}
    body = {"inputs": [x], "parameters": {"sequence_id": 1, "sequence_start": True}}
    assert fleet.infer("tally", body, CALLER).status == 200
