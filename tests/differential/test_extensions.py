"""Classification, statistics, logging, parameters, generate and shared memory."""

import contextlib
import secrets

import numpy as np
import pytest
from tritonclient.utils import shared_memory

from support.waiting import wait_until

from .callers import ints, plain, values

ROW = ints([1, 2, 3, 4])
SUMS = {"a": ROW, "b": ROW}
SCORES = np.array([[[0.25, 7], [-1, 3]], [[1e-3, 0], [1e6, 0.5]]], np.float32)


@pytest.mark.parametrize("count", [1, 3, 9])
def test_classification_with_labels(over_both, count):
    answer = over_both.agree(lambda c: c.infer("scores", {"x": SCORES}, outputs=c.outputs("x_out", class_count=count)))
    assert values(answer, "x_out")[0][0] == b"7.000000:1:dog"


@pytest.mark.parametrize(("datatype", "dtype"), [("INT8", np.int8), ("UINT64", np.uint64), ("FP64", np.float64)])
def test_classification_without_labels_or_batches(over_both, datatype, dtype):
    array = np.array([[3, 9], [1, 4]], dtype)
    over_both.agree(lambda c: c.infer("echo", {datatype: array}, outputs=c.outputs(f"{datatype}_out", class_count=2)))


def counts(caller, model="counted"):
    [stats] = caller.call("get_inference_statistics", model)["model_stats"]
    stages = {name: int(stats["inference_stats"].get(name, {}).get("count", 0)) for name in STAGES}
    batches = {int(batch["batch_size"]): int(batch["compute_infer"]["count"]) for batch in stats.get("batch_stats", ())}
    totals = {name: int(stats.get(name, 0)) for name in ("inference_count", "execution_count")}
    return totals | stages | {f"batches of {size}": batches.get(size, 0) for size in (1, 3)}


STAGES = ("success", "fail", "queue", "compute_input", "compute_infer", "compute_output", "cache_hit", "cache_miss")


def counts_after(caller, *requests):
    before = counts(caller)
    for rows in requests:
        with contextlib.suppress(caller.library.InferenceServerException):
            caller.infer("counted", {"a": rows, "b": rows})

    def changes():
        changed = {name: count - before[name] for name, count in counts(caller).items() if count != before[name]}
        # Both count a request a moment after they have answered it.
        batches = sum(count for name, count in changed.items() if name.startswith("batches"))
        return changed.get("success", 0) + changed.get("fail", 0) == batches == len(requests) and changed

    return wait_until(changes, 10)


def test_statistics_count_requests_rows_and_batches(over_any):
    changes = over_any.agree(lambda c: counts_after(c, ROW, ROW.repeat(3, 0), ROW))
    assert (changes["success"], changes["inference_count"], changes["batches of 3"]) == (3, 5, 1)


def test_an_error_that_a_model_returns_counts_as_a_failure_only_here(over_both):
    theirs, ours = over_both.outcomes(lambda c: counts_after(c, -ROW))
    assert (theirs.get("success"), theirs.get("fail")) == (1, None)
    assert (ours.get("success"), ours.get("fail")) == (None, 1)


@pytest.mark.parametrize("which", [(), ("add",), ("add", "1")], ids=repr)
def test_statistics_list_the_same_versions(over_both, which):
    def versions(c):
        return sorted((s["name"], s["version"]) for s in c.call("get_inference_statistics", *which)["model_stats"])

    assert ("add", "1") in over_both.agree(versions)


def test_statistics_have_the_same_fields(over_http):
    def fields(c):
        c.infer("add", SUMS)
        stats = wait_until(
            lambda: (s := c.call("get_inference_statistics", "add", "2")["model_stats"][0])["batch_stats"] and s
        )
        return [sorted(part) for part in (stats, stats["inference_stats"], stats["batch_stats"][0])]

    over_http.agree(fields)


def test_a_repeated_request_is_answered_from_the_cache(over_both):
    def calls(c):
        hits, inputs = counts(c, "cached")["cache_hit"], {"a": ROW * (1 + c.is_grpc), "b": ROW}

        def is_hit():
            # An answer may be stored a moment after it is sent.
            answers.append(c.infer("cached", inputs))
            return counts(c, "cached")["cache_hit"] > hits

        answers = []
        wait_until(is_hit, 10)
        return answers[0], answers[-1], counts(c, "cached")["cache_miss"] > 0

    first, last, has_missed = over_both.agree(calls)
    assert first == last and has_missed


def test_log_settings(over_any):
    usual = over_any.agree(lambda c: c.call("get_log_settings"))
    try:
        changed = over_any.agree(lambda c: c.call("update_log_settings", {"log_verbose_level": 1, "log_info": False}))
        assert usual != changed == over_any.agree(lambda c: c.call("get_log_settings"))
    finally:
        over_any.outcomes(lambda c: c.call("update_log_settings", {"log_verbose_level": 0, "log_info": True}))


def test_the_log_file_cannot_be_set(over_both):
    over_both.refuse(lambda c: c.call("update_log_settings", {"log_file": "server.log"}))


