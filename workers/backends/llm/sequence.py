"""What the engine's scheduler and its runner say to each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ....schemas.wire.sampling import DEFAULT_CACHE_PRIORITY

# In a table, where a block has left its window or was never needed.
HOLE = -1


class Retention(NamedTuple):
    """How a prompt's blocks are kept in the cache."""

    priority: int = DEFAULT_CACHE_PRIORITY
    seconds: float | None = None


class Layout(NamedTuple):
    """The KV pool's shape. Layers with the same window form a group, which has its own blocks, numbered from 0."""

    block_size: int
    # For each group: its window, the current token included, or None for full attention.
    windows: tuple[int | None, ...]
    # For each group.
    block_counts: tuple[int, ...]


@dataclass(eq=False)
class Sequence:
    # The prompt, and then what has been generated.
    tokens: list[int]
    prompt_length: int
    salt: str = ""
    retention: Retention = field(default_factory=Retention)
    # Tokens [0, computed) have been through the model. Preemption sets it back.
    computed: int = 0
    # How many of the prompt's tokens were found in the cache when it first started.
    cached: int = 0
    # For each group, the block that holds tokens [i * block_size, (i + 1) * block_size), or HOLE.
    tables: list[list[int]] = field(default_factory=list)
    # While its prompt is being scored, the first position whose logits have not been seen.
    unscored: int | None = None
    is_background: bool = False

    @property
    def first_logits(self) -> int:
        """The first position whose logits are needed, which therefore cannot come from the cache."""
        return len(self.tokens) - 1 if self.unscored is None else self.unscored


class TokenSpan(NamedTuple):
    """Tokens [start, stop) of a sequence, for one step. Its tables have every block that they read or write."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        """Whether it ends in the newest token, so that the next one is sampled."""
        return self.stop == len(self.sequence.tokens)

    @property
    def logit_rows(self) -> int:
        """For how many of its last tokens the logits are needed. Unless its prompt is scored, that is `is_last`."""
        return max(0, self.stop - max(self.start, self.sequence.first_logits))
