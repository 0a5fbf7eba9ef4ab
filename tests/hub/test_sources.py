"""Where --model finds a model, against a hub on loopback, and what it says when it cannot serve one."""

import errno
import json
import shutil
import socket

import numpy as np
import pytest

from inferfleet.runtime.process import StartError
from inferfleet.runtime.storage import hub
from inferfleet.runtime.storage.hub_format import kind_of, safetensors_of
from inferfleet.runtime.storage.named import open_named
from inferfleet.runtime.storage.stores import StoreError
from inferfleet.schemas.errors import LoadError
from support.hub_models import local_hub, save_bert, save_embedder
from support.llm.llm_models import tiny_model
from support.processes import INFERFLEET
from support.waiting import wait_until

FIRST, SECOND, PICKLED = "a" * 40, "b" * 40, "c" * 40
EXPORTING = "exporting the model to ONNX, once"


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    import torch
    from safetensors.torch import load_file

    folder = tmp_path_factory.mktemp("commits")
    first = save_embedder(folder / "first")
    pickled = shutil.copytree(first, folder / "pickled")
    for weights in list(pickled.rglob("model.safetensors")):
        torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
        weights.unlink()
    (first / "onnx").mkdir()
    for unwanted in ("pytorch_model.bin", "modeling.py", "onnx/model.onnx", "onnx/config.json"):
        (first / unwanted).write_text("unwanted")
    return {FIRST: first, SECOND: save_embedder(folder / "second", "max"), PICKLED: pickled}


@pytest.fixture
def own_hub(commits, tmp_path, own_cache):
    with local_hub(tmp_path / "hf", commits) as server:
        server.environment |= own_cache
        yield server


def assert_serves(cluster, folder):
    from sentence_transformers import SentenceTransformer

    found = cluster.request("POST", "/v1/embeddings", {"model": "org/model", "input": "two words"}).json
    np.testing.assert_allclose(
        found["data"][0]["embedding"], SentenceTransformer(str(folder)).encode("two words"), 1e-3
    )


def test_every_worker_serves_the_schedulers_commit_and_then_needs_no_hub(cluster, own_hub, commits):
    def start(role, **variables):
        flags = ["--model", "org/model", *(["--metrics-port", 0] if role == "scheduler" else [])]
        return cluster.role(role, *flags, environment=own_hub.environment | variables)

    cluster.nats(), cluster.redis(), cluster.gateway()
    scheduler = start("scheduler")
    wait_until(lambda: scheduler.events("scheduler is ready"))
    own_hub.main = SECOND
    worker = start("worker")
    wait_until(lambda: cluster.is_ready("org/model"), 120)
    assert_serves(cluster, commits[FIRST])
    parameters = cluster.get("/v2/models/org/model/config").json["parameters"]
    assert parameters["inferfleet_source"]["string_value"] == f"org/model@{FIRST}"
    assert not own_hub.fetched & {"pytorch_model.bin", "modeling.py", "onnx/model.onnx", "onnx/config.json"}
    assert len(worker.events(EXPORTING)) == 1

    (next(cluster.folder.glob("hf/hub/*/snapshots")) / FIRST / "README.md").write_text("It changes no result.")
    scheduler.stop(), worker.stop(), own_hub.shutdown()
    scheduler, worker = start("scheduler", HF_HUB_OFFLINE="1"), start("worker", HF_HUB_OFFLINE="1")
    wait_until(lambda: scheduler.events("scheduler is ready") and worker.events("instance is ready"))
    assert_serves(cluster, commits[FIRST])
    assert not worker.events(EXPORTING)


def test_a_name_is_loaded_and_unloaded_on_request_with_no_other_configuration(cluster, own_hub):
    cluster.up("--model", "org/model", "--model-control-mode", "explicit", environment=own_hub.environment)
    path, override = "/v2/repository/models/org/model", {"parameters": {"config": '{"backend": "hub"}'}}
    assert b"comes from --model" in cluster.request("POST", f"{path}/load", override).content
    assert cluster.request("POST", f"{path}/unload").status == 200
    wait_until(lambda: not cluster.is_ready("org/model"))
    assert cluster.request("POST", f"{path}/load").status == 200 and cluster.is_ready("org/model")


