"""Sends new simulated recordings, one in each request, to the ensemble that build.py writes, and checks its answers."""

import argparse
import asyncio
import sys

import numpy as np
from simulate import CONDITIONS, record

from inferfleet.client import AsyncClient, InferenceError


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nats-url", default="nats://127.0.0.1:4222")
    options = parser.parse_args()
    vibration, conditions = record(200, seed=1)
    async with AsyncClient(options.nats_url) as client:
        results = await asyncio.gather(*(client.infer("diagnose", {"vibration": row[None]}) for row in vibration))
    diagnoses = np.array([result["probabilities"][0].argmax() for result in results])
    for index, condition in enumerate(CONDITIONS):
        is_right = diagnoses[conditions == index] == index
        print(f"{condition}: {is_right.sum()} of {len(is_right)} recognised")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except InferenceError as error:
        sys.exit(f"call: {error}")
