"""/tokenize and /detokenize, with vLLM's fields and llama.cpp's `content`."""

import orjson

from ...schemas.config.model_config import Config
from ...schemas.errors import invalid, quoted
from ...schemas.wire.chat import CHAT_RULES
from ...schemas.wire.generation import Generation, Progress, Task, as_inputs
from ...schemas.wire.messages import Body, Request
from ...schemas.wire.sampling import Sampling, parse_sampling
from ..http.codec import JSON_TYPE, Headers, Response
from ..prompts import max_length_of
from .completions import collect
from .fanout import Fanout
from .fields import are_token_ids, flag, picked, refuse_others
from .models import require_generator
from .orders import read_conversation


def parse_tokenize(body: Body) -> Generation:
    if len(given := picked(body, ("prompt", "messages", "content"))) != 1:
        raise invalid("'prompt' is needed, or else 'messages' or 'content', and only one of them")
    ((name, prompt),) = given.items()
    beside = {"messages": CHAT_RULES, "content": ("add_special",)}.get(name, ())
    refuse_others(body, {name, "add_special_tokens", *beside})
    # Unlike vLLM, llama.cpp adds no special tokens unless it is asked to.
    default = {"add_special_tokens": flag(body, "add_special")} if name == "content" else {}
    sampling = parse_sampling(default | picked(body, ("add_special_tokens",)))
    if name == "messages":
        messages, chat = read_conversation(body)
        return Generation(messages, sampling, chat=chat, task=Task.TOKENIZE)
    if type(prompt) is not str:
        raise invalid(f"'{name}' must be a string, not {quoted(prompt)}")
    return Generation(prompt, sampling, task=Task.TOKENIZE)


def parse_detokenize(body: Body) -> Generation:
    refuse_others(body, ("tokens",))
    if not are_token_ids(body.get("tokens")):
        raise invalid("'tokens' must be a list of token ids")
    return Generation(body["tokens"], Sampling(skip_special_tokens=False), task=Task.DETOKENIZE)


async def tokenize(fanout: Fanout, config: Config, body: Body, body_size: int) -> Response:
    answer, headers = await _ask(fanout, parse_tokenize(body), body_size)
    reply = {"count": len(answer.token_ids), "max_model_len": max_length_of(config), "tokens": answer.token_ids}
    return 200, [JSON_TYPE, *headers], orjson.dumps(reply)


async def detokenize(fanout: Fanout, config: Config, body: Body, body_size: int) -> Response:
    answer, headers = await _ask(fanout, parse_detokenize(body), body_size)
    return 200, [JSON_TYPE, *headers], orjson.dumps({"prompt": answer.text, "content": answer.text})


async def _ask(fanout: Fanout, generation: Generation, body_size: int) -> tuple[Progress, Headers]:
    require_generator(fanout.target)
    fanout.hold(body_size)
    fanout.submit(Request(as_inputs(generation)))
    (answer,), headers = await collect(fanout, 1)
    return answer, headers
