"""Refuses a prompt that is too long for its model before it is queued, where it might wait long for that answer."""

from typing import Any

import msgpack

from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..schemas.config.model_config import Config, parameter
from ..schemas.errors import Code, invalid
from ..schemas.wire.generation import MAX_LENGTH, Generation, check_length
from ..schemas.wire.messages import pack
from .core import Target

_COUNT_SECONDS = 2.0
# Room for what a tokenizer or a chat template adds. Where that is more, the instance still refuses the prompt.
_SPECIAL_TOKENS, _TEMPLATE_TOKENS, _TOKENS_PER_MESSAGE = 8, 512, 32


def max_length_of(config: Config) -> int | None:
    text = parameter(config, MAX_LENGTH) or ""
    return (int(text) or None) if text.isdecimal() else None


def most_tokens(prompt: str | list[dict[str, str]]) -> int:
    """An upper bound on a prompt's tokens, since no token is shorter than a byte."""
    if isinstance(prompt, str):
        return len(prompt.encode()) + _SPECIAL_TOKENS
    sizes = (len(message["role"].encode()) + len(message["content"].encode()) for message in prompt)
    return sum(sizes) + _TEMPLATE_TOKENS + _TOKENS_PER_MESSAGE * len(prompt)


async def refuse_if_too_long(bus: Bus, target: Target, generations: list[Generation]) -> None:
    if (max_length := max_length_of(target.config)) is None:
        return
    unsure: list[tuple[int, Any]] = []
    for generation in generations:
        prompt: Any = generation.prompt
        if not isinstance(prompt, str) and not generation.is_chat:
            check_length(target.spec.name, len(prompt), max_length)
        elif (most := most_tokens(prompt)) >= max_length:
            unsure.append((most, prompt))
    # One at a time, since instances take few such questions at once.
    for _, prompt in sorted(unsure, key=lambda pair: -pair[0]):
        if (tokens := await _count(bus, target, prompt)) is None:
            return
        check_length(target.spec.name, tokens, max_length)


async def _count(bus: Bus, target: Target, prompt: Any) -> int | None:
    """Asks an instance, which answers however full it is, to count a prompt's tokens. None where none can say."""
    question = pack({"prompt": prompt})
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
