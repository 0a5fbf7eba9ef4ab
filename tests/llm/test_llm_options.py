"""The sampling options that vLLM adds to OpenAI's, and scoring a prompt, in the llm backend."""

import asyncio

import pytest

from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.wire.generation import Generation, Task
from support.llm.harness import (  # noqa: F401
    SMALL_POOL,
    bench,
    dictate,
    folder,
    greedy,
    intercept,
    kind,
    reference,
    torch,
    transformers,
)
from support.llm.llm_models import END, END_ID, byte_tokenizer

# Fixtures are imported.
# ruff: noqa: F811

PROMPT = list(range(40, 60))


def ids(text):
    return byte_tokenizer().encode(text)


@pytest.fixture
def check_scores(reference, torch):
    def check(answer, prompt):
        with torch.no_grad():
            right = reference(torch.tensor([prompt])).logits[0].log_softmax(-1)
        first, *rest = answer.prompt_logprobs
        assert [entry["id"] for entry in answer.prompt_logprobs] == prompt
        assert (first["logprob"], first["top_logprobs"]) == (None, [])
        for row, entry in zip(right, rest, strict=False):
            assert entry["logprob"] == pytest.approx(row[entry["id"]].item(), abs=1e-4)
            assert entry["rank"] == (row > row[entry["id"]]).sum() + 1
            assert [other["id"] for other in entry["top_logprobs"]] == row.topk(2).indices.tolist()

    return check


@pytest.mark.parametrize("step", [3, 512])
def test_a_prompt_is_scored_as_transformers_does_even_if_it_is_cached(bench, check_scores, greedy, step):
    engine = bench(max_batch_tokens=step, block_size=4)
    for prompt in (PROMPT, PROMPT[:1], list(range(200)) * 2):
        engine.generate(prompt, 1)
        plain, scored = engine.start(prompt, 4), engine.start(prompt, 4, prompt_logprobs=2)
        only = engine.start(prompt, 0, prompt_logprobs=2)
        plain, scored, only = map(engine.answer, (plain, scored, only))
        check_scores(scored, prompt), check_scores(only, prompt)
        assert plain.token_ids == scored.token_ids == greedy(prompt, 4) and not plain.prompt_logprobs
        assert (only.token_ids, only.finish, only.usage[:2]) == ([], "length", (len(prompt), 0))


def test_scoring_goes_on_after_preemption_and_after_a_step_that_ran_out_of_memory(
    bench, check_scores, intercept, torch
):
    engine = bench(block_size=4, kv_cache_tokens=36, max_batch_tokens=2)
    engine.start([1], 30, ignore_eos=True)
    scored = engine.start(PROMPT, 2, prompt_logprobs=2)
    check_scores(engine.answer(scored), PROMPT)
    assert engine.backend.load().preemptions

    def around(spans, forward):
        if spans[0].stop - spans[0].start > 6:
            raise torch.OutOfMemoryError("out of memory")
        return forward()

    engine = bench()
    intercept(around)
    check_scores(engine.generate(PROMPT, 0, prompt_logprobs=2), PROMPT)


def test_logit_bias_forces_and_bans_and_leaves_the_logprobs_alone(bench, greedy):
    engine, (best,) = bench(), greedy(PROMPT, 1)
    forced = engine.generate(PROMPT, 3, logit_bias={"7": 100}, logprobs=1)
    assert forced.token_ids == [7] * 3 and forced.logprobs[0]["logprob"] < -1
    assert engine.generate(PROMPT, 1, logit_bias={str(best): -100}).token_ids != [best]
    assert set(engine.generate(PROMPT, 20, temperature=5, seed=0, allowed_token_ids=(3, 4)).token_ids) == {3, 4}


@pytest.mark.parametrize(
    "option", [{"logit_bias": {"257": 1}}, {"allowed_token_ids": (257,)}, {"stop_token_ids": (257,)}]
)
def test_a_token_that_the_model_lacks_is_refused(bench, option):
    with pytest.raises(InferenceError, match=f"'{next(iter(option))}' has the token id 257"):
        bench().prepare(PROMPT, **option)


@pytest.mark.parametrize(
    ("options", "text", "count"),
    [
        ({}, "ab cd", 6),
        ({"stop_token_ids": "c"}, "ab ", 4),
        ({"stop_token_ids": "c", "include_stop_str_in_output": True}, "ab c", 4),
        ({"stop": ("b c",), "include_stop_str_in_output": True}, "ab c", 4),
        ({"stop": ("b", "d"), "min_tokens": 2}, "ab c", 5),
        ({"ignore_eos": True}, "ab cdef", 8),
        ({"ignore_eos": True, "skip_special_tokens": False}, f"ab cd{END}ef", 8),
    ],
)
def test_where_an_answer_ends(bench, dictate, options, text, count):
    engine = bench()
    dictate(f"ab cd{END}ef")
    answer = engine.generate("x", **options | {"stop_token_ids": tuple(ids(options.get("stop_token_ids", "")))})
    assert (answer.text, len(answer.token_ids)) == (text, count)


def test_min_tokens_and_bad_words_overrule_the_model(bench, dictate):
    engine = bench()
    dictate(f"ab cd{END}{END}{END}")
    assert engine.generate("x", min_tokens=7).token_ids.index(END_ID) == 7
    for word in ("ab", "cd"):
        text = engine.generate("x", bad_words=(word,)).text
        assert word not in text and word[0] in text


def test_a_prompt_is_truncated_from_its_start(bench):
    engine = bench(max_model_len=32)
    assert engine.prepare("x" * 10**6 + "abc", truncate_prompt_tokens=4).tokens == ids("xabc")
    assert engine.prepare(list(range(100)), 8, truncate_prompt_tokens=-1).tokens == list(range(76, 100))


def test_text_and_tokens_convert_both_ways_beyond_the_context(bench):
    convert, text = bench(**SMALL_POOL).backend.convert, f"é {END}" * 50
    tokens = asyncio.run(convert(Generation(text, task=Task.TOKENIZE))).token_ids
    assert tokens == ids(text) and asyncio.run(convert(Generation(tokens, task=Task.DETOKENIZE))).text == text
    with pytest.raises(InferenceError, match="the token id 257"):
        asyncio.run(convert(Generation([257], task=Task.DETOKENIZE)))
