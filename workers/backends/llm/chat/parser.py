"""Splits an answer's text into reasoning, content and tool calls as it comes, however it was cut into pieces.

Reasoning can only begin an answer, and calls can only end it. A grammar keeps the calls to their format, so the parser
only has to find them. White space next to a tag belongs to neither side.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from .....schemas.wire.generation import Progress
from ....generation.tool_calls import call_piece, call_start
from ..text import start_of_part
from .calls import CallFormat
from .template import ThinkingTags


class Expected(NamedTuple):
    """What an answer may hold beside its content."""

    thinking: ThinkingTags | None = None
    # The prompt has opened the reasoning.
    starts_thinking: bool = False
    calls: CallFormat | None = None
    names: tuple[str, ...] = ()
    # A grammar covers all that follows the reasoning. Calls can then only stand at its start.
    is_strict: bool = False
    # Whether white space before the content counts, as it does for a regular expression.
    is_verbatim: bool = False
    # A call that equals an earlier one is left out.
    drops_repeats: bool = False


class AnswerParser:
    def __init__(self, expected: Expected) -> None:
        self._expected, self._held = expected, ""
        self._triggers = expected.calls.triggers(list(expected.names)) if expected.calls else []
        self._may_think = expected.thinking is not None
        self._trims = expected.starts_thinking or (expected.is_strict and not expected.is_verbatim)
        # Each state takes what it can from `_held`, and returns whether the next one should go on.
        self._state: Callable[[Progress], bool] = self._reasoning if expected.starts_thinking else self._start
        # Each call's name and arguments, as one text.
        self.calls: list[str] = []
        self.has_dropped_repeat = False
        # The newest call, for as long as it may turn out to be a repeat.
        self._unsent = Progress()
        self._nesting = _Nesting()

    @property
    def is_thinking(self) -> bool:
        return self._state == self._reasoning

    def add(self, text: str) -> Progress:
        """Appends text, and returns what is now sure."""
        self._held += text
        progress = Progress()
        while self._state(progress):
            pass
        return progress

    def finish(self) -> Progress:
        """What was held back. The start of a call that has no name yet is dropped."""
        if self.is_thinking:
            return Progress(reasoning=self._held.rstrip())
        return Progress(self._held if self._state in (self._start, self._content) else "")

    def _start(self, progress: Progress) -> bool:
        text = self._held.lstrip()
        if self._trims:
            self._held = text
        thinking = [self._expected.thinking.opening] if self._may_think and self._expected.thinking else []
        if thinking and text.startswith(thinking[0]):
            self._held, self._state, self._trims = text.removeprefix(thinking[0]), self._reasoning, True
        elif text.startswith(tuple(self._triggers)):
            self._state = self._name
        elif any(tag.startswith(text) for tag in (*thinking, *self._triggers)) or (self._trims and not text):
            return False
        else:
            self._state = self._content
        return True

    def _reasoning(self, progress: Progress) -> bool:
        assert self._expected.thinking
        closing = self._expected.thinking.closing
        if self._trims:
            self._held = self._held.lstrip()
        text, is_found = self._take_until([closing])
        progress.reasoning += text
        self._trims = self._trims and not text
        if is_found:
            # A grammar starts with the next token, so it has not seen the rest of this one.
            is_constrained = self._expected.is_strict or self._triggers
            self._held = "" if is_constrained else self._held.removeprefix(closing)
            self._state, self._may_think, self._trims = self._start, False, not self._expected.is_verbatim
        return is_found

    def _content(self, progress: Progress) -> bool:
        text, is_found = self._take_until([] if self._expected.is_strict else self._triggers)
        progress.text += text
        if is_found:
            self._state = self._name
        return is_found

    def _name(self, progress: Progress) -> bool:
        form = self._expected.calls
        assert form
        before = re.escape(form.between or "") if self.calls else re.escape(form.opening)
        if not (found := re.search(rf"{before}([\w.:/-]+?){re.escape(form.middle)}(?=\{{)", self._held)):
            return False
        self._unsent.tool_calls.append(call_start(len(self.calls), found[1]))
        self._held, self._state = self._held[found.end() :], self._arguments
        self.calls.append(found[1])
        return True

    def _arguments(self, progress: Progress) -> bool:
        end = self._nesting.end_in(self._held)
        text, self._held = self._held[:end], "" if end is None else self._held[end:]
        if text:
            self._unsent.add(Progress(tool_calls=[call_piece(len(self.calls) - 1, text)]))
            self.calls[-1] += text
        *earlier, newest = self.calls
        if not (self._expected.drops_repeats and any(call.startswith(newest) for call in earlier)):
            progress.add(self._unsent)
            self._unsent = Progress()
        if end is not None:
            self._state, self.has_dropped_repeat = self._name, bool(self._unsent.tool_calls)
        return end is not None and not self.has_dropped_repeat

    def _take_until(self, tags: list[str]) -> tuple[str, bool]:
        """Takes the text before the first tag, or what is sure to come before one, and says whether there is a tag."""
        held = self._held
        starts = [start for tag in tags if (start := held.find(tag)) >= 0]
        end = min(starts or (start_of_part(held, tag) for tag in tags), default=len(held))
        text = held[:end].rstrip() if tags else held
        self._held = held[end if starts else len(text) :]
        return text, bool(starts)


class _Nesting:
    """Follows a JSON object to its end."""

    def __init__(self) -> None:
        self._depth, self._is_in_string, self._is_escaped = 0, False, False

    def end_in(self, text: str) -> int | None:
        for place, character in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return place + 1
        return None
