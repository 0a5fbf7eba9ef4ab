"""A step of text generation: schedule, run, apply the results. Only one thread calls it."""

import time
from typing import NamedTuple

from ....runtime.logs import Throttle, log
from ....schemas.errors import Code, InferenceError, LoadError
from ....schemas.wire.generation import Progress
from ...cuda.faults import exit_if_gpu_is_lost, is_out_of_memory
from ...generation.generator import Run
from ...model.outcomes import raised
from .completion import Completion
from .decoding import Decoding
from .guard import Guard
from .libraries import torch
from .model.loading import Loaded
from .model.runner import Runner
from .sampling import Choice, Draw, sample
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
    def __init__(self, name: str, loaded: Loaded, sizes: Sizes, *, reuses: bool, guards: bool) -> None:
        self._name, self._loaded, self._guards = name, loaded, guards
        self._vocabulary = Vocabulary(loaded.tokenizer.backend_tokenizer)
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
        assert run.tokens
        guard = Guard() if self._guards else None
        decoding = self._loaded.defaults.updated(run.generation.sampling)
        completion = Completion(
            run.generation, decoding, run.tokens, self._vocabulary, self._loaded.eos_ids, self.max_length, guard
        )
        self.scheduler.add(completion.sequence)
        self.sequences[run], self._entries[completion.sequence] = completion.sequence, _Entry(run, completion)

    def remove(self, run: Run) -> None:
        if sequence := self.sequences.pop(run, None):
            del self._entries[sequence]
            self.scheduler.remove(sequence, time.monotonic())

    def step(self) -> None:
        if not (spans := self.scheduler.schedule(time.monotonic())):
            return
        results = list(zip(spans, self._run_apart(spans), strict=True))
        # What a failed span wrote must not be found in the cache.
        sound = [span for span, outcome in results if not isinstance(outcome, InferenceError)]
        self.scheduler.commit(sound)
        for span, outcome in results:
            if outcome is not None:
                self._apply(self._entries[span.sequence], outcome)

    def _apply(self, entry: _Entry, outcome: Choice | InferenceError) -> None:
        news: Progress | InferenceError
        try:
            news = entry.completion.add(outcome) if isinstance(outcome, Choice) else outcome
        except Exception as error:
            news = self._as_failure(error)
        self.generated_tokens += isinstance(news, Progress)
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
        logits = self._runner.forward(spans)
        draws = [
            Draw(self._entries[span.sequence].completion.decoding, span.sequence) for span in spans if span.is_last
        ]
        choices = iter(sample(logits, draws) if draws else ())
        return [(next(choices) or self._not_numbers()) if span.is_last else None for span in spans]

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