def test_pickles_load_only_when_asked_for(cluster, own_hub, commits):
    refusing = cluster.up("--model", f"org/model@{PICKLED}", environment=own_hub.environment)
    assert "add the setting allow_pickle=true" in cluster.index()[0]["reason"]
    assert not any(file.endswith(".bin") for file in own_hub.fetched)
    refusing.stop()
    cluster.up("--model", f"org/model@{PICKLED},allow_pickle=true", environment=own_hub.environment)
    assert_serves(cluster, commits[FIRST])


@pytest.mark.parametrize(
    ("source", "variables", "cause"),
    [
        ("org/absent", {}, "the hub has no model of that name"),
        ("org/gated", {}, "it is gated"),
        ("org/model@v9", {}, "no revision 'v9'"),
        ("org/model", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
        ("org/model", {"HF_HUB_CACHE": "/dev/null/hub"}, "cannot write to the hub's cache, /dev/null/hub"),
        ("org/model,precison=int8", {}, "no setting 'precison'"),
    ],
)
def test_up_says_why_it_cannot_have_a_name(cluster, own_hub, source, variables, cause):
    ports = ["--http-port", cluster.http_port, "--metrics-port", 0, "--nats-port", cluster.nats_port]
    process = cluster.run([*INFERFLEET, "up", "--model", source, *ports], own_hub.environment | variables)
    assert process.popen.wait(60) == 1 and cause in process.log and "Traceback" not in process.log


def test_a_hub_that_never_answers_is_given_up_on(cluster, own_hub):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_DOWNLOAD_TIMEOUT": "1"}
        ports = ["--http-port", cluster.http_port, "--metrics-port", 0, "--nats-port", cluster.nats_port]
        process = cluster.run([*INFERFLEET, "up", "--model", "org/model", *ports], own_hub.environment | variables)
        assert process.popen.wait(60) == 1 and "cannot reach the hub" in process.log


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"model.safetensors": 0, "pytorch_model.bin": 0}, ["model.safetensors"]),
        ({"model.safetensors.index.json": {"weight_map": {"a": "any-1.safetensors"}}}, ["any-1.safetensors"]),
        ({"model.fp16.safetensors": 0, "pytorch_model.bin": 0}, []),
        ({"model.safetensors.index.json": {"weight_map": {"a": "1.safetensors", "b": "pickle.model"}}}, []),
        ({"model.safetensors": 0, "config.json": {"transformers_weights": "adapter_model.bin"}}, []),
    ],
)
def test_weights_count_as_safetensors_only_if_transformers_would_read_nothing_else(tmp_path, files, wanted):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert safetensors_of(tmp_path) == wanted


def test_a_full_disk_is_named_and_a_hub_that_is_away_is_tried_again(monkeypatch):
    for error, kind, cause in (
        (OSError(errno.ENOSPC, "No space left on device"), LoadError, "hub's cache, .*: No space left"),
        (ConnectionRefusedError(errno.ECONNREFUSED, "refused"), StoreError, "cannot reach the hub"),
    ):

        def fail(*_, error=error, **__):
            raise error

        monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
        with pytest.raises(kind, match=cause):
            hub.describe("org/model", None)


