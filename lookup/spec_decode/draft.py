"""A draft: guesses at the next tokens."""

import enum
from dataclasses import dataclass

import numpy as np

# A batch's drafts are one int32 array of [sequence, field, node]. These are its fields.
TOKEN, PARENT, DEPTH, SOURCE = range(4)
NODE_FIELDS = 4


class Source(enum.IntEnum):
    """Where a guess came from. A proposer with another label gets the next number."""

    CONTEXT = 0
    PREDICTION = 1
    HISTORY = 2
    CORPUS = 3
    RECYCLED = 4
    GRAMMAR = 5
    DRAFTER = 6

    @property
    def label(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, slots=True)
class Draft:
    """A tree under the last known token. Arrays are int32, a node each, and parents come before their children."""

    tokens: np.ndarray
    parents: np.ndarray  # -1: the last known token
    depths: np.ndarray  # 1 for its children
    sources: np.ndarray

    @classmethod
    def from_fields(cls, nodes: np.ndarray) -> "Draft":
        """`nodes` is [field, node]."""
        return cls(tokens=nodes[TOKEN], parents=nodes[PARENT], depths=nodes[DEPTH], sources=nodes[SOURCE])

    @classmethod
    def chain(cls, tokens: np.ndarray, source: Source) -> "Draft":
        order = np.arange(len(tokens), dtype=np.int32)
        return cls(tokens.astype(np.int32), order - 1, order + 1, np.full(len(tokens), source, np.int32))

    def keep(self, nodes: list[int]) -> "Draft":
        """The subtree of `nodes`, which are in rising order and include all their ancestors."""
        renumbered = np.full(len(self) + 1, -1, np.int32)  # The extra entry maps the parent -1 to itself.
        renumbered[nodes] = np.arange(len(nodes))
        return Draft(self.tokens[nodes], renumbered[self.parents[nodes]], self.depths[nodes], self.sources[nodes])

    def __len__(self) -> int:
        return len(self.tokens)


NO_DRAFT = Draft.chain(np.empty(0, np.int32), Source.CONTEXT)
