"""Embedders and rerankers served by --model, through their usual clients, against sentence-transformers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import numpy as np
import openai
import pytest
import tritonclient.grpc

from support.batch import scored
from support.hub_models import MINILM, require_on_hub, save_embedder

cohere = pytest.importorskip("cohere")
library = pytest.importorskip("sentence_transformers")

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCES = (Path(__file__).parents[2] / "examples/sentences.txt").read_text().splitlines()
SHORT = ["Hi", " Café 語 🙂\n", "[SEP] is text", "http://127.0.0.1:1/a.png", *SENTENCES[:20]]
LONG = " ".join(SENTENCES * 2)
PROMPTS = {"prompts": {"query": "question: ", "document": "the passage is "}, "default_prompt_name": "document"}


@pytest.fixture(scope="module")
def fleet(shared_cluster, own_cache):
    require_on_hub(RERANKER)
    folder = shared_cluster.folder
    save_embedder(folder / "dense", "cls", **PROMPTS)
    # An export would pool the prompt's tokens too.
    save_embedder(folder / "unexportable", include_prompt=False, **PROMPTS)
    (folder / "small").symlink_to(folder / "dense")
    sources = [MINILM, RERANKER, folder / "dense", folder / "unexportable", f"{folder / 'small'},precision=int8"]
    flags = [f"--model={source}" for source in sources]
    shared_cluster.process = shared_cluster.up(*flags, "--grpc-port", shared_cluster.grpc_port, environment=own_cache)
    assert "serving 5 of 5" in shared_cluster.process.log
    return shared_cluster


@pytest.fixture(scope="module")
def embed(fleet):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{fleet.http_port}/v1", api_key="none", max_retries=0) as client:

        def embed(model, texts, **extra):
            response = client.embeddings.create(model=model, input=texts, extra_body=extra)
            embed.tokens = response.usage.prompt_tokens
            return np.array([entry.embedding for entry in response.data])

        yield embed


@pytest.fixture(scope="module")
def minilm():
    return library.SentenceTransformer(MINILM)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-4, rtol=0)


def test_a_name_gives_the_vectors_of_sentence_transformers_and_counts_its_tokens(embed, minilm):
    texts = [*SHORT, " ".join(SENTENCES[:18])]
    assert_close(embed(MINILM, texts), minilm.encode(texts))
    assert embed.tokens == minilm.preprocess(texts)["attention_mask"].sum()


@pytest.mark.parametrize("model", ["dense", "unexportable"])
@pytest.mark.parametrize("prompt", [None, "query"])
def test_pooling_dense_layers_prompts_and_the_limit_are_as_the_files_say(fleet, embed, model, prompt):
    original, texts = library.SentenceTransformer(str(fleet.folder / model)), [*SHORT, LONG]
    assert_close(embed(model, texts, prompt_name=prompt, truncate=True), original.encode(texts, prompt_name=prompt))
    # Two tokens are special, and the prompts have two and three.
    fitting = 24 - 2 - (2 if prompt else 3)
    assert embed(model, "a " * fitting, prompt_name=prompt).shape == (1, 8) and embed.tokens == 24
    with pytest.raises(openai.BadRequestError, match=r"has 25 tokens, and the model.*s limit is 24 tokens"):
        embed(model, "a " * (fitting + 1), prompt_name=prompt)
    with pytest.raises(openai.BadRequestError, match=r"must be one of .*document.*query"):
        embed(model, "a", prompt_name="other")


def test_a_prompt_that_would_do_nothing_is_refused(embed):
    with pytest.raises(openai.BadRequestError, match="files have no prompts"):
        embed(MINILM, "a", prompt_name="query")


def test_only_a_model_whose_export_differs_runs_on_pytorch(fleet):
    (event,) = fleet.process.events("running on PyTorch, which is slower, since the ONNX export failed")
    assert event["model"] == "unexportable" and "differ from the original's" in event["reason"]


def test_a_long_text_is_refused_unless_it_may_be_cut(embed, minilm):
    for text, size in ((LONG, r"\d+ tokens"), (LONG * 400, "more than 100000 characters")):
        with pytest.raises(openai.BadRequestError, match=f"has {size}, .* limit is 256 tokens") as refusal:
            embed(MINILM, ["short", text])
        assert refusal.value.code == "context_length_exceeded"
        assert_close(embed(MINILM, text, truncate=True), minilm.encode([LONG]))
        assert embed.tokens == 256


def test_callers_who_share_batches_get_their_own_vectors_and_errors(fleet, minilm):
    def call(number):
        body = {"model": MINILM, "input": texts[number], "truncate": number % 2 == 0}
        return fleet.request("POST", "/v1/embeddings", body)

    texts = [LONG if number % 5 == 0 else text for number, text in enumerate(SENTENCES)]
    with ThreadPoolExecutor(len(texts)) as threads:
        responses = list(threads.map(call, range(len(texts))))
    for number, (response, wanted) in enumerate(zip(responses, minilm.encode(texts), strict=True)):
        assert response.status == (400 if number % 10 == 5 else 200)
        if response.status == 200:
            assert_close(response.json["data"][0]["embedding"], wanted)
    assert max(int(response.headers.get("inferfleet-batch-size", 0)) for response in responses) > 1


def test_int8_is_near_and_does_not_depend_on_its_neighbours(embed):
    exact, together = embed("dense", SHORT), embed("small", SHORT)
    assert 1e-4 < np.abs(together - exact).mean() < 0.1
    np.testing.assert_array_equal(together, np.concatenate([embed("small", text) for text in SHORT]))


async def test_kserve_and_nats_callers_reach_a_name_with_a_slash(fleet, minilm):
    wanted = minilm.encode(["Hi"])
    body = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": ["Hi"]}]}
    for name in (MINILM, quote(MINILM, safe=""), f"{MINILM}/versions/1"):
        assert fleet.get(f"/v2/models/{name}").json["name"] == fleet.get(f"/v2/models/{name}/config").json["name"]
        assert fleet.get(f"/v2/models/{name}/ready").status == fleet.get(f"/v2/models/{name}/stats").status == 200
        assert_close([fleet.request("POST", f"/v2/models/{name}/infer", body).json["outputs"][0]["data"]], wanted)
    assert fleet.request("POST", "/v2/models/dense/inferr", body).status == 404
    assert fleet.get(f"/v1/models/{MINILM}").json["id"] == MINILM
    text = tritonclient.grpc.InferInput("text", [1, 1], "BYTES").set_data_from_numpy(np.array([[b"Hi"]], object))
    with fleet.grpc_client() as client:
        assert_close(client.infer(MINILM, [text]).as_numpy("embedding"), wanted)
    async with fleet.producer() as producer:
        answer = await producer.ask(MINILM.replace("/", "~2F"), body, encode=lambda body: json.dumps(body).encode())
    assert_close([answer["outputs"][0]["data"]], wanted)


@pytest.fixture(scope="module")
def scores():
    model = library.CrossEncoder(RERANKER)
    return lambda query, documents: 1 / (1 + np.exp(-model.predict([(query, one) for one in documents])))


@pytest.mark.parametrize("client_class", ["Client", "ClientV2"])
def test_cohere_gets_the_order_of_the_cross_encoder(fleet, scores, client_class):
    client = getattr(cohere, client_class)("none", base_url=f"http://127.0.0.1:{fleet.http_port}")
    wanted = scores(query := "Why was my train late?", SENTENCES)
    for top_n in ({}, {"top_n": 3}, {"top_n": 1000}):
        results = client.rerank(model=RERANKER, query=query, documents=SENTENCES, **top_n).results
        assert [result.index for result in results] == np.argsort(-wanted)[: top_n.get("top_n")].tolist()
        np.testing.assert_allclose([r.relevance_score for r in results], np.sort(wanted)[::-1][: len(results)], 1e-3)
    with pytest.raises(cohere.BadRequestError) as refusal:
        client.rerank(model=RERANKER, query=query, documents=["short", LONG])
    assert "the model's limit is 512 tokens" in refusal.value.body["message"]


@pytest.mark.parametrize("copies", [(1, 2), (2, 1), (1, 1), (60, 80)])
def test_two_long_texts_are_cut_as_the_cross_encoder_cuts_them(fleet, scores, copies):
    query, document = LONG * copies[0], LONG * copies[1]
    body = {"model": RERANKER, "query": query, "documents": [document]}
    assert fleet.request("POST", "/v2/rerank", body).status == 400
    (found,) = fleet.request("POST", "/v2/rerank", body | {"truncate": True}).json["results"]
    wanted = scores(LONG * min(copies[0], 2), [LONG * min(copies[1], 3)])[0]
    assert found["relevance_score"] == pytest.approx(wanted, abs=1e-5)
    (pid,) = (event["pid"] for event in fleet.process.events("instance is ready") if event["model"] == RERANKER)
    peak_kib = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
    assert peak_kib < 1_600_000


def test_a_reranker_cuts_only_when_asked_and_gives_documents_back(fleet, scores):
    def rerank(**fields):
        return fleet.request("POST", "/v2/rerank", {"model": RERANKER, "query": "cat", "documents": [LONG]} | fields)

    for fields, seen in (({"truncate": True}, LONG), ({"max_tokens_per_doc": 4}, "The cat fell asleep")):
        assert rerank(**fields).json["results"][0]["relevance_score"] == pytest.approx(scores("cat", [seen])[0], 1e-3)
    documents = ["rain", {"text": "a cat", "id": 7}]
    results = rerank(documents=documents, return_documents=True).json["results"]
    assert [result["document"] for result in results] == [documents[1], {"text": "rain"}]
    mistakes = [{"documents": []}, {"documents": [1]}, {"query": ""}, {"top_n": 0}, {"rank_fields": ["a"]}]
    for mistake in [*mistakes, {"truncate": "yes"}, {"model": MINILM}]:
        assert (response := rerank(**mistake)).status == 400 and f"'{next(iter(mistake))}'" in response.json["message"]
    assert rerank(model="absent").status == 404


def test_batch_gives_the_vectors_of_the_route(fleet, embed, tmp_path):
    texts = [*SENTENCES, LONG]
    flags = ["--column=text=review", "--value=truncate=true"]
    results = scored(fleet, tmp_path, MINILM, [{"review": text} for text in texts], *flags)
    assert_close([result["embedding"] for result in results], embed(MINILM, texts, truncate=True))
