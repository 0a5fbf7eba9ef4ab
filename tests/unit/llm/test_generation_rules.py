"""Requests to generate, and which instance gets them."""

import json

import pytest

from inferfleet.scheduler.policy.affinity import Bid, choose
from inferfleet.scheduler.policy.costs import Saturation
from inferfleet.scheduler.policy.identity import conflict
from inferfleet.scheduler.repository.model_folder import read_model
from inferfleet.schemas.config.signature import Signature
from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.fleet.catalog import InstanceReport, State
from inferfleet.schemas.fleet.view import status_of
from inferfleet.schemas.wire.chat import parse_chat_options
from inferfleet.schemas.wire.generation import (
    Finish,
    Generation,
    Progress,
    Usage,
    as_inputs,
    as_outputs,
    parse_generation,
    parse_progress,
    token_limits,
)
from inferfleet.schemas.wire.messages import Request
from inferfleet.schemas.wire.sampling import Sampling, parse_sampling
from inferfleet.schemas.wire.tensor import Tensor, join_strings
from support.models import write_model


@pytest.fixture
def read(tmp_path):
    return lambda config="": read_model(write_model(tmp_path, "m", f'backend: "llm"\n{config}', {}), 60)


@pytest.mark.parametrize("prompt", ["é\0", [0, 7], [{"role": "user", "content": "hi"}]], ids=["text", "ids", "chat"])
def test_what_is_sent_is_what_arrives(read, prompt):
    sampling = Sampling(max_tokens=3, seed=-1, stop=("a", "bc"), logprobs=0, cache_seconds=0.5)
    generation = Generation(prompt, sampling, is_streamed=True, echoes=isinstance(prompt, str))
    Signature(read().config).check(request := Request(as_inputs(generation)))
    assert parse_generation(request) == generation
    progress = Progress("ñ", [1, 2], [{"logprob": -1.5}], Finish.LENGTH, Usage(5, 2, 4))
    assert parse_progress(*as_outputs(progress)) == progress


def test_what_a_request_leaves_out_is_told_from_what_it_says():
    for given in ({}, {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "stop": []}):
        sampling = parse_generation(Request(as_inputs(Generation("x", parse_sampling(given))))).sampling
        assert {name for name, value in vars(sampling).items() if value != getattr(Sampling(), name)} == given.keys()


def test_a_request_that_an_older_gateway_queued_with_every_field_is_read():
    written = (
        '{"max_tokens":null,"temperature":1.0,"top_k":0,"top_p":1.0,"repetition_penalty":1.0,"presence_penalty":0.0,'
        '"frequency_penalty":0.0,"seed":null,"stop":[],"logprobs":null,"ignore_eos":false,"cache_salt":"",'
        '"cache_priority":35,"cache_seconds":null}'
    )
    inputs = [as_inputs(Generation("x"))[0], Tensor("sampling_parameters", "BYTES", (1,), join_strings([written]))]
    assert parse_generation(Request(inputs)).sampling == Sampling(None, 1, 0, 1, None, 1, 0, 0, stop=())


def test_no_salt_reaches_another_tenants_cache():
    def scope(tenant, salt):
        request = Request(as_inputs(Generation("x", Sampling(cache_salt=salt))), tenant=tenant)
        return parse_generation(request).cache_scope

    callers = [("", ""), ("a", ""), ("", "a"), ("a", "b"), ("ab", ""), ("", "ab"), ("", scope("a", ""))]
    assert len({scope(*caller) for caller in callers * 2}) == len(callers) and scope("", "") == ""


def test_as_in_triton_parameters_can_say_how_to_sample_and_an_unstreamed_answer_echoes():
    request = Request(as_inputs(Generation("x"))[:1], parameters={"temperature": 0, "stop": ".", "timeout": 5})
    assert parse_generation(request) == Generation("x", Sampling(temperature=0, stop=(".",)), echoes=True)


def sampling_from(given):
    """As a tensor and as the request's parameters."""
    prompt = as_inputs(Generation("x"))[0]
    tensor = Tensor("sampling_parameters", "BYTES", (1,), join_strings([json.dumps(given)]))
    return [parse_generation(one).sampling for one in (Request([prompt, tensor]), Request([prompt], parameters=given))]


def test_sampling_values_may_come_as_text_and_strings_stay_strings():
    given = {"temperature": "0.1", "top_k": "-1", "max_tokens": 20.0, "seed": str(2**63 - 1), "stop": "1"}
    wanted = Sampling(temperature=0.1, top_k=0, max_tokens=20, seed=2**63 - 1, stop=("1",), cache_salt="2")
    assert sampling_from(given | {"cache_salt": "2", "ignore_eos": "False"}) == [wanted] * 2
    assert sampling_from({"ignore_eos": "true"}) == sampling_from({"ignore_eos": 1}) == [Sampling(ignore_eos=True)] * 2


