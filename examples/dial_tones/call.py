"""Streams noisy telephone calls to the model that build.py writes, in real time, and prints the keys that it hears."""

import argparse
import asyncio
import itertools
import secrets
import sys

import numpy as np

from inferfleet.client import AsyncClient, InferenceError

HERTZ = np.array([697, 770, 852, 941, 1209, 1336, 1477, 1633])
KEYS = "123A456B789C*0#D"
SAMPLE_RATE, STEP_SAMPLES = 8000, 40


def dial(number):
    """Each key is two tones for 100 ms, and then silence."""
    seconds = np.arange(800) / SAMPLE_RATE
    audio = []
    for row, column in (divmod(KEYS.index(key), 4) for key in number):
        audio += [0.4 * np.sin(2 * np.pi * HERTZ[[row, 4 + column], None] * seconds).sum(axis=0), np.zeros(800)]
    audio = np.concatenate(audio)
    return np.float32(audio + np.random.default_rng(0).normal(0, 0.1, audio.shape))


def key_in(levels):
    rows, columns = levels[:4], levels[4:]
    return KEYS[4 * rows.argmax() + columns.argmax()] if min(rows.max(), columns.max()) > 0.25 else ""


async def call(client, number):
    chunks, sequence_id, steps = dial(number).reshape(-1, 1, STEP_SAMPLES), secrets.token_hex(8), []
    for index, chunk in enumerate(chunks):
        marks = {"sequence_id": sequence_id, "sequence_start": index == 0, "sequence_end": index == len(chunks) - 1}
        # Audio does not wait for answers. Steps apply in the order in which they are sent.
        steps.append(asyncio.ensure_future(client.infer("dial_tones", {"audio": chunk}, **marks)))
        await asyncio.sleep(STEP_SAMPLES / SAMPLE_RATE)
    results = await asyncio.gather(*steps)
    heard = "".join(key for key, _ in itertools.groupby(key_in(result["levels"][0]) for result in results))
    instances = " then ".join(name for name, _ in itertools.groupby(result.instance for result in results))
    print(f"dialled {number}, heard {heard}: {len(results)} steps on {instances}")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", default=["5550100", "*70#", "31415926535897932384"])
    parser.add_argument("--nats-url", default="nats://127.0.0.1:4222")
    options = parser.parse_args()
    if not all(number and set(number) <= set(KEYS) for number in options.numbers):
        parser.error(f"a number is made of the keys {KEYS}")
    async with AsyncClient(options.nats_url) as client:
        await asyncio.gather(*(call(client, number) for number in options.numbers))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except InferenceError as error:
        sys.exit(f"call: {error}")
