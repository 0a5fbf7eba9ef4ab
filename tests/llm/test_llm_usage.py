"""What text generators say that each request has used."""

import pytest

from support.llm.harness import bench, folder, kind, torch, transformers  # noqa: F401


def metered(bench, prompt, max_tokens):  # noqa: F811
    run, spent = bench.prepare(prompt, max_tokens, ignore_eos=True), []
    run.spend = lambda *used: spent.append(used)
    bench.backend.start(run)
    return run, lambda: tuple(map(sum, zip(*spent, strict=True)))


def test_a_steps_time_is_split_by_tokens_and_a_cancelled_request_pays_for_what_it_got(bench):  # noqa: F811
    engine = bench()
    (long, of_long), (short, of_short) = metered(engine, [5] * 30, 100), metered(engine, [6] * 10, 3)
    engine.step()
    assert of_long()[0] == pytest.approx(3 * of_short()[0]) and of_short()[0] > 0
    engine.step()
    engine.backend.abort(long)
    usage = engine.answer(short).usage
    assert of_long()[1:] == (30, 2) and of_short()[1:] == (usage.prompt_tokens, usage.completion_tokens) == (10, 3)
