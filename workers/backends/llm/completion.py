"""One request's answer as it grows: its text, its logprobs, and why it ends."""

import numpy as np

from ....schemas.wire.generation import Finish, Progress, Usage
from ....schemas.wire.messages import Body
from ...generation.generator import Run
from .chat.parser import AnswerParser
from .guard import Guard
from .masks import TokenMask
from .model.loading import Loaded
from .planning import Plan
from .sampling import Choice
from .sequence import Retention, Sequence
from .text import Detokenizer, StopStrings, Vocabulary


class Completion:
    def __init__(self, run: Run, loaded: Loaded, vocabulary: Vocabulary, max_length: int, guard: Guard | None) -> None:
        assert run.tokens
        generation, prompt, sampling = run.generation, run.tokens, run.generation.sampling
        self.sampling, self.decoding = sampling, loaded.defaults.updated(sampling)
        retention = Retention(sampling.cache_priority, sampling.cache_seconds)
        self.sequence = Sequence(list(prompt), len(prompt), generation.cache_scope, retention)
        self.sequence.is_background = run.is_background
        self._vocabulary, self._guard = vocabulary, guard
        plan: Plan = run.plan
        self._plan = plan
        self._parser = AnswerParser(plan.expected)
        # A stop string could cut an answer short of the form that was asked for.
        self._stops = StopStrings(
            () if plan.expected.is_strict else self.decoding.stop, sampling.include_stop_str_in_output
        )
        self._ends = frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else loaded.eos_ids)
        if plan.matcher:
            self._ends |= vocabulary.special_in(*self.decoding.stop, whole=True)
        self._mask = TokenMask(sampling, plan, self._ends, loaded.vocab_size)
        most = max_length if self.decoding.max_tokens is None else self.decoding.max_tokens
        self._last_length = min(len(prompt) + most, max_length)
        is_new = generation.is_chat and not generation.chat.continue_final_message
        begins_text = is_new or all(token in vocabulary.special for token in prompt)
        self._detokenizer = Detokenizer(vocabulary, begins_text and not plan.expected.is_strict)
        self._prompt_logprobs: list[Body] = []
        if sampling.prompt_logprobs is not None:
            self.sequence.unscored = 0
            self._prompt_logprobs = [self._entry(Choice(prompt[0]), has_ids=True)]

    @property
    def _answered(self) -> int:
        return len(self.sequence.tokens) - self.sequence.prompt_length

    def score(self, choices: list[Choice]) -> None:
        """Notes the logprobs of the prompt's next tokens."""
        self._prompt_logprobs += [self._entry(choice, has_ids=True) for choice in choices]
        scored = len(self._prompt_logprobs)
        self.sequence.unscored = scored - 1 if scored < self.sequence.prompt_length else None

    def bias(self) -> np.ndarray | None:
        """What to add to the logits of its next token. Raises InferenceError if there can be none."""
        return self._mask.bias(self.sequence.tokens, self._answered, self._parser.is_thinking)

    def add(self, choice: Choice) -> Progress:
        """Appends a token, and returns the progress.

        A token that ends the answer is counted and listed, and has no text.
        """
        sequence = self.sequence
        progress = self._add(choice) if len(sequence.tokens) < self._last_length else Progress()
        if not progress.finish and len(sequence.tokens) >= self._last_length:
            progress.finish = Finish.LENGTH
        if progress.finish:
            self._finish(progress)
        progress.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, []
        return progress

    def _add(self, choice: Choice) -> Progress:
        token, matcher, was_thinking = choice.token, self._plan.matcher, self._parser.is_thinking
        is_end = token in self._ends and (matcher is None or was_thinking or matcher.may_end)
        self.sequence.tokens.append(token)
        text = self._text_of(token, is_end)
        progress = self._parser.add(text)
        is_thinking = self._parser.is_thinking
        if self._answered > self.sampling.min_tokens:
            progress.text = self._stops.add(progress.text)
            if not (text or is_thinking or self._stops.is_found) and token in self._vocabulary.special:
                progress.text += self._stops.add_special(self._vocabulary.spell([token]))
        if matcher and was_thinking and not is_thinking:
            matcher.reset()
            self._detokenizer = Detokenizer(self._vocabulary, begins_text=False)
        elif matcher and not (is_end or is_thinking):
            matcher.add(token)
        progress.token_ids = [token]
        if choice.logprob is not None:
            progress.logprobs = [self._entry(choice)]
        is_over = is_end or self._stops.is_found or self._parser.has_dropped_repeat
        if is_over or (matcher and not is_thinking and matcher.must_end):
            progress.finish = Finish.TOOL_CALLS if self._parser.calls else Finish.STOP
        elif self._guard and self._guard.trips(text):
            progress.finish = Finish.DEGENERATE
        return progress

    def _text_of(self, token: int, is_end: bool) -> str:
        sampling, is_strict = self.sampling, self._plan.expected.is_strict
        if is_end and (is_strict or not sampling.include_stop_str_in_output):
            return ""
        if token in self._vocabulary.special:
            is_spoken = token in self._plan.spoken or not sampling.skip_special_tokens
            return self._vocabulary.spell([token]) if is_spoken else ""
        return self._detokenizer.add(token)

    def _finish(self, progress: Progress) -> None:
        if not self._stops.is_found:
            rest = self._parser.finish()
            progress.reasoning += rest.reasoning
            progress.text += self._stops.add(rest.text) + self._stops.held
        progress.usage = Usage(self.sequence.prompt_length, self._answered, self.sequence.cached)

    def _entry(self, choice: Choice, has_ids: bool = False) -> Body:
        def describe(token: int, logprob: float | None, rank: int | None) -> Body:
            return self._vocabulary.describe(token, logprob) | ({"id": token, "rank": rank} if has_ids else {})

        others = [describe(*alternative, rank) for rank, alternative in enumerate(choice.alternatives, 1)]
        return describe(choice.token, choice.logprob, choice.rank) | {"top_logprobs": others}