def test_a_folder_generates_text_and_damaged_ones_fail_alone(cluster, commits, own_cache):
    tiny_model(cluster.folder / "chat")
    save_bert(cluster.folder / "headless")
    for name in ("wordless", "remote", "marked", "narrow"):
        shutil.copytree(commits[SECOND], cluster.folder / name)
    (cluster.folder / "wordless/tokenizer.json").unlink()
    config = json.loads((commits[SECOND] / "config.json").read_text())
    (cluster.folder / "remote/config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "own.Model"}}))
    own_code = "from transformers import BertModel\nclass Model(BertModel): open('ran', 'a').write(__name__ + ' ')\n"
    (cluster.folder / "remote/own.py").write_text(own_code)
    shutil.copytree(cluster.folder / "remote", cluster.folder / "trusted")
    (cluster.folder / "marked/config.json").write_text(json.dumps(config), "utf-8-sig")
    sources = ["chat,max_model_len=48", "headless,kind=reranking", "wordless", "remote", "marked", "narrow"]
    sources.append("trusted,trust_remote_code=true")
    settings = json.loads((file := cluster.folder / "narrow/sentence_bert_config.json").read_text())
    file.write_text(json.dumps(settings | {"processing_kwargs": {"text": {"max_length": 8}}}))
    cluster.up(*(f"--model={source}" for source in sources), environment=own_cache | {"HF_HOME": "hf"})
    reasons = {entry["name"]: entry.get("reason", "") for entry in cluster.index()}
    assert "missing or of another shape, such as classifier" in reasons["headless"]
    assert "no vocabulary" in reasons["wordless"] and "trust_remote_code=true" in reasons["remote"]
    assert cluster.request("POST", "/v1/embeddings", {"model": "marked", "input": "a"}).status == 200
    assert (
        b"limit is 8 tokens"
        in cluster.request("POST", "/v1/embeddings", {"model": "narrow", "input": "a " * 7}).content
    )
    assert cluster.is_ready("trusted") and all(
        "trusted" in name for name in (cluster.folder / "ran").read_text().split()
    )
    assert cluster.get("/v1/models/chat").json["max_model_len"] == 48
    body = {"model": "chat", "prompt": [3, 4], "max_tokens": 3, "ignore_eos": True}
    assert cluster.request("POST", "/v1/completions", body).json["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"config": {"architectures": ["XForSequenceClassification"], "id2label": {"0": "a"}}}, "reranking"),
        ({"config": {"architectures": ["XForSequenceClassification"]}}, "text-classification"),
        ({"config": {"architectures": ["Qwen3ForCausalLM"]}, "modules": []}, "embedding"),
        ({"modules": [], "config_sentence_transformers": {"model_type": "CrossEncoder"}}, "reranking"),
        ({"modules": [], "config_sentence_transformers": {"model_type": "SparseEncoder"}}, "it is a SparseEncoder"),
        ({"config": {"architectures": ["T5ForConditionalGeneration"]}}, "not supported: it is T5For"),
        ({"config": {"architectures": ["BertModel"], "vocab_size": 9}}, "kind=embedding takes their mean"),
        ({"config": {"pretrained_cfg": {}}}, "it is a model of timm"),
        ({"adapter_config": {}}, "it is an adapter"),
        ({"config": []}, "must hold a JSON object"),
        ({}, "no config.json"),
    ],
)
def test_the_kind_is_read_from_the_files(tmp_path, files, wanted):
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    if " " not in wanted:
        assert kind_of(tmp_path) == wanted
    else:
        with pytest.raises(LoadError, match=wanted):
            kind_of(tmp_path)


def test_mistaken_values_of_the_flag():
    mistakes = {
        ("./absent",): "a folder that exists",
        ("a/b/c",): "a folder that exists",
        ("org/model,kind=poetry",): "kind must be one of embedding",
        ("org/model,allow_pickle=yes",): "must be one of true, false",
        ("org/model", "org/model@v2"): "would both be the model 'org/model'",
        ("org/model", "org/model,precision=int8"): "would both be the model",
    }
    for sources, cause in mistakes.items():
        with pytest.raises(StartError, match=cause):
            open_named(list(sources))
    assert [model.name for model in open_named(["gpt2", "org/model@refs/pr/1", "gpt2"])] == ["gpt2", "org/model"]
