"""Refuses a prompt that is too long for its model before it is queued, where it might wait long for that answer."""

from typing import Any

import msgpack

from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..schemas.config.model_config import Config, parameter
from ..schemas.errors import Code, invalid
from ..schemas.wire.generation import MAX_LENGTH, Generation, Task, check_length
from ..schemas.wire.messages import dump_json, pack
from ..schemas.wire.rules import given_fields
from .core import Target

_COUNT_SECONDS = 2.0
# Room for what a tokenizer or a chat template adds. Where that is more, the instance still refuses the prompt.
_SPECIAL_TOKENS, _TEMPLATE_TOKENS, _TOKENS_PER_MESSAGE = 8, 512, 32
# A template may indent the JSON of its tools.
_OPTIONS_GROWTH = 4


def max_length_of(config: Config) -> int | None:
    text = parameter(config, MAX_LENGTH) or ""
    return (int(text) or None) if text.isdecimal() else None


def most_tokens(generation: Generation) -> int:
    """An upper bound on the tokens of a text or a chat, since no token is shorter than a byte."""
    if isinstance(prompt := generation.prompt, str):
        return len(prompt.encode()) + _SPECIAL_TOKENS
    options = _OPTIONS_GROWTH * len(dump_json(given_fields(generation.chat)))
    return len(dump_json(prompt)) + options + _TEMPLATE_TOKENS + _TOKENS_PER_MESSAGE * len(prompt)


async def refuse_if_too_long(bus: Bus, target: Target, generations: list[Generation]) -> None:
    if (max_length := max_length_of(target.config)) is None:
        return
    unsure: list[tuple[int, Generation]] = []
    for generation in filter(_can_be_checked, generations):
        if not isinstance(generation.prompt, str) and not generation.is_chat:
            check_length(target.spec.name, len(generation.prompt), max_length)
        elif (most := most_tokens(generation)) >= max_length:
            unsure.append((most, generation))
    # One at a time, since instances take few such questions at once.
    for _, generation in sorted(unsure, key=lambda pair: -pair[0]):
        if (tokens := await _count(bus, target, generation)) is None:
            return
        check_length(target.spec.name, tokens, max_length)


def _can_be_checked(generation: Generation) -> bool:
    """Whether the whole prompt must fit in the context, and is all text. An image's tokens cannot be counted."""
    if generation.task is not Task.GENERATE or generation.sampling.truncate_prompt_tokens is not None:
        return False
    messages: Any = generation.prompt if generation.is_chat else ()
    return not any(type(message["content"]) is list for message in messages)


async def _count(bus: Bus, target: Target, generation: Generation) -> int | None:
    """Asks an instance, which answers however full it is, to count a prompt's tokens. None where none can say."""
    sampling = {"add_special_tokens": generation.sampling.add_special_tokens}
    try:
        question = pack({"prompt": generation.prompt, "chat": given_fields(generation.chat), "sampling": sampling})
    except OverflowError:
        # JSON holds larger numbers than msgpack does.
        return None
    if len(question) > bus.max_payload:
        return None
    version = target.spec.version_for(target.lane.version)
    subject = bus.names.count_tokens(target.spec.name, version)
    try:
        answer = msgpack.unpackb((await bus.request(subject, question, _COUNT_SECONDS)).data)
    except BROKER_ERRORS:
        return None
    if (error := answer.get("error")) and error["code"] == Code.INVALID_ARGUMENT:
        raise invalid(error["message"])
    return answer.get("tokens")
