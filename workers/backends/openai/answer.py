"""Reads what an engine answers: server-sent events, the chunks in them, and errors."""

from typing import Any

from ....schemas.errors import Code, InferenceError, invalid, quoted
from ....schemas.wire.generation import Finish, Progress, Usage
from ....schemas.wire.messages import Body, load_json

# vLLM's first chunk repeats the prompt's tokens.
_LONGEST_EVENT = 32 << 20
_FINISHES = {"stop": Finish.STOP, "length": Finish.LENGTH, "tool_calls": Finish.STOP, "eos_token": Finish.STOP}
# What OpenAI gives for a token that cannot occur, since JSON has no infinity.
_LEAST_LOGPROB = -9999.0


def refusal(status: int, body: Any) -> InferenceError:
    """Converts an engine's error, as JSON or text. UNAVAILABLE means that no other request would do better."""
    for key in ("error", "message", "detail"):
        body = body.get(key) or body if type(body) is dict else body
    message = str(body)[:1000]
    if status in (401, 403):
        # Its message may repeat a part of the key.
        return InferenceError(Code.UNAVAILABLE, f"the engine answered {status}; check api_key_variable")
    if 300 <= status < 400:
        return InferenceError(Code.UNAVAILABLE, f"the engine answered {status}, and redirects are not followed")
    if status in (404, 502, 503, 504):
        return InferenceError(Code.UNAVAILABLE, f"the engine answered {status}: {message}")
    if status == 429:
        return InferenceError(Code.RESOURCE_EXHAUSTED, f"the engine is overloaded: {message}", retry_after=1.0)
    return invalid(message) if 400 <= status < 500 else InferenceError(Code.INTERNAL, f"the engine failed: {message}")


class Events:
    """Splits a stream, however it was cut into pieces, into the data of its events."""

    def __init__(self) -> None:
        self._rest, self._data = b"", b""

    def feed(self, piece: bytes) -> list[bytes]:
        *lines, self._rest = (self._rest + piece).split(b"\n")
        events: list[bytes] = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
            elif not line.strip() and self._data:
                events.append(self._data.strip())
                self._data = b""
        if len(self._rest) + len(self._data) > _LONGEST_EVENT:
            raise InferenceError(Code.INTERNAL, f"the engine sent an event of over {_LONGEST_EVENT >> 20} MiB")
        return events


class AnswerReader:
    """Reads one stream's chunks. The finish is kept for the end, because the usage may come after it."""

    def __init__(self, alternatives: int | None, tells_cached: bool = True) -> None:
        self.finish: Finish | None = None
        self._alternatives, self._tells_cached = alternatives, tells_cached
        self._told: Usage | None = None
        self._counted = 0

    @property
    def usage(self) -> Usage:
        """The tokens used so far. Until the engine tells, a chunk without ids counts as one token."""
        return self._told or Usage(0, self._counted, 0)

    def read(self, event: bytes) -> Progress | None:
        try:
            chunk = load_json(event)
        except InferenceError:
            raise InferenceError(Code.INTERNAL, f"the engine sent {quoted(event)}, which is not JSON") from None
        try:
            return self._read(chunk)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InferenceError(Code.INTERNAL, f"the engine sent {quoted(event)}, which is not a chunk") from None

    def _read(self, chunk: Body) -> Progress | None:
        if error := chunk.get("error") or (chunk.get("object") == "error" and chunk):
            status = error.get("code") if type(error) is dict else None
            raise refusal(status if type(status) is int else 500, error)
        if usage := _usage_in(chunk):
            self._told = usage if self._tells_cached else usage._replace(cached_tokens=0)
        if not chunk.get("choices"):
            return None
        choice = chunk["choices"][0]
        if reason := choice.get("finish_reason"):
            if reason not in _FINISHES:
                raise InferenceError(Code.ABORTED, f"the engine ended the answer with the reason {quoted(reason)}")
            self.finish = _FINISHES[reason]
        text = choice.get("text") or (choice.get("delta") or {}).get("content") or ""
        if type(text) is not str:
            raise TypeError
        entries = _entries_in(choice.get("logprobs") or {})
        ids = choice.get("token_ids") or [entry["id"] for entry in entries if "id" in entry]
        self._counted += len(ids) or len(entries) or bool(text)
        logprobs = [] if self._alternatives is None else [self._with_alternatives(entry) for entry in entries]
        return Progress(text, list(map(int, ids)), logprobs) if text or ids or logprobs else None

    def _with_alternatives(self, entry: Body) -> Body:
        others = sorted(map(_logprob, entry.get("top_logprobs") or []), key=lambda other: -other["logprob"])
        return {**_logprob(entry), "top_logprobs": others[: self._alternatives]}


def _usage_in(chunk: Body) -> Usage | None:
    if usage := chunk.get("usage"):
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Usage(int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0), int(cached or 0))
    # llama.cpp's.
    if timings := chunk.get("timings"):
        cached = int(timings.get("cache_n", 0))
        return Usage(cached + int(timings["prompt_n"]), int(timings["predicted_n"]), cached)
    return None


def _entries_in(logprobs: Body) -> list[Body]:
    """Reads logprobs as entries. Chat has a list of them, and completions have parallel lists, except llama.cpp's."""
    if "tokens" not in logprobs:
        return logprobs.get("content") or []
    tokens = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        {"token": token, "logprob": own, "top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()]}
        for token, own, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True)
    ]


def _logprob(entry: Body) -> Body:
    token, logprob = entry["token"], entry["logprob"]
    logprob = _LEAST_LOGPROB if logprob is None else max(_LEAST_LOGPROB, logprob)
    return {"token": token, "bytes": entry.get("bytes") or list(token.encode()), "logprob": logprob}
