"""Other systems' drafting rules, written from their descriptions, for `lookup replay` to compare with."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from lookup.spec_decode.classic import Match, PromptLookup
from lookup.spec_decode.draft import NO_DRAFT, Draft, Source


class Rule(ABC):
    """Drafts for one answer after another, and may draft from the earlier ones."""

    def start(self, prompt: list[int]) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)

    def expect(self, outline: np.ndarray | None) -> None:  # noqa: B027
        """The index of the next answer's outline. Other systems have none."""

    def accept(self, tokens: list[int]) -> None:
        self.tokens += tokens

    @abstractmethod
    def draft(self) -> Draft: ...

    def finish(self) -> None:  # noqa: B027
        """The answer is complete."""


def _chain(tokens: Sequence[int]) -> Draft:
    return Draft.chain(np.array(tokens, np.int32), Source.CONTEXT)


class SuffixLookup(Rule):
    """The `length` tokens after an occurrence of the longest suffix of `shortest` to `longest` tokens."""

    def __init__(self, shortest: int, longest: int, length: int, match: Match = "earliest") -> None:
        self._lookup = PromptLookup(longest, length, match=match)
        self._shortest = shortest

    def draft(self) -> Draft:
        tokens = np.array(self.tokens, np.int32)
        size = self._shortest
        if len(tokens) <= size:
            return NO_DRAFT
        windows = np.lib.stride_tricks.sliding_window_view(tokens[:-1], size)
        return _chain(self._lookup(tokens).tolist()) if (windows == tokens[-size:]).all(axis=1).any() else NO_DRAFT


class _Counts:
    """How often each token has followed each n-gram of up to `depth` tokens: a suffix tree, as a table."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._after: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def add(self, tokens: list[int], start: int = 0) -> None:
        for position in range(start, len(tokens)):
            for size in range(1, min(self.depth, position) + 1):
                self._after[tuple(tokens[position - size : position])][tokens[position]] += 1

    def successors(self, ngram: Sequence[int]) -> list[tuple[int, int, float]]:
        """(token, count, share), most frequent first."""
        counts = self._after.get(tuple(ngram[-self.depth :]), Counter())
        total = counts.total()
        return [(token, count, count / total) for token, count in counts.most_common(10)]


class _TwoTiers(Rule):
    """Keeps counts of the request, and of earlier answers."""

    depth: int

    def __init__(self) -> None:
        self.earlier = _Counts(self.depth)

    def start(self, prompt: list[int]) -> None:
        super().start(prompt)
        self.own = _Counts(self.depth)
        self.own.add(self.tokens)

    def accept(self, tokens: list[int]) -> None:
        super().accept(tokens)
        self.own.add(self.tokens, len(self.tokens) - len(tokens))

    def finish(self) -> None:
        self.earlier.add(self.tokens[self.prompt_length :])


class SuffixDecoding(_TwoTiers):
    """From each match in either tree, the most frequent path, at most as long as the match. The likeliest wins."""

    depth = 32

    def draft(self) -> Draft:
        sizes = range(1, min(self.depth, len(self.tokens)) + 1)
        paths = [self._follow(tree, size) for tree in (self.own, self.earlier) for size in sizes]
        _, best = max(paths)
        return _chain(best)

    def _follow(self, tree: _Counts, size: int) -> tuple[float, list[int]]:
        path: list[int] = []
        matched = self.tokens[-size:]
        probability = 1.0
        expected = 0.0
        while len(path) < size and (successors := tree.successors(matched + path)):
            token, _, share = successors[0]
            if (probability := probability * share) < 0.1:
                break
            path.append(token)
            expected += probability
        return expected, path


class NgramCache(_TwoTiers):
    """llama.cpp's `ngram-cache`, without a static tier: the top successor of the longest n-gram that is sure enough."""

    depth = 4
    # For n = 1 to 4, the least count and share. Earlier answers must be surer.
    _OWN = ((2, 0.66), (2, 0.5), (1, 0.5), (1, 0.5))
    _EARLIER = ((4, 0.75), (3, 0.66), (2, 0.66), (2, 0.66))

    def draft(self) -> Draft:
        path: list[int] = []
        while len(path) < 16 and (token := self._next(self.tokens[-self.depth :] + path)) is not None:
            path.append(token)
        return _chain(path)

    def _next(self, tokens: list[int]) -> int | None:
        for counts, limits in ((self.own, self._OWN), (self.earlier, self._EARLIER)):
            for size in range(self.depth, 0, -1):
                least_count, least_share = limits[size - 1]
                for token, count, share in counts.successors(tokens[-size:])[:1]:
                    if count / share >= least_count and share >= least_share:
                        return token
        return None


class SharedTrie(Rule):
    """SGLang's `NGRAM`: one trie of all requests' text, and a best-first tree of 12 nodes, longest matches first."""

    def __init__(self) -> None:
        self._trie = _Counts(18)

    def start(self, prompt: list[int]) -> None:
        super().start(prompt)
        self._trie.add(self.tokens)

    def accept(self, tokens: list[int]) -> None:
        super().accept(tokens)
        self._trie.add(self.tokens, len(self.tokens) - len(tokens))

    def draft(self) -> Draft:
        nodes: dict[tuple[int, ...], int] = {(): -1}
        for size in range(12, 0, -1):
            frontier: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
            while frontier and len(nodes) <= 12:
                negated_probability, path = heapq.heappop(frontier)
                nodes.setdefault(path, len(nodes) - 1)
                for token, _, share in self._trie.successors([*self.tokens[-size:], *path]):
                    heapq.heappush(frontier, (negated_probability * share, (*path, token)))
        rows = [(path[-1], nodes[path[:-1]], len(path), Source.CONTEXT) for path in itertools.islice(nodes, 1, None)]
        tokens, parents, depths, sources = np.array(rows, np.int32).reshape(-1, 4).T  # each [nodes]
        return Draft(tokens=tokens, parents=parents, depths=depths, sources=sources)


PEERS: dict[str, Callable[[], Rule]] = {
    "original": lambda: SuffixLookup(1, 3, 10),
    "transformers": lambda: SuffixLookup(1, 2, 10),
    "qualia": lambda: SuffixLookup(1, 3, 8, "latest"),
    "vllm": lambda: SuffixLookup(5, 5, 5),
    "suffix-decoding": SuffixDecoding,
    "sglang": SharedTrie,
    "llama.cpp-cache": NgramCache,
    "llama.cpp-simple": lambda: SuffixLookup(12, 12, 48, "latest"),
    "sam-decoding": lambda: SuffixLookup(5, 64, 40),
}
