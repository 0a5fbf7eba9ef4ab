"""Models that let their requests be padded, in a fleet."""

import json

import numpy as np
import onnxruntime
import pytest

from support.callers import body_of, floats_in
from support.models import Puppet, onnx_model, parameters, python_model
from support.waiting import until

# Nothing runs until four rows, or the budget's worth of tokens, are there.
FOUR = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
WORDS, WIDTH = 50, 8


def write_attention(repository):
    """Embeddings, a layer of masked self-attention, and a masked mean. Its tensors are inferred from the file."""
    random = np.random.default_rng(0)

    def weights(name, rows):
        values = ", ".join(f"{value:.4f}" for value in random.normal(size=rows * WIDTH) / 2)
        return f"{name} = Constant<value = float[{rows}, {WIDTH}] {{{values}}}>()"

    graph = f"""attention (int64[B, L] ids, float[B, L] mask) => (float[B, L, {WIDTH}] hidden, float[B, L, L] attended,
        float[B, {WIDTH}] pooled) {{
        {weights("table", WORDS)} {weights("wq", WIDTH)} {weights("wk", WIDTH)} {weights("wv", WIDTH)}
        one = Constant<value = int64[1] {{1}}>()  two = Constant<value = int64[1] {{2}}>()
        x = Gather(table, ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        kt = Transpose<perm = [0, 2, 1]>(k)  scores = MatMul(q, kt)
        row = Unsqueeze(mask, one)  bias = Log(row)  masked = Add(scores, bias)  attended = Softmax(masked)
        mixed = MatMul(attended, v)  hidden = Add(x, mixed)
        column = Unsqueeze(mask, two)  kept = Mul(hidden, column)  total = ReduceSum<keepdims = 0>(kept, one)
        count = ReduceSum(mask, one)  pooled = Div(total, count) }}"""
    config = FOUR + parameters(pad_inputs="ids=0, mask=0", cut_outputs="hidden, attended[0][1]")
    onnx_model(repository, "attention", graph, config)


