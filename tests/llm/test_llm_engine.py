"""The llm backend's engine. gpu/test_llm_engine.py runs the same on a GPU."""

import asyncio
import collections
import copy
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferfleet.schemas.errors import Code
from inferfleet.schemas.wire.generation import Finish, Generation, Usage
from inferfleet.schemas.wire.sampling import Sampling
from inferfleet.workers.generation.generator import Load
from support.llm.harness import (  # noqa: F401
    SMALL_POOL,
    Bench,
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
from support.llm.llm_models import END_ID, byte_tokenizer

# Fixtures are imported.
# ruff: noqa: F811

PROMPTS = [[1, 2, 3], [4, 5, 6, 7, 8, 9], [10, 11, 12, 13, 14], [15, 16]]


def test_a_batch_of_greedy_runs_equals_transformers(bench, greedy):
    engine = bench(max_batch_tokens=5)
    runs = [engine.start(prompt, 20, repetition_penalty=penalty) for prompt in PROMPTS[:2] for penalty in (1.0, 1.5)]
    for run in runs:
        expected = greedy(run.tokens, 20, repetition_penalty=run.generation.sampling.repetition_penalty)
        answer = engine.answer(run)
        assert answer.token_ids == expected
        assert byte_tokenizer().decode(expected, skip_special_tokens=True) in (answer.text, answer.text + "\ufffd")
    assert engine.backend.load().generated_tokens == sum(len(engine.emitted[run]) for run in runs)


def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_preempted(bench):
    options = {"temperature": 1.5, "top_p": 0.95, "frequency_penalty": 0.5, "ignore_eos": True}
    roomy, tight = bench(), bench(**SMALL_POOL)
    alone = [roomy.generate(prompt, 20, seed=1, **options).token_ids for prompt in PROMPTS]
    tight.start([20], 20, **options)
    answers = [tight.answer(run) for run in [tight.start(prompt, 20, seed=1, **options) for prompt in PROMPTS]]
    assert [answer.token_ids for answer in answers] == alone and tight.backend.load().preemptions
    # Finding its own blocks again after preemption is no hit.
    assert [answer.usage for answer in answers] == [Usage(len(prompt), 20, 0) for prompt in PROMPTS]
    others = {tuple(roomy.generate(PROMPTS[0], 20, seed=seed, **options).token_ids) for seed in (1, 2, None, None)}
    assert len(others) == 4


def test_logprobs_are_the_models_own_and_only_for_who_asks(torch, bench, reference):
    engine, prompt = bench(), PROMPTS[0]
    runs = [engine.start(prompt, 4, logprobs=n, temperature=2, repetition_penalty=2, seed=0) for n in (3, None, 0)]
    three, none, zero = map(engine.answer, runs)
    expected = reference(torch.tensor([prompt + three.token_ids[:-1]])).logits[0, -4:].detach().log_softmax(-1)
    for entry, token, row in zip(three.logprobs, three.token_ids, expected, strict=True):
        assert entry["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
        assert entry["token"] == byte_tokenizer().decode([token])
    assert none.logprobs == [] and [entry["top_logprobs"] for entry in zero.logprobs] == [[]] * 4


@pytest.mark.parametrize(
    ("options", "text", "tokens", "finish"),
    [
        ({}, "a🙂bc", 8, Finish.STOP),
        ({"max_tokens": 8}, "a🙂bc", 8, Finish.STOP),
        ({"ignore_eos": True}, "a🙂bcde", 10, Finish.LENGTH),
        ({"max_tokens": 4}, "a", 4, Finish.LENGTH),
        ({"stop": ("🙂b", "c")}, "a", 6, Finish.STOP),
        ({"stop": ("<|end|>",), "ignore_eos": True}, "a🙂bc", 8, Finish.STOP),
        ({"stop": ("c<|end|>d",), "ignore_eos": True}, "a🙂b", 9, Finish.STOP),
        ({"stop": ("c<|end|>",)}, "a🙂b", 8, Finish.STOP),
        ({"stop": ("c<|end|>x", "end"), "ignore_eos": True}, "a🙂bcde", 10, Finish.LENGTH),
        ({"stop": ("bcx",)}, "a🙂bc", 8, Finish.STOP),
        ({"stop": ("bc",), "max_tokens": 6}, "a🙂b", 6, Finish.LENGTH),
    ],
)
def test_how_an_answer_ends(bench, dictate, options, text, tokens, finish):
    engine = bench()
    dictate("a🙂bc<|end|>defg")
    answer = engine.generate("Hi", **{"max_tokens": 10} | options)
    assert (answer.text, answer.finish, answer.usage) == (text, finish, Usage(2, tokens, 0))


def test_the_guard_is_off_unless_asked_for(bench, dictate, monkeypatch):
    monkeypatch.setattr("inferfleet.workers.backends.llm.guard.LONGEST_BLANK", 32)
    plain, guarded = bench(), bench(guard="true")
    dictate(" " * 40)
    assert plain.generate("Hi", 40).finish is Finish.LENGTH
    answer = guarded.generate("Hi", 40)
    assert (answer.finish, answer.text) == (Finish.DEGENERATE, " " * 32)


@pytest.mark.parametrize(("prefix_cache", "cached"), [(True, 8), (False, 0)])
def test_usage_says_what_was_cached_under_the_same_salt(bench, prefix_cache, cached):
    engine, prompt = bench(prefix_cache=prefix_cache, block_size=4), list(range(10))
    assert [engine.generate(prompt, cache_salt=salt).usage.cached_tokens for salt in "aab"] == [0, cached, 0]
    scopes = [Generation(prompt, Sampling(cache_salt=salt)).cache_scope for salt in "ac"]
    assert [engine.backend.cached_length(prompt, scope) for scope in scopes] == [cached, 0]


def test_a_tenant_finds_only_its_own_prompts_cached(bench):
    engine, prompt = bench(block_size=4), list(range(10))
    callers = [{"tenant": "a"}, {"tenant": "b"}, {}, {"cache_salt": "a"}, {"tenant": "a", "cache_salt": "a"}]
    cached = [engine.generate(prompt, **caller).usage.cached_tokens for caller in callers * 2]
    assert cached == [0] * 5 + [8] * 5


@pytest.mark.parametrize(
    ("parameters", "length"),
    [({"kv_cache_tokens": 0, "max_model_len": 9999}, 2048), ({"max_model_len": 20}, 20), (SMALL_POOL, 32)],
)
def test_the_length_is_the_least_of_the_context_the_parameter_and_the_pool(bench, parameters, length):
    engine = bench(**parameters)
    answer = engine.generate([1] * (length - 2), 100, ignore_eos=True)
    assert (engine.backend.max_length, answer.finish, len(answer.token_ids)) == (length, Finish.LENGTH, 2)


@pytest.mark.parametrize("is_alone", [True, False])
@pytest.mark.parametrize("state", ["not taken in", "waiting", "in prefill", "decoding", "preempted", "within a step"])
def test_an_abort_frees_every_block_within_one_step(bench, greedy, intercept, state, is_alone):
    engine = bench(**SMALL_POOL, max_batch_tokens=4, max_sequences=1 if state == "waiting" else 2)
    backend = engine.backend
    neighbour, victim = (engine.start(prompt, 20, ignore_eos=True) for prompt in (PROMPTS[0], list(range(30, 40))))
    is_reached = {
        "not taken in": lambda: True,
        "waiting": lambda: engine.emitted[neighbour],
        "in prefill": lambda: backend.load().prompt_tokens > 3,
        "preempted": lambda: backend.load().preemptions,
    }.get(state, lambda: engine.emitted[victim])
    while not is_reached():
        engine.step()
    assert backend.load().waiting == {"not taken in": 2, "waiting": 1, "preempted": 1}.get(state, 0)

    def abort():
        for run in (victim, victim, neighbour) if is_alone else (victim,):
            backend.abort(run)

    if state == "within a step":
        intercept(lambda _, forward: (abort(), forward())[1])
        engine.step()
    else:
        abort()
    heard = len(engine.emitted[victim])
    engine.step()
    assert backend.runs() == ([] if is_alone else [neighbour])
    if is_alone:
        assert backend.load()[:3] == (0, 0, 0) and not engine.queued
    else:
        assert backend.load()[:2] == (1, 0)
        assert engine.answer(neighbour).token_ids == greedy(PROMPTS[0], 20, eos_token_id=None)
    assert len(engine.emitted[victim]) == heard
    assert engine.generate([40] * 31).usage == Usage(31, 1, 0)


def test_runs_count_before_the_engine_has_taken_them_in(bench):
    engine, changes = bench(**SMALL_POOL, max_sequences=3), []
    backend, large = engine.backend, engine.prepare([1] * 30)
    backend.on_change = lambda: changes.append(backend.load())
    assert backend.has_room(large) and not engine.queued
    runs = [engine.start(PROMPTS[0], 2)]
    assert backend.has_room(None) and not backend.has_room(large)
    runs += [engine.start([2], 2), engine.start([3], 2)]
    assert not backend.has_room(None) and backend.runs() == runs and backend.load() == Load(0, 3, 0)
    engine.answer(runs[0])
    assert changes == [Load(3, 0, 3 / 8, 5, 3), Load(0, 0, 0, 5, 6)]
    backend.abort(runs[0])
    assert backend.has_room(large) and not engine.queued


def test_starts_and_aborts_race_with_a_real_model_thread(bench):
    engine, steps = bench(**SMALL_POOL), collections.deque()
    with ThreadPoolExecutor(1) as thread:
        asyncio.run(engine.backend.begin(lambda step: steps.append(thread.submit(step))))
        kept = []
        for number in range(60):
            aborted = engine.start([number, 1, 2], 20, ignore_eos=True)
            kept.append(engine.start([number], 2, ignore_eos=True))
            if number % 2 and steps:
                steps.popleft().result()
            engine.backend.abort(aborted)
        while steps:
            steps.popleft().result()
    assert [engine.answer(run).usage.completion_tokens for run in kept] == [2] * 60


@pytest.mark.parametrize(("fault", "words"), [("raises", "message: IndexError: no such row"), ("NaN", "NaN")])
def test_one_runs_fault_stays_its_own(bench, greedy, intercept, monkeypatch, fault, words):
    engine, checks = bench(block_size=2), []
    monkeypatch.setattr("inferfleet.workers.backends.llm.engine.exit_if_gpu_is_lost", lambda: checks.append(True))

    def around(spans, forward):
        logits = forward()
        for row, span in enumerate(spans):
            if span.sequence.tokens == PROMPTS[2]:
                logits[row] = math.nan
                if fault == "raises":
                    raise IndexError("no such row")
        return logits

    intercept(around)
    answers = [engine.answer(run) for run in [engine.start(prompt) for prompt in PROMPTS]]
    failure = answers.pop(2)
    assert failure.code is Code.INTERNAL and words in failure.message and bool(checks) == (fault == "raises")
    assert [answer.token_ids for answer in answers] == [greedy(PROMPTS[n]) for n in (0, 1, 3)]
    assert engine.backend.cached_length(PROMPTS[2], "") == 0


def test_nan_in_a_failed_runs_blocks_does_not_reach_their_next_owners(reference, folder, tmp_path, kind, greedy):
    poisoned, expected = copy.deepcopy(reference), [greedy(prompt, 4) for prompt in PROMPTS]
    poison = max(set(range(END_ID)).difference(*expected))
    poisoned.get_input_embeddings().weight.data[poison] = math.nan
    poisoned.save_pretrained(shutil.copytree(folder / "1", tmp_path / "1"))
    engine = Bench(tmp_path, kind, **SMALL_POOL)
    assert "NaN" in engine.generate([poison] * 31).message
    failing, *runs = (engine.start(prompt, 4) for prompt in ([poison], *PROMPTS))
    assert [engine.answer(run).token_ids for run in runs] == expected and "NaN" in engine.answer(failing).message


def test_a_step_that_runs_out_of_memory_runs_in_parts(torch, bench, greedy, intercept):
    engine, most = bench(), 2

    def around(spans, forward):
        if sum(span.stop - span.start for span in spans) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward()

    intercept(around)
    runs = [engine.start(prompt) for prompt in PROMPTS]
    assert [engine.answer(run).token_ids for run in runs] == [greedy(prompt) for prompt in PROMPTS]
    most = 0
    assert engine.generate([50, 51, 52]).code is Code.RESOURCE_EXHAUSTED
