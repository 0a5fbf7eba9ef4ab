"""The summary, as the gateway serves it and as `inferfleet status` prints it."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferfleet.runtime.catalog import Catalog, new_member
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.settings import Settings
from inferfleet.runtime.telemetry.history_reading import look_at_fleet
from inferfleet.runtime.telemetry.survey import Survey
from inferfleet.scheduler.status.reading import read_figures
from support.callers import body_of
from support.observability.openapi import Described
from support.processes import INFERFLEET
from support.proxy import Proxy
from support.waiting import wait_until

from .fleet import (
    CALLER,
    HOSTILE,
    HOSTILE_ID,
    INFER_KEY,
    MANAGE_KEY,
    MANAGER,
    model_in,
    send_slow_request,
    start_sequence,
    status,
)


def run_status(fleet, *flags):
    return subprocess.run([*INFERFLEET, "status", "--nats-url", fleet.nats_url, *flags], capture_output=True, text=True)


def test_the_summary_has_the_models_and_where_their_time_went(fleet):
    send_slow_request(fleet)
    api = Described(fleet, MANAGER)

    def whole_summary():
        summary = api.call("get", "/v2/fleet/status").json
        return not summary["silent"] and "request" in model_in(summary, HOSTILE)["stages"] and summary

    summary = wait_until(whole_summary)
    assert summary["roles"] == {"gateway": 1, "scheduler": 1, "worker": 1}
    states = {model["name"]: model["state"] for model in summary["models"]}
    assert states == dict.fromkeys((HOSTILE, "puppet", "tally", "uneven"), "READY") | {"broken": "FAILED"}
    assert "<b>none</b>" in model_in(summary, "broken")["reason"]
    model = model_in(summary, HOSTILE)
    assert model["successes"] == sum(model["series"]["successes"]) == model["batch_sizes"]["4"]
    assert (model["mean_batch_size"], model["max_batch_size"], model["sequences"]) == (3, 8, None)
    assert 0.25 <= model["stages"]["compute_infer"]["p50"] <= model["stages"]["compute_infer"]["p99"]
    request = next(one for one in summary["slowest"] if one["id"] == HOSTILE_ID)
    assert (request["model"], request["instance"]) == (HOSTILE, model["instances"][0]["name"])
    assert model["stages"]["request"]["p99"] <= max(one["seconds"] for one in summary["slowest"])
    assert request["seconds"] >= request["stages"]["compute_infer"] >= 0.3


def test_the_summary_has_what_waits_and_runs_and_the_sequences(fleet):
    def figures():
        summary = status(fleet)
        queue = model_in(summary, "puppet")["queue"]
        return queue["depth"], queue["in_flight"], model_in(summary, "tally")["sequences"]

    start_sequence(fleet)
    with ThreadPoolExecutor(3) as pool:
        try:
            for _ in range(3):
                # Each fills a batch.
                pool.submit(fleet.infer, "puppet", body_of(rows=8, gate="seen"), CALLER)
            wait_until(lambda: figures() == (2, 1, {"active": 1, "waiting": 0, "slots": 8}))
        finally:
            (fleet.repository / "puppet/seen").touch()


def test_status_prints_tables_in_which_nothing_moves_the_cursor(fleet):
    def with_every_answer():
        send_slow_request(fleet)
        done = run_status(fleet)
        return "did not answer" not in done.stdout and done

    done = wait_until(with_every_answer, 90)
    assert (done.returncode, done.stderr) == (0, "")
    assert "1 gateway, 1 scheduler, 1 worker" in done.stdout and "The doctor finds" in done.stdout
    assert re.search(rf"^{re.escape(HOSTILE)} +READY +1 .* 3\.0/8 +\d", done.stdout, re.MULTILINE)
    problems, _, table = done.stdout.partition("\nMODEL ")
    # Where a line wraps depends on the length of the repository's path.
    problems = " ".join(problems.split())
    assert re.search(r"ERROR broken: failed to load.*<b>none</b>", problems)
    assert "WARNING uneven: 1 of 2 instances down" in problems and "no room for the weights" in problems
    assert table.split("\n")[1].startswith("broken ")
    assert repr(HOSTILE_ID) in done.stdout and "\x1b" not in done.stdout


def test_watching_prints_the_gateways_json_a_line_at_a_time_until_it_is_interrupted(fleet):
    watch = fleet.run([*INFERFLEET, "status", "--nats-url", fleet.nats_url, "--json", "--watch"])
    wait_until(lambda: watch.log.count("\n") >= 2)
    watch.popen.send_signal(signal.SIGINT)
    assert watch.popen.wait(30) == 130
    first, second, *_ = map(json.loads, watch.log.splitlines())
    assert first["at"] < second["at"] and first.keys() == status(fleet).keys() and len(first["models"]) == 5


def test_watching_ends_quietly_when_its_reader_leaves(fleet):
    command = [*INFERFLEET, "status", "--nats-url", fleet.nats_url, "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
        watch.stdout.close()
        assert "Traceback" not in watch.stderr.read() and watch.wait() == 141


async def test_a_broker_that_hangs_gives_no_summary_of_zeros(fleet):
    async with Proxy(fleet.nats_port) as proxy:
        bus = Bus(Settings(nats_url=f"nats://127.0.0.1:{proxy.port}"), "test", quiet=True)
        await bus.connect()
        try:
            view = await look_at_fleet(bus)
            proxy.cut()
            with pytest.raises(TimeoutError, match="no member"):
                await read_figures(bus, Survey(bus, Catalog(bus, new_member("reader"), only_watches=True)), view)
        finally:
            proxy.mend()
            await bus.close()


def test_status_says_that_a_namespace_has_no_fleet(fleet):
    done = run_status(fleet, "--namespace", "other")
    assert (done.returncode, done.stdout) == (1, "") and "no fleet answers" in done.stderr


def test_status_asks_a_gateway_with_a_key(fleet, monkeypatch):
    command = [*INFERFLEET, "status", "--url", f"http://127.0.0.1:{fleet.http_port}"]
    refused = subprocess.run([*command, "--watch"], capture_output=True, text=True)
    assert refused.returncode == 1 and "HTTP 401" in refused.stderr and "--api-key-file" in refused.stderr
    send_slow_request(fleet)
    monkeypatch.setenv("INFERFLEET_API_KEY", INFER_KEY)
    assert "the right 'manage'" in subprocess.run(command, capture_output=True, text=True).stderr
    monkeypatch.setenv("INFERFLEET_API_KEY", MANAGE_KEY)
    assert model_in(json.loads(subprocess.check_output([*command, "--json"])), HOSTILE)["state"] == "READY"
    assert "1 gateway, 1 scheduler, 1 worker" in subprocess.check_output(command, text=True)
