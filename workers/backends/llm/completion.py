"""One request's answer as it grows: its text, its logprobs, and why it ends."""

from ....schemas.wire.generation import Finish, Generation, Progress, Usage
from .decoding import Decoding
from .guard import Guard
from .sampling import Choice
from .sequence import Retention, Sequence
from .text import Detokenizer, StopStrings, Vocabulary


class Completion:
    def __init__(
        self,
        generation: Generation,
        decoding: Decoding,
        prompt: list[int],
        vocabulary: Vocabulary,
        eos_ids: frozenset[int],
        max_length: int,
        guard: Guard | None,
    ) -> None:
        self.decoding, sampling = decoding, generation.sampling
        retention = Retention(sampling.cache_priority, sampling.cache_seconds)
        self.sequence = Sequence(list(prompt), len(prompt), generation.cache_scope, retention)
        self._vocabulary, self._guard = vocabulary, guard
        self._eos_ids = frozenset[int]() if sampling.ignore_eos else eos_ids
        self._last_length = min(len(prompt) + (decoding.max_tokens or max_length), max_length)
        self._detokenizer = Detokenizer(vocabulary, generation.is_chat or all(t in vocabulary.special for t in prompt))
        self._stops = StopStrings(decoding.stop)

    def add(self, choice: Choice) -> Progress:
        """Appends a token, and returns the progress.

        An end-of-sequence token is counted and listed, and has no text.
        """
        sequence, is_eos = self.sequence, choice.token in self._eos_ids
        sequence.tokens.append(choice.token)
        if is_eos or choice.token in self._vocabulary.special:
            text, sure = "", self._stops.add_special(self._vocabulary.bytes_of(choice.token).decode(errors="replace"))
        else:
            sure = self._stops.add(text := self._detokenizer.add(choice.token))
        progress = Progress(sure, [choice.token])
        if choice.logprob is not None:
            others = [self._vocabulary.describe(*alternative) for alternative in choice.alternatives]
            progress.logprobs.append(self._vocabulary.describe(choice.token, choice.logprob) | {"top_logprobs": others})
        if is_eos or self._stops.is_found:
            progress.finish = Finish.STOP
        elif self._guard and self._guard.trips(text):
            progress.finish = Finish.DEGENERATE
        elif len(sequence.tokens) >= self._last_length:
            progress.finish = Finish.LENGTH
        if progress.finish:
            progress.text += self._stops.held
            prompt_length = sequence.prompt_length
            progress.usage = Usage(prompt_length, len(sequence.tokens) - prompt_length, sequence.cached)
        return progress
