"""A request to generate text, and the pieces of its answer, as docs/reference/text-generation.md describes them.

The tensors are those of Triton's vLLM backend, with token ids and chat messages added.
"""

import contextlib
import hashlib
import json
import re
import struct
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from typing import Any, NamedTuple

from ..config.model_config import Config, backend_of, blank_tensor, parameter
from ..errors import ConfigError, InferenceError, invalid, quoted
from .limits import DEFAULT_LIMITS
from .messages import Body, Parameters, Request, dump_json, load_json
from .tensor import Tensor, join_strings

BACKENDS = ("llm", "openai", "vllm")
# An instance adds it to its completed `parameters`: the most tokens that a prompt and its answer can have together.
MAX_LENGTH = "max_model_len"
DEFAULT_CACHE_PRIORITY = 35
MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 20, 16, 256

_DEFAULT_MAX_TOKENS, _MAX_TOKENS_LIMIT = 256, 4096
_INPUTS = {
    "text_input": ("TYPE_STRING", 1),
    "input_ids": ("TYPE_INT32", -1),
    "messages": ("TYPE_STRING", 1),
    "sampling_parameters": ("TYPE_STRING", 1),
    "stream": ("TYPE_BOOL", 1),
    "exclude_input_in_output": ("TYPE_BOOL", 1),
}
_OUTPUTS = {"text_output": ("TYPE_STRING", 1), "token_ids": ("TYPE_INT32", -1), "logprobs": ("TYPE_STRING", 1)}


def generates_text(config: Config) -> bool:
    return backend_of(config) in BACKENDS


def describe_tensors(config: Config) -> None:
    """Writes a text generator's tensors into its configuration. They are the same whatever its file lists."""
    for name in ("sequence_batching", "model_warmup"):
        if config.get(name):
            raise ConfigError(name, f"cannot be set for the {config['backend']} backend, which forms its own batches")
    for side, tensors in (("input", _INPUTS), ("output", _OUTPUTS)):
        config[side] = [blank_tensor(side, name) | {"data_type": t, "dims": [n]} for name, (t, n) in tensors.items()]
    for entry in config["input"]:
        entry["optional"] = True
    if config.get("response_cache", {}).get("enable"):
        raise ConfigError("response_cache.enable", "cannot be set for a decoupled model")
    token_limits(config)
    config.get("dynamic_batching", {}).get("preferred_batch_size", []).clear()
    config["max_batch_size"], config["model_transaction_policy"] = 0, {"decoupled": True}


def token_limits(config: Config, models_default: int | None = None) -> tuple[int, int]:
    """The default of `max_tokens`, and its ceiling. The configuration's default comes before the model's own."""
    given = {name: parameter(config, name) for name in ("default_max_tokens", "max_tokens_limit")}
    for name, text in given.items():
        if text is not None and not re.fullmatch(r"[1-9][0-9]{0,8}", text):
            raise ConfigError(f"parameters.{name}", f"must be a whole number above 0, not {quoted(text)}")
    default = int(given["default_max_tokens"] or models_default or _DEFAULT_MAX_TOKENS)
    return default, int(given["max_tokens_limit"] or max(_MAX_TOKENS_LIMIT, default))


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters. What it leaves out is None until the model fills in its own default."""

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
    ignore_eos: bool = False
    cache_salt: str = ""
    # From 0 to 100. Lower ones are evicted first. After `cache_seconds` it is the default again.
    cache_priority: int = DEFAULT_CACHE_PRIORITY
    cache_seconds: float | None = None


@dataclass(frozen=True)
class Generation:
    # Text, token ids, or chat messages that each have a `role` and a `content`.
    prompt: str | list[int] | list[dict[str, str]]
    sampling: Sampling = Sampling()
    # Otherwise the whole answer is one final chunk.
    is_streamed: bool = False
    # Whether the answer's text begins with the prompt's.
    echoes: bool = False
    # That of its request.
    tenant: str = ""

    @property
    def cache_scope(self) -> str:
        """A key that requests must share to reuse each other's cached prompts. Empty with no tenant and no salt."""
        parts = [self.tenant, self.sampling.cache_salt]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if any(parts) else ""

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list) and isinstance(self.prompt[0], dict)


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    # The guard ended a run of white space or repetition.
    DEGENERATE = "degenerate"


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    # Of the prompt's.
    cached_tokens: int


