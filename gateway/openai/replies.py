"""The bodies and events that answer a request for completions, or for chat completions."""

import dataclasses
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

from ...schemas.wire.generation import Progress, Usage
from ...schemas.wire.messages import Body
from .logprobs import TextOffsets, as_columns, by_token_id, offsets_in_prompt, text_of
from .orders import Order


class Reply(ABC):
    """Builds a response from each choice's progress, in order: piece by piece in `events`, or whole in `body`."""

    # Whether each event's `type` is also its name in the stream. A stream of unnamed events ends with [DONE].
    NAMES_EVENTS = False

    @abstractmethod
    def body(self, wholes: list[Progress]) -> Body: ...

    @abstractmethod
    def events(self, index: int, progress: Progress) -> list[Body]: ...

    def last_events(self) -> list[Body]:
        """What follows once every choice has finished."""
        return []

    def failure_events(self, error: Body) -> list[Body]:
        """What ends a stream that has begun. `error` is as in the body of a refusal."""
        return [{"error": error}]


class _ChoicesReply(Reply):
    """What completions and chat completions share: a list of choices, and their usage."""

    _ID_PREFIX: str
    _BODY: str
    _EVENT: str

    def __init__(self, model: str, order: Order) -> None:
        self._head = {"id": self._ID_PREFIX + secrets.token_hex(16), "created": int(time.time()), "model": model}
        self._order, self._sampling = order, order.generations[0].sampling
        # By prompt.
        self._usages: defaultdict[int, list[Usage]] = defaultdict(list)

    def last_events(self) -> list[Body]:
        return [self._event() | {"usage": self._usage()}] if self._order.streams_usage else []

    def _body(self, choices: list[Body]) -> Body:
        return {**self._head, "object": self._BODY, "choices": choices, "usage": self._usage()}

    def _event(self, *choices: Body) -> Body:
        event = {**self._head, "object": self._EVENT, "choices": list(choices)}
        return event | {"usage": None} if self._order.streams_usage else event

    def _choice(self, index: int, progress: Progress, content: Body, logprobs: Body | None) -> Body:
        if progress.usage:
            self._usages[index // self._order.choices_each].append(progress.usage)
        choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": progress.finish}
        return choice | {"token_ids": progress.token_ids} if self._sampling.return_token_ids else choice

    def _has_news(self, progress: Progress) -> bool:
        has_ids = self._sampling.return_token_ids and progress.token_ids
        return bool(progress.text or progress.reasoning or progress.logprobs or progress.finish or has_ids)

    def _about_prompt(self, progress: Progress) -> Body:
        """The fields that vLLM adds on request, from a choice's first piece."""
        fields: Body = {"prompt_token_ids": progress.prompt_token_ids} if self._sampling.return_token_ids else {}
        if (alternatives := self._order.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = by_token_id(progress.prompt_logprobs, alternatives)
        return fields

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


class _FirstPieces:
    """Holds back a choice's pieces that only describe its prompt, and joins them to its first piece of answer."""

    def __init__(self) -> None:
        self._held: defaultdict[int, Progress] = defaultdict(Progress)
        self.started: set[int] = set()

    def take(self, index: int, progress: Progress) -> Progress | None:
        self._held[index].add(progress)
        if not (progress.has_output or progress.logprobs or progress.finish):
            return None
        self.started.add(index)
        return self._held.pop(index)


class ChatReply(_ChoicesReply):
    _ID_PREFIX, _BODY, _EVENT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, order: Order) -> None:
        super().__init__(model, order)
        generation = order.generations[0]
        last: Any = generation.prompt[-1]
        is_echoed = order.echoes and last["role"] == "assistant" and type(last["content"]) is str
        self._echo: str = last["content"] if is_echoed else ""
        # An empty delta would turn the null beside tool calls into "" for a client that adds the deltas up.
        self._no_text = None if generation.chat.callable_functions else ""
        self._first_pieces = _FirstPieces()
        # The choices that have made a call.
        self._calling: set[int] = set()

    def body(self, wholes: list[Progress]) -> Body:
        choices = []
        for index, whole in enumerate(wholes):
            text = self._echo + whole.text or (None if whole.tool_calls else "")
            message = {"role": "assistant", "content": text, "refusal": None, **_reasoning_of(whole)}
            if whole.tool_calls:
                message["tool_calls"] = [{k: v for k, v in call.items() if k != "index"} for call in whole.tool_calls]
            choices.append(self._choice(index, whole, {"message": message}, self._logprobs(whole)))
        return self._body(choices) | self._about_prompt(wholes[0])

    def events(self, index: int, progress: Progress) -> list[Body]:
        events = []
        if not self._first_pieces.started:
            if not (first := self._first_pieces.take(index, progress)):
                return []
            events, progress = self._opening_events(first), first
        if not progress.tool_calls:
            return [*events, self._delta_event(index, progress)] if self._has_news(progress) else events
        self._calling.add(index)
        # The `openai` package only reports a call as done in a chunk after that call's last.
        if self._has_news(before := dataclasses.replace(progress, finish=None, usage=None)):
            events.append(self._delta_event(index, before))
        events += [self._bare_event(index, {"tool_calls": [piece]}) for piece in progress.tool_calls]
        if progress.finish:
            events.append(self._delta_event(index, Progress(finish=progress.finish, usage=progress.usage)))
        return events

    def _opening_events(self, first: Progress) -> list[Body]:
        """A chunk with the role for every choice. The `openai` package needs to meet the choices in order."""
        delta = {"role": "assistant", "content": self._echo or self._no_text}
        events = [self._bare_event(index, delta) for index in range(self._order.choice_count)]
        events[0] |= self._about_prompt(first)
        return events

    def _bare_event(self, index: int, delta: Body) -> Body:
        return self._event(self._choice(index, Progress(), {"delta": delta}, None))

    def _delta_event(self, index: int, progress: Progress) -> Body:
        ends_in_text = progress.finish and index not in self._calling
        delta = {"content": progress.text or ("" if ends_in_text else self._no_text), **_reasoning_of(progress)}
        return self._event(self._choice(index, progress, {"delta": delta}, self._logprobs(progress)))

    def _logprobs(self, progress: Progress) -> Body | None:
        return None if self._sampling.logprobs is None else {"content": progress.logprobs, "refusal": None}


def _reasoning_of(progress: Progress) -> Body:
    # vLLM's clients read the first, and DeepSeek's and llama.cpp's the second.
    return dict.fromkeys(("reasoning", "reasoning_content"), progress.reasoning) if progress.reasoning else {}


class CompletionReply(_ChoicesReply):
    _ID_PREFIX, _BODY, _EVENT = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, order: Order) -> None:
        super().__init__(model, order)
        self._first_pieces = _FirstPieces()
        self._offsets: dict[int, TextOffsets] = {}

    def body(self, wholes: list[Progress]) -> Body:
        return self._body([self._first_choice(index, whole) for index, whole in enumerate(wholes)])

    def events(self, index: int, progress: Progress) -> list[Body]:
        if index not in self._first_pieces.started:
            first = self._first_pieces.take(index, progress)
            return [self._event(self._first_choice(index, first))] if first else []
        return [self._event(self._text_choice(index, progress))] if self._has_news(progress) else []

    def _first_choice(self, index: int, progress: Progress) -> Body:
        echo, scored = "", progress.prompt_logprobs if self._order.echoes else []
        if self._order.echoes:
            prompt = self._order.generations[index // self._order.choices_each].prompt
            echo = prompt if isinstance(prompt, str) else text_of(scored)
        self._offsets[index] = TextOffsets(len(echo))
        choice = self._text_choice(index, progress)
        choice["text"] = echo + choice["text"]
        if scored and (alternatives := self._sampling.logprobs) is not None:
            columns = as_columns(scored, offsets_in_prompt(scored, echo), alternatives)
            choice["logprobs"] = {name: values + choice["logprobs"][name] for name, values in columns.items()}
        return choice | self._about_prompt(progress)

    def _text_choice(self, index: int, progress: Progress) -> Body:
        logprobs = None
        if (alternatives := self._sampling.logprobs) is not None:
            logprobs = as_columns(progress.logprobs, self._offsets[index].take(progress.logprobs), alternatives)
        return self._choice(index, progress, {"text": progress.text}, logprobs)
