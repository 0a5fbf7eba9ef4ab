"""A step of text generation: schedule, run, apply the results. Only one thread calls it."""

import time
from typing import Any, NamedTuple

from ....runtime.logs import Throttle, log
from ....schemas.errors import Code, InferenceError, LoadError
from ....schemas.wire.generation import Progress
from ...cuda.faults import exit_if_gpu_is_lost, is_out_of_memory
from ...generation.generator import Run
from ...model.outcomes import raised
from ..huggingface.libraries import torch
from .completion import Completion
from .decoding import Decoding
from .guard import Guard
from .model.loading import Loaded
from .model.runner import Runner
from .sampling import Choice, Draw, sample, score
from .scheduling import StepScheduler
from .sequence import Sequence, TokenSpan
from .sizing import Sizes
from .text import Vocabulary

# What came of a span. None where it ends before its sequence does.
Outcome = Choice | InferenceError | None
_NOT_NUMBERS = "logits that are NaN or infinite; if its dtype is float16, try bfloat16 or float32"


class _Entry(NamedTuple):
    run: Run
    completion: Completion


class Engine:
    def __init__(
        self, name: str, loaded: Loaded, vocabulary: Vocabulary, sizes: Sizes, *, reuses: bool, guards: bool
    ) -> None:
        self._name, self._loaded, self._guards = name, loaded, guards
        self._vocabulary = vocabulary
        self._runner = Runner(loaded, sizes.layout)
        self.scheduler = StepScheduler(sizes.layout, sizes.max_batch_tokens, sizes.max_sequences, reuses)
        self.max_length = min(sizes.max_length, self.scheduler.max_length or sizes.max_length)
        self.sequences: dict[Run, Sequence] = {}
        self.generated_tokens = 0
        self._entries: dict[Sequence, _Entry] = {}
        self._throttle = Throttle()
        self._try_out(sizes)

    def add(self, run: Run) -> None:
        """Queues a generation, whose prompt has at least one token and fewer than `max_length`."""
        completion = Completion(run, self._loaded, self._vocabulary, self.max_length, Guard() if self._guards else None)
        self.scheduler.add(completion.sequence)
        self.sequences[run], self._entries[completion.sequence] = completion.sequence, _Entry(run, completion)

    def remove(self, run: Run) -> None:
        if sequence := self.sequences.pop(run, None):
            del self._entries[sequence]
            self.scheduler.remove(sequence, time.monotonic())

    def step(self) -> None:
        if not (spans := self.scheduler.schedule(started := time.monotonic())):
            return
        results = list(zip(spans, self._run_apart(spans), strict=True))
        # What a failed span wrote must not be found in the cache.
        sound = [span for span, outcome in results if not isinstance(outcome, InferenceError)]
        self.scheduler.commit(sound)
        seconds_a_token = (time.monotonic() - started) / sum([span.stop - span.start for span in spans])
        for span in spans:
            self._entries[span.sequence].run.spend(seconds_a_token * (span.stop - span.start), 0, 0)
        for span, outcome in results:
            if outcome is not None:
                self._apply(self._entries[span.sequence], outcome)

    def _apply(self, entry: _Entry, outcome: Choice | InferenceError) -> None:
        news: Progress | InferenceError
        sequence = entry.completion.sequence
        is_first = len(sequence.tokens) == sequence.prompt_length
        try:
            news = entry.completion.add(outcome) if isinstance(outcome, Choice) else outcome
        except InferenceError as error:
            news = error
        except Exception as error:
            news = self._as_failure(error)
        if isinstance(news, Progress):
            self.generated_tokens += len(news.token_ids)
            entry.run.spend(0.0, sequence.prompt_length if is_first else 0, len(news.token_ids))
        # A caller that has its last piece finds the blocks free.
        if isinstance(news, InferenceError) or news.finish:
            self.remove(entry.run)
        entry.run.emit(news)

    def _run_apart(self, spans: list[TokenSpan]) -> list[Outcome]:
        """Halves a step that raises until the span at fault stands alone. Running a span twice writes the same KV."""
        try:
            return self._run(spans)
        except Exception as error:
            exit_if_gpu_is_lost()
            ran_out = is_out_of_memory(error)
            if len(spans) == 1 and not (ran_out and spans[0].stop - spans[0].start > 1):
                return [self._as_failure(error)]
        # Only here have the error's frames let go of the step's tensors.
        if ran_out:
            torch.cuda.empty_cache()
            if self._throttle.allows(MemoryError):
                log.warning("a step ran out of memory, and runs in parts; lower max_batch_tokens or kv_cache_tokens")
        if half := len(spans) // 2:
            return self._run_apart(spans[:half]) + self._run_apart(spans[half:])
        sequence, start, stop = spans[0]
        middle = (start + stop) // 2
        (failure,) = self._run_apart([TokenSpan(sequence, start, middle)])
        return [failure] if failure else self._run_apart([TokenSpan(sequence, middle, stop)])

    def _run(self, spans: list[TokenSpan]) -> list[Outcome]:
        logits, row = self._runner.forward(spans), 0
        outcomes: list[Outcome] = [None] * len(spans)
        # By the span's place: its row of the logits, and how to draw from it.
        draws: dict[int, tuple[int, Draw]] = {}
        for place, span in enumerate(spans):
            completion, first, row = self._entries[span.sequence].completion, row, row + span.logit_rows
            try:
                if span.sequence.unscored is not None:
                    self._score(completion, logits[first : row - span.is_last])
                if span.is_last:
                    draws[place] = row - 1, Draw(completion.decoding, span.sequence, completion.bias())
            except InferenceError as error:
                outcomes[place] = error
        if draws:
            rows, wanted = map(list, zip(*draws.values(), strict=True))
            for place, choice in zip(draws, sample(logits if len(rows) == row else logits[rows], wanted), strict=True):
                outcomes[place] = choice or self._not_numbers()
        return outcomes

    def _score(self, completion: Completion, logits: Any) -> None:
        """Scores the prompt's next tokens, with the logits of the tokens before them."""
        start = (completion.sequence.unscored or 0) + 1
        tokens = completion.sequence.tokens[start : start + len(logits)]
        if (choices := score(logits, tokens, completion.sampling.prompt_logprobs or 0) if tokens else []) is None:
            raise self._not_numbers()
        completion.score(choices)

    def _not_numbers(self) -> InferenceError:
        return InferenceError(Code.INTERNAL, f"model '{self._name}' gave {_NOT_NUMBERS}")

    def _as_failure(self, error: Exception) -> InferenceError:
        if self._throttle.allows(type(error)):
            log.error("the model raised", exc_info=error)
        return raised(self._name, error)

    def _try_out(self, sizes: Sizes) -> None:
        """Runs one trial step, bypassing the scheduler so that nothing of it is cached or counted."""
        blocks = [0] if sizes.layout.block_size > 1 else [0, 1]
        sequence = Sequence([0, 0], 2, tables=[blocks.copy() for _ in sizes.layout.windows])
        try:
            (choice,) = sample(self._runner.forward([TokenSpan(sequence, 0, 2)]), [Draw(Decoding(seed=0), sequence)])
        except Exception as error:
            raise LoadError(f"the model's first step raised {type(error).__name__}: {error}") from error
        if choice is None:
            raise LoadError(f"the model's first step gave {_NOT_NUMBERS}")
