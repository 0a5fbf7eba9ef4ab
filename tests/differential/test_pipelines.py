"""Streams, sequences, decoupled models and ensembles."""

import pytest

from .callers import Failure, ints, values

ROW = ints([1, 2, 3, 4])
SUMS = {"a": ROW, "b": 10 * ROW}


def by_id(answers):
    """Only the answers to one request have an order."""
    return sorted(answers, key=lambda answer: "" if isinstance(answer, Failure) else answer["id"])


def firsts(answers, name):
    return [values(answer, name)[0][0] for answer in answers if not isinstance(answer, Failure) and answer["outputs"]]


def steps(model, inputs, key, count=3):
    marks = [{"sequence_start": i == 0, "sequence_end": i == count - 1} for i in range(count)]
    return [(model, inputs, {"sequence_id": key, "request_id": f"{key} {i}", **mark}) for i, mark in enumerate(marks)]


def counting(n, request_id="r", **parameters):
    return "count", {"n": ints([n])}, {"request_id": request_id, "parameters": parameters or None}


def test_plain_requests_on_a_stream(over_streams):
    requests = [("add", {"a": i * ROW, "b": ROW}, {"request_id": str(i)}) for i in range(5)]
    assert firsts(over_streams.agree(lambda c: by_id(c.stream(*requests))), "difference") == [-1, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("bad", "phrase"),
    [(("absent", SUMS, {}), "Request for unknown model"), (("add", {"a": -ROW, "b": ROW}, {}), "a is negative")],
    ids=["unknown model", "refused by the model"],
)
def test_a_stream_outlives_a_bad_request(over_streams, bad, phrase):
    theirs, ours = over_streams.outcomes(lambda c: by_id(c.stream(bad, ("add", SUMS, {"request_id": "good"}))))
    assert ours == theirs and len(ours) == 2 and phrase in ours[0].message and phrase in theirs[0].message


def test_with_triton_grpc_error_a_bad_request_ends_the_stream_with_its_status(over_grpc):
    bad = ("add", {"a": -ROW, "b": ROW}, {})
    [failure] = over_grpc.agree(lambda c: c.stream(bad, headers={"triton_grpc_error": "true"}))
    assert failure.status == "INVALID_ARGUMENT"


def test_interleaved_sequences_on_a_stream(over_streams):
    sequences = [steps("tally", {"x": i * ROW}, key) for i, key in enumerate([1, 2**63 - 1, "größe"], 1)]
    requests = [request for turn in zip(*sequences, strict=True) for request in turn]
    assert firsts(over_streams.agree(lambda c: by_id(c.stream(*requests))), "total") == [1, 2, 3, 2, 4, 6, 3, 6, 9]


def test_a_sequence_in_single_calls(over_any):
    answers = over_any.agree(lambda c: [c.infer(m, x, **options) for m, x, options in steps("tally", {"x": ROW}, 8)])
    assert firsts(answers, "total") == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [({}, "must specify a non-zero or non-empty correlation ID"), ({"sequence_id": 9}, "must specify the START flag")],
    ids=["no id", "not started"],
)
def test_bad_steps(over_both, options, phrase):
    over_both.refuse(lambda c: c.infer("tally", {"x": ROW}, **options), phrase)


@pytest.mark.parametrize("n", [0, 1, 50])
def test_a_decoupled_model(over_streams, n):
    assert firsts(over_streams.agree(lambda c: c.stream(counting(n))), "i") == list(range(n))


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("ending", ["apart", "with the last", "error"])
def test_the_final_mark(over_grpc, marks, ending):
    assert firsts(over_grpc.agree(lambda c: c.stream(counting(2, ending=ending), marks=marks)), "i") == [0, 1]


def test_an_exception_ends_a_decoupled_request(over_streams):
    theirs, ours = over_streams.outcomes(lambda c: c.stream(counting(2, ending="raise")))
    assert ours == theirs and "cannot count" in ours[0].message and "cannot count" in theirs[0].message


def test_decoupled_requests_side_by_side(over_streams):
    answers = over_streams.agree(lambda c: by_id(c.stream(*(counting(n, str(n)) for n in (3, 1, 2)))))
    assert firsts(answers, "i") == [0, 0, 1, 0, 1, 2]


def test_a_decoupled_model_needs_a_stream(over_both):
    over_both.refuse(lambda c: c.infer("count", {"n": ints([1])}), "support models with decoupled transaction policy")


def test_iterative_sequences(over_streams):
    requests = [("countdown", {"n": ints(n)}, {"request_id": str(n)}) for n in (1, 3, 4)]
    answers = over_streams.agree(lambda c: by_id(c.stream(*requests)))
    assert [values(answer, "left")[0] for answer in answers] == [0, 2, 1, 0, 3, 2, 1, 0]


@pytest.mark.parametrize("model", ["branches", "nesting"])
def test_an_ensemble(over_any, model):
    rows = {name: row.repeat(3, 0) for name, row in SUMS.items()}
    assert over_any.agree(lambda c: c.infer(model, rows, request_id="e"))["outputs"]


@pytest.mark.parametrize("name", ["left", "right"])
def test_some_of_an_ensembles_outputs(over_both, name):
    assert list(over_both.agree(lambda c: c.infer("branches", SUMS, outputs=c.outputs(name)))["outputs"]) == [name]


def test_classification_of_an_ensembles_output(over_both):
    over_both.agree(lambda c: c.infer("nesting", SUMS, outputs=c.outputs("result", class_count=2)))


@pytest.mark.parametrize("model", ["branches", "nesting"])
def test_a_failed_step_fails_the_ensemble(over_both, model):
    over_both.refuse(lambda c: c.infer(model, {"a": -ROW, "b": ROW}), f"in ensemble '{model}'", "a is negative")


def test_an_ensemble_checks_its_own_inputs(over_both):
    over_both.refuse(lambda c: c.infer("branches", {"a": ROW, "c": ROW}), "'c'")


def test_a_sequence_step_in_an_ensemble(over_both):
    answers = over_both.agree(lambda c: [c.infer(m, x, **options) for m, x, options in steps("tallied", SUMS, 21)])
    assert firsts(answers, "total") == [22, 44, 66]


def test_an_ensembles_answer_names_its_sequence(over_http):
    mark = {"sequence_id": 23, "sequence_start": True, "sequence_end": True}
    answer = over_http.agree(
        lambda c: c.call("infer", "tallied", c.inputs(SUMS), **mark).get_response().get("parameters")
    )
    assert answer == mark


def test_a_sequence_step_in_an_ensemble_on_a_stream(over_streams):
    assert firsts(over_streams.agree(lambda c: by_id(c.stream(*steps("tallied", SUMS, 22)))), "total") == [22, 44, 66]


@pytest.mark.parametrize("n", [0, 1, 5])
def test_a_decoupled_step_in_an_ensemble(over_streams, n):
    def calls(c):
        answers = c.stream(("streamed", {"n": ints([n])}, {"request_id": "s"}))
        # Whether the final mark comes with the last answer or after it is a race in Triton.
        marks = [answer["parameters"]["triton_final_response"] for answer in answers]
        assert not any(marks[:-1]) and (c.protocol.endswith("aio") or marks[-1])
        return [answer["outputs"] for answer in answers if answer["outputs"]]

    assert [outputs["sum"]["values"][0][0] for outputs in over_streams.agree(calls)] == [4 * i for i in range(n)]
