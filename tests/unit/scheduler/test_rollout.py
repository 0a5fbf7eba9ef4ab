"""When a change replaces what serves."""

import pytest

from inferfleet.client import management
from inferfleet.scheduler.policy import rollout
from inferfleet.schemas.fleet.catalog import DesiredState, InstanceReport, Member, ModelSpec, State
from inferfleet.schemas.fleet.view import FleetView

OLD, NEW = ModelSpec("m", [1], {"a": 1}), ModelSpec("m", [2], {"a": 1})
ON_TRIAL = DesiredState(revision=7, wanted={"m": NEW}, serving={"m": OLD}, candidates={"m": NEW}, available=["m"])
TROUBLES = ("FAILED", "ABSENT", "TRIPPED")


def view_of(desired, *workers, revision=7):
    """A worker is the states of its old and its new instance."""
    members = {
        str(number): Member(
            str(number),
            "worker",
            revision=revision,
            instances=[
                InstanceReport("", "m", spec.versions[0], state, "why" * (state in TROUBLES), digest=spec.digests[0])
                for spec, state in zip((OLD, NEW), states.split(), strict=False)
            ],
        )
        for number, states in enumerate(workers)
    }
    members["s"] = Member("s", "scheduler")
    return FleetView(desired.serving, members=members, desired=desired)


def outcome(desired):
    return "rejected" if desired.rejections else "waits" if desired.candidates else desired.serving["m"].versions


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        (["READY READY", "READY READY"], [2]),
        (["ASLEEP READY", ""], [2]),
        (["READY READY", "READY LOADING"], "waits"),
        (["READY READY", "READY ABSENT"], "waits"),
        ([], "waits"),
        (["READY READY", "READY FAILED"], "rejected"),
        (["READY READY", "FAILED FAILED"], [2]),
        (["FAILED LOADING"], [2]),
        (["ABSENT READY"], [2]),
        (["ABSENT FAILED", ""], "rejected"),
    ],
)
def test_a_candidate_replaces_what_serves_once_every_able_worker_has_loaded_it(workers, expected):
    assert outcome(rollout.advance(ON_TRIAL, view_of(ON_TRIAL, *workers), knows_workers=True)) == expected


def test_nothing_is_decided_before_every_worker_has_been_heard():
    assert outcome(rollout.advance(ON_TRIAL, view_of(ON_TRIAL, "READY READY"), knows_workers=False)) == "waits"
    behind = view_of(ON_TRIAL, "READY FAILED", revision=6)
    assert outcome(rollout.advance(ON_TRIAL, behind, knows_workers=True)) == "waits"


def test_a_starting_scheduler_protects_only_what_is_being_served():
    for workers, expected in [([], [2]), (["LOADING"], [2]), (["READY"], "waits")]:
        assert (
            outcome(rollout.advance(ON_TRIAL, view_of(ON_TRIAL, *workers), knows_workers=False, is_starting=True))
            == expected
        )


def test_a_rejection_stands_until_something_else_is_wanted_or_a_load_asks_again():
    rejected = rollout.advance(ON_TRIAL, view_of(ON_TRIAL, "READY FAILED"), knows_workers=True)
    view = view_of(rejected, "READY")
    changes = [rejected, rollout.load(rejected, [NEW], ["m"], view), rollout.want(rejected, {"m": OLD})]
    assert [outcome(rollout.advance(desired, view, knows_workers=True)) for desired in changes] == [
        "rejected",
        "waits",
        [1],
    ]


def test_a_candidates_instances_do_not_count_as_serving_and_replaced_ones_read_as_draining():
    view = view_of(ON_TRIAL, "READY READY")
    assert view.instances("m", 2) == [] and [entry["state"] for entry in view.index()] == ["READY", "LOADING"]
    view = view_of(rollout.advance(ON_TRIAL, view, knows_workers=True), "READY READY")
    assert [report.state for version in (1, 2) for report in view.instances("m", version)] == [
        State.DRAINING,
        State.READY,
    ]
    assert [entry["state"] for entry in view.index()] == ["UNLOADING", "READY"]


@pytest.mark.parametrize(
    ("other_worker", "expected"),
    [
        ("READY ABSENT", (State.ABSENT, "why")),
        ("READY TRIPPED", (State.TRIPPED, "why")),
        ("READY LOADING", (State.LOADING, "")),
        ("ABSENT ABSENT", (State.LOADING, "")),
    ],
)
def test_a_load_and_the_index_say_what_holds_a_change_up(other_worker, expected):
    view = view_of(ON_TRIAL, "READY READY", other_worker)
    assert management._outcome(view, "m") == expected
    assert view.index()[1].get("reason", "") == expected[1]
