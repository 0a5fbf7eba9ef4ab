import re

import pytest

from inferfleet.cli.status_text import describe, fit_to_screen
from inferfleet.runtime.telemetry import stats
from inferfleet.runtime.telemetry.history import Counts, History, ModelHistory, SlowRequest
from inferfleet.runtime.telemetry.stats import ModelStats
from inferfleet.runtime.telemetry.survey import Snapshot
from inferfleet.scheduler.diagnosis import Finding
from inferfleet.scheduler.status.summary import summarise
from inferfleet.schemas.fleet.catalog import InstanceReport, Member, ModelSpec
from inferfleet.schemas.fleet.view import FleetView


def summary_of(seconds_by_model, answered=("w",), kv_use=None):
    """One worker has an instance of each model, whose requests all ended in the last of ten seconds."""
    specs = {name: ModelSpec(name, [1], {"max_batch_size": 4, "backend": "python"}) for name in seconds_by_model}
    reports = [InstanceReport(f"w/{name}", name, 1, "READY") for name in specs]
    view = FleetView(specs, members={"w": Member("w", "worker", instances=reports)})
    history = History(view, 10, 1000.0)
    for name, times in seconds_by_model.items():
        counted = ModelStats()
        counted.row[stats.SUCCESSES] = len(times)
        for seconds in times:
            counted.count_batch(3, 0, round(seconds * 1e6), 0)
            for stage in ("request", "compute_infer"):
                counted.observe(stats.STAGES[stage], round(seconds * 1e6))
        counts = Counts({slot: value for slot, value in enumerate(counted.row) if value})
        slowest = [SlowRequest(999.0, "", name, f"w/{name}", 3, one, 0.0) for one in sorted(times, reverse=True)]
        history.models[name] = ModelHistory(name, [Counts()] * 9 + [counts], [{}] * 10, counts, slowest)
    return summarise("ns", history, Snapshot(view, answered=set(answered)), kv_use or {})


def test_rates_are_recent_and_an_idle_model_has_no_percentiles():
    busy, idle = summary_of({"busy": [0.01] * 20, "idle": []}).models
    assert (busy.successes, busy.successes_per_second, busy.batch_sizes) == (20, 4.0, {"4": 20})
    assert busy.series.p99 == [None] * 9 + [pytest.approx(0.01, rel=0.02)]
    assert (idle.stages, idle.mean_batch_size, idle.queue) == ({}, None, None)


def test_no_percentile_is_above_the_slowest_request():
    """The bucket goes from 10 s to 60 s."""
    (model,) = summary_of({"slow": [9.0] * 5 + [11.0] * 5}).models
    assert model.stages["request"].p99 == model.stages["compute_infer"].p99 == 11.0


def test_one_slow_model_does_not_fill_the_list_of_the_slowest():
    slowest = summary_of({"quick": [0.1, 0.2], "slow": [5.0] * 30}).slowest
    assert [request.seconds for request in slowest] == [5.0] * 5 + [0.2, 0.1]


def test_the_text_names_silent_members_and_kv_use_and_findings_and_escapes_them():
    summary = summary_of({"a\x1bb": [0.5]}, answered=(), kv_use={"w/a\x1bb": 0.42})
    summary.findings = [Finding("slow_model", "a\x1bb", "It is\x07 slow.", "Speed it up.")]
    text = describe(summary)
    assert "The figures lack w," in text and "42% of the KV cache" in text and "0 gateways" in text
    assert "a\\x1bb: slow_model\n    It is\\x07 slow.\n    Try: Speed it up." in text
    assert text.replace("\n", "").isprintable()


def test_a_fleet_without_models_is_described():
    assert "No model is loaded." in describe(summary_of({}))


def test_the_text_for_a_screen_keeps_its_top_and_counts_wrapped_lines():
    assert fit_to_screen("ab\n\ncd", 40, 3) == "ab\n\ncd"
    assert fit_to_screen("a" * 50 + "\nb\nc", 40, 3).split("\n") == [
        "a" * 40,
        "a" * 10,
        "(2 more lines without --watch)",
    ]


def test_among_many_models_the_busy_and_the_loaded_are_listed_and_the_sleeping_are_summed_up():
    summary = summary_of({f"m{n:03}": [0.01] * (n == 900) for n in range(1000)})
    for model in summary.models:
        model.is_asleep, model.footprint = model.name != "m500", {"host": 40 << 20}
    listed = re.findall(r"^(m\d+) +(\w+) .* (\S+MiB\S*)$", text := describe(summary), re.MULTILINE)
    assert listed == [("m900", "ASLEEP", "(40MiB)"), ("m500", "READY", "(40MiB)")] and "Not listed: 998 asleep" in text
    assert len(re.findall(r"^m\d+ ", describe(summary, shows_all=True), re.MULTILINE)) == 1000
