"""Sends JPEG files, all at once, to the ensemble that build.py writes, and prints what each shows."""

import argparse
import asyncio
import sys
from pathlib import Path

from inferfleet.client import AsyncClient, InferenceError


async def classify(client, path):
    """Returns whether there was an answer."""
    try:
        result = await client.infer("classify", {"jpeg": [[path.read_bytes()]]})
    except (OSError, InferenceError) as error:
        print(f"{path}: {error}", file=sys.stderr)
        return False
    classes = zip(result["labels"][0], result["probabilities"][0], strict=True)
    print(f"{path}: " + ", ".join(f"{label.decode()} {probability:.1%}" for label, probability in classes))
    return True


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--nats-url", default="nats://127.0.0.1:4222")
    options = parser.parse_args()
    async with AsyncClient(options.nats_url) as client:
        return all(await asyncio.gather(*(classify(client, path) for path in options.files)))


if __name__ == "__main__":
    try:
        sys.exit(0 if asyncio.run(main()) else 1)
    except InferenceError as error:
        sys.exit(f"call: {error}")
