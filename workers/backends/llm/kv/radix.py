"""One tree of token blocks for all layer groups. The path to a node is the prefix that its blocks were computed for.

A node whose blocks are gone stays as a placeholder for as long as anything below it is stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..sequence import HOLE

# A salt, just below the root, and further down one block's tokens.
Key = str | tuple[int, ...]


@dataclass(eq=False, repr=False, slots=True)
class Node:
    parent: "Node | None"
    key: Key
    # For each group, a block or HOLE.
    blocks: list[int]
    children: "dict[Key, Node]" = field(default_factory=dict)
    # How many sequences will store their next block under it.
    pins: int = 0

    def child(self, key: Key) -> "Node":
        if key not in self.children:
            self.children[key] = Node(self, key, [HOLE] * len(self.blocks))
        return self.children[key]

    def path(self, salt: str, tokens: list[int], block_size: int, most: int) -> Iterator["Node"]:
        """Yields the nodes of the tokens' first blocks, from the root. Another thread may change the tree meanwhile."""
        node = self.children.get(salt)
        for start in range(0, most * block_size, block_size):
            if node is None or (node := node.children.get(tuple(tokens[start : start + block_size]))) is None:
                return
            yield node

    def detach(self, group: int) -> None:
        self.blocks[group] = HOLE
        self._prune()

    def pin(self) -> "Node":
        self.pins += 1
        return self

    def unpin(self) -> None:
        self.pins -= 1
        self._prune()

    def _prune(self) -> None:
        node = self
        while node.parent and not node.children and not node.pins and all(block == HOLE for block in node.blocks):
            del node.parent.children[node.key]
            node = node.parent
