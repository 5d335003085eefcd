"""A radix tree from token prefixes to the slots that hold their keys and values."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from lookup.kv_cache.allocator import NONE
from lookup.kv_cache.forks import shared_length


@dataclass(eq=False, slots=True)
class _RadixNode:
    """A run of tokens with no branch inside it."""

    tokens: np.ndarray
    slots: np.ndarray
    namespace: Hashable
    parent: "_RadixNode | None"
    children: "dict[tuple[Hashable, int], _RadixNode]" = field(default_factory=dict)

    @property
    def edge(self) -> tuple[Hashable, int]:
        return self.namespace, int(self.tokens[0])


class PrefixCache:
    """A namespace is part of every edge's key, so no two share a prefix, and an evicted one leaves nothing behind."""

    def __init__(self) -> None:
        self._root = _RadixNode(tokens=NONE, slots=NONE, namespace="", parent=None)
        # Least recently used first. A node is touched after its descendants, so the first is a leaf, or referenced.
        self._lru: OrderedDict[_RadixNode, None] = OrderedDict()

    def match(self, namespace: Hashable, tokens: np.ndarray) -> np.ndarray:
        """The slots of the longest cached prefix of `tokens`."""
        path = self._descend(namespace, tokens)
        self._touch(path)
        return np.concatenate([NONE, *(node.slots for node in path)])

    def insert(self, namespace: Hashable, tokens: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Insert a prefix, and return the tree's slots for the part of it that was there already."""
        path = self._descend(namespace, tokens)
        found = np.concatenate([NONE, *(node.slots for node in path)])
        if (known := len(found)) < len(tokens):
            parent = path[-1] if path else self._root
            leaf = _RadixNode(tokens[known:].copy(), slots[known:].copy(), namespace, parent)
            parent.children[leaf.edge] = leaf
            path.append(leaf)
        self._touch(path)
        return found

    def evict(self, count: int, ref_counts: np.ndarray) -> np.ndarray:
        """Evict up to `count` tokens from the end of the least recently used prefix, and return their slots.

        A referenced slot stays. Its sequence references all the slots before it too, so the node leaves the LRU queue
        until that sequence inserts its tokens again.
        """
        leaf = next(iter(self._lru))
        kept = len(leaf.slots) if ref_counts[leaf.slots[-1]] else max(len(leaf.slots) - count, 0)
        kept += int(np.count_nonzero(ref_counts[leaf.slots[kept:]]))
        dropped = leaf.slots[kept:]
        if not kept:
            assert leaf.parent is not None
            del leaf.parent.children[leaf.edge]
        if not kept or ref_counts[leaf.slots[kept - 1]]:
            del self._lru[leaf]
        leaf.tokens = leaf.tokens[:kept]
        leaf.slots = leaf.slots[:kept]
        return dropped

    def slots(self) -> np.ndarray:
        nodes = [self._root]
        for node in nodes:
            nodes += node.children.values()
        return np.concatenate([node.slots for node in nodes])

    def _descend(self, namespace: Hashable, tokens: np.ndarray) -> list[_RadixNode]:
        """The path of the longest cached prefix. A node that matches only in part is split there."""
        path = []
        node = self._root
        while len(tokens) and (child := node.children.get((namespace, int(tokens[0])))):
            shared = shared_length(child.tokens, tokens)
            if shared < len(child.tokens):
                head = _RadixNode(child.tokens[:shared].copy(), child.slots[:shared].copy(), namespace, node)
                child.tokens = child.tokens[shared:].copy()
                child.slots = child.slots[shared:].copy()
                child.parent = head
                node.children[head.edge] = head
                head.children[child.edge] = child
                child = head
            path.append(child)
            node = child
            tokens = tokens[shared:]
        return path

    def _touch(self, path: list[_RadixNode]) -> None:
        for node in reversed(path):
            self._lru[node] = None
            self._lru.move_to_end(node)
