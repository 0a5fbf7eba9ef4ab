"""Where inferfleet differs on purpose because something has gone wrong. docs/from-triton.md lists these too."""

import contextlib
import http.client
import json
import os
import signal
from concurrent import futures

from support.waiting import PATIENCE, wait_until

from .callers import Failure, strings, values


def ask(caller, folder, request_id, model="gated", **options):
    return caller.infer(model, {"folder": strings(str(folder))[None]}, request_id=request_id, **options)


@contextlib.contextmanager
def busy(caller, tmp_path):
    """The model's only instance is held until the block ends."""
    (folder := tmp_path / caller.address).mkdir()
    with futures.ThreadPoolExecutor() as threads:
        try:
            threads.submit(ask, caller, folder, "held")
            wait_until((folder / "held").exists)
            yield folder, threads
        finally:
            (folder / "open").touch()


def test_a_timeout_passes_behind_a_busy_instance_only_here(over_grpc, tmp_path):
    def outcome(caller, patience):
        with busy(caller, tmp_path) as (folder, threads):
            late = threads.submit(ask, caller, folder, "late", timeout=50_000)
            return Failure.of(late.exception()) if futures.wait([late], patience).done else "still waiting"

    assert outcome(over_grpc.triton, 0.5) == "still waiting"
    assert outcome(over_grpc.inferfleet, PATIENCE) == Failure("DEADLINE_EXCEEDED", "")


def test_a_request_whose_caller_has_left_runs_only_in_triton(over_http, tmp_path):
    def has_run(caller):
        with busy(caller, tmp_path) as (folder, _):
            tensor = {"name": "folder", "datatype": "BYTES", "shape": [1, 1], "data": [str(folder)]}
            with contextlib.closing(http.client.HTTPConnection(caller.address)) as link:
                link.request("POST", "/v2/models/gated/infer", json.dumps({"id": "left", "inputs": [tensor]}))
                wait_until(lambda: caller.plain_http.depth("gated") == 1)
            wait_until(lambda: caller is over_http.triton or caller.plain_http.depth("gated") == 0)
        ask(caller, folder, "last")
        return (folder / "left").exists()

    assert over_http.outcomes(has_run) == (True, False)


def test_a_model_whose_process_is_killed_serves_again_only_here(over_http, tmp_path):
    def calls(caller):
        os.kill(values(ask(caller, tmp_path, "first", "fragile"), "pid")[0][0], signal.SIGKILL)
        return ask(caller, tmp_path, "second", "fragile")

    (tmp_path / "open").touch()
    theirs, ours = over_http.outcomes(calls)
    assert theirs == Failure("500", "") and over_http.triton.call("is_model_ready", "fragile")
    assert ours["id"] == "second"
