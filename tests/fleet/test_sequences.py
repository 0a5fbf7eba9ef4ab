"""Sequences in a healthy fleet."""

import asyncio
import json
import subprocess
from itertools import accumulate

import msgpack
import numpy as np
import pytest
from tritonclient.http import InferInput

from inferfleet.client import InferenceError
from support.models import onnx_model
from support.processes import INFERFLEET
from support.sequences import PATIENT, STATE, Tally, cause, controls, output, step
from support.waiting import until, wait_until

HOUR = "max_queue_delay_microseconds: 3600000000"
ODD_CONTROLS = controls(
    "fp32_false_true: [ -1, 2.5 ]", "bool_false_true: [ false, true ]", "int32_false_true: [ 7, 9 ]", "TYPE_STRING"
)
FROM_FILE = STATE[:-1] + 'initial_state { data_type: TYPE_INT32 dims: [ 1 ] data_file: "first" } }'
GROWING = """
    g (float[N, 1] x, float[N, T] seen, int32[N, 1] START) => (float[N, U] seen_next, float[N, 1] started) {
        seen_next = Concat <axis = 1> (seen, x)
        started = Cast <to = 1> (START)
    }
"""
GROWING_CONFIG = f"""
    max_batch_size: 4
    output [ {{ name: "seen_next" }}, {{ name: "started" }} ]
    sequence_batching {{
        {PATIENT} oldest {{}}
        control_input {{ name: "START" control {{ kind: CONTROL_SEQUENCE_START int32_false_true: [ 0, 1 ] }} }}
        state {{
            input_name: "seen" output_name: "seen_next" data_type: TYPE_FP32 dims: [ -1 ]
            initial_state {{ data_type: TYPE_FP32 dims: [ 0 ] zero_data: true }}
        }}
    }}
    model_warmup {{ inputs {{ key: "x" value {{ data_type: TYPE_FP32 dims: [ 1 ] zero_data: true }} }} }}
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    def tally(name, *config, **parameters):
        setattr(shared_cluster, name, Tally(shared_cluster.repository, name, *config, **parameters))

    tally("oldest", f"{PATIENT} oldest {{ max_candidate_sequences: 100 }}")
    tally("direct", f"{PATIENT} direct {{}} {controls()}")
    tally("named", f"{PATIENT} oldest {{ preferred_batch_size: [ 2 ] {HOUR} }} {ODD_CONTROLS}")
    tally("pair", f"{PATIENT} oldest {{}} {FROM_FILE}", "instance_group { count: 2 }")
    tally("narrow", f"{PATIENT} oldest {{ max_candidate_sequences: 1 }}", backlog_size=2)
    tally("hasty", "max_sequence_idle_microseconds: 300000", max_batch_size=1, backlog_microseconds=100_000)
    (shared_cluster.pair.folder / "initial_state").mkdir()
    (shared_cluster.pair.folder / "initial_state/first").write_bytes(np.int32(100).tobytes())
    onnx_model(shared_cluster.repository, "growing", GROWING, GROWING_CONFIG)
    shared_cluster.up()
    shared_cluster.wait_for("pair", 2)
    return shared_cluster


@pytest.fixture
async def producer(fleet):
    async with fleet.producer() as producer:
        yield producer


def command(fleet, *arguments):
    return subprocess.run(
        [*INFERFLEET, "sequences", "--nats-url", fleet.nats_url, *arguments], capture_output=True, text=True
    )


def test_tritonclient_runs_sequences_with_integer_and_string_ids_side_by_side(fleet):
    with fleet.triton_client() as triton:

        def send(sequence_id, x, **flags):
            given = InferInput("x", [1, 1], "INT32").set_data_from_numpy(np.int32([[x]]))
            return triton.infer("oldest", [given], sequence_id=sequence_id, **flags).as_numpy("sum").item()

        ids = [7, "7", (1 << 64) - 1, "a b.>*\n{ż}"]
        assert [send(i, n, sequence_start=True) for n, i in enumerate(ids)] == [0, 1, 2, 3]
        assert [send(i, 10, sequence_end=True) for i in ids] == [10, 11, 12, 13]
    wait_until(lambda: {(i, "ended") for i in ids} <= set(fleet.oldest.ended))


@pytest.mark.parametrize(("model", "first"), [("oldest", 0), ("direct", 0), ("pair", 100)])
async def test_steps_sent_ahead_apply_in_order_and_batch_only_across_sequences(fleet, producer, model, first):
    sent = {i: [] for i in range(101, 107)}
    for n in range(30):
        for i, steps in sent.items():
            steps.append(await producer.send(model, step(i, i * 1000 + n, start=not n, end=n == 29)))
    for i, steps in sent.items():
        answers = await asyncio.gather(*steps)
        assert list(map(output, answers)) == list(accumulate(range(i * 1000, i * 1000 + 30), initial=first))[1:]
        assert len({answer["served"]["instance"] for answer in answers}) == 1
        assert [tensor["name"] for tensor in answers[0]["outputs"]] == ["sum", "pid"]
    batches = [[row["x"] // 1000 for row in batch if row["x"] > 1000] for batch in getattr(fleet, model).batches]
    assert all(len(batch) == len(set(batch)) for batch in batches) and max(map(len, batches)) > 1
    await until(lambda: fleet.depth(model) == 0)


async def test_direct_keeps_each_sequence_in_its_slot_and_marks_the_others_not_ready(fleet, producer):
    await until(lambda: fleet.metric("inferfleet_sequences_active", "direct") == 0)
    for i in (1, 2, 3):
        await producer.ask("direct", step(i, i, start=True))
    answer = await producer.ask("direct", step(3, 30, end=True))
    empty = {"x": 0, "START": 0, "END": 0, "READY": 0, "CORRID": 0}
    assert fleet.direct.batches[-1] == [empty, empty, {"x": 30, "START": 0, "END": 1, "READY": 1, "CORRID": 3}]
    assert output(answer) == 33
    await producer.ask_all("direct", [step(1, end=True), step(2, end=True)])


async def test_direct_answers_each_step_whatever_order_the_slots_come_in(fleet, producer):
    await until(lambda: fleet.metric("inferfleet_sequences_active", "direct") == 0)
    for i in (11, 12, 13, 14):
        await producer.ask("direct", step(i, i, start=True))
    batches = len(fleet.direct.batches)
    sent = [await producer.send("direct", step(11, 100, end=True, gate="reversed"))]
    await until(lambda: len(fleet.direct.batches) > batches)
    sent += [await producer.send("direct", step(i, 100, end=True)) for i in (14, 13, 12)]
    await until(lambda: fleet.depth("direct") == 3)
    fleet.direct.open("reversed")
    assert list(map(output, await asyncio.gather(*sent))) == [111, 114, 113, 112]


async def test_the_window_waits_for_a_preferred_size_and_controls_have_their_types(fleet, producer):
    await producer.ask_all("named", [step("a", 1, start=True), step("b", 2, start=True, end=True)])
    assert fleet.named.batches == [
        [
            {"x": 1, "START": 2.5, "END": False, "READY": 9, "CORRID": "a"},
            {"x": 2, "START": 2.5, "END": True, "READY": 9, "CORRID": "b"},
        ]
    ]


async def test_onnx_state_may_grow_and_is_returned_where_it_is_an_output(fleet):
    async with fleet.client() as client:
        steps = [
            client.infer("growing", {"x": np.float32([[n]])}, sequence_id=i, sequence_start=n == i)
            for n in range(1, 5)
            for i in range(1, n + 1)
        ]
        results = (await asyncio.gather(*steps))[-4:]
    assert [result["seen_next"].tolist() for result in results] == [[[1, 2, 3, 4]], [[2, 3, 4]], [[3, 4]], [[4]]]
    assert [result["started"].item() for result in results] == [0, 0, 0, 1]
    assert [tensor["name"] for tensor in fleet.get("/v2/models/growing").json["inputs"]] == ["x"]


async def test_large_steps_go_by_ticket_or_are_read_from_the_queue(fleet, producer):
    async with fleet.client() as client:
        await client.infer("oldest", {"x": np.ones((1, 1 << 20), np.int32)}, sequence_id=20, sequence_start=True)
    tensor = {"name": "x", "datatype": "INT32", "shape": [1, 250_000], "data": np.ones(250_000, np.int32).tobytes()}
    assert output(await producer.ask("oldest", {**step(20, end=True), "inputs": [tensor]})) == (1 << 20) + 250_000


async def test_new_sequences_go_to_the_least_loaded_instance(producer):
    instances = [(await producer.ask("pair", step(i, start=True)))["served"]["instance"] for i in range(1, 7)]
    assert sorted(map(instances.count, set(instances))) == [3, 3]
    await producer.ask_all("pair", [step(i, end=True) for i in range(1, 7)])


async def test_start_on_a_live_id_restarts_it(fleet, producer):
    steps = [step(30, 5, start=True), step(30, 5), step(30, 1, start=True), step(30, 1, end=True)]
    assert list(map(output, await producer.ask_all("oldest", steps))) == [5, 10, 1, 2]
    await until(lambda: [reason for i, reason in fleet.oldest.ended if i == 30] == ["restarted", "ended"])


def test_a_step_without_start_gets_400_with_what_became_of_its_sequence(fleet):
    fleet.infer("hasty", step(1, start=True, end=True)), fleet.infer("hasty", step(2, start=True))
    wait_until(lambda: (2, "expired") in fleet.hasty.ended)
    for i, ending in [(1, "sequence ended, with its END flag"), (2, "without a step"), (3, "of the sequence")]:
        response = fleet.infer("hasty", step(i))
        assert response.status == 400 and "must specify the START flag" in response.json["error"]
        assert response.json["error"].endswith(ending)
    assert fleet.metric("inferfleet_sequences_reaped_total", "hasty") == 1


@pytest.mark.parametrize(
    ("model", "body", "problem"),
    [
        ("oldest", {"inputs": step(1)["inputs"]}, "must specify a non-zero or non-empty correlation ID"),
        ("oldest", step(-1, start=True), "a positive UINT64"),
        ("oldest", step(1.5, start=True), "a positive UINT64"),
        ("oldest", step("x" * 257, start=True), "at most 256 bytes"),
        ("oldest", step(1, start="yes"), "must be true or false"),
        ("direct", step("name", start=True), "a positive UINT64, not 'name'"),
        ("named", step(1, start=True), "a string of at most 256 bytes, not 1"),
        (
            "oldest",
            {**step(9, start=True), "inputs": [{**step(1)["inputs"][0], "shape": [2, 1], "data": [1, 2]}]},
            "batch-size 1",
        ),
    ],
)
async def test_a_bad_step_is_refused_alike_over_http_and_nats(fleet, producer, model, body, problem):
    response = fleet.infer(model, body)
    assert response.status == 400 and problem in response.json["error"]
    assert cause(await producer.ask(model, body)) == f"INVALID_ARGUMENT: {response.json['error']}"


async def test_an_invalid_step_leaves_its_sequence_as_it_was(producer):
    steps = [step(40, 1, start=True), {**step(40), "inputs": []}, step(40, 2, end=True)]
    _, invalid, last = await producer.ask_all("oldest", steps)
    assert "missing required input" in cause(invalid) and output(last) == 3


async def test_a_model_that_raises_ends_only_sequences_whose_state_it_keeps_itself(producer):
    steps = [step(41, 1, start=True), step(41, 10, **{"raise": "no"}), step(41, 2, end=True)]
    _, raised, last = await producer.ask_all("oldest", steps)
    assert "ValueError: no" in cause(raised) and "one of its steps failed" in cause(last)
    _, raised, last = await producer.ask_all("pair", steps)
    assert "ValueError: no" in cause(raised) and output(last) == 103


async def test_a_cancelled_step_is_answered_at_once_and_ends_its_sequence_in_its_turn(fleet, producer):
    steps = [step(50, 1, start=True, gate="fifty"), step(50, 5050), step(50, 2)]
    first, unwanted, later = [await producer.send("oldest", body) for body in steps]
    await producer.cancel("oldest", unwanted)
    assert cause(await unwanted).startswith("CANCELLED")
    fleet.oldest.open("fifty")
    assert output(await first) == 1
    assert cause(await later) == "CANCELLED: the sequence has ended: one of its steps was cancelled"
    assert "START flag" in cause(await producer.ask("oldest", step(50, 3)))
    await until(lambda: (50, "cancelled") in fleet.oldest.ended)
    assert fleet.oldest.runs_of(5050) == 0


async def test_a_running_step_that_times_out_ends_its_sequence(fleet):
    async with fleet.client() as client:
        x = {"x": np.int32([[1]])}
        await client.infer("oldest", x, sequence_id=51, sequence_start=True)
        with pytest.raises(InferenceError, match="DEADLINE_EXCEEDED"):
            await client.infer("oldest", x, sequence_id=51, timeout=0.1, parameters={"gate": "never"})
        with pytest.raises(InferenceError, match="one of its steps timed out"):
            await client.infer("oldest", x, sequence_id=51)


async def test_a_running_sequence_is_not_idle_and_a_waiting_one_is_told_when_its_time_is_up(fleet, producer):
    slow = await producer.send("hasty", step(5, 555, start=True, gate="slow"))
    await until(lambda: fleet.hasty.runs_of(555))
    # Together these outlast the idle limit.
    for i in range(6, 12):
        assert f"sequence {i} waited for a free slot" in cause(await producer.ask("hasty", step(i, start=True)))
    following = await producer.send("hasty", step(5, 1, end=True))
    fleet.hasty.open("slow")
    assert (output(await slow), output(await following)) == (555, 556)


async def test_the_backlog_is_first_come_bounded_and_shown_and_an_operator_can_end_a_sequence(fleet, producer):
    await producer.ask("narrow", step("holder\x1b", start=True))
    second, third, fourth = [await producer.send("narrow", step(i, i, start=True)) for i in (2, 3, 4)]
    assert cause(await fourth) == "RESOURCE_EXHAUSTED: every slot of model 'narrow' is taken, and 2 sequences wait"
    assert fleet.infer("narrow", step(5, start=True)).status == 503
    assert "the backlog was full" in cause(await producer.ask("narrow", step(4)))
    assert [fleet.metric(f"inferfleet_sequences_{state}", "narrow") for state in ("active", "waiting")] == [1, 2]
    listed = json.loads(command(fleet, "narrow", "--json").stdout)
    assert [(row["id"], row["state"], row["steps"]) for row in listed] == [
        (2, "waiting", 0),
        (3, "waiting", 0),
        ("holder\x1b", "idle", 1),
    ]
    assert "'holder\\x1b' 1 idle" in " ".join(command(fleet, "narrow").stdout.split())

    assert command(fleet, "narrow", "--end", "holder\x1b").returncode == 0
    assert output(await second) == 2 and not third.has_answer
    assert "by an operator" in cause(await producer.ask("narrow", step("holder\x1b")))
    assert command(fleet, "narrow", "--end", "3").returncode == 0
    assert "by an operator" in cause(await third)
    assert output(await producer.ask("narrow", step(2, end=True))) == 3


def test_the_command_names_a_mistake(fleet):
    assert "no live sequence '99'" in command(fleet, "narrow", "--end", "99").stderr
    assert "no model 'a.>'" in command(fleet, "a.>").stderr
    assert "version 2 is not served" in command(fleet, "narrow", "--model-version", "2").stderr


@pytest.mark.parametrize("are_copies", [(False, True), (True, False)], ids=["original first", "copy first"])
async def test_a_step_and_its_copy_apply_once_in_either_order(producer, are_copies):
    """A broker that has stalled may read a producer's new connection before the rest of its old one."""
    name, inbox = f"sent twice {are_copies}", producer.connection.new_inbox()
    await producer.connection.subscribe(f"{inbox}.*")
    assert output(await producer.ask("oldest", step(name, 1, start=True))) == 1
    for is_copy in are_copies:
        body = step(name, 10) | {"reply": f"{inbox}.5", "grouped": True} | ({"again": True} if is_copy else {})
        await producer.connection.request("inferfleet.infer.oldest", msgpack.packb(body), 30)
    assert output(await producer.ask("oldest", step(name, 100, end=True))) == 111
