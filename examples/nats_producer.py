"""Calls add_one with nats-py and msgpack alone: python examples/nats_producer.py [NATS_URL]"""

import asyncio
import json
import struct
import sys

import msgpack
import nats
import nats.errors

SUBJECT = "inferfleet.infer.add_one"
TIMEOUT_SECONDS = 10


class Failed(Exception):
    pass


async def add_one(connection, x):
    # JetStream keeps a message's own reply subject for its acknowledgement, so the answer's goes in the body.
    reply = connection.new_inbox()
    answers = await connection.subscribe(reply, max_msgs=1)
    request = {
        "reply": reply,
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, len(x)], "data": struct.pack(f"<{len(x)}f", *x)}],
        "parameters": {"timeout": TIMEOUT_SECONDS * 1_000_000},
    }
    # A plain publish to a full or missing queue would be dropped without a word.
    try:
        acknowledgement = json.loads((await connection.request(SUBJECT, msgpack.packb(request), TIMEOUT_SECONDS)).data)
    except nats.errors.NoRespondersError:
        raise Failed(f"no queue listens on {SUBJECT}; is the fleet serving examples/models?") from None
    if "error" in acknowledgement:
        raise Failed(f"the queue refused the request: {acknowledgement['error']['description']}")

    # The fleet answers by the deadline, with an error if need be. Wait a little longer, to hear it.
    answer = msgpack.unpackb((await answers.next_msg(TIMEOUT_SECONDS + 2)).data)
    if "error" in answer:
        raise Failed(f"{answer['error']['code']}: {answer['error']['message']}")
    y = [value for (value,) in struct.iter_unpack("<f", answer["outputs"][0]["data"])]
    return f"{x} -> {y}  (message {acknowledgement['seq']} of stream {acknowledgement['stream']})"


async def main(url):
    async def stay_quiet(_error):
        """By default nats-py logs a traceback for each attempt to connect."""

    async with await nats.connect(url, allow_reconnect=False, max_reconnect_attempts=1, error_cb=stay_quiet) as link:
        for line in await asyncio.gather(*(add_one(link, [n, n + 0.5]) for n in (1.0, 2.0, 3.0))):
            print(line)


if __name__ == "__main__":
    try:
        asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "nats://127.0.0.1:4222"))
    except (Failed, OSError, nats.errors.Error) as error:
        sys.exit(f"nats_producer: {error}")
