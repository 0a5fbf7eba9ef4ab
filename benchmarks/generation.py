"""Text generation on a CPU, served, against transformers and llama.cpp with the same FP32 weights and threads."""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import generation_rivals as rivals
import numpy as np
import servers
from against_bare import is_loaded
from load import describe

from inferfleet.client import AsyncClient
from inferfleet.workers.placement import count_cores

CONFIG = """
backend: "llm"
parameters {{ key: "model" value {{ string_value: "{model}" }} }}
parameters {{ key: "dtype" value {{ string_value: "float32" }} }}
instance_group {{ kind: KIND_CPU }}
"""
REQUESTS, PROMPT_TOKENS, ANSWER_TOKENS = 32, (16, 128), (8, 64)
PREFIX_TOKENS, QUESTION_TOKENS = 512, 16
SIDES = ("generate", "continuous", "llama.cpp")


class Ask(NamedTuple):
    prompt: list[int]
    count: int


def workload(text):
    """Lengths are spread evenly and paired at random. No two prompts share a prefix that a cache could use."""
    prompts, answers = (
        np.linspace(*bounds, REQUESTS).astype(int).tolist() for bounds in (PROMPT_TOKENS, ANSWER_TOKENS)
    )
    for seed, lengths in enumerate((prompts, answers)):
        random.Random(seed).shuffle(lengths)
    return [Ask(text[29 * index :][:length], answers[index]) for index, length in enumerate(prompts)]


async def stream(client, ask, salt):
    """The answer's tokens, the seconds to the first, and how many of the prompt's were cached."""
    options = {"max_tokens": ask.count, "temperature": 0, "ignore_eos": True, "cache_salt": salt}
    inputs = {"input_ids": np.int32(ask.prompt), "stream": np.array([True])}
    started, tokens, waits = time.perf_counter(), [], []
    async for result in client.stream("llm", inputs, parameters=options, timeout=600):
        waits.append(time.perf_counter() - started)
        tokens += result["token_ids"].tolist()
    return tokens, waits[0], result.parameters["cached_tokens"]


async def served(address, asks):
    async with AsyncClient(address) as client:
        results = await asyncio.gather(*(stream(client, ask, uuid.uuid4().hex) for ask in asks))
    assert not any(cached for _, _, cached in results)
    return [tokens for tokens, _, _ in results]


async def first_tokens(address, text, rounds):
    """Each prompt is asked uncached, and then after another prompt with the same prefix."""
    prefix, pairs = text[:PREFIX_TOKENS], []
    async with AsyncClient(address) as client:
        salt = uuid.uuid4().hex
        await stream(client, Ask([*prefix, 0], 1), salt)
        for index in range(rounds):
            ask = Ask(prefix + text[PREFIX_TOKENS + index * QUESTION_TOKENS :][:QUESTION_TOKENS], 1)
            cold, warm = await stream(client, ask, uuid.uuid4().hex), await stream(client, ask, salt)
            assert (cold[0], cold[2], warm[2]) == (warm[0], 0, PREFIX_TOKENS), (cold, warm)
            pairs.append((cold[1], warm[1]))
    cold, warm = (1000 * statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"First token of {PREFIX_TOKENS} + {QUESTION_TOKENS}: {cold:.0f} ms uncached, {warm:.0f} ms cached")
    print(f"  {describe([cold / warm for cold, warm in pairs])} as fast", flush=True)


def compare(sides, asks, rounds):
    for run in sides.values():
        run([Ask(ask.prompt[:16], 4) for ask in asks[:4]])
    rates, answers, order = {side: [] for side in sides}, {}, list(sides)
    total = sum(ask.count for ask in asks)
    for _ in range(rounds):
        for side in order:
            started = time.perf_counter()
            answers[side] = sides[side](asks)
            rates[side].append(total / (time.perf_counter() - started))
            assert [len(tokens) for tokens in answers[side]] == [ask.count for ask in asks], side
        order.reverse()
    print(f"{len(asks)} requests at once, with {sum(len(ask.prompt) for ask in asks)} prompt and {total} new tokens")
    for side, own in rates.items():
        line = f"  {side:11}{statistics.median(own):7.1f} tokens/s"
        if side != "inferfleet":
            equal = sum(a == b for a, b in zip(answers["inferfleet"], answers[side], strict=True))
            ratios = [a / b for a, b in zip(rates["inferfleet"], own, strict=True)]
            line += f"   inferfleet is {describe(ratios)} of it; {equal} of {len(asks)} answers are equal"
            # Sums in another order may turn a near tie.
            assert equal >= 0.9 * len(asks), line
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its name on the hub")
    parser.add_argument("--against", nargs="*", choices=SIDES, default=SIDES)
    parser.add_argument("--rounds", type=int, default=3, help="at least 2")
    parser.add_argument("--llama-server", default=rivals.find_llama_server(), help="its path, if it is not found")
    parser.add_argument("--gguf", type=Path, help="by default, the model is converted to FP32")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("quartiles need at least 2 rounds")
    # As many as an instance takes when it is alone.
    threads = count_cores()
    os.environ["OMP_NUM_THREADS"] = str(threads)
    model, tokenizer = rivals.load(options.model, threads)
    text = tokenizer.encode(" ".join(Path(__file__).parents[1].joinpath("LICENSE").read_text().split()))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "models/llm/1").mkdir(parents=True)
        (folder / "models/llm/config.pbtxt").write_text(CONFIG.format(model=options.model))
        server = stack.enter_context(servers.inferfleet(folder / "models"))
        while not is_loaded(server):
            time.sleep(0.1)
        address = f"nats://127.0.0.1:{server.nats_port}"
        sides = {"inferfleet": lambda asks: asyncio.run(served(address, asks))}
        if "generate" in options.against:
            sides["generate"] = lambda asks: rivals.generate(model, asks)
        if "continuous" in options.against:
            sides["continuous"] = stack.enter_context(rivals.continuous_batching(options.model))
        if "llama.cpp" in options.against and options.llama_server:
            gguf = options.gguf or rivals.write_gguf(model, tokenizer, folder / "model.gguf")
            sides["llama.cpp"] = stack.enter_context(rivals.llama_cpp(options.llama_server, gguf, threads, REQUESTS))
        elif "llama.cpp" in options.against:
            print("Without llama.cpp: there is no llama-server on the PATH, and no --llama-server")
        print(f"{options.model} in FP32 on {threads} threads", flush=True)
        asyncio.run(first_tokens(address, text, 2 * options.rounds + 1))
        compare(sides, workload(text), options.rounds)


if __name__ == "__main__":
    main()
