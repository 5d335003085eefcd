"""A radix tree from token prefixes to the slots that hold their keys and values."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from lookup.kv_cache.allocator import NONE
from lookup.kv_cache.forks import shared_length


@dataclass(eq=False, slots=True)
class _Run:
    """Tokens that follow their parent's with no branch between them."""

    tokens: np.ndarray
    slots: np.ndarray
    salt: str
    parent: "_Run | None"
    children: "dict[tuple[str, int], _Run]" = field(default_factory=dict)

    @property
    def edge(self) -> tuple[str, int]:
        return self.salt, int(self.tokens[0])


class PrefixCache:
    """A salt is part of every edge's name, so salts share no prefix, and an evicted salt leaves nothing behind."""

    def __init__(self) -> None:
        self._root = _Run(NONE, NONE, "", None)
        # Least recently used first. A run is always touched after its descendants, so the first is a leaf, or held.
        self._by_age: OrderedDict[_Run, None] = OrderedDict()

    def match(self, salt: str, tokens: np.ndarray) -> np.ndarray:
        """The slots of the longest cached prefix of `tokens`."""
        path = self._descend(salt, tokens)
        self._touch(path)
        return np.concatenate([NONE, *(run.slots for run in path)])

    def insert(self, salt: str, tokens: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Remember a prefix, and return the tree's slots for the part of it that was there already."""
        path = self._descend(salt, tokens)
        found = np.concatenate([NONE, *(run.slots for run in path)])
        if (known := len(found)) < len(tokens):
            parent = path[-1] if path else self._root
            leaf = _Run(tokens[known:].copy(), slots[known:].copy(), salt, parent)
            parent.children[leaf.edge] = leaf
            path.append(leaf)
        self._touch(path)
        return found

    def evict(self, count: int, ref_counts: np.ndarray) -> np.ndarray:
        """Forget up to `count` tokens from the end of the oldest prefix, and return their slots.

        A slot that is held stays. Whoever holds it holds those before it too, so its run leaves the queue until its
        holder offers it again.
        """
        leaf = next(iter(self._by_age))
        kept = len(leaf.slots) if ref_counts[leaf.slots[-1]] else max(len(leaf.slots) - count, 0)
        kept += int(np.count_nonzero(ref_counts[leaf.slots[kept:]]))
        dropped = leaf.slots[kept:]
        if not kept:
            assert leaf.parent is not None
            del leaf.parent.children[leaf.edge]
        if not kept or ref_counts[leaf.slots[kept - 1]]:
            del self._by_age[leaf]
        leaf.tokens, leaf.slots = leaf.tokens[:kept], leaf.slots[:kept]
        return dropped

    def slots(self) -> np.ndarray:
        runs = [self._root]
        for run in runs:
            runs += run.children.values()
        return np.concatenate([run.slots for run in runs])

    def _descend(self, salt: str, tokens: np.ndarray) -> list[_Run]:
        """The runs that spell the longest cached prefix. A run that matches only in part is split there."""
        path, run = [], self._root
        while len(tokens) and (child := run.children.get((salt, int(tokens[0])))):
            shared = shared_length(child.tokens, tokens)
            if shared < len(child.tokens):
                head = _Run(child.tokens[:shared].copy(), child.slots[:shared].copy(), salt, run)
                child.tokens, child.slots, child.parent = (
                    child.tokens[shared:].copy(),
                    child.slots[shared:].copy(),
                    head,
                )
                run.children[head.edge] = head
                head.children[child.edge] = child
                child = head
            path.append(child)
            run, tokens = child, tokens[shared:]
        return path

    def _touch(self, path: list[_Run]) -> None:
        for run in reversed(path):
            self._by_age[run] = None
            self._by_age.move_to_end(run)
