"""Text generation on a CPU over OpenAI's API, against llama.cpp with a Q8_0 file and transformers in FP32."""

import argparse
import contextlib
import json
import os
import random
import statistics
import tempfile
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import generation_rivals as rivals
import numpy as np
import servers
from against_bare import is_loaded
from load import describe

from inferfleet.runtime.telemetry.kernel import count_cores

CONFIG = """
backend: "llm"
parameters {{ key: "model" value {{ string_value: "{model}" }} }}
parameters {{ key: "precision" value {{ string_value: "{precision}" }} }}
instance_group {{ kind: KIND_CPU }}
"""
ROWS = ("one", "mixed", "transformers", "schema", "prefix")
REQUESTS, PROMPT_TOKENS, ANSWER_TOKENS = 16, (16, 128), (8, 64)
STREAM_PROMPT_TOKENS, STREAM_TOKENS = 32, 128
PREFIX_TOKENS, QUESTION_TOKENS = 512, 16
QUESTION = "List forty cities as JSON, each with its name, its country, its population, and whether it is a capital."
CITY = {"name": "string", "country": "string", "population": "integer", "is_capital": "boolean"}


class Ask(NamedTuple):
    prompt: list[int]
    count: int


class Answer(NamedTuple):
    text: str
    usage: dict
    seconds_to_first: float


def mixed(text):
    """Lengths are spread evenly and paired at random. No two prompts share a prefix that a cache could use."""
    prompts, answers = (
        np.linspace(*bounds, REQUESTS).astype(int).tolist() for bounds in (PROMPT_TOKENS, ANSWER_TOKENS)
    )
    for seed, lengths in enumerate((prompts, answers)):
        random.Random(seed).shuffle(lengths)
    return [Ask(text[29 * index :][:length], answers[index]) for index, length in enumerate(prompts)]


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def stream(url, count, **fields):
    """Streams a greedy answer of exactly `count` tokens."""
    body = {"model": "llm", "max_tokens": count, "temperature": 0, "stream": True}
    body |= {"stream_options": {"include_usage": True}, **fields}
    started, events, waits = time.perf_counter(), [], []
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with servers.HTTP.open(request, timeout=600) as response:
        for line in response:
            if line.startswith(b"data: {"):
                events.append(line.removeprefix(b"data: "))
                waits.append(time.perf_counter() - started)
    chunks = [json.loads(event) for event in events]
    assert chunks[-1]["usage"]["completion_tokens"] == count, chunks[-1]
    text = "".join(choice.get("text", "") for chunk in chunks for choice in chunk["choices"])
    return Answer(text, chunks[-1]["usage"], waits[0])


def complete(server, ask, **fields):
    return stream(f"{server.url}/v1/completions", ask.count, prompt=ask.prompt, ignore_eos=True, **fields)


def uncached():
    return {"cache_salt": uuid.uuid4().hex}


def over_http(server, fields=uncached):
    """A side that sends all requests at once."""

    def run(asks):
        with ThreadPoolExecutor(len(asks)) as callers:
            return list(callers.map(lambda ask: complete(server, ask, **fields()).text, asks))

    return run


def alternate(sides, asks, rounds):
    """Returns each side's new tokens a second in each round, and its answers."""
    for run in sides.values():
        run([Ask(ask.prompt[:16], 4) for ask in asks[:4]])
    rates, answers, order = {side: [] for side in sides}, {}, list(sides)
    for _ in range(rounds):
        for side in order:
            started = time.perf_counter()
            answers[side] = sides[side](asks)
            rates[side].append(sum(ask.count for ask in asks) / (time.perf_counter() - started))
        order.reverse()
    return rates, answers


def report(title, rates, pairs):
    print(title)
    for side, own in rates.items():
        print(f"  {side:12}{statistics.median(own):7.1f} tokens/s")
    for side, other in pairs:
        ratios = [a / b for a, b in zip(rates[side], rates[other], strict=True)]
        print(f"  {side} is {describe(ratios)} of {other}", flush=True)


def against_llama_cpp(server, start, options, text, gguf, threads):
    work = {"one": [Ask(text[:STREAM_PROMPT_TOKENS], STREAM_TOKENS)], "mixed": mixed(text)}
    with start("int8") as int8, rivals.llama_cpp(options.llama_server, gguf, threads, REQUESTS) as theirs:
        sides = {"default": over_http(server), "llama.cpp": over_http(theirs, lambda: {"cache_prompt": False})}
        sides["int8"] = over_http(int8)
        for row, asks in work.items():
            if row in options.rows:
                sizes = sum(len(ask.prompt) for ask in asks), sum(ask.count for ask in asks)
                title = f"{len(asks)} at once, with {sizes[0]} prompt and {sizes[1]} new tokens"
                rates, _ = alternate(sides, asks, options.rounds)
                report(title, rates, [("default", "llama.cpp"), ("int8", "llama.cpp")])


