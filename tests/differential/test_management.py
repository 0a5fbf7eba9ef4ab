"""The repository's index, loading and unloading."""

import json

import pytest

from support.waiting import wait_until

from .callers import ints, values
from .repository import ENSEMBLES, MODELS

SUMS = dict.fromkeys("ab", ints([1, 2, 3, 4]))


def index(caller):
    listed = caller.call("get_model_repository_index")
    return sorted(
        listed["models"] if caller.is_grpc else listed, key=lambda entry: (entry["name"], entry.get("version"))
    )


def test_the_index(over_any):
    assert {entry["name"] for entry in over_any.agree(index)} == {*MODELS, *ENSEMBLES}


def test_load_with_a_config_then_unload_and_load(over_both):
    def described(c):
        return c.call("get_model_metadata", "managed")

    def unload(c):
        c.call("unload_model", "managed")
        # Triton answers before it has finished.
        return wait_until(lambda: [e for e in index(c) if e["name"] == "managed" and e.get("state") == "UNAVAILABLE"])

    tensors = [{"name": name, "data_type": "TYPE_INT32", "dims": [-1]} for name in ("a", "b", "sum")]
    config = {
        "backend": "python",
        "input": tensors[:2],
        "output": tensors[2:],
        "instance_group": [{"kind": "KIND_CPU"}],
    }
    usual = over_both.agree(described)
    try:
        over_both.agree(lambda c: c.call("load_model", "managed", config=json.dumps(config)))
        assert over_both.agree(described) != usual
        assert values(over_both.agree(lambda c: c.infer("managed", {"a": ints(1), "b": ints(2)})), "sum") == [3]
        # A difference on purpose: Triton keeps an override through a plain load, while the files are the same.
        over_both.agree(lambda c: c.call("load_model", "managed"))
        theirs, ours = over_both.outcomes(described)
        assert ours == usual != theirs
        assert over_both.agree(unload)[0]["reason"] == "unloaded"
        assert not over_both.agree(lambda c: c.call("is_model_ready", "managed"))
        over_both.refuse(lambda c: c.infer("managed", SUMS), "Request for unknown model")
    finally:
        over_both.agree(lambda c: c.call("load_model", "managed"))
    assert over_both.agree(described) == usual
    over_both.agree(lambda c: c.infer("managed", SUMS))


BAD_CONFIGS = pytest.mark.parametrize("config", ["{", '{"max_batch_size": -1}'])


@BAD_CONFIGS
def test_a_bad_config_is_the_callers_mistake_only_here_and_leaves_the_model_serving(over_both, config):
    statuses = ("INTERNAL", "INVALID_ARGUMENT") if over_both.is_grpc else ("500", "400")
    over_both.differ(lambda c: c.call("load_model", "managed", config=config), *statuses)
    over_both.agree(lambda c: c.infer("managed", SUMS))


@BAD_CONFIGS
def test_a_bad_config_is_refused_in_the_words_that_clients_match_on(over_http, config):
    for failure in over_http.outcomes(lambda c: c.call("load_model", "managed", config=config)):
        assert "failed to load 'managed'" in failure.message


def test_a_model_that_cannot_start_leaves_the_old_one_serving(over_http):
    config = over_http.triton.call("get_model_config", "managed") | {"parameters": {"broken": {"string_value": ""}}}
    over_http.refuse(
        lambda c: c.call("load_model", "managed", config=json.dumps(config)),
        "load failed for model 'managed'",
        "cannot start",
    )
    over_http.agree(lambda c: c.infer("managed", SUMS))


def test_loading_and_unloading_what_is_not_there(over_any):
    over_any.refuse(lambda c: c.call("load_model", "absent"), "failed to load 'absent'")
    over_any.agree(lambda c: c.call("unload_model", "absent"))
