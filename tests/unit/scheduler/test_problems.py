"""What the page and `status` put first."""

from dataclasses import astuple
from functools import partial

import pytest

from inferfleet.cli.status_text import describe
from inferfleet.runtime.telemetry import stats
from inferfleet.runtime.telemetry.history import Counts, History, ModelHistory
from inferfleet.runtime.telemetry.survey import Snapshot
from inferfleet.scheduler.status.summary import summarise
from inferfleet.schemas.fleet.catalog import DesiredState, InstanceReport, Member, ModelSpec, Rejection
from inferfleet.schemas.fleet.signals import QueueSignal
from inferfleet.schemas.fleet.view import NO_WORKER, FleetView

CONFIG = {"backend": "python", "max_batch_size": 0}
READY = ("READY", "")


def summary_of(instances, counts=None, waiting=(), specs=(), desired=None, others=(), has_scheduler=True):
    """`instances` has each model's states and errors, and `counts` its successes and its failures by reason."""
    specs = {name: ModelSpec(name, [1], CONFIG) for name in instances} | {spec.name: spec for spec in specs}
    reports = [
        InstanceReport(f"w/{name}/{index}", name, 1, *one)
        for name in instances
        for index, one in enumerate(instances[name])
    ]
    members = [Member("w", "worker", instances=[*reports, *others]), *[Member("s", "scheduler")] * has_scheduler]
    view = FleetView(specs, members={member.id: member for member in members}, desired=desired or DesiredState())
    history, slots = History(view, 60, 1000.0), stats.FAILURES | {"OK": stats.SUCCESSES}
    for name in specs:
        totals = Counts({slots[kind]: count for kind, count in (counts or {}).get(name, {}).items()})
        history.models[name] = ModelHistory(name, [Counts()] * 59 + [totals], [{}] * 60, totals)
    signals = [QueueSignal(name, 3, 0, 1.0, 0.0, None, 0, 1) for name in waiting]
    return summarise("ns", history, Snapshot(view, answered={"w", "s"}, signals=signals), {})


def problems_of(*arguments, **options):
    return list(map(astuple, summary_of(*arguments, **options).problems))


def test_sleeping_draining_new_instances_and_callers_that_leave_are_no_problem():
    instances = {"a": [READY, ("LOADING", ""), ("DRAINING", "")], "b": [("ASLEEP", "")]}
    assert problems_of(instances, {"a": {"OK": 1, "CANCELED": 5}}) == []


@pytest.mark.parametrize("state", ["FAILED", "TRIPPED", "LOADING", "ABSENT"])
def test_instances_that_are_down_are_named_with_their_reasons_while_the_model_serves(state):
    assert problems_of({"m": [(state, "no room"), READY, (state, "no room"), (state, "killed")]}) == [
        ("warning", "3 of 4 instances down", "w/m/0, w/m/2: no room\nw/m/3: killed", ["m"], 0)
    ]


@pytest.mark.parametrize(
    ("instance", "severity", "title"),
    [
        (("FAILED", "why"), "error", "failed to load"),
        (("TRIPPED", "why"), "error", "keeps failing"),
        (("LOADING", "restarting after SIGKILL"), "error", "loading"),
        (("LOADING", ""), "warning", "loading"),
    ],
)
def test_a_model_that_does_not_serve(instance, severity, title):
    assert problems_of({"m": [instance]}) == [(severity, title, instance[1], ["m"], 0)]


def test_a_failed_version_is_named_beside_one_that_serves():
    problems = problems_of(
        {"m": [("FAILED", "why")]},
        specs=[ModelSpec("m", [1, 2], CONFIG)],
        others=[InstanceReport("x", "m", 2, "READY")],
    )
    assert problems == [("error", "version 1: failed to load", "why", ["m"], 0)]


def test_a_model_without_a_version_has_its_refused_requests():
    summary = summary_of({}, {"m": {"REJECTED": 7}}, specs=[ModelSpec("m", error="bad config")])
    assert "ERROR  m: failed to load (7 failed in the last 60 s)\n    bad config" in describe(summary)


def test_models_that_nothing_runs_share_an_entry_which_is_an_error_for_those_that_are_waited_for():
    summary = summary_of({name: [] for name in "abcdefghi"}, {"h": {"REJECTED": 2}}, waiting=["i"])
    assert list(map(astuple, summary.problems)) == [
        ("error", "not running", NO_WORKER, ["h", "i"], 2),
        ("warning", "not running", NO_WORKER, list("abcdefg"), 0),
    ]
    assert "WARNING  a, b, c, d, e and 2 more: not running" in describe(summary)


def test_failed_requests_are_counted_once_and_are_an_error_where_most_fail():
    counts = {"a": {"OK": 1000, "BACKEND": 2, "CANCELED": 1}, "b": {"OK": 1, "REJECTED": 2}}
    assert problems_of({"a": [READY], "b": [READY, ("FAILED", "why")]}, counts) == [
        ("error", "requests fail", "Of 3 in all: 2 refused or timed out.", ["b"], 2),
        ("warning", "1 of 2 instances down", "w/b/1: why", ["b"], 0),
        ("warning", "requests fail", "Of 1,003 in all: 2 failed in the model, 1 cancelled.", ["a"], 3),
    ]


def test_failing_requests_do_not_bury_a_failed_model_and_the_most_come_first():
    instances = {"a": [READY], "b": [READY], "z": [("FAILED", "why")]}
    summary = summary_of(instances, {"a": {"BACKEND": 1}, "b": {"BACKEND": 9}})
    assert [problem.models for problem in summary.problems] == [["z"], ["b"], ["a"]]


def test_a_change_that_failed_or_cannot_start_is_told_although_the_old_model_serves():
    desired = DesiredState(serving={"b": ModelSpec("b", [1], CONFIG)}, candidates={"b": ModelSpec("b", [2], CONFIG)})
    desired.rejections["a"] = Rejection("digest", "bad weights")
    assert problems_of({"a": [READY], "b": [READY]}, desired=desired) == [
        ("warning", "a change failed to load", "bad weights", ["a"], 0),
        ("warning", "a change is waiting", NO_WORKER, ["b"], 0),
    ]


def test_the_text_begins_with_the_problems_and_lists_their_models_first():
    instances = {f"m{index:02}": [READY] for index in range(29)} | {"z": [("FAILED", "first\nsecond\x1b[2J")]}
    lines = describe(summary_of(instances, has_scheduler=False)).split("\n")
    assert lines[2:6] == [
        "ERROR  z: failed to load",
        "    first",
        "    second\\x1b[2J",
        "WARNING  the whole fleet: no scheduler runs",
    ]
    assert [line.split()[0] for line in lines if "READY" in line or "FAILED" in line][:3] == ["MODEL", "z", "m00"]


def test_an_instance_that_outgrew_the_budget_is_a_warning(monkeypatch):
    monkeypatch.setitem(globals(), "Member", partial(Member, outgrown={"m": "it needs more"}))
    (problem,) = summary_of({"m": [READY]}).problems
    assert ("outgrew" in problem.title, problem.reason, problem.models) == (True, "it needs more", ["m"])