@dataclass
class Progress:
    """What an answer has gained since its last piece. Text may lag behind its tokens."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    # For each token, as in OpenAI's chat: its `token`, `bytes` and `logprob`, and `top_logprobs` that have those too.
    logprobs: list[Body] = field(default_factory=list)
    # Both are set in the last one, and only there.
    finish: Finish | None = None
    usage: Usage | None = None

    def add(self, later: "Progress") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.finish, self.usage = later.finish, later.usage


def _whole(least: int, most: int) -> tuple[Callable[[Any], bool], str]:
    return lambda value: type(value) is int and least <= value <= most, f"a whole number from {least} to {most}"


def _number(least: float, most: float) -> tuple[Callable[[Any], bool], str]:
    return lambda value: type(value) in (int, float) and least <= value <= most, f"a number from {least} to {most}"


def _are_stops(value: Any) -> bool:
    fits = [type(stop) is str and 0 < len(stop) <= LONGEST_STOP for stop in value] if type(value) is list else [False]
    return all(fits) and len(fits) <= MOST_STOPS


_RULES = {
    "max_tokens": _whole(1, 2**31 - 1),
    "temperature": _number(0, 100),
    "top_k": _whole(-1, 2**31 - 1),
    "top_p": _number(0, 1),
    "min_p": _number(0, 1),
    "repetition_penalty": _number(0.01, 100),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "seed": _whole(-(2**63), 2**63 - 1),
    "stop": (_are_stops, f"a string, or up to {MOST_STOPS} of them, of 1 to {LONGEST_STOP} characters"),
    "logprobs": _whole(0, MOST_LOGPROBS),
    "ignore_eos": (lambda value: type(value) is bool, "true or false"),
    "cache_salt": (lambda value: type(value) is str and len(value) <= 256, "a string of up to 256 characters"),
    "cache_priority": _whole(0, 100),
    "cache_seconds": _number(0, 10**9),
}
assert _RULES.keys() == {entry.name for entry in fields(Sampling)}
_KINDS = {f.name: kind for f in fields(Sampling) for kind in (bool, int, float) if f.type in (kind, kind | None)}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def parse_sampling(given: Body) -> Sampling:
    """Reads and checks sampling parameters. A null counts as left out."""
    values = {name: value for name, value in given.items() if value is not None}
    if type(values.get("stop")) is str:
        values["stop"] = [values["stop"]]
    for name, value in values.items():
        if name not in _RULES:
            raise invalid(f"there is no sampling parameter {quoted(name)}; they are {', '.join(_RULES)}")
        if not _RULES[name][0](value):
            raise invalid(f"'{name}' must be {_RULES[name][1]}, not {quoted(given[name])}")
    if "stop" in values:
        values["stop"] = tuple(values["stop"])
    if values.get("top_k") == -1:
        values["top_k"] = 0
    return Sampling(**values)


def _converted(name: str, value: Any) -> Any:
    """Converts a value to its parameter's type, as Triton's vLLM backend does: "0.1" is 0.1, and 20.0 is 20.

    What would change its meaning is left for `parse_sampling` to refuse.
    """
    kind = _KINDS.get(name)
    if kind is bool:
        return _TRUTH.get(str(value).lower(), value)
    if kind and type(value) is str:
        with contextlib.suppress(ValueError):
            return kind(value)
    return int(value) if kind is int and type(value) is float and value.is_integer() else value


def parse_messages(messages: Any) -> list[dict[str, str]]:
    if type(messages) is not list or not messages:
        raise invalid("'messages' must be a list with at least one message")
    for message in messages:
        if type(message) is not dict or not all(type(message.get(key)) is str for key in ("role", "content")):
            raise invalid("each of 'messages' needs a 'role' and a 'content' that are strings")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def parse_generation(request: Request) -> Generation:
    """Reads a generation from a request whose tensors are checked. Its parameters may be sampling parameters too."""
    given = {tensor.name: tensor.values() for tensor in request.inputs}
    if len(named := given.keys() & {"text_input", "input_ids", "messages"}) != 1:
        raise invalid("a request needs exactly one of 'text_input', 'input_ids' and 'messages'")
    if "input_ids" in named:
        prompt = given["input_ids"]
    elif "messages" in named:
        prompt = parse_messages(load_json(given["messages"][0], DEFAULT_LIMITS))
    else:
        try:
            prompt = given["text_input"][0].decode()
        except UnicodeDecodeError:
            raise invalid("'text_input' is not UTF-8") from None
    if not prompt:
        raise invalid("the prompt is empty")
    if "sampling_parameters" not in given:
        options = {name: value for name, value in request.parameters.items() if name in _RULES}
    elif type(options := load_json(given["sampling_parameters"][0], DEFAULT_LIMITS)) is not dict:
        raise invalid("'sampling_parameters' must be a JSON object")
    is_streamed = bool(given.get("stream", [False])[0])
    # As in Triton's vLLM backend.
    echoes = type(prompt) is str and not given.get("exclude_input_in_output", [is_streamed])[0]
    sampling = parse_sampling({name: _converted(name, value) for name, value in options.items()})
    return Generation(prompt, sampling, is_streamed, echoes, request.tenant)


def _text(name: str, text: str | bytes) -> Tensor:
    return Tensor(name, "BYTES", (1,), join_strings([text]))


def _ids(name: str, ids: list[int]) -> Tensor:
    try:
        return Tensor(name, "INT32", (len(ids),), struct.pack(f"<{len(ids)}i", *ids))
    except struct.error:
        raise invalid("token ids must be whole numbers that fit in 32 bits") from None


def as_inputs(generation: Generation) -> list[Tensor]:
    prompt: Any = generation.prompt
    if generation.is_chat:
        first = _text("messages", dump_json(prompt))
    else:
        first = _text("text_input", prompt) if isinstance(prompt, str) else _ids("input_ids", prompt)
    flags = {"stream": generation.is_streamed, "exclude_input_in_output": not generation.echoes}
    given = {name: value for name, value in asdict(generation.sampling).items() if value is not None}
    return [
        first,
        _text("sampling_parameters", dump_json(given)),
        *(Tensor(name, "BOOL", (1,), bytes([value])) for name, value in flags.items()),
    ]


def as_outputs(progress: Progress) -> tuple[list[Tensor], Parameters]:
    tensors = [_text("text_output", progress.text), _ids("token_ids", progress.token_ids)]
    tensors += [_text("logprobs", dump_json(progress.logprobs))] if progress.logprobs else []
    if progress.finish is None or progress.usage is None:
        return tensors, {}
    return tensors, {"finish_reason": progress.finish.value, **progress.usage._asdict()}


def parse_progress(outputs: list[Tensor], parameters: Any) -> Progress:
    given = {tensor.name: tensor.values() for tensor in outputs}
    logprobs = load_json(given["logprobs"][0]) if "logprobs" in given else []
    progress = Progress(given["text_output"][0].decode(), given["token_ids"], logprobs)
    if "finish_reason" in parameters:
        progress.finish = Finish(parameters["finish_reason"])
        progress.usage = Usage(*(parameters[name] for name in Usage._fields))
    return progress


def check_length(model: str, prompt_tokens: int, max_length: int) -> None:
    if prompt_tokens >= max_length:
        raise prompt_too_long(model, str(prompt_tokens), max_length)


def prompt_too_long(model: str, how_many: str, max_length: int) -> InferenceError:
    return invalid(
        f"the prompt has {how_many} tokens, and model '{model}' has room for {max_length} "
        "in all, of which the answer needs at least one: that is its context, or its KV pool if that is smaller"
    )
