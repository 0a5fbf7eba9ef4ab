"""The ensemble that the demo serves, against MiniLM in transformers with sentence-transformers' pooling and limit."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc

from inferfleet.client import Client, InferenceError
from support.ports import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = (EXAMPLES / "sentences.txt").read_text().splitlines()
# The third is longer than tokenizer.json's own limit, and the last is longer than the model's.
TEXTS = ["Hi", " Café 語 🙂\n", " ".join(SENTENCES[:18]), " ".join(SENTENCES)]


@pytest.fixture(scope="module")
def demo():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "demo.py")))


@pytest.fixture(scope="module")
def right():
    """For each text, its vector and how many of its tokens count."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from huggingface_hub import hf_hub_download

    try:
        limit = json.loads(Path(hf_hub_download(ORIGINAL, "sentence_bert_config.json")).read_bytes())["max_seq_length"]
    except Exception as error:
        pytest.skip(f"cannot fetch {ORIGINAL}: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(ORIGINAL)
    model = transformers.AutoModel.from_pretrained(ORIGINAL).requires_grad_(False)
    inputs = [tokenizer(text, truncation=True, max_length=limit, return_tensors="pt") for text in TEXTS]
    means = torch.cat([model(**one).last_hidden_state.mean(1) for one in inputs])
    counts = [one["input_ids"].shape[1] for one in inputs]
    assert 128 < counts[2] < counts[3] == limit < len(tokenizer.encode(TEXTS[3]))
    return SimpleNamespace(vectors=torch.nn.functional.normalize(means).numpy(), counts=counts)


@pytest.fixture(scope="module")
def fleet(demo, right):
    http_port, grpc_port, nats_port = (free_port() for _ in range(3))
    with (
        demo.fleet(demo.fetch_files(), http_port, grpc_port, nats_port),
        tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}", channel_args=demo.NO_PROXY) as grpc_client,
        Client(f"nats://127.0.0.1:{nats_port}") as nats_client,
    ):
        yield SimpleNamespace(http=http_port, grpc=grpc_client, nats=nats_client)


@pytest.mark.parametrize("protocol", ["http", "grpc", "nats"])
def test_texts_of_any_length_that_come_at_once_each_get_their_own_vector(demo, fleet, right, protocol):
    call, to = getattr(demo, f"over_{protocol}"), getattr(fleet, protocol)
    with ThreadPoolExecutor(8) as pool:
        vectors = list(pool.map(lambda text: call(to, text), TEXTS * 2))
    np.testing.assert_allclose(vectors, [*right.vectors] * 2, atol=1e-5)


def test_texts_in_one_request_do_not_affect_each_other_and_their_tokens_are_counted(demo, fleet, right):
    answer = demo.ask(fleet.http, "/v1/embeddings", {"model": "embed", "input": TEXTS})
    np.testing.assert_allclose([entry["embedding"] for entry in answer["data"]], right.vectors, atol=1e-5)
    assert answer["usage"] == dict.fromkeys(("prompt_tokens", "total_tokens"), sum(right.counts))


def test_a_short_text_is_padded_little_and_bytes_that_are_no_text_are_refused(fleet):
    assert fleet.nats.infer("tokenizer", {"text": [[TEXTS[0]]]})["input_ids"].shape == (1, 16)
    with pytest.raises(InferenceError, match=r"INVALID_ARGUMENT: .*'text' is not UTF-8"):
        fleet.nats.infer("embed", {"text": [[b"caf\xe9"]]})
