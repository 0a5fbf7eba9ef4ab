"""`sequence_batching`: what it defaults to, what makes it wrong, and the batches and routers that follow from it."""

from types import SimpleNamespace

import pytest

from inferfleet.scheduler.policy.batching import BatchRule, Start, Wait, plan
from inferfleet.scheduler.policy.election import leads_from
from inferfleet.schemas.config.sequences import Mark, SequenceRule, slots_of
from inferfleet.schemas.errors import ConfigError
from inferfleet.schemas.fleet.catalog import Member
from inferfleet.workers.instance.sequences.tensors import SequenceTensors
from support.repositories import read_repository
from support.sequences import STATE, Tally, controls

INITIAL = STATE[:-1] + "initial_state { %s } }"


@pytest.fixture
def read(tmp_path):
    def read(batching, **options):
        Tally(tmp_path, "m", batching, **options)
        return read_repository(tmp_path, 300)[0]

    return read


def test_the_defaults_are_tritons(read):
    direct, oldest = read("").config, read("oldest { max_candidate_sequences: 50 }").config
    assert (SequenceRule.of(direct).idle_seconds, slots_of(direct), slots_of(oldest)) == (1, 8, 50)
    assert oldest["sequence_batching"]["oldest"]["preferred_batch_size"] == [8]
    assert slots_of(read("", max_batch_size=0).config) == 1


@pytest.mark.parametrize(
    ("batching", "problem"),
    [
        (
            'iterative_sequence: true state { input_name: "a" output_name: "b" data_type: TYPE_FP32 dims: [1] }',
            "state: is not supported in an iterative or decoupled model",
        ),
        ("oldest { preferred_batch_size: [ 9 ] }", "oldest.preferred_batch_size: 9 must be between 1 and"),
        ("direct { minimum_slot_utilization: 2 }", "minimum_slot_utilization: must be between 0 and 1"),
        (controls(start="int32_false_true: [ 1 ]"), "control_input[0].control[0]: needs two values"),
        (controls(corrid="TYPE_FP32"), "control_input[3].control[0]: CORRID takes only a data_type"),
        (controls().replace('"END"', '"x"'), "control_input[1].name: 'x' is used twice"),
        (controls().replace("_END", "_START"), "control_input[1].control[0].kind: 'CONTROL_SEQUENCE_START' is used"),
        ('control_input { name: "a" }', "control_input[0].control: must have exactly one entry"),
        (STATE + STATE, "state[1].input_name: 'sum_in' is used twice"),
        (INITIAL % "data_type: TYPE_FP32 dims: 1 zero_data: true", "data_type: must be the state's, TYPE_INT32"),
        (INITIAL % "data_type: TYPE_INT32 dims: 2 zero_data: true", "dims: must be fixed sizes that fit"),
        (INITIAL % "data_type: TYPE_INT32 dims: 1", "needs zero_data or data_file"),
        (INITIAL % 'data_type: TYPE_INT32 dims: 1 data_file: "../x"', "must stay inside"),
    ],
)
def test_an_error_names_its_field(read, batching, problem):
    assert problem in read(batching).error


def test_a_wrong_parameter_is_named(read):
    assert "inferfleet_backlog_size must be a whole number" in read("", backlog_size="many").error
    assert "inferfleet_save_state must be true or false" in read("", save_state="maybe").error


def test_an_initial_state_file_that_is_too_short_is_a_load_error(read, tmp_path):
    config = read(INITIAL % 'data_type: TYPE_INT32 dims: 1 data_file: "first"').config
    (tmp_path / "m/initial_state").mkdir()
    (tmp_path / "m/initial_state/first").write_bytes(b"12")
    with pytest.raises(ConfigError, match=r"data_file: .* needs 4 bytes, got 2"):
        SequenceTensors(config, tmp_path / "m")


@pytest.mark.parametrize(("datatype", "largest"), [("INT32", 31), ("UINT32", 32), ("INT64", 63), ("UINT64", 64)])
def test_an_id_must_fit_its_control_input(read, tmp_path, datatype, largest):
    config = read(controls(corrid=f"TYPE_{datatype}")).config
    rule, sequence_id = SequenceRule.of(config), (1 << largest) - 1
    assert rule.mark({"sequence_id": sequence_id, "sequence_end": True}) == Mark(f"i{sequence_id}", False, True)
    (tensor,) = SequenceTensors(config, tmp_path).id_tensors(f"i{sequence_id}")
    assert (tensor.datatype, tensor.shape, tensor.values()) == (datatype, (1, 1), [sequence_id])
    with pytest.raises(Exception, match=f"a positive {datatype}"):
        rule.mark({"sequence_id": sequence_id + 1})


def test_direct_waits_only_while_too_few_slots_have_a_step(read):
    rule = BatchRule.of(read("direct { minimum_slot_utilization: 0.25 max_queue_delay_microseconds: 1000000 }").config)
    steps = [SimpleNamespace(rows=1, key=None, stored_at=10.0) for _ in range(3)]
    assert plan(steps[:1], rule, 10.5) == Wait(11.0)
    assert (plan(steps[:1], rule, 11.0), plan(steps, rule, 10.0)) == (Start(steps[:1]), Start(steps))
    eager = BatchRule.of(read("direct { max_queue_delay_microseconds: 1000000 }").config)
    assert plan(steps[:1], eager, 10.0) == Start(steps[:1])


def test_the_oldest_scheduler_routes_and_the_next_takes_over_within_three_seconds_of_its_last_word():
    members = [
        Member("g", "gateway", 0),
        Member("w", "worker", 1),
        Member("a", "scheduler", 2),
        Member("b", "scheduler", 3),
    ]
    heard_at = {"g": 500.0, "w": 500.0, "a": 100.0, "b": 200.0}
    worker, first, second = (leads_from(member, members, heard_at) for member in members[1:])
    assert first == 0 and 102 < second < 103 and 202 < worker < 203
