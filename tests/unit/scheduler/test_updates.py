"""Which changes keep a model's instances."""

import dataclasses

import pytest

from inferfleet.scheduler.policy import rollout
from inferfleet.scheduler.policy.updates import as_update
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.fleet.catalog import DesiredState, InstanceReport, Member, ModelSpec
from inferfleet.schemas.fleet.view import FleetView
from inferfleet.workers.placement import match_slots, place


def spec_of(count, files="f", **more):
    config = {"instance_group": [{"count": count}], "version_policy": {"all": {}}, "parameters": {}}
    return ModelSpec("m", [1], config | more, fingerprints=[files])


def test_a_model_that_was_never_updated_has_the_digests_that_earlier_releases_stored():
    assert (spec_of(1).digest, spec_of(1).digests) == ("b03d2c63d73b7e87", ["de66ce28f8c0a6f1"])


def test_an_update_keeps_the_versions_digests_however_often_it_is_made():
    serving, digests = spec_of(1), set()
    for count in (2, 3, 1):
        serving = as_update(spec_of(count), serving)
        assert serving.digests == spec_of(1).digests and as_update(spec_of(count), serving) == serving
        digests.add(serving.digest)
    assert len(digests) == 3 and serving == spec_of(1)


@pytest.mark.parametrize("change", [spec_of(2, files="g"), spec_of(2, max_batch_size=4), ModelSpec("m", error="why")])
def test_any_other_change_is_a_reload(change):
    assert as_update(change, spec_of(1)) == change and not set(change.digests) & set(spec_of(1).digests)


def test_a_model_whose_files_are_not_followed_is_reloaded():
    old, new = (dataclasses.replace(spec_of(count), fingerprints=[]) for count in (1, 2))
    assert as_update(new, old).digests != old.digests


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        (["READY+ READY+", "READY+ READY+"], "switched"),
        (["READY+ READY+", "READY+ LOADING+"], "waits"),
        (["READY+ READY+", "READY+ FAILED+"], "rejected"),
        (["READY+ READY+", "FAILED FAILED+"], "switched"),
        (["TRIPPED READY+"], "switched"),
        (["ASLEEP FAILED+"], "rejected"),
        (["READY"], "waits"),
    ],
)
def test_an_update_is_judged_by_the_instances_that_it_would_have(workers, expected):
    def report(word):
        state = word.rstrip("+")
        error = "why" * (state in ("FAILED", "TRIPPED"))
        return InstanceReport("", "m", 1, state, error, digest=old.digests[0], is_in_candidate=word != state)

    configs = [parse_config(b"instance_group { count: %d }" % count, "")[0] for count in (1, 2)]
    old, new = (ModelSpec("m", [1], config, fingerprints=["f"]) for config in configs)
    desired = rollout.want(DesiredState(serving={"m": old}), {"m": new})
    desired = dataclasses.replace(desired, candidates=desired.wanted)
    members = {str(n): Member(str(n), "worker", instances=list(map(report, w.split()))) for n, w in enumerate(workers)}
    after = rollout.advance(desired, FleetView(desired.serving, members=members, desired=desired), knows_workers=True)
    assert ("rejected" if after.rejections else "waits" if after.candidates else "switched") == expected
    assert (after.serving["m"] is old) == (expected != "switched")


@pytest.mark.parametrize(
    ("before", "after", "kept", "started"),
    [
        (['name: "a" count: 2'], ['name: "a" count: 3'], [0, 1], ["a_2"]),
        (['name: "a" count: 3'], ['name: "a" count: 1'], [0], []),
        (['name: "a" count: 2'], ['name: "b" count: 1', 'name: "c" count: 1 kind: KIND_GPU'], [0], ["c_0"]),
        (['name: "a" count: 1 kind: KIND_CPU'], ['name: "a" count: 1 kind: KIND_CPU rate_limiter {}'], [], ["a_0"]),
        (['name: "a" count: 1'], ['name: "b" count: 1 kind: KIND_CPU'], [0], []),
    ],
)
def test_an_instance_stays_where_only_its_groups_name_or_count_differs(before, after, kept, started):
    def slots(groups):
        text = "".join(f"instance_group {{ {group} }}" for group in groups)
        return place(parse_config(text.encode(), "")[0], 0, True).slots

    positions, missing = match_slots(slots(before), slots(after))
    assert (positions, [slot.name for slot in missing]) == (kept, started)
