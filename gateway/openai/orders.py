"""What a request for completions, or for chat completions, asks for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...schemas.errors import invalid, quoted
from ...schemas.wire.chat import CHAT_RULES, Chat, parse_chat_options, parse_messages
from ...schemas.wire.generation import Generation
from ...schemas.wire.messages import Body
from ...schemas.wire.sampling import MOST_LOGPROBS, SAMPLING_RULES, parse_sampling
from .fields import are_token_ids, flag, mapping, picked, refuse_others, renaming, whole

MOST_CHOICES_EACH, MOST_CHOICES = 128, 1024
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# vLLM's older names for the kinds of `structured_outputs`.
GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}

_SHARED = {*SAMPLING_RULES, *GUIDED, "n", "echo", "stream", "stream_options", "max_completion_tokens"}
_OF_COMPLETIONS, _OF_CHAT = {*_SHARED, "prompt"}, {*_SHARED, *CHAT_RULES, "messages", "top_logprobs"}


@dataclasses.dataclass(frozen=True)
class Order:
    """The generations that a request asks for, and what its reply needs to know of it."""

    # One for each prompt.
    generations: list[Generation]
    choices_each: int = 1
    streams_usage: bool = False
    # Whether a choice begins with its prompt, or in a chat with the assistant's message that it continues.
    echoes: bool = False
    # As the caller gave it. For an echo, the generations may ask for more.
    prompt_logprobs: int | None = None
    # For `renaming` the fields in a model's refusal.
    field_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The request's fields that its reply repeats.
    repeated: Body = dataclasses.field(default_factory=dict)

    @property
    def is_streamed(self) -> bool:
        return self.generations[0].is_streamed

    @property
    def choice_count(self) -> int:
        return len(self.generations) * self.choices_each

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
    prompts, logprobs = _prompts(body.get("prompt")), whole(body, "logprobs", 0, MOST_LOGPROBS)
    overrides: Body = {}
    # The prompt's logprobs also spell a prompt of ids, and only a generation that asks for them may have no tokens.
    needs_scores = logprobs is not None or body.get("max_tokens") == 0 or any(type(one) is list for one in prompts)
    if flag(body, "echo") and needs_scores:
        overrides["prompt_logprobs"] = max(logprobs or 0, whole(body, "prompt_logprobs", 0, MOST_LOGPROBS) or 0)
    return _order(body, prompts, overrides, Chat())


def parse_chat(body: Body) -> Order:
    refuse_others(body, _OF_CHAT)
    wants_logprobs, alternatives = flag(body, "logprobs"), whole(body, "top_logprobs", 0, MOST_LOGPROBS) or 0
    if alternatives and not wants_logprobs:
        raise invalid("'top_logprobs' needs 'logprobs' to be true")
    messages, chat = read_conversation(body)
    return _order(body, [messages], {"logprobs": alternatives if wants_logprobs else None}, chat)


def read_conversation(body: Body) -> tuple[list[Body], Chat]:
    """Reads a body's `messages` and the options that go with them."""
    messages = parse_messages(body.get("messages"))
    for index, message in enumerate(messages):
        if (role := message["role"]) not in ROLES:
            raise invalid(f"'messages[{index}].role' must be one of {', '.join(ROLES)}, not {quoted(role)}")
        message["role"] = ROLES[role]
    return messages, parse_chat_options(picked(body, CHAT_RULES))


def _order(body: Body, prompts: list[Any], overrides: Body, chat: Chat) -> Order:
    given, names = picked(body, SAMPLING_RULES) | overrides, {}
    if max_tokens := whole(body, "max_completion_tokens", 1):
        given["max_tokens"] = max_tokens
    for name, value in picked(body, GUIDED).items():
        if given.get("structured_outputs"):
            raise invalid(f"'{name}' cannot be given together with 'structured_outputs' or another guided field")
        given["structured_outputs"] = {GUIDED[name]: value}
        names = {f"structured_outputs.{GUIDED[name]}": name, "structured_outputs": name}
    with renaming(names):
        sampling = parse_sampling(given)
    choices_each = whole(body, "n", 1, MOST_CHOICES_EACH) or 1
    if (choices := choices_each * len(prompts)) > MOST_CHOICES:
        raise invalid(f"'prompt' and 'n' ask for {choices} choices, and a request can have {MOST_CHOICES}")
    generations = [Generation(prompt, sampling, flag(body, "stream"), chat=chat) for prompt in prompts]
    streams_usage = flag(mapping(body, "stream_options"), "include_usage")
    return Order(generations, choices_each, streams_usage, flag(body, "echo"), body.get("prompt_logprobs"), names)


def _prompts(given: Any) -> list[Any]:
    prompts = [given] if type(given) is not list or are_token_ids(given) else given
    if not all(type(prompt) is str or are_token_ids(prompt) for prompt in prompts):
        raise invalid("'prompt' must be a string, a list of token ids, or a list of either")
    if not all(prompts):
        raise invalid("'prompt' cannot be empty")
    return prompts
