"""Converts between text and tokens, through an engine's own routes."""

from typing import Any

from ....schemas.errors import Code, InferenceError, invalid
from ....schemas.wire.generation import Generation
from ....schemas.wire.messages import Body
from .answer import refusal
from .chat import chat_fields
from .client import EngineClient
from .images import images_in
from .served import Dialect, Served, unsupported

# The engines that have the routes, and where each puts the text.
_TEXT_FIELDS = {Dialect.VLLM: "prompt", Dialect.SGLANG: "text", Dialect.LLAMA_CPP: "content"}


async def tokenize(client: EngineClient, served: Served, generation: Generation) -> list[int]:
    """The tokens of a text or a chat."""
    dialect, adds = served.dialect, generation.sampling.add_special_tokens
    if dialect not in _TEXT_FIELDS:
        raise unsupported(dialect, "the task 'tokenize'")
    if dialect is not Dialect.VLLM and any(images_in(generation)):
        # It would count a placeholder, and not the image.
        raise unsupported(dialect, "'image_url' in the task 'tokenize'")
    if dialect is Dialect.LLAMA_CPP:
        # It takes the first special token out of a template's text, and adds it when it tokenizes.
        text = await apply_template(client, served.name, generation) if generation.is_chat else generation.prompt
        question = {"content": text, "add_special": generation.is_chat or adds is not False}
    else:
        question = chat_fields(generation, dialect) if generation.is_chat else {"prompt": generation.prompt}
        question |= {} if adds is None else {"add_special_tokens": adds}
    return await _ask(client, "/tokenize", {"model": served.name, **question}, "tokens", list)


async def detokenize(client: EngineClient, served: Served, ids: list[int]) -> str:
    """The text of tokens, special ones included."""
    if served.dialect not in _TEXT_FIELDS:
        raise unsupported(served.dialect, "the task 'detokenize'")
    if wrong := [token for token in ids if token < 0 or 0 < served.vocab_size <= token]:
        raise invalid(f"the token id {wrong[0]} is not in the model's vocabulary")
    question: Body = {"model": served.name, "tokens": ids}
    if served.dialect is Dialect.SGLANG:
        question["skip_special_tokens"] = False
    return await _ask(client, "/detokenize", question, _TEXT_FIELDS[served.dialect], str)


async def apply_template(client: EngineClient, model: str, generation: Generation) -> str:
    """The prompt that llama.cpp makes of a chat."""
    question = {"model": model, **chat_fields(generation, Dialect.LLAMA_CPP)}
    return await _ask(client, "/apply-template", question, "prompt", str)


async def _ask(client: EngineClient, route: str, question: Body, field: str, kind: type) -> Any:
    status, answer = await client.ask(route, question)
    # An engine that lacks the route, or is behind a proxy that hides it, can still generate.
    if status in (403, 404, 405, 501):
        raise InferenceError(Code.UNIMPLEMENTED, f"the engine does not offer {route}; it answered {status}")
    if status != 200:
        raise refusal(status, answer)
    if type(answer) is not dict or type(answer.get(field)) is not kind:
        raise InferenceError(Code.INTERNAL, f"the engine's answer to {route} has no '{field}'")
    return answer[field]
