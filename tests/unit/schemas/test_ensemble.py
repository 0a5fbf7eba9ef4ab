import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.scheduler.repository.model_folder import read_model
from inferfleet.schemas.config.ensemble import as_written, link_ensembles
from inferfleet.schemas.config.sequences import has_sequences
from inferfleet.schemas.config.steps import Step, steps_for
from support.models import X_TO_Y, python_model
from support.pipelines import DECOUPLED, chain, ensemble

STEPS = {
    "plain": X_TO_Y,
    "small": X_TO_Y + "max_batch_size: 2",
    "stream": X_TO_Y + DECOUPLED,
    "steps": X_TO_Y + "sequence_batching { max_sequence_idle_microseconds: 7 }",
    "integers": X_TO_Y.replace("FP32", "INT32"),
    "matrix": X_TO_Y.replace("-1", "2, 2"),
    "two": X_TO_Y + 'input { name: "w" data_type: TYPE_FP32 dims: [ -1 ] }',
    "broken": "max_batch_size: -1",
}


@pytest.fixture
def link(tmp_path):
    for name, config in STEPS.items():
        python_model(tmp_path, name, config, "")

    def link(steps, **options):
        ensemble(tmp_path, "e", steps, **options)
        specs = [read_model(folder, 1) for folder in sorted(tmp_path.iterdir())]
        before = [spec.digest for spec in specs]
        linked = link_ensembles(specs)
        assert [read_model(tmp_path / spec.name, 1).config for spec in specs] == [spec.config for spec in specs]
        assert [spec.digest for spec in specs] == before and link_ensembles(linked) == linked
        return {spec.name: spec for spec in linked}["e"]

    return link


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([], "ensemble_scheduling: needs at least one step"),
        (chain("nobody"), "config.pbtxt:7: ensemble_scheduling.step[0].model_name: there is no model 'nobody'"),
        (
            chain("plain", "e"),
            "config.pbtxt:8: ensemble_scheduling.step[1].model_name: the ensembles contain each other",
        ),
        (chain("plain@3"), "'plain' has no version 3 that is served, only [1]"),
        (chain("broken"), "model 'broken' failed to load: "),
        (
            chain("plain", "integers"),
            "inconsistent data type: 't1' is TYPE_INT32 in 'integers', but TYPE_FP32 in 'plain'",
        ),
        (chain("matrix"), "inconsistent shape: 'x' is [2, 2] in 'matrix', but [-1] in 'e'"),
        (chain("two"), "'two' also needs ['w']"),
        ([("plain", {"q": "x"}, {"y": "y"})], "'plain' has no input 'q', only ['x']"),
        ([("plain", {"x": "x"}, {"q": "y"})], "'plain' has no output 'q', only ['y']"),
        ([("plain", {"x": "typo"}, {"y": "y"})], "'typo' is neither an input nor any step's output"),
        ([("plain", {"x": "x"}, {"y": "z"})], "output[0]: no step makes 'y'"),
        (chain("plain") * 2, "'y' is already an output of 'plain'"),
        ([*chain("plain"), ("small", {"x": "x"}, {"y": "z"})], "no output of the ensemble depends on 'small'"),
        ([("two", {"x": "x", "w": "a"}, {"y": "y"}), ("plain", {"x": "y"}, {"y": "a"})], "wait on a cycle"),
        (
            [
                ("stream", {"x": "x"}, {"y": "a"}),
                ("stream", {"x": "x"}, {"y": "b"}),
                ("two", {"x": "a", "w": "b"}, {"y": "y"}),
            ],
            "the streams of 'stream' and 'stream' cannot be joined",
        ),
    ],
)
def test_a_fault_is_a_load_error_that_names_it(link, steps, problem):
    assert problem in link(steps).error


def test_a_step_must_take_the_ensembles_largest_batch(link):
    assert "the max_batch_size of 'small' is 2, and the ensemble's is 3" in link(chain("small"), max_batch_size=3).error
    assert not link(chain("small"), max_batch_size=2).error


def test_an_ensemble_takes_after_its_steps_through_any_nesting(link, tmp_path):
    ensemble(tmp_path, "inner", chain("steps", "stream"))
    plain, both = link(chain("plain")).config, link(chain("plain", "inner")).config
    assert not has_sequences(plain) and not plain["model_transaction_policy"]["decoupled"]
    assert both["sequence_batching"]["max_sequence_idle_microseconds"] == 7
    assert both["model_transaction_policy"]["decoupled"] and not has_sequences(as_written(both))


@given(st.lists(st.sets(st.integers(0, 8), min_size=1), min_size=1, max_size=8), st.sets(st.integers(0, 8), min_size=1))
def test_the_steps_that_are_run_make_every_wanted_tensor_and_nothing_unread(reads, wanted):
    steps = [
        Step(n, "m", None, {f"i{t}": f"t{t % (n + 1)}" for t in tensors}, {"o": f"t{n + 1}"})
        for n, tensors in enumerate(reads)
    ]
    outputs, made, read = {f"t{1 + t % len(steps)}" for t in wanted}, {"t0"}, set()
    for step in steps_for(steps, outputs):
        assert made >= set(step.inputs.values())
        made.update(step.outputs.values())
        read.update(step.inputs.values())
    assert outputs <= made <= outputs | read | {"t0"}