def test_parameters_reach_the_model(over_any):
    parameters = {"text": "größe", "number": -3, "flag": True}
    seen = over_any.agree(
        lambda c: c.probe("request", parameters=parameters, request_id="r", outputs=c.outputs("json"))
    )
    assert seen["parameters"] == parameters


def test_the_servers_own_parameters_do_not_reach_the_model(over_both):
    options = {"priority": 1, "timeout": 60_000_000, "sequence_id": 5, "sequence_start": True}
    assert over_both.agree(lambda c: c.probe("request", **options))["parameters"] == {}


GENERATE = [
    {"text_input": "größe one"},
    {"text_input": ["a b"], "times": 2},
    {"text_input": "a", "parameters": {"times": 2, "temperature": 1, "style": "plain", "stream": False}},
    {"text_input": "a", "id": "7"},
]


@pytest.mark.parametrize("body", GENERATE, ids=range(len(GENERATE)))
@pytest.mark.parametrize(
    "path", ["text/generate", "text/versions/1/generate", "text/generate_stream", "words/generate_stream"]
)
def test_generate(over_http, path, body):
    assert over_http.agree(lambda c: c.post(f"/v2/models/{path}", body))


@pytest.mark.parametrize(
    ("path", "body", "phrase"),
    [
        ("absent/generate", {"text_input": "a"}, "Request for unknown model"),
        ("absent/generate_stream", {"text_input": "a"}, "Request for unknown model"),
        ("text/generate", {}, "text_input"),
        ("words/generate_stream", {}, "text_input"),
    ],
    ids=range(4),
)
def test_bad_generate(over_http, path, body, phrase):
    over_http.refuse(lambda c: c.post(f"/v2/models/{path}", body), phrase)


def test_generate_from_a_stream_of_one_and_of_none(over_http):
    assert over_http.agree(lambda c: c.post("/v2/models/words/generate", {"text_input": "a"}))["text_output"] == "A"
    assert over_http.agree(lambda c: c.post("/v2/models/words/generate_stream", {"text_input": ""})) == []


def test_an_error_in_an_event_stream_is_an_event(over_http):
    events = over_http.agree(lambda c: c.post("/v2/models/words/generate_stream", {"text_input": "a fail"}))
    assert events[1:] == [{"error": "asked to fail"}]


@pytest.fixture
def region(over_both):
    """64 bytes that both servers know as `r`. It starts with ROW twice."""
    key = f"/inferfleet-test-{secrets.token_hex(8)}"
    handle = shared_memory.create_shared_memory_region("r", key, 64)
    try:
        shared_memory.set_shared_memory_region(handle, [ROW, ROW])
        over_both.agree(lambda c: c.call("register_system_shared_memory", "r", key, 64))
        yield key, handle
    finally:
        over_both.outcomes(lambda c: c.call("unregister_system_shared_memory"))
        shared_memory.destroy_shared_memory_region(handle)


def add_in_memory(caller, name="r", size=16, offset=16, room=16):
    inputs = [caller.library.InferInput(tensor, [1, 4], "INT32") for tensor in "ab"]
    inputs[0].set_shared_memory("r", 16)
    inputs[1].set_shared_memory(name, size, offset)
    outputs = caller.outputs("sum", "difference")
    outputs[0].set_shared_memory("r", room, 32)
    return plain(caller.call("infer", "add", inputs, outputs=outputs), in_shared_memory=["sum"])


def test_tensors_in_shared_memory(over_both, region):
    def calls(c):
        shared_memory.set_shared_memory_region(region[1], [0 * ROW], 32)
        return add_in_memory(c), shared_memory.get_contents_as_numpy(region[1], np.int32, [1, 4], 32).tolist()

    assert over_both.agree(calls)[1] == (4 * ROW).tolist()


def test_the_status_of_regions(over_both, region):
    status = "get_system_shared_memory_status"
    assert over_both.agree(lambda c: c.call(status)) == over_both.agree(lambda c: c.call(status, "r"))
    over_both.refuse(lambda c: c.call("register_system_shared_memory", "r", region[0], 8), "already in manager")
    assert not over_both.agree(lambda c: [c.call("unregister_system_shared_memory", "r"), c.call(status)])[1]
    over_both.refuse(lambda c: c.call(status, "r"), "Unable to find system shared memory region: 'r'")
    over_both.agree(lambda c: c.call("unregister_system_shared_memory", "r"))


@pytest.mark.parametrize("fault", [{"name": "absent"}, {"offset": 56}, {"size": 12}, {"room": 8}], ids=repr)
def test_bad_uses_of_a_region(over_both, region, fault):
    over_both.refuse(lambda c: add_in_memory(c, **fault))


def test_bad_registrations(over_both, region):
    over_both.refuse(
        lambda c: c.call("register_system_shared_memory", "s", f"{region[0]}-absent", 8),
        "Unable to open shared memory region",
    )

    def too_large(caller):
        return caller.call("register_system_shared_memory", "s", region[0], 65)

    # While the file has another region, Triton measures a descriptor that it has closed, and its status is by chance.
    assert over_both.outcomes(too_large)[1].status == ("INVALID_ARGUMENT" if over_both.is_grpc else "400")
    over_both.agree(lambda c: c.call("unregister_system_shared_memory", "r"))
    over_both.refuse(too_large, "failed to register shared memory region 's': invalid args")
