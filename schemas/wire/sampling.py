"""The options of a generation that choose its tokens and end its answer. They have vLLM's names."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ..errors import invalid, quoted
from .messages import Body, dump_json
from .rules import FLAG, MAP, Rule, checked, converted, list_of, number, require, text, whole

DEFAULT_CACHE_PRIORITY = 35
MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 20, 16, 256
MOST_BIASES = MOST_BAD_WORDS = 1024
# Of a schema or a grammar, and of all a chat's tools together, as JSON.
MOST_GRAMMAR_BYTES = 512 << 10


class Structure(NamedTuple):
    """The form that an answer must have."""

    # "json" with a schema, "regex" or "grammar" with a string, or "choice" with a list of strings.
    kind: str
    value: Any
    # The request's field, for messages.
    path: str


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters. What it leaves out is None until the model fills in its own default."""

    # 0 only scores the prompt.
    max_tokens: int | None = None
    # 0 is greedy.
    temperature: float | None = None
    # 0 is no limit.
    top_k: int | None = None
    top_p: float | None = None
    # The least probability that a token may have, as a share of the likeliest's.
    min_p: float | None = None
    # Over the prompt and the answer, as in transformers. The next two are over the answer, as in OpenAI's API.
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] | None = None
    # How many alternatives to give beside each token's own. None gives nothing.
    logprobs: int | None = None
    # The same, for the prompt's tokens.
    prompt_logprobs: int | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # By token id, which JSON writes as text.
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[str, ...] = ()
    # OpenAI's way and vLLM's way to give the `structure`.
    response_format: Body | None = None
    structured_outputs: Body | None = None
    # None adds them to a text, and not to a chat, whose template writes them.
    add_special_tokens: bool | None = None
    # Keeps this many of the prompt's last tokens. -1 keeps as many as leave room for the answer.
    truncate_prompt_tokens: int | None = None
    # Whether the answer also lists the prompt's tokens.
    return_token_ids: bool = False
    cache_salt: str = ""
    # From 0 to 100. Lower ones are evicted first. After `cache_seconds` it is the default again.
    cache_priority: int = DEFAULT_CACHE_PRIORITY
    cache_seconds: float | None = None

    @property
    def structure(self) -> Structure | None:
        if self.structured_outputs:
            return _from_structured_outputs(self.structured_outputs)
        return _from_response_format(self.response_format) if self.response_format else None


def _are_biases(value: Any) -> bool:
    if type(value) is not dict or len(value) > MOST_BIASES:
        return False
    are_ids = all(token.isascii() and token.isdecimal() and len(token) < 10 for token in value)
    return are_ids and all(map(number(-100, 100).holds, value.values()))


_STOP = text(1, LONGEST_STOP)
_STOPS = list_of(_STOP, MOST_STOPS)
SAMPLING_RULES = {
    "max_tokens": whole(0),
    "temperature": number(0, 100),
    "top_k": whole(-1),
    "top_p": number(0, 1),
    "min_p": number(0, 1),
    "repetition_penalty": number(0.01, 100),
    "presence_penalty": number(-2, 2),
    "frequency_penalty": number(-2, 2),
    "seed": whole(-(2**63), 2**63 - 1),
    "stop": Rule(
        lambda value: _STOP.holds(value) or _STOPS.holds(value),
        f"a string, or up to {MOST_STOPS} of them, of 1 to {LONGEST_STOP} characters",
        schema={"anyOf": [_STOP.schema, _STOPS.schema]},
    ),
    "logprobs": whole(0, MOST_LOGPROBS),
    "prompt_logprobs": whole(0, MOST_LOGPROBS),
    "ignore_eos": FLAG,
    "min_tokens": whole(0),
    "stop_token_ids": list_of(whole(0), MOST_BIASES),
    "include_stop_str_in_output": FLAG,
    "skip_special_tokens": FLAG,
    "logit_bias": Rule(_are_biases, f"a map from up to {MOST_BIASES} token ids to numbers from -100 to 100", dict),
    "allowed_token_ids": list_of(whole(0), 1 << 20, least=1),
    "bad_words": list_of(_STOP, MOST_BAD_WORDS),
    "response_format": MAP,
    "structured_outputs": MAP,
    "add_special_tokens": FLAG,
    "truncate_prompt_tokens": Rule(lambda n: n != 0 and whole(-1).holds(n), "a whole number above 0, or -1", int),
    "return_token_ids": FLAG,
    "cache_salt": text(0, 256),
    "cache_priority": whole(0, 100),
    "cache_seconds": number(0, 10**9),
}
assert SAMPLING_RULES.keys() == {entry.name for entry in fields(Sampling)}


def parse_sampling(given: Body) -> Sampling:
    """Reads and checks sampling parameters. Those that ask for nothing are left out."""
    values = checked(given, SAMPLING_RULES, "sampling parameter")
    if type(values.get("stop")) is str:
        values["stop"] = (values["stop"],)
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if values.get("max_tokens") == 0 and "prompt_logprobs" not in values:
        raise invalid("'max_tokens' must be above 0, unless the prompt's logprobs are asked for")
    if values.get("min_tokens", 0) > values.get("max_tokens", 2**31):
        raise invalid("'min_tokens' cannot be above 'max_tokens'")
    if not values.get("logit_bias"):
        values.pop("logit_bias", None)
    readers = {"response_format": _from_response_format, "structured_outputs": _from_structured_outputs}
    for name, read in readers.items():
        if name in values and not read(check_size(values[name], name)):
            del values[name]
    if readers.keys() <= values.keys():
        raise invalid("'structured_outputs' cannot be given together with 'response_format'")
    return Sampling(**values)


def check_size(value: Any, path: str) -> Any:
    if (size := len(dump_json(value))) > MOST_GRAMMAR_BYTES:
        raise invalid(f"'{path}' has {size} bytes as JSON, and the limit is {MOST_GRAMMAR_BYTES}")
    return value


def _from_response_format(given: Body) -> Structure | None:
    if (kind := given.get("type")) == "json_schema":
        schema = require(given.get(kind), MAP, "response_format.json_schema").get("schema")
        path = "response_format.json_schema.schema"
        return Structure("json", require(schema, MAP, path), path)
    # llama.cpp's way.
    if kind == "json_object" and given.get("schema") is not None:
        return Structure("json", require(given["schema"], MAP, "response_format.schema"), "response_format.schema")
    if kind not in ("text", "json_object"):
        raise invalid(f"'response_format.type' must be text, json_object or json_schema, not {quoted(kind)}")
    return Structure("json", {"type": "object"}, "response_format") if kind == "json_object" else None


_SOME_TEXT = text(1, MOST_GRAMMAR_BYTES)
_STRUCTURES = {
    "json": MAP,
    "json_object": FLAG,
    "regex": _SOME_TEXT,
    "choice": list_of(_SOME_TEXT, 1 << 16, least=1),
    "grammar": _SOME_TEXT,
}


def _from_structured_outputs(given: Body) -> Structure | None:
    named = {kind: value for kind, value in given.items() if value is not None and value is not False}
    if not named:
        return None
    if len(named) > 1 or not named.keys() <= _STRUCTURES.keys():
        unknown = "".join(f"; {quoted(kind)} is not supported" for kind in sorted(named.keys() - _STRUCTURES)[:1])
        raise invalid(f"'structured_outputs' must have exactly one of {', '.join(_STRUCTURES)}{unknown}")
    ((kind, value),) = converted(named, _STRUCTURES).items()
    require(value, _STRUCTURES[kind], path := f"structured_outputs.{kind}")
    return Structure("json", {"type": "object"}, path) if kind == "json_object" else Structure(kind, value, path)
