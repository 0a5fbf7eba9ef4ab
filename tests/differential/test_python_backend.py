"""What a model.py sees: models/probe.py reports it."""

import numpy as np
import pytest

from support.waiting import wait_until

from .callers import comparable, values


@pytest.mark.parametrize(
    "name", ["imported", "logger", "conversions", "dlpack", "refuses_strings_as_dlpack", "request"]
)
def test_the_module(over_http, name):
    assert over_http.agree(lambda c: c.probe(name))


def test_the_arguments_of_initialize(over_http):
    def calls(c):
        seen = c.probe("arguments")
        return seen | {"model_config": comparable(seen["model_config"])}

    assert over_http.agree(calls)["model_config"]["parameters"] == {"colour": {"string_value": "grün"}}


def test_auto_complete_config(over_both):
    assert values(over_both.agree(lambda c: c.infer("inferred", {"x": np.ones((4, 1), np.float32)})), "y") == [[-1]] * 4
    over_both.refuse(lambda c: c.infer("inferred", {"x": np.ones((5, 1), np.float32)}))


@pytest.mark.parametrize(
    "code",
    ["UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS", "CANCELLED"],
)
def test_an_errors_code_over_grpc(over_grpc, code):
    over_grpc.refuse(lambda c: c.probe("error", parameters={"code": code}), "as asked")


@pytest.mark.parametrize(
    "code", ["INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS"]
)
def test_an_errors_code_over_http(over_http, code):
    over_http.refuse(lambda c: c.probe("error", parameters={"code": code}), "as asked")


def test_an_exception(over_both):
    over_both.refuse(lambda c: c.probe("exception"), "as asked")


def test_custom_metrics(over_http):
    def calls(c):
        def scraped():
            found = {
                s.name: s.value
                for s in c.plain_http.samples()
                if s.name.startswith("probe_") and s.labels["model"] == "probe"
            }
            return found if found.get("probe_total") == seen[0] and found.get("probe_level") == seen[1] else None

        seen = c.probe("metrics")
        return wait_until(scraped, 10)

    assert over_http.agree(calls) == {"probe_total": 2.5, "probe_level": 5}


@pytest.mark.parametrize(
    "name",
    [
        "",
        "_version_and_subset",
        "_ensemble",
        "_together",
        "_sequence",
        "_stream",
        "_empty_stream",
        "_stream_ended_with_its_last",
        "_async_stream",
    ],
)
def test_nested_calls(over_grpc, name):
    assert "error" not in str(over_grpc.agree(lambda c: c.probe(f"nested{name}")))


@pytest.mark.parametrize(
    ("name", "phrase"), [("refusal", "a is negative"), ("unknown_model", "absent"), ("stream_as_one", "decoupled")]
)
def test_a_nested_call_that_fails_gives_a_response_with_an_error(over_grpc, name, phrase):
    for seen in over_grpc.outcomes(lambda c: c.probe(f"nested_{name}")):
        assert phrase in seen["error"]
