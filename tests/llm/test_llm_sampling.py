"""Choosing tokens from logits. gpu/test_llm_engine.py runs the same on a GPU."""

import collections
import math

import pytest

from inferfleet.workers.backends.llm.decoding import Decoding
from inferfleet.workers.backends.llm.sequence import Sequence
from support.llm.harness import kind, torch, transformers  # noqa: F401

# Fixtures are imported.
# ruff: noqa: F811


@pytest.fixture
def sampling(transformers):
    from inferfleet.workers.backends.llm import sampling

    return sampling


@pytest.fixture
def random_logits(torch, kind):
    def make(rows, size):
        logits = torch.randn(rows, size, generator=torch.Generator().manual_seed(0)) * 2
        return logits.to("cuda" if kind == "GPU" else "cpu")

    return make


def test_penalties_and_limits_equal_transformers_processors_row_by_row(torch, transformers, sampling, random_logits):
    cases = [
        Decoding(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=penalty)
        for temperature, penalty in ((0.5, 1.3), (1, 1), (3, 0.7))
        for top_k in (0, 1, 40, 2**31 - 1)
        for top_p, min_p in ((0, 0), (0.5, 0), (0.97, 0), (1, 0), (0.97, 0.1), (1, 0.02), (1, 1))
    ]
    logits, tokens = random_logits(len(cases), 6000), [*range(0, 6000, 3), 3, 3]
    scores = logits.clone()
    sampling.penalize(scores, [sampling.Draw(case, Sequence(tokens, 1000)) for case in cases])
    for case, raw, found in zip(cases, logits.cpu(), sampling.shape(scores, cases).cpu(), strict=True):
        processors = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(float(case.repetition_penalty)),
                transformers.TemperatureLogitsWarper(float(case.temperature)),
                transformers.TopKLogitsWarper(case.top_k or 6000),
                transformers.TopPLogitsWarper(case.top_p),
                transformers.MinPLogitsWarper(case.min_p),
            ]
        )
        expected = processors(torch.tensor([tokens]), raw[None])[0]
        # Where thousands of tokens are summed, rounding may decide the last.
        assert (found.isinf() != expected.isinf()).sum() <= (expected.isfinite().sum() > 1000), case
        both = found.isfinite() & expected.isfinite()
        torch.testing.assert_close(found[both], expected[both])


def test_presence_and_frequency_count_the_answer_alone(sampling, random_logits):
    logits, sequence = random_logits(3, 4).zero_(), Sequence([0, 1, 1, 2, 2, 2], 2)
    cases = Decoding(presence_penalty=1), Decoding(), Decoding(presence_penalty=-2, frequency_penalty=0.5)
    sampling.penalize(logits, [sampling.Draw(case, sequence) for case in cases])
    assert logits.tolist() == [[0, -1, -1, 0], [0, 0, 0, 0], [0, 1.5, 0.5, 0]]


@pytest.mark.parametrize("varied", ["nothing", "seed", "place"])
def test_draws_follow_the_distribution(torch, sampling, random_logits, varied):
    count, row = 2000, random_logits(1, 8)
    seeds = {"nothing": [None] * count, "seed": range(-count // 2, count // 2), "place": [7] * count}[varied]
    draws = [
        sampling.Draw(Decoding(temperature=2, top_k=5, seed=seed), Sequence([0] * (n if varied == "place" else 0), 0))
        for n, seed in enumerate(seeds)
    ]
    drawn = collections.Counter(choice.token for choice in sampling.sample(row.repeat(count, 1), draws))
    # The margin is over five standard deviations.
    top = row[0].topk(5)
    expected = dict(zip(top.indices.tolist(), (top.values / 2).softmax(0).tolist(), strict=True))
    assert {token: times / count for token, times in drawn.items()} == pytest.approx(expected, abs=0.06)


def test_tiny_temperatures_are_greedy_and_bad_rows_stay_apart(sampling, random_logits):
    logits = random_logits(8, 1000) * 1e4
    best = logits.argmax(-1).tolist()
    logits[0, 5], logits[1], logits[2, 9], logits[3] = math.nan, math.nan, math.inf, -math.inf
    logits[4, logits[4] < logits[4].max()] = -math.inf
    temperatures = [0, 1, 1, 1, 100, 5e-324, 1e-30, 1e-5]
    draws = [sampling.Draw(Decoding(temperature=t, top_p=0.9, logprobs=2), Sequence([0], 1)) for t in temperatures]
    choices = sampling.sample(logits, draws)
    assert choices[:4] == [None] * 4 and [choice.token for choice in choices[4:]] == best[4:]
    assert [logprob for _, logprob in choices[4].alternatives] == [0, -9999]
