"""One layer group's blocks. It knows nothing of windows or sequences.

A block is always exactly one of these:
- free: it has nothing worth keeping;
- held: sequences read it, and it is never evicted;
- idle: it is stored in the tree, and is evicted by priority and then by least recent use.

An evicted block leaves the tree before it is handed out, so it is never found under its old prefix.
"""

import itertools
import math
from typing import NamedTuple

from .....schemas.wire.sampling import DEFAULT_CACHE_PRIORITY
from ..sequence import HOLE, Retention
from .radix import Node
from .ranking import Ranking

LOWEST_PRIORITY = 0


class _Claim(NamedTuple):
    priority: int
    # When the priority becomes the default.
    until: float = math.inf

    def strength(self) -> tuple[int, float]:
        return self.priority, self.until if self.priority > DEFAULT_CACHE_PRIORITY else -self.until


class BlockPool:
    def __init__(self, group: int, size: int) -> None:
        self.group, self.size = group, size
        self.free = list(reversed(range(size)))
        # For each held block, how many sequences hold it.
        self.holders: dict[int, int] = {}
        # By priority and order of release.
        self.idle: Ranking[tuple[int, int]] = Ranking()
        # For each stored block, held or idle.
        self.nodes: dict[int, Node] = {}
        self._claims: dict[int, _Claim] = {}
        self._timers: Ranking[float] = Ranking()
        self._releases = itertools.count()

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def take(self, now: float) -> int:
        """Allocates a block to write. One must be available."""
        block = self.free.pop() if self.free else self._evict(now)
        self.holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        self.idle.discard(block)
        self.holders[block] = self.holders.get(block, 0) + 1

    def store(self, block: int, node: Node) -> int:
        """Caches a block, and returns the one to hold from now on: of two computed for one prefix, the first stays."""
        stored = node.blocks[self.group]
        if stored == HOLE:
            node.blocks[self.group], self.nodes[block] = block, node
            return block
        self.hold(stored)
        self._let_go(block)
        return stored

    def release(self, block: int, retention: Retention, now: float) -> None:
        """Releases a block. The stronger retention stays, so that only reading a prefix does not lower its priority."""
        if block in self.nodes:
            self._expire(now)
            claim = _Claim(retention.priority, math.inf if retention.seconds is None else now + retention.seconds)
            if block not in self._claims or claim.strength() > self._claims[block].strength():
                self._set_claim(block, claim)
        self._let_go(block)

    def release_lowest(self, block: int) -> None:
        """Releases a block at the lowest priority. Another sequence that holds it sets its own when it lets go."""
        self._clear_claim(block)
        self._let_go(block)

    def _let_go(self, block: int) -> None:
        self.holders[block] -= 1
        if self.holders[block]:
            return
        del self.holders[block]
        if block in self.nodes:
            priority = self._claims[block].priority if block in self._claims else LOWEST_PRIORITY
            self.idle.put(block, (priority, next(self._releases)))
        else:
            self.free.append(block)

    def _evict(self, now: float) -> int:
        self._expire(now)
        block = self.idle.lowest()
        self.idle.discard(block)
        self._clear_claim(block)
        self.nodes.pop(block).detach(self.group)
        return block

    def _expire(self, now: float) -> None:
        while self._timers.ranks and self._timers.ranks[block := self._timers.lowest()] <= now:
            self._set_claim(block, _Claim(DEFAULT_CACHE_PRIORITY))
            if block in self.idle.ranks:
                self.idle.put(block, (DEFAULT_CACHE_PRIORITY, self.idle.ranks[block][1]))

    def _set_claim(self, block: int, claim: _Claim) -> None:
        self._claims[block] = claim
        if claim.until < math.inf:
            self._timers.put(block, claim.until)
        else:
            self._timers.discard(block)

    def _clear_claim(self, block: int) -> None:
        self._claims.pop(block, None)
        self._timers.discard(block)