WORD_MODEL = """
    class TritonPythonModel:
        def execute(self, requests):
            returned = []
            for request in requests:
                words = request.inputs()[0].as_numpy()
                seen = {"seen": json.dumps([word.decode() for word in words.ravel()])}
                outputs = [pb_utils.Tensor("same", words), pb_utils.Tensor("others", np.arange(7, dtype="f")[None])]
                error = pb_utils.TritonError("too long") if words.shape[1] > 5 else None
                response = pb_utils.InferenceResponse(outputs, error, seen)
                if words[0, 0] == b"later":
                    request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
                    response = None
                returned.append(response)
            return returned
"""
WORD_TENSORS = """
input { name: "words" data_type: TYPE_STRING dims: [ -1 ] }
output { name: "same" data_type: TYPE_STRING dims: [ -1 ] } output { name: "others" data_type: TYPE_FP32 dims: [ -1 ] }
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    write_attention(repository)
    config = WORD_TENSORS + FOUR + parameters(pad_inputs="words=[PAD]", cut_outputs="same")
    python_model(repository, "words", config + "response_cache { enable: true }", WORD_MODEL)
    config = "max_batch_size: 8 dynamic_batching {} instance_group { count: 2 }"
    shared_cluster.puppet = Puppet(repository, config=config + parameters(pad_inputs="x=0", max_batch_tokens=4))
    config = "max_batch_size: 4 dynamic_batching {}" + parameters(pad_inputs="x=0", cut_outputs="y, negated")
    shared_cluster.single = Puppet(repository, "single", config)
    onnx_model(
        repository, "fixed", "g (float[B, 3] x) => (float[B, 3] y) { y = Neg(x) }", FOUR + parameters(pad_inputs="x=0")
    )
    shared_cluster.up()
    return shared_cluster


def body(**arrays):
    kinds = {"i": "INT64", "f": "FP32", "U": "BYTES"}
    return {
        "inputs": [
            {"name": name, "datatype": kinds[array.dtype.kind], "shape": array.shape, "data": array.ravel().tolist()}
            for name, array in arrays.items()
        ]
    }


async def ask(fleet, model, bodies):
    async with fleet.producer() as producer:
        sent = [await producer.send(model, one, lambda b: json.dumps(b).encode()) for one in bodies]
        return [await one for one in sent]


def outputs_of(answer):
    assert "error" not in answer, answer
    return {output["name"]: np.reshape(output["data"], output["shape"]) for output in answer["outputs"]}


def sentence(length, rows=1):
    ids = np.random.default_rng(length).integers(1, WORDS, (rows, length))
    return {"ids": ids, "mask": np.ones(ids.shape, np.float32)}


def assert_as_if_alone(fleet, inputs, answer):
    session = onnxruntime.InferenceSession(fleet.repository / "attention/1/model.onnx")
    for expected, found in zip(session.run(None, inputs), outputs_of(answer).values(), strict=True):
        assert expected.shape == found.shape
        np.testing.assert_allclose(found, expected, atol=1e-5)


async def test_padded_attention_gives_what_each_request_would_get_alone_and_the_padding_is_counted(fleet):
    sentences = [sentence(3), sentence(5, rows=2), sentence(4)]
    answers = await ask(fleet, "attention", [body(**inputs) for inputs in sentences])
    for inputs, answer in zip(sentences, answers, strict=True):
        assert answer["served"]["batch_size"] == 4
        assert_as_if_alone(fleet, inputs, answer)
    await until(lambda: fleet.metric("inferfleet_tokens_total", "attention") == 17)
    assert fleet.metric("inferfleet_padding_tokens_total", "attention") == 4 * 5 - 17


def test_inputs_that_disagree_on_the_length_are_refused_by_the_gateway(fleet):
    response = fleet.infer("attention", body(ids=sentence(3)["ids"], mask=sentence(4)["mask"]))
    assert response.status == 400 and "'ids' has 3 and 'mask' has 4" in response.json["error"]


async def test_a_request_that_raises_leaves_its_neighbours_alone(fleet):
    sentences = [sentence(3), sentence(5), sentence(4), sentence(2)]
    sentences[1]["ids"][0, 0] = WORDS
    answers = await ask(fleet, "attention", [body(**inputs) for inputs in sentences])
    assert "indices element out of data bounds" in answers.pop(1)["error"]["message"]
    for inputs, answer in zip([sentences[0], *sentences[2:]], answers, strict=True):
        assert_as_if_alone(fleet, inputs, answer)


def words_in(texts):
    return [body(words=np.array([words])) for words in texts]


async def test_a_python_model_sees_one_length_and_its_answers_are_cut_however_it_sends_them_beside_a_cache(fleet):
    texts = [["a"], ["later", "b"], ["c", "d", "e"], ["", "f"]]
    for words, answer in zip(texts, await ask(fleet, "words", words_in(texts)), strict=True):
        assert json.loads(answer["parameters"]["seen"]) == [*words, "[PAD]", "[PAD]"][:3]
        assert outputs_of(answer)["same"].tolist() == [words] and outputs_of(answer)["others"].shape == (1, 7)
    await until(lambda: fleet.metric("nv_cache_num_misses_per_model", "words") >= 3)


async def test_an_error_that_a_neighbours_length_caused_is_not_passed_on(fleet):
    texts = [list("AB"), list("CDE"), list("FGHI"), list("JKLMNO")]
    *short, long = await ask(fleet, "words", words_in(texts))
    assert long["error"]["message"] == "too long"
    assert [outputs_of(answer)["same"].tolist() for answer in short] == [[words] for words in texts[:3]]


async def test_an_idle_peer_gets_what_a_busy_instance_holds_and_one_over_the_budget_runs_alone(fleet):
    puppet = fleet.puppet
    async with fleet.producer() as producer:

        async def send(name, width, **orders):
            return await producer.send("puppet", {"id": name, **body_of(width=width, **orders)})

        for name in ("first", "second"):
            await send(name, 4, gate=name)
            await until(lambda name=name: name in puppet.started)
        large = await send("large", 9, gate="large")
        others = [await send(f"other-{width}", width) for width in (1, 4, 2, 3)]
        puppet.open("first")
        await until(lambda: "large" in puppet.started)
        puppet.open("second")
        assert [floats_in(await one) for one in others] == [[2.0] * width for width in (1, 4, 2, 3)]
        puppet.open("large")
        assert floats_in(await large) == [2.0] * 9 and ["large"] in puppet.batches


def test_a_model_whose_file_has_no_variable_axis_does_not_load(fleet):
    (reason,) = [entry["reason"] for entry in fleet.index() if entry["name"] == "fixed"]
    assert "config.pbtxt:1: parameters.inferfleet_pad_inputs: 'x' has no variable dimension" in reason


async def test_a_live_request_passes_the_background_ones_that_an_instance_holds(fleet):
    def queues():
        return fleet.get("/v2/fleet/queues").json["queues"]

    async with fleet.producer() as producer:
        held = await producer.send("single.background", {"id": "held", **body_of(gate="held")})
        await until(lambda: fleet.single.started)
        widths = [1, 7, 2, 8, 3, 9] * 4
        others = [await producer.send("single.background", body_of(width=width)) for width in widths]
        live = await producer.send("single", {"id": "live", **body_of(width=5)})
        await until(lambda: any(q["depth"] + q["in_flight"] for q in queues() if q["model"] == "single"))
        fleet.single.open("held")
        assert [floats_in(await one) for one in (held, live, *others)] == [[2.0] * n for n in (1, 5, *widths)]
    assert "live" in fleet.single.batches[1] + fleet.single.batches[2]
