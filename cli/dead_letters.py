"""`inferfleet dead-letters`: lists the requests that killed their instances, and sends them again."""

import argparse
import json
import sys
from datetime import UTC, datetime
from typing import Any

from ..client.producer import Producer
from ..runtime.nats import jetstream
from ..runtime.nats.bus import Bus
from ..runtime.process import StartError
from ..runtime.queue import dead_letters
from ..runtime.queue.dead_letters import DeadLetter
from ..schemas.errors import InferenceError, quoted
from ..schemas.wire.messages import DEFAULT_TIMEOUT_SECONDS
from ..schemas.wire.requests import parse_request
from .tables import print_table


async def run(bus: Bus, options: argparse.Namespace) -> None:
    letters = [letter async for letter in dead_letters.read_all(bus) if options.model in (None, letter.model)]
    if options.action == "list":
        rows = list(map(_describe, letters))
        print(json.dumps(rows, indent=2)) if options.json else print_table(rows, "no dead letters")
        return
    if missing := set(options.numbers) - {letter.number for letter in letters}:
        raise StartError(f"there is no dead letter {min(missing)}")
    producer = Producer(bus)
    await producer.start()
    chosen = [letter for letter in letters if not options.numbers or letter.number in options.numbers]
    failures = [letter for letter in chosen if not await _replay(bus, producer, letter)]
    if failures:
        raise StartError(f"{len(failures)} of {len(chosen)} failed again")
    print(f"{len(chosen)} succeeded", file=sys.stderr)


def _describe(letter: DeadLetter) -> dict[str, Any]:
    return {
        "number": letter.number,
        "time": datetime.fromtimestamp(letter.stored_at, UTC).isoformat(timespec="seconds"),
        "model": letter.model,
        "id": letter.request_id,
        "can_replay": letter.request is not None,
        "reason": letter.reason,
    }


def _is_same(one: DeadLetter, other: DeadLetter) -> bool:
    """Whether two requests are the same but for their parameters, since each sending has its own timeout."""
    first, second = ((letter.model, {**(letter.request or {}), "parameters": None}) for letter in (one, other))
    return first == second


async def _replay(bus: Bus, producer: Producer, letter: DeadLetter) -> bool:
    """Sends a dead letter again, and prints the outcome. Its first caller has already had an answer."""
    name = f"{letter.number} ({quoted(letter.request_id)})"
    if letter.request is None:
        print(f"{name}: its tensors were too large to keep")
        return False
    request = parse_request(letter.request)
    request.parameters = {**request.parameters, "timeout": int(DEFAULT_TIMEOUT_SECONDS * 1e6)}
    newest = await dead_letters.newest_number(bus)
    call = producer.open(letter.model, letter.subject.removesuffix(".late"), request, DEFAULT_TIMEOUT_SECONDS)
    try:
        producer.send(call)
        outputs = (await call.answer).outputs
    except InferenceError as error:
        print(f"{name}: {error.code}: {error.message!r}")
        # One that killed again has a newer letter.
        if newer := [other async for other in dead_letters.read_all(bus, newest + 1) if _is_same(letter, other)]:
            print(f"{name}: it is now number {newer[0].number}")
            await jetstream.delete(bus, bus.names.dead_letter_stream, letter.number)
        return False
    finally:
        producer.cancel(call)
    print(f"{name}: answered with {', '.join(f'{t.name} {t.datatype} {list(t.shape)}' for t in outputs)}")
    await jetstream.delete(bus, bus.names.dead_letter_stream, letter.number)
    return True
