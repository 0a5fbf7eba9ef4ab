"""What a request for completions, or for chat completions, asks for."""

import dataclasses
from typing import Any

from ...schemas.errors import invalid, quoted
from ...schemas.wire.generation import Generation
from ...schemas.wire.messages import Body
from ...schemas.wire.sampling import MOST_LOGPROBS, Sampling, parse_sampling
from .fields import flag, refuse_others, whole

MOST_CHOICES_EACH, MOST_CHOICES = 128, 1024

_SAMPLING = {field.name for field in dataclasses.fields(Sampling)}
_SHARED = {*_SAMPLING, "n", "stream", "stream_options", "max_completion_tokens"}
_OF_COMPLETIONS, _OF_CHAT = {*_SHARED, "prompt", "echo"}, {*_SHARED, "messages", "top_logprobs"}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclasses.dataclass(frozen=True)
class Order:
    # One for each prompt.
    generations: list[Generation]
    choices_each: int
    streams_usage: bool

    @property
    def is_streamed(self) -> bool:
        return self.generations[0].is_streamed

    def choices(self) -> list[Generation]:
        """The generation for each choice, in the order of their indexes."""
        return [_reseeded(one, number) for one in self.generations for number in range(self.choices_each)]


def _reseeded(generation: Generation, step: int) -> Generation:
    """Gives a choice its own seed. With one seed, a prompt's choices would all be the same."""
    if (seed := generation.sampling.seed) is None:
        return generation
    seed = (seed + step + 2**63) % 2**64 - 2**63
    return dataclasses.replace(generation, sampling=dataclasses.replace(generation.sampling, seed=seed))


def parse_completion(body: Body) -> Order:
    refuse_others(body, _OF_COMPLETIONS)
    prompts, echoes = _prompts(body.get("prompt")), flag(body, "echo")
    if echoes and body.get("logprobs") is not None:
        raise invalid("'echo' is not supported with 'logprobs': those of the prompt's tokens are not computed")
    if echoes and not all(type(prompt) is str for prompt in prompts):
        raise invalid("'echo' is not supported with a prompt of token ids")
    return _order(body, prompts, body.get("logprobs"), echoes)


def parse_chat(body: Body) -> Order:
    refuse_others(body, _OF_CHAT)
    if type(messages := body.get("messages")) is not list or not messages:
        raise invalid("'messages' must be a list with at least one message")
    wants_logprobs, alternatives = flag(body, "logprobs"), whole(body, "top_logprobs", 0, MOST_LOGPROBS) or 0
    if alternatives and not wants_logprobs:
        raise invalid("'top_logprobs' needs 'logprobs' to be true")
    prompt = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    return _order(body, [prompt], alternatives if wants_logprobs else None, echoes=False)


def _order(body: Body, prompts: list[Any], logprobs: Any, echoes: bool) -> Order:
    given = {name: value for name, value in body.items() if name in _SAMPLING} | {"logprobs": logprobs}
    if max_tokens := whole(body, "max_completion_tokens", 1):
        given["max_tokens"] = max_tokens
    sampling, is_streamed = parse_sampling(given), flag(body, "stream")
    choices_each = whole(body, "n", 1, MOST_CHOICES_EACH) or 1
    if (choices := choices_each * len(prompts)) > MOST_CHOICES:
        raise invalid(f"'prompt' and 'n' ask for {choices} choices, and a request can have {MOST_CHOICES}")
    if (options := body.get("stream_options")) is not None and type(options) is not dict:
        raise invalid(f"'stream_options' must be a map, not {quoted(options)}")
    generations = [Generation(prompt, sampling, is_streamed, echoes) for prompt in prompts]
    return Order(generations, choices_each, flag(options or {}, "include_usage"))


def _are_ids(value: Any) -> bool:
    return type(value) is list and all(type(token) is int and 0 <= token < 2**31 for token in value)


def _prompts(given: Any) -> list[Any]:
    prompts = [given] if type(given) is not list or _are_ids(given) else given
    if not all(type(prompt) is str or _are_ids(prompt) for prompt in prompts):
        raise invalid("'prompt' must be a string, a list of token ids, or a list of either")
    if not all(prompts):
        raise invalid("'prompt' cannot be empty")
    return prompts


def _message(message: Any, path: str) -> dict[str, str]:
    if type(message) is not dict:
        raise invalid(f"'{path}' must be a map, not {quoted(message)}")
    if type(role := message.get("role")) is not str or role not in _ROLES:
        raise invalid(f"'{path}.role' must be one of {', '.join(_ROLES)}; {quoted(role)} is not supported")
    for name in ("tool_calls", "function_call", "audio"):
        if message.get(name):
            raise invalid(f"'{path}.{name}' is not supported")
    if type(content := message.get("content")) is list:
        content = "\n".join(_text_of(part, f"{path}.content[{index}]") for index, part in enumerate(content))
    if type(content) is not str:
        raise invalid(f"'{path}.content' must be a string or a list of text parts, not {quoted(content)}")
    return {"role": _ROLES[role], "content": content}


def _text_of(part: Any, path: str) -> str:
    if type(part) is not dict:
        raise invalid(f"'{path}' must be a map, not {quoted(part)}")
    if part.get("type") != "text":
        raise invalid(f"'{path}' has the type {quoted(part.get('type'))}, and only 'text' is supported")
    if type(text := part.get("text")) is not str:
        raise invalid(f"'{path}.text' must be a string, not {quoted(text)}")
    return text
