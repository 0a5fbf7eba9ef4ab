"""Loading the llm backend, and its prompts. gpu/test_llm_engine.py runs the same on a GPU."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferfleet.schemas.errors import Code, InferenceError, LoadError
from inferfleet.schemas.wire.generation import Generation
from support.llm.harness import SMALL_POOL, Bench, bench, folder, intercept, kind, torch, transformers  # noqa: F401
from support.llm.llm_models import END_ID, VOCAB_SIZE, byte_tokenizer

# Fixtures are imported.
# ruff: noqa: F811

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def with_tokenizer(folder, tmp_path, transformers, kind):
    def load(change):
        shutil.copytree(folder / "1", tmp_path / "1")
        (tmp_path / "1/chat_template.jinja").unlink()
        change(tokenizer := transformers.AutoTokenizer.from_pretrained(folder / "1"))
        tokenizer.save_pretrained(tmp_path / "1")
        return Bench(tmp_path, kind, kv_cache_tokens=64).backend

    return load


def refusal(backend, prompt):
    with pytest.raises(InferenceError) as raised:
        backend.encode(Generation(prompt))
    assert raised.value.code is Code.INVALID_ARGUMENT
    return raised.value.message


def test_text_gets_the_tokenizers_special_tokens_and_chat_only_its_templates(with_tokenizer):
    from tokenizers.processors import TemplateProcessing

    def change(tokenizer):
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("bos $A", special_tokens=[("bos", END_ID)])
        tokenizer.backend_tokenizer.enable_truncation(3)

    backend, plain = with_tokenizer(change), byte_tokenizer().encode
    expected = [[END_ID, *plain("Hello 🙂")], plain("user: Hello\nassistant: "), [0, END_ID]]
    with ThreadPoolExecutor(4) as threads:
        prompts = ["Hello 🙂", HELLO, [0, END_ID]] * 30
        assert list(threads.map(backend.encode, map(Generation, prompts))) == expected * 30


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "refused the messages: roles must alternate"),
        ("{# nothing #}", "has no tokens"),
    ],
)
def test_messages_need_a_template_that_takes_them(with_tokenizer, template, words):
    assert words in refusal(with_tokenizer(lambda tokenizer: setattr(tokenizer, "chat_template", template)), HELLO)


def test_foreign_ids_are_refused_and_so_is_a_huge_prompt_from_its_beginning(bench):
    backend = bench().backend
    for token in (-1, VOCAB_SIZE):
        assert f"token id {token}, and those of model 'm' are 0 to 256" in refusal(backend, [1, token])
    # The tokenizer would raise if it came to the last character.
    text = "word " * 10**6 + "\ud800"
    for prompt in (text, [{"role": "user", "content": text}], HELLO * 10**5, [1] * 10**6):
        assert "more than 1024 tokens" in refusal(backend, prompt)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"dtype": "int8"}, "parameters.dtype: must be one of auto"),
        ({"precision": "int4"}, "parameters.precision: must be one of float32, int8"),
        ({"precision": "int8", "dtype": "bfloat16"}, "parameters.precision: cannot be combined with the dtype"),
        ({"max_sequences": "many"}, "parameters.max_sequences: must be a whole number"),
        ({"max_model_len": 1}, "parameters.max_model_len: must be at least 2"),
        ({"kv_cache_tokens": 31}, "parameters.kv_cache_tokens: must be at least two blocks of 16"),
        ({"kv_cache_tokens": 10**15}, "lower kv_cache_tokens"),
    ],
)
def test_bad_parameters_are_named(bench, parameters, words):
    with pytest.raises(LoadError, match=words):
        bench(**parameters)


def test_the_model_is_the_version_folder_or_else_the_one_that_is_named(folder, tmp_path, kind, monkeypatch):
    asked = []

    def download(name, revision, **_):
        asked.append((name, revision))
        return folder / "1"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(LoadError, match=r"has no config\.json, and the parameter 'model' names no model"):
        Bench(tmp_path, kind)
    parameters = {"model": "some/model", "revision": "v2", **SMALL_POOL}
    own = Bench(folder, kind, **parameters).backend
    assert not asked
    assert Bench(tmp_path, kind, **parameters).backend.identity == own.identity and asked == [("some/model", "v2")]


def test_a_named_models_pickles_are_neither_fetched_nor_loaded_unless_allowed(
    folder, tmp_path, kind, monkeypatch, torch
):
    from safetensors.torch import load_file

    snapshot, asked = shutil.copytree(folder / "1", tmp_path / "snapshot"), []
    torch.save(load_file(snapshot / "model.safetensors"), pickle := tmp_path / "pytorch_model.bin")
    (snapshot / "model.safetensors").unlink()

    def download(name, revision, allow_patterns, **_):
        if any(map(pickle.match, allow_patterns)):
            asked.append(shutil.copy(pickle, snapshot))
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    parameters = {"model": "some/model", **SMALL_POOL}
    with pytest.raises(LoadError, match="set the parameter allow_pickle to true"):
        Bench(tmp_path, kind, **parameters)
    assert not asked
    assert Bench(tmp_path, kind, allow_pickle="true", **parameters).generate("Hi", 1).finish and asked
    # Nor once they are in the cache.
    with pytest.raises(LoadError, match="allow_pickle"):
        Bench(tmp_path, kind, **parameters)


def test_a_model_that_cannot_run_fails_to_load(bench, intercept):
    intercept(lambda _, forward: forward() * math.nan)
    with pytest.raises(LoadError, match="first step gave logits that are NaN"):
        bench()
    intercept(lambda *_: 1 / 0)
    with pytest.raises(LoadError, match="first step raised ZeroDivisionError"):
        bench()


def test_without_cuda_a_gpu_slot_falls_back_unless_the_model_insists(torch, folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Bench(folder, "GPU", **SMALL_POOL).generate("Hi", 1).finish
    with pytest.raises(LoadError, match="a PyTorch that can use CUDA"):
        Bench(folder, "GPU", may_use_cpu=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_were_saved_on_windows_give_the_same_answer(bench, folder, tmp_path, kind, encoding):
    shutil.copytree(folder / "1", tmp_path / "1")
    for file in [*tmp_path.glob("1/*.json"), tmp_path / "1/chat_template.jinja"]:
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert Bench(tmp_path, kind, kv_cache_tokens=64).generate(HELLO) == bench().generate(HELLO)


def test_a_file_that_cannot_be_decoded_is_named(folder, tmp_path, kind):
    shutil.copytree(folder / "1", tmp_path / "1")
    (tmp_path / "1/chat_template.jinja").write_bytes("Café".encode("cp1252"))
    with pytest.raises(LoadError, match=r"chat_template\.jinja:1 is not valid UTF-8"):
        Bench(tmp_path, kind, kv_cache_tokens=64)
