"""Where inferfleet differs on purpose. Each is asserted on both sides, and is listed in docs/from-triton.md."""

import pytest

from .callers import Failure, ints, values


def add_body(data):
    return {"inputs": [{"name": name, "datatype": "INT32", "shape": [1, 4], "data": data} for name in "ab"]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("add/infer", b"{"),
        ("add/infer", b"[]"),
        ("add/infer", {"inputs": 3}),
        ("add/infer", add_body([1])),
        ("add/infer", add_body(["one"] * 4)),
        ("text/generate", b"{"),
        ("text/generate", {"text_input": "a", "times": "two"}),
    ],
    ids=range(7),
)
def test_a_callers_mistake_in_json_is_not_the_servers_fault(over_http, path, body):
    over_http.differ(lambda c: c.post(f"/v2/models/{path}", body), "500", "400")


def test_a_bad_log_format_is_not_worth_a_retry(over_http):
    over_http.differ(lambda c: c.call("update_log_settings", {"log_format": "fancy"}), "503", "400")


def test_a_models_error_has_the_same_status_from_generate_as_from_infer(over_http):
    over_http.differ(lambda c: c.post("/v2/models/text/generate", {"text_input": "fail"}), "400", "500")


def test_generate_from_a_longer_stream_is_an_error_that_has_an_error_status_only_here(over_http):
    theirs, ours = over_http.outcomes(lambda c: c.post("/v2/models/words/generate", {"text_input": "a b"}))
    phrase = "generate expects model to produce exactly 1 response"
    assert phrase in theirs["error"] and phrase in ours.message


def test_the_server_has_its_own_name_and_lists_only_the_extensions_that_it_has(over_any):
    theirs, ours = over_any.outcomes(lambda c: c.call("get_server_metadata"))
    assert (theirs["name"], ours["name"]) == ("triton", "inferfleet")
    assert set(theirs["extensions"]) - set(ours["extensions"]) == {"cuda_shared_memory", "trace"}


@pytest.mark.parametrize(("code", "status"), [("UNKNOWN", "500"), ("CANCELLED", "499")])
def test_an_error_that_is_not_the_callers_mistake_is_not_a_400(over_http, code, status):
    over_http.differ(lambda c: c.probe("error", parameters={"code": code}), "400", status)


def test_dlpack_takes_a_strided_tensor_by_copying_it(over_http):
    assert over_http.outcomes(lambda c: c.probe("refuses_strided_dlpack")) == (True, False)


@pytest.mark.parametrize(("name", "value"), [("first", 4), ("second", 10)])
def test_one_output_of_a_chain_is_a_deadlock_only_in_triton(over_both, name, value):
    inputs = dict.fromkeys("ab", ints([1] * 4))
    theirs, ours = over_both.outcomes(lambda c: c.infer("chain", inputs, outputs=c.outputs(name)))
    assert "unexpected deadlock" in theirs.message and values(ours, name) == [[value] * 4]


def test_an_ensemble_runs_in_instances_and_its_config_says_so(over_http):
    assert over_http.outcomes(lambda c: len(c.call("get_model_config", "branches")["instance_group"])) == (0, 1)


def test_a_config_does_not_claim_pinned_memory_that_is_not_used(over_http):
    theirs, ours = over_http.outcomes(
        lambda c: c.call("get_model_config", "add")["optimization"]["input_pinned_memory"]
    )
    assert (theirs, ours) == ({"enable": True}, {"enable": False})


def test_tracing_reads_as_off_and_cannot_be_turned_on(over_both):
    for settings in over_both.outcomes(lambda c: c.call("get_trace_settings")):
        assert "OFF" in str(settings)
    _, ours = over_both.outcomes(lambda c: c.call("update_trace_settings", settings={"trace_rate": "1000"}))
    assert isinstance(ours, Failure) and "not supported" in ours.message
