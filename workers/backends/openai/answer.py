"""Reads what an engine answers: server-sent events, the chunks in them, and errors."""

from typing import Any

from ....schemas.errors import Code, InferenceError, invalid, quoted
from ....schemas.wire.generation import Finish, Generation, Progress, Usage
from ....schemas.wire.messages import Body, load_json
from .chat import function_by_schema
from .logprobs import answer_logprobs, entries_in, prompt_logprobs
from .served import Dialect
from .tool_calls import CallReader

# vLLM's first chunk repeats the prompt's tokens.
_LONGEST_EVENT = 32 << 20
_FINISHES = {"stop": Finish.STOP, "length": Finish.LENGTH, "tool_calls": Finish.STOP, "eos_token": Finish.STOP}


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
    """Reads one answer, as a stream's chunks or whole. The finish is kept for the end, as the usage may follow it."""

    def __init__(self, generation: Generation, dialect: Dialect) -> None:
        self.finish: Finish | None = None
        self._sampling, self._calls = generation.sampling, CallReader()
        # An unknown engine may ignore the salt, and would then tell a tenant what others have asked.
        self._tells_cached = not (generation.tenant and dialect is Dialect.OTHER)
        self._may_call_several = generation.chat.may_call_several
        self._function = function_by_schema(generation.chat, dialect)
        # llama.cpp holds the very first token to a choice, also where the template has opened the reasoning.
        structure = generation.sampling.structure
        self._may_reason = not (dialect is Dialect.LLAMA_CPP and structure and structure.kind == "choice")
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
        if self._sampling.max_tokens == 0:
            progress, self.finish = Progress(), Finish.LENGTH
            self._told = self.usage._replace(completion_tokens=0)
        else:
            progress = self._read_output(choice)
        # A chat has the prompt's facts beside its choices, and a completion in its choice.
        of_prompt = choice if choice.get("prompt_token_ids") else chunk
        if self._sampling.return_token_ids:
            progress.prompt_token_ids = list(map(int, of_prompt.get("prompt_token_ids") or ()))
        if (count := self._sampling.prompt_logprobs) is not None:
            progress.prompt_logprobs = prompt_logprobs(
                of_prompt["prompt_token_ids"], of_prompt["prompt_logprobs"], count
            )
        return progress if progress != Progress() else None

    def _read_output(self, choice: Body) -> Progress:
        delta = choice.get("delta") or choice.get("message") or {}
        text = choice.get("text") or delta.get("content") or ""
        reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        if type(text) is not str or type(reasoning) is not str:
            raise TypeError
        calls = delta.get("tool_calls") or []
        entries = entries_in(choice.get("logprobs") or {})
        ids = choice.get("token_ids") or [entry["id"] for entry in entries if "id" in entry]
        self._counted += len(ids) or len(entries) or bool(text or reasoning or calls)
        if not self._may_reason:
            text, reasoning = reasoning + text, ""
        if self._function and text:
            text, calls = "", [{"function": {"name": self._function["name"], "arguments": text}}]
        pieces = [piece for call in calls for piece in self._calls.read(call)]
        if (reason := choice.get("finish_reason")) and not self.finish:
            if reason not in _FINISHES:
                raise InferenceError(Code.ABORTED, f"the engine ended the answer with the reason {quoted(reason)}")
            # Engines differ on whether a named call ends with "stop", so the calls themselves decide.
            count = len(self._calls.calls)
            is_cut = _FINISHES[reason] is Finish.LENGTH and (self._may_call_several or count < 2)
            self.finish = Finish.TOOL_CALLS if count and not is_cut else _FINISHES[reason]
            pieces += self._calls.end(is_cut)
        if not self._may_call_several:
            # With some templates llama.cpp goes on to further calls all the same.
            pieces = [piece for piece in pieces if piece["index"] == 0]
        logprobs = [] if self._sampling.logprobs is None else answer_logprobs(entries, self._sampling.logprobs)
        return Progress(text, list(map(int, ids)), logprobs, reasoning=reasoning, tool_calls=pieces)


def _usage_in(chunk: Body) -> Usage | None:
    if usage := chunk.get("usage"):
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Usage(int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0), int(cached or 0))
    # llama.cpp's.
    if timings := chunk.get("timings"):
        cached = int(timings.get("cache_n", 0))
        return Usage(cached + int(timings["prompt_n"]), int(timings["predicted_n"]), cached)
    return None