def against_transformers(server, options, text, model, tokenizer):
    with rivals.continuous_batching(options.model) as continuous:
        theirs = {"generate": lambda asks: rivals.generate(model, asks), "continuous": continuous}
        rates, answers = alternate({"default": over_http(server), **theirs}, mixed(text), options.rounds)
    report(f"{REQUESTS} at once, against transformers", rates, [("default", side) for side in theirs])
    for side in theirs:
        texts = tokenizer.batch_decode(answers[side], skip_special_tokens=True)
        equal = sum(a == b for a, b in zip(answers["default"], texts, strict=True))
        print(f"  {equal} of {REQUESTS} answers equal those of {side}")
        # Sums in another order may turn a near tie.
        assert equal >= 0.9 * REQUESTS


def with_a_schema(server, rounds):
    """The schema asks for more than fits, so both kinds of answer have the same length.

    There is no salt, since each new one would compile the grammar again.
    """
    city = object_of(**{name: {"type": kind} for name, kind in CITY.items()})
    schema = {"name": "cities", "schema": object_of(cities={"type": "array", "items": city, "minItems": 40})}

    def side(**fields):
        def chat(ask):
            messages = [{"role": "user", "content": QUESTION}]
            return stream(f"{server.url}/v1/chat/completions", ask.count, messages=messages, **fields)

        def run(asks):
            with ThreadPoolExecutor(len(asks)) as callers:
                return list(callers.map(chat, asks))

        return run

    sides = {
        "schema": side(response_format={"type": "json_schema", "json_schema": schema}),
        "free": side(ignore_eos=True),
    }
    for count in (1, REQUESTS):
        rates, _ = alternate(sides, [Ask([], STREAM_TOKENS)] * count, rounds)
        report(f"{count} at once, in chat, with {STREAM_TOKENS} new tokens each", rates, [("schema", "free")])


def first_tokens(server, text, rounds):
    """Each prompt is asked uncached, and then after another prompt with the same prefix."""
    prefix, pairs, salt = text[:PREFIX_TOKENS], [], uncached()
    complete(server, Ask([*prefix, 0], 1), **salt)
    for index in range(rounds):
        ask = Ask(prefix + text[PREFIX_TOKENS + index * QUESTION_TOKENS :][:QUESTION_TOKENS], 1)
        cold, warm = complete(server, ask, **uncached()), complete(server, ask, **salt)
        cached = [answer.usage["prompt_tokens_details"]["cached_tokens"] for answer in (cold, warm)]
        assert (cold.text, cached) == (warm.text, [0, PREFIX_TOKENS]), (cold, warm)
        pairs.append((cold.seconds_to_first, warm.seconds_to_first))
    cold, warm = (1000 * statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"First token of {PREFIX_TOKENS} + {QUESTION_TOKENS}: {cold:.0f} ms uncached, {warm:.0f} ms cached")
    print(f"  {describe([cold / warm for cold, warm in pairs])} as fast", flush=True)


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its name on the hub")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rounds", type=int, default=7, help="at least 2")
    parser.add_argument("--llama-server", default=rivals.find_llama_server(), help="its path, if it is not found")
    parser.add_argument("--gguf", type=Path, help="by default, the model is converted to Q8_0")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("quartiles need at least 2 rounds")
    return options


def main():
    options = read_options()
    # As many as an instance takes when it is alone.
    threads = count_cores()
    os.environ["OMP_NUM_THREADS"] = str(threads)
    model, tokenizer = rivals.load(options.model, threads)
    text = tokenizer.encode(" ".join(Path(__file__).parents[1].joinpath("LICENSE").read_text().split()))

    @contextlib.contextmanager
    def start(precision):
        """Each precision has a server of its own, since two instances would divide the cores between them."""
        with tempfile.TemporaryDirectory() as repository:
            Path(repository, "llm/1").mkdir(parents=True)
            Path(repository, "llm/config.pbtxt").write_text(CONFIG.format(model=options.model, precision=precision))
            with servers.inferfleet(repository) as server:
                while not is_loaded(server):
                    time.sleep(0.1)
                yield server

    print(f"{options.model} on {threads} threads", flush=True)
    with start("float32") as server, tempfile.TemporaryDirectory() as folder:
        if not options.llama_server:
            print("Without llama.cpp: there is no llama-server on the PATH, and no --llama-server")
        elif {"one", "mixed"} & set(options.rows):
            gguf = options.gguf or rivals.quantise(
                options.llama_server, rivals.write_gguf(model, tokenizer, Path(folder, "model.gguf"))
            )
            against_llama_cpp(server, start, options, text, gguf, threads)
        if "transformers" in options.rows:
            against_transformers(server, options, text, model, tokenizer)
        if "schema" in options.rows:
            with_a_schema(server, options.rounds)
        if "prefix" in options.rows:
            first_tokens(server, text, options.rounds)


if __name__ == "__main__":
    main()
