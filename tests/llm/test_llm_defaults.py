"""What a request leaves out comes from the checkpoint's generation_config.json."""

import json
import shutil

import pytest

from inferfleet.schemas.errors import LoadError
from inferfleet.schemas.wire.generation import Finish
from inferfleet.workers.backends.llm.decoding import Decoding, read_defaults
from support.llm.harness import Bench, dictate, folder, intercept, torch, transformers  # noqa: F401
from support.llm.llm_models import END_ID, byte_tokenizer

# Fixtures are imported.
# ruff: noqa: F811

PROMPT = [1, 2, 3]
LEFT_OUT = {"temperature": None}


@pytest.fixture
def with_settings(folder, tmp_path):
    def load(settings, file="generation_config.json", **parameters):
        shutil.copytree(folder / "1", tmp_path / "1", dirs_exist_ok=True)
        (tmp_path / "1/generation_config.json").unlink()
        path = tmp_path / "1" / file
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
        return Bench(tmp_path, "CPU", kv_cache_tokens=256, **parameters)

    return load


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"do_sample": True, "top_k": 1, "temperature": 5.0}, "generation_config.json"),
        ({"do_sample": True, "top_p": 0.001}, "generation_config.json"),
        ({"do_sample": True, "min_p": 1.0}, "generation_config.json"),
        ({"do_sample": False, "repetition_penalty": 0.5}, "generation_config.json"),
        ({"do_sample": False, "repetition_penalty": 0.5}, "config.json"),
    ],
)
def test_the_answer_is_that_of_transformers(with_settings, tmp_path, torch, transformers, settings, file):
    answer = with_settings(settings | {"eos_token_id": END_ID}, file).generate(PROMPT, 16, **LEFT_OUT)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "1")
    assert answer.token_ids == model.generate(torch.tensor([PROMPT]), max_new_tokens=16)[0, 3:].tolist()


def test_a_request_overrides_the_file_even_with_values_that_ask_for_nothing(with_settings):
    settings = {"do_sample": False, "top_k": 1, "top_p": 0.1, "min_p": 1, "repetition_penalty": 0.1}
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    plain = with_settings({}).generate(PROMPT, seed=1, **LEFT_OUT)
    engine = with_settings(settings)
    assert engine.generate(PROMPT, seed=1, **neutral) == plain != engine.generate(PROMPT, seed=1, **LEFT_OUT)
    ignoring = with_settings(settings | {"num_beams": 4}, use_generation_config="false")
    assert ignoring.generate(PROMPT, seed=1, **LEFT_OUT) == plain


def test_the_files_stop_strings_and_every_eos_id_end_an_answer(with_settings, dictate):
    engine = with_settings({"stop_strings": ["cd"], "eos_token_id": byte_tokenizer().encode("xf")})
    dictate("abcdefgh")
    answers = [engine.generate("Hi", stop=stop) for stop in (None, ())]
    assert [(answer.text, answer.finish) for answer in answers] == [("ab", Finish.STOP), ("abcde", Finish.STOP)]


def test_settings_that_change_nothing_pass():
    settings = {"num_beams": 1, "bad_words_ids": None, "suppress_tokens": [], "min_length": 0, "typical_p": 1.0}
    assert read_defaults(settings | {"max_length": 20, "cache_implementation": "hybrid"}, "file") == Decoding()


@pytest.mark.parametrize(
    "settings",
    [
        *({"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"suppress_tokens": [0]}, {"forced_eos_token_id": 0}),
        *({"temperature": "warm"}, {"max_new_tokens": 0}, {"stop_strings": [1]}, {"do_sample": "false"}),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(settings):
    with pytest.raises(LoadError, match=f"^file: .*'{next(iter(settings))}'.*use_generation_config"):
        read_defaults(settings, "file")
