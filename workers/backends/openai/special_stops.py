"""Makes an engine stop at a stop string that spells a special token.

vLLM and llama.cpp look for stop strings in text from which they have dropped special tokens. So the engine is asked
which tokens the stops hold, and told to keep those. Nothing is remembered, since a cache would show others' stops.
"""

import re

from ....schemas.errors import quoted
from ....schemas.wire.generation import Generation
from ....schemas.wire.messages import Body
from .chat import chat_fields
from .client import EngineClient
from .images import images_in
from .served import Dialect, unsupported
from .tokens import apply_template

# As in <|im_end|>, </s> and [INST]. Other stops cost no question.
_LIKE_A_TOKEN = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


async def with_special_stops(
    client: EngineClient, dialect: Dialect, generation: Generation, route: str, body: Body
) -> tuple[str, Body]:
    """The route and body of a request, changed if its stops need that."""
    if stops := [stop for stop in body.get("stop", ()) if _LIKE_A_TOKEN.search(stop)]:
        if dialect is Dialect.VLLM:
            return route, body | await _fields_for_vllm(client, body, stops)
        if dialect is Dialect.LLAMA_CPP:
            return await _request_for_llama_cpp(client, generation, route, body, stops)
    return route, body


async def _fields_for_vllm(client: EngineClient, body: Body, stops: list[str]) -> Body:
    question = {
        "model": body["model"],
        "prompt": " ".join(stops),
        "add_special_tokens": False,
        "return_token_strs": True,
    }
    answer = await client.ask_if_there("/tokenize", question)
    tokens = zip(answer.get("token_strs") or (), answer.get("tokens") or (), strict=False)
    ids = {spelling: token for spelling, token in tokens if _LIKE_A_TOKEN.fullmatch(spelling)}
    fields: Body = {}
    if whole := [ids[stop] for stop in stops if stop in ids]:
        fields["stop_token_ids"] = [*body.get("stop_token_ids", ()), *whole]
    if any(spelling in stop for stop in stops if stop not in ids for spelling in ids):
        fields |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    return fields


async def _request_for_llama_cpp(
    client: EngineClient, generation: Generation, route: str, body: Body, stops: list[str]
) -> tuple[str, Body]:
    async def pieces(parses_special: bool) -> set[str]:
        question = {"model": body["model"], "content": " ".join(stops), "with_pieces": True}
        answer = await client.ask_if_there("/tokenize", question | {"parse_special": parses_special})
        # A part of a character comes as a list of bytes.
        return {token["piece"] for token in answer.get("tokens", ()) if type(token["piece"]) is str}

    special = set(filter(_LIKE_A_TOKEN.fullmatch, await pieces(True) - await pieces(False)))
    if special:
        # It ends the answer anyway.
        special.discard((await client.ask_if_there("/props")).get("eos_token"))
    if not special:
        return route, body
    body = body | {"preserved_tokens": sorted(special)}
    if "messages" not in body:
        return route, body
    # The chat route replaces `preserved_tokens` with its template's own, and completions know nothing of these.
    if generation.chat.callable_functions or generation.sampling.structure or any(images_in(generation)):
        what = f"a 'stop' with the special token {quoted(min(special))} together with tools, a format or images"
        raise unsupported(Dialect.LLAMA_CPP, what)
    of_chat = chat_fields(generation, Dialect.LLAMA_CPP)
    body = {name: value for name, value in body.items() if name not in of_chat}
    if "top_logprobs" in body:
        body["logprobs"] = body.pop("top_logprobs")
    return "/completions", body | {"prompt": await apply_template(client, body["model"], generation)}