@pytest.mark.parametrize(
    "given", [{"max_tokens": "1.5"}, {"max_tokens": 1.5}, {"top_p": "nan"}, {"top_p": ""}, {"ignore_eos": "no"}]
)
def test_text_that_is_no_such_value_is_refused(given):
    with pytest.raises(InferenceError, match=f"INVALID_ARGUMENT: '{next(iter(given))}' must be"):
        sampling_from(given)


@pytest.mark.parametrize(
    "given",
    [
        *({"max_tokens": value} for value in (0, True, 1.5, "3")),
        *({"temperature": value} for value in (-1, float("nan"), float("inf"))),
        *({"stop": value} for value in ("", [1], ["a"] * 17, {})),
        {"top_p": 1.01},
        {"logprobs": 21},
        {"cache_priority": 101},
        {"beams": 2},
    ],
)
def test_a_bad_sampling_parameter_is_named(given):
    with pytest.raises(InferenceError, match=f"INVALID_ARGUMENT: .*'{next(iter(given))}'"):
        parse_sampling(given)


def test_a_request_has_exactly_one_prompt():
    text, ids = (as_inputs(Generation(prompt))[0] for prompt in ("x", [1]))
    for inputs in ([], [text, ids]):
        with pytest.raises(InferenceError, match="exactly one of"):
            parse_generation(Request(inputs))


def test_the_limits_of_max_tokens_are_checked_as_the_configuration_is_read(read):
    parameter = 'parameters {{ key: "{}" value {{ string_value: "{}" }} }}'.format
    assert token_limits(read().config) == (256, 4096)
    assert token_limits(read(parameter("default_max_tokens", 5000)).config) == (5000, 5000)
    assert token_limits(read().config, models_default=9) == (9, 4096)
    assert token_limits(read(parameter("default_max_tokens", 7)).config, models_default=9) == (7, 4096)
    assert "config.pbtxt:2: parameters.max_tokens_limit: must be" in read(parameter("max_tokens_limit", 0)).error
    assert "sequence_batching: cannot be set for the llm backend" in read("sequence_batching {}").error


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        ([], "own"),
        ([Bid("a", 47, 0, True)], "own"),
        ([Bid("a", 48, 6, True)], "a"),
        ([Bid("a", 48, 7, True)], "own"),
        ([Bid("a", 999, 0, False)], "own"),
        ([Bid("a", 64, 0, True), Bid("b", 96, 5, True), Bid("c", 96, 2, True), Bid("d", 128, 9, True)], "c"),
    ],
)
def test_the_holder_of_a_prefix_gets_the_request_unless_it_is_much_busier(others, chosen):
    assert choose(Bid("own", 32, 1, True), others).address == chosen


def report(name, identity, state, since, digest="d"):
    return InstanceReport(name, "m", 1, state, digest=digest, identity=identity, identified_at=since)


@pytest.mark.parametrize(
    ("reports", "refused"),
    [
        ([report("a", "x", State.READY, 1), report("b", "x", State.LOADING, 2)], []),
        # What serves stays, whatever the newcomer's clock says.
        ([report("a", "x", State.READY, 9), report("b", "y", State.LOADING, 2)], ["b"]),
        (
            [report("a", "x", State.READY, 2), report("b", "y", State.READY, 1), report("c", "x", State.READY, 3)],
            ["a", "c"],
        ),
        # A restart does not give the name away.
        ([report("a", "x", State.LOADING, 1), report("b", "y", State.FAILED, 2)], ["b"]),
        ([report("a", "x", State.DRAINING, 1), report("b", "y", State.FAILED, 2)], []),
        ([report("a", "x", State.READY, 1), report("b", "y", State.LOADING, 2, digest="its successor")], []),
    ],
)
def test_one_model_keeps_a_name(reports, refused):
    assert [own.name for own in reports if conflict(own, reports)] == refused


def test_requests_wait_while_a_refused_instance_is_about_to_take_over():
    assert status_of([report("a", "x", State.DRAINING, 1), report("b", "y", State.FAILED, 2)]).state is State.LOADING


def test_capacity_is_learned_only_from_time_without_room():
    saturation = Saturation()
    for second in range(100):
        saturation.note_end(is_finished=True)
        assert saturation.requests_per_second(second, is_saturated=False) == 0
    rates = []
    for tick in range(1000):
        rates.append(saturation.requests_per_second(100 + tick / 4, is_saturated=True))
        saturation.note_end(is_finished=tick % 2 == 0)
    assert rates[60] == 0 and rates[100] == pytest.approx(2) and rates[-1] == pytest.approx(2, rel=0.02)


def test_a_schema_under_another_servers_name_is_honoured_or_refused_and_never_ignored():
    schema = {"required": ["city"]}
    assert parse_sampling({"response_format": {"type": "json_object", "schema": schema}}).structure.value == schema
    with pytest.raises(InferenceError, match="has 'input_schema', and its schema must be named 'parameters'"):
        parse_chat_options({"tools": [{"function": {"name": "get", "input_schema": schema}}]})
    with pytest.raises(InferenceError, match="'guided_regex' is not supported here"):
        parse_generation(Request(as_inputs(Generation("x")), parameters={"guided_regex": "x"}))
