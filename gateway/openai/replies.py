"""The bodies and events that answer a request for completions, or for chat completions."""

import codecs
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict

from ...schemas.wire.generation import Progress, Usage
from ...schemas.wire.messages import Body
from .orders import Order


class Reply(ABC):
    """Builds the response from each choice's progress, in order: piece by piece in `event`, or whole in `body`."""

    _ID_PREFIX: str
    _BODY: str
    _EVENT: str

    def __init__(self, model: str, order: Order) -> None:
        self._head = {"id": self._ID_PREFIX + secrets.token_hex(16), "created": int(time.time()), "model": model}
        self._order, self._has_logprobs = order, order.generations[0].sampling.logprobs is not None
        # By prompt.
        self._usages: defaultdict[int, list[Usage]] = defaultdict(list)
        self._started: set[int] = set()

    def body(self, wholes: list[Progress]) -> Body:
        choices = [self._choice(index, whole) for index, whole in enumerate(wholes)]
        return {**self._head, "object": self._BODY, "choices": choices, "usage": self._usage()}

    def event(self, index: int, progress: Progress) -> Body | None:
        """The event for a choice's progress, or None where there is nothing to tell."""
        if index in self._started and not (progress.text or progress.logprobs or progress.finish):
            return None
        event = {**self._head, "object": self._EVENT, "choices": [self._choice(index, progress)]}
        return event | {"usage": None} if self._order.streams_usage else event

    def usage_event(self) -> Body:
        return {**self._head, "object": self._EVENT, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, progress: Progress) -> Body:
        if progress.usage:
            self._usages[index // self._order.choices_each].append(progress.usage)
        logprobs = self._logprobs(index, progress.logprobs) if self._has_logprobs else None
        content = self._content(progress.text, is_first=index not in self._started)
        self._started.add(index)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": progress.finish}

    def _usage(self) -> Body:
        """Adds up the tokens. A prompt counts once, and as cached only as far as no choice had to compute it."""
        prompts = self._usages.values()
        prompt_tokens = sum(choices[0].prompt_tokens for choices in prompts)
        completion_tokens = sum(usage.completion_tokens for choices in prompts for usage in choices)
        cached_tokens = sum(min(usage.cached_tokens for usage in choices) for choices in prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    @abstractmethod
    def _content(self, text: str, is_first: bool) -> Body: ...

    @abstractmethod
    def _logprobs(self, index: int, entries: list[Body]) -> Body: ...


class ChatReply(Reply):
    _ID_PREFIX, _BODY, _EVENT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str, is_first: bool) -> Body:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta": message} if self._order.is_streamed else {"message": message | {"refusal": None}}

    def _logprobs(self, index: int, entries: list[Body]) -> Body:
        return {"content": entries, "refusal": None}


class CompletionReply(Reply):
    _ID_PREFIX, _BODY, _EVENT = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, order: Order) -> None:
        super().__init__(model, order)
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _content(self, text: str, is_first: bool) -> Body:
        return {"text": text}

    def _logprobs(self, index: int, entries: list[Body]) -> Body:
        return {
            "tokens": [_spelled(entry) for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            # The chosen token is always among them.
            "top_logprobs": [{_spelled(one): one["logprob"] for one in (*e["top_logprobs"], e)} for e in entries],
            "text_offset": [self._offsets[index].take(entry) for entry in entries],
        }


class _Offsets:
    """Where each token begins in a choice's text, in characters. Tokens that share a character share its offset."""

    def __init__(self) -> None:
        self._decoder, self._next = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def take(self, entry: Body) -> int:
        offset = self._next
        self._next += len(self._decoder.decode(_bytes_of(entry)))
        return offset


def _bytes_of(entry: Body) -> bytes:
    return bytes(entry["bytes"]) if entry.get("bytes") else entry["token"].encode()


def _spelled(entry: Body) -> str:
    """A token's text, with partial characters spelled out: tokens are keys here, so they must not all be U+FFFD."""
    data = _bytes_of(entry)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
