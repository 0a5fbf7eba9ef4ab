"""A request to generate text, and the pieces of its answer, as docs/reference/text-generation.md describes them.

The tensors are those of Triton's vLLM backend, with token ids and chat messages added.
"""

import hashlib
import json
import re
import struct
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from ..config.model_config import Config, backend_of, blank_tensor, parameter
from ..errors import ConfigError, InferenceError, invalid, quoted
from .chat import CHAT_RULES, Chat, parse_chat_options, parse_messages
from .limits import DEFAULT_LIMITS
from .messages import Body, Parameters, Request, dump_json, load_json
from .rules import Rule, converted, given_fields
from .sampling import SAMPLING_RULES, Sampling, parse_sampling
from .tensor import Tensor, join_strings

BACKENDS = ("llm", "openai", "vllm")
# An instance adds it to its completed `parameters`: the most tokens that a prompt and its answer can have together.
MAX_LENGTH = "max_model_len"

_DEFAULT_MAX_TOKENS, _MAX_TOKENS_LIMIT = 256, 4096
_INPUTS = {
    "text_input": ("TYPE_STRING", 1),
    "input_ids": ("TYPE_INT32", -1),
    "messages": ("TYPE_STRING", 1),
    "sampling_parameters": ("TYPE_STRING", 1),
    "stream": ("TYPE_BOOL", 1),
    "exclude_input_in_output": ("TYPE_BOOL", 1),
    "chat_parameters": ("TYPE_STRING", 1),
    "task": ("TYPE_STRING", 1),
}
_OUTPUTS = {
    "text_output": ("TYPE_STRING", 1),
    "token_ids": ("TYPE_INT32", -1),
    "logprobs": ("TYPE_STRING", 1),
    "reasoning": ("TYPE_STRING", 1),
    "tool_calls": ("TYPE_STRING", 1),
    "prompt_logprobs": ("TYPE_STRING", 1),
    "prompt_token_ids": ("TYPE_INT32", -1),
}
# Lists that travel as JSON, and only if they have something.
_JSON_OUTPUTS = ("logprobs", "tool_calls", "prompt_logprobs")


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


class Task(StrEnum):
    GENERATE = "generate"
    # The answer's `token_ids` are the prompt's.
    TOKENIZE = "tokenize"
    # The answer's text is that of the prompt's ids.
    DETOKENIZE = "detokenize"


@dataclass(frozen=True)
class Generation:
    # Text, token ids, or chat messages as `parse_messages` gives them.
    prompt: str | list[int] | list[Body]
    sampling: Sampling = field(default_factory=Sampling)
    # Otherwise the whole answer is one final chunk.
    is_streamed: bool = False
    # Whether the answer's text begins with the prompt's.
    echoes: bool = False
    # That of its request.
    tenant: str = ""
    chat: Chat = field(default_factory=Chat)
    task: Task = Task.GENERATE

    @property
    def cache_scope(self) -> str:
        """A key that requests must share to reuse each other's cached prompts. Empty with no tenant and no salt."""
        parts = [self.tenant, self.sampling.cache_salt]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if any(parts) else ""

    @property
    def is_constrained(self) -> bool:
        """Whether it limits the tokens of its answer in a way that takes time to prepare."""
        sampling = self.sampling
        lists = sampling.bad_words or sampling.allowed_token_ids
        return bool(sampling.structure or lists or self.chat.callable_functions)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list) and bool(self.prompt) and isinstance(self.prompt[0], dict)


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"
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
    # What a model thinks before it answers.
    reasoning: str = ""
    # As in the deltas of OpenAI's chat: an `index` and a `function` with more of its `arguments`. A call's first piece
    # also has its `id`, its `type`, and its function's `name`.
    tool_calls: list[Body] = field(default_factory=list)
    # Like `logprobs`, with each token's `id` and `rank` too. The first token's `logprob` and `rank` are null. They all
    # come at once, with the first piece or before it, and so do `prompt_token_ids`.
    prompt_logprobs: list[Body] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)

    @property
    def has_output(self) -> bool:
        return bool(self.token_ids or self.text or self.reasoning or self.tool_calls)

    def add(self, later: "Progress") -> None:
        """Appends a later piece. The pieces of a tool call become one."""
        self.text += later.text
        self.reasoning += later.reasoning
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.prompt_token_ids += later.prompt_token_ids
        for piece in later.tool_calls:
            if call := next((call for call in self.tool_calls if call["index"] == piece["index"]), None):
                call["function"]["arguments"] += piece["function"]["arguments"]
            else:
                self.tool_calls.append(piece | {"function": dict(piece["function"])})
        self.finish, self.usage = later.finish, later.usage


