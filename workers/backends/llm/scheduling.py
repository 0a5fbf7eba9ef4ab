"""Which tokens go through the model in the next step.

1. `running` and then `waiting` is the order of arrival, and both tokens and blocks are given out in that order.
2. A sequence starts only in a step that takes all the older ones to their newest token. So only the newest can be
   partway through its prompt, decodes come first, and the budget has a token for each.
3. When blocks run out the newest gives up its own, to be recomputed. So the oldest always gets on.
4. Background sequences wait behind live ones, and give up their blocks before any live one does.

One thread changes it. Others may call `has_room` and `cached_length` and read the attributes, which may be stale.
"""

from .kv.cache import KVCache
from .sequence import Layout, Sequence, TokenSpan

# Each of a scored span's tokens has a row of logits, as wide as the vocabulary.
_MOST_SCORED = 256


class StepScheduler:
    def __init__(self, layout: Layout, token_budget: int, max_sequences: int, reuse: bool = True) -> None:
        self.cache = KVCache(layout, reuse)
        self.token_budget, self.max_sequences = token_budget, min(max_sequences, token_budget)
        # The longest sequence that the pool can hold alone.
        self.max_length = self.cache.max_length
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        # Computed or found in the cache. Recomputing does not count.
        self.prompt_tokens = 0
        self._block_size = layout.block_size
        # For each sequence that has ever started, its part of `prompt_tokens`.
        self._counted: dict[Sequence, int] = {}
        # The first in line did not fit, and its prompt is not matched again until some sequence leaves.
        self._is_full = False

    @property
    def kv_use(self) -> float:
        """The share of the fullest group's blocks that sequences hold."""
        return max(len(group.pool.holders) / group.pool.size for group in self.cache.groups)

    def cached_length(self, tokens: list[int], salt: str) -> int:
        return len(self.cache.match(tokens, salt)) * self._block_size

    def has_room(self, prompt_tokens: int, is_background: bool = False) -> bool:
        """Whether it fits after those ahead of it, if nothing of it is cached and every sequence grows by a block."""
        sequences = self.running + [one for one in self.waiting[:] if is_background or not one.is_background]
        if not sequences:
            return True
        return len(sequences) < self.max_sequences and self._fits(
            self.cache.cost(prompt_tokens + self._block_size, []), sequences
        )

    def add(self, sequence: Sequence) -> None:
        if not sequence.tokens:
            raise ValueError("a sequence needs at least one token")
        self._check_length(sequence)
        place = len(self.waiting) if sequence.is_background else self._count_live_waiting()
        self.waiting.insert(place, sequence)
        self._is_full &= place > 0

    def remove(self, sequence: Sequence, now: float) -> None:
        """Removes a sequence in any state, even between `schedule` and `commit`, or a second time."""
        if self.cache.is_open(sequence):
            self.running.remove(sequence)
            self.cache.close(sequence, now)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._counted.pop(sequence, None)
        self._is_full = False

    def schedule(self, now: float) -> list[TokenSpan]:
        """Chooses the next step's spans. Those that are never committed are scheduled again."""
        spans: list[TokenSpan] = []
        budget, preemptions = self.token_budget, self.preemptions
        while budget and (not spans or spans[-1].is_last):
            if len(spans) == len(self.running) and (self.preemptions > preemptions or not self._start_next(spans)):
                break
            sequence = self.running[len(spans)]
            most = budget if sequence.unscored is None else min(budget, _MOST_SCORED)
            stop = self.cache.extend(sequence, min(len(sequence.tokens), sequence.computed + most), now)
            if stop > sequence.computed:
                spans.append(TokenSpan(sequence, sequence.computed, stop))
                budget -= stop - sequence.computed
            else:
                self._check_length(sequence)
                # A background sequence may be older than this one, and have its span already.
                if (place := self._preempt(now)) < len(spans):
                    _, start, stop = spans.pop(place)
                    budget += stop - start
        return spans

    def commit(self, spans: list[TokenSpan]) -> None:
        """Records a forward pass. By the next step, each sequence that it completed has a new token or is removed."""
        for sequence, _, stop in spans:
            if self.cache.is_open(sequence):
                self.cache.advance(sequence, stop)
                self._count(sequence)

    def _start_next(self, spans: list[TokenSpan]) -> bool:
        if not self.waiting or self._is_full or len(self.running) >= self.max_sequences:
            return False
        sequence = self.waiting[0]
        prefix = self.cache.match(sequence.tokens[: sequence.first_logits + 1], sequence.salt)
        if self.cache.reuse and any(self._computes_block(span, sequence, len(prefix)) for span in spans):
            return False
        if self.running and not self._fits(self.cache.cost(len(sequence.tokens), prefix), self.running):
            # A prefill gives blocks back when it is committed. Decodes only use up more.
            self._is_full = all(span.stop - span.start == 1 for span in spans)
            return False
        self.cache.open(sequence, prefix)
        self.running.append(sequence)
        del self.waiting[0]
        if sequence not in self._counted:
            sequence.cached = min(sequence.computed, sequence.prompt_length)
        self._count(sequence)
        return True

    def _computes_block(self, span: TokenSpan, sequence: Sequence, position: int) -> bool:
        """Whether the span completes this block of another sequence, which then does better to wait a step."""
        stop = (position + 1) * self._block_size
        return (
            span.start < stop <= min(span.stop, sequence.first_logits)
            and span.sequence.salt == sequence.salt
            and span.sequence.tokens[:stop] == sequence.tokens[:stop]
        )

    def _fits(self, costs: list[int], others: list[Sequence]) -> bool:
        spare = self.cache.spare(others, growth=self._block_size)
        return all(cost <= left for cost, left in zip(costs, spare, strict=True))

    def _count_live_waiting(self) -> int:
        return sum(not sequence.is_background for sequence in self.waiting)

    def _preempt(self, now: float) -> int:
        """Preempts the newest background sequence, or else the newest. Returns the place that it had in `running`."""
        place = max(range(len(self.running)), key=lambda index: (self.running[index].is_background, index))
        sequence = self.running[place]
        # It is in both lists for a moment, and never in neither, which another thread would take for room.
        self.waiting.insert(self._count_live_waiting() if sequence.is_background else 0, sequence)
        del self.running[place]
        self.cache.close(sequence, now)
        sequence.computed = 0
        self.preemptions += 1
        self._is_full = False
        return place

    def _count(self, sequence: Sequence) -> None:
        before = self._counted.get(sequence, 0)
        self._counted[sequence] = max(before, min(sequence.computed, sequence.prompt_length))
        self.prompt_tokens += self._counted[sequence] - before

    def _check_length(self, sequence: Sequence) -> None:
        if self.max_length is not None and len(sequence.tokens) > self.max_length:
            raise ValueError(f"a sequence has {len(sequence.tokens)} tokens, and the KV pool holds {self.max_length}")