def parse_generation(request: Request) -> Generation:
    """Reads a generation from a request whose tensors are checked."""
    given = {tensor.name: tensor.values() for tensor in request.inputs}
    prompt, named = _read_prompt(given), given.get("task", [b"generate"])[0]
    if (task := next((task for task in Task if task.encode() == named), None)) is None:
        raise invalid(f"'task' must be one of {', '.join(Task)}, not {quoted(named)}")
    if task is Task.DETOKENIZE and "input_ids" not in given:
        raise invalid("the task 'detokenize' needs 'input_ids'")
    if task is Task.GENERATE and not prompt:
        raise invalid("the prompt is empty")
    if guided := [name for name in request.parameters if name.startswith("guided_")]:
        raise invalid(f"{quoted(guided[0])} is not supported here; use 'structured_outputs'")
    is_streamed = bool(given.get("stream", [False])[0])
    # As in Triton's vLLM backend.
    echoes = type(prompt) is str and not given.get("exclude_input_in_output", [is_streamed])[0]
    sampling = parse_sampling(_read_options(request, given, "sampling_parameters", SAMPLING_RULES))
    chat = parse_chat_options(_read_options(request, given, "chat_parameters", CHAT_RULES))
    if "messages" not in given and (asked := given_fields(chat)):
        raise invalid(f"'{min(asked)}' needs 'messages'")
    return Generation(prompt, sampling, is_streamed, echoes and task is Task.GENERATE, request.tenant, chat, task)


def _read_prompt(given: Body) -> Any:
    if len(named := given.keys() & {"text_input", "input_ids", "messages"}) != 1:
        raise invalid("a request needs exactly one of 'text_input', 'input_ids' and 'messages'")
    if "input_ids" in named:
        return given["input_ids"]
    if "messages" in named:
        return parse_messages(load_json(given["messages"][0], DEFAULT_LIMITS))
    try:
        return given["text_input"][0].decode()
    except UnicodeDecodeError:
        raise invalid("'text_input' is not UTF-8") from None


def _read_options(request: Request, given: Body, name: str, rules: dict[str, Rule]) -> Body:
    """The options in an input of JSON, or without it those among the request's parameters."""
    if name not in given:
        options = {name: value for name, value in request.parameters.items() if name in rules}
    elif type(options := load_json(given[name][0], DEFAULT_LIMITS)) is not dict:
        raise invalid(f"'{name}' must be a JSON object")
    return converted(options, rules)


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
    inputs = [first, _text("sampling_parameters", dump_json(given_fields(generation.sampling)))]
    inputs += [Tensor(name, "BOOL", (1,), bytes([value])) for name, value in flags.items()]
    if chat := given_fields(generation.chat):
        inputs.append(_text("chat_parameters", dump_json(chat)))
    return inputs if generation.task is Task.GENERATE else [*inputs, _text("task", generation.task.value)]


def as_outputs(progress: Progress) -> tuple[list[Tensor], Parameters]:
    tensors = [_text("text_output", progress.text), _ids("token_ids", progress.token_ids)]
    tensors += [_text(name, dump_json(items)) for name in _JSON_OUTPUTS if (items := getattr(progress, name))]
    if progress.reasoning:
        tensors.append(_text("reasoning", progress.reasoning))
    if progress.prompt_token_ids:
        tensors.append(_ids("prompt_token_ids", progress.prompt_token_ids))
    if progress.finish is None or progress.usage is None:
        return tensors, {}
    return tensors, {"finish_reason": progress.finish.value, **progress.usage._asdict()}


def parse_progress(outputs: list[Tensor], parameters: Any) -> Progress:
    given = {tensor.name: tensor.values() for tensor in outputs}
    progress = Progress(
        given["text_output"][0].decode(),
        given["token_ids"],
        reasoning=given.get("reasoning", [b""])[0].decode(),
        prompt_token_ids=given.get("prompt_token_ids", []),
        **{name: load_json(given[name][0]) for name in _JSON_OUTPUTS if name in given},
    )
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
