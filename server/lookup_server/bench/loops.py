"""Whether an answer loops. Any proposer predicts a loop perfectly, so its speed says nothing of useful answers."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

# Bounded, so that a loop with no spaces in it is still a series of pieces.
_PIECE = re.compile(r"[0-9]{1,6}|[^\W0-9]{1,12}|\s{1,12}|.")
_LONGEST_PERIOD = 1000  # pieces
# How much of the answer must be in the copies after the first.
_LEAST_CHARACTERS = 80
_LEAST_SHARE = 0.2
_SLACK = 1.25  # An edit may add a few rows to those of its source.
_WORD = re.compile(r"\w+")
_LEAST_STALE_WORDS = 40
_LEAST_STALE_SHARE = 1 / 3
_STALE_SLACK = 3  # An edit may add words to every row of its source.


@dataclass(frozen=True)
class _Cycle:
    """A passage and the copies that directly follow it."""

    words: frozenset[str]  # of the passage, or its marks if it has none
    copies: float
    repeated_characters: int


def answer_loops(answer: str, messages: Iterable[Mapping[str, str]]) -> bool:
    """True if much of the answer goes round in circles, and no repetitive text in the messages accounts for that."""
    source = ""
    for message in messages:
        if message["role"] != "assistant" or not _loops(message["content"], source):  # An earlier loop is no source.
            source += message["content"] + "\n"
    return _loops(answer, source)


def _loops(answer: str, source: str) -> bool:
    return _repeats(answer, source) or _rambles(answer, source)


def _rambles(answer: str, source: str) -> bool:
    """A loop that shuffles its phrases has no period, but it has no new word either."""
    least = max(_LEAST_STALE_WORDS, _LEAST_STALE_SHARE * len(_WORD.findall(answer)))
    stale = sum(map(str.isalpha, _longest_stale_stretch(answer)))  # A table of digits soon has no new one.
    return stale >= least and stale > _STALE_SLACK * len(_longest_stale_stretch(source))


def _longest_stale_stretch(text: str) -> list[str]:
    """Of words and numbers that all came earlier in the text."""
    words = _WORD.findall(text.casefold())
    firsts = {word: index for index, word in reversed(list(enumerate(words)))}
    bounds = itertools.pairwise([*sorted(firsts.values()), len(words)])
    return max((words[new + 1 : next_new] for new, next_new in bounds), key=len, default=[])


def _repeats(answer: str, source: str) -> bool:
    least = max(_LEAST_CHARACTERS, _LEAST_SHARE * len(answer))
    if not (suspects := [each for each in _cycles(answer) if each.repeated_characters >= least]):
        return False
    given = set(_cycles(source))
    return not all(any(_explains(original, each) for original in given) for each in suspects)


def _explains(original: _Cycle, cycle: _Cycle) -> bool:
    alike = 2 * len(original.words & cycle.words) >= min(len(original.words), len(cycle.words))
    return alike and cycle.copies <= _SLACK * original.copies + 1


def _cycles(text: str) -> Iterator[_Cycle]:
    """A number that counts up by one, as in a list, is taken as a copy of the one before."""
    pieces = _PIECE.findall(text)
    codes = {piece: -2 * (index + 1) for index, piece in enumerate(dict.fromkeys(pieces))}  # never one apart
    values = np.array([int(each) if each.isascii() and each.isdigit() else codes[each] for each in pieces], np.int64)
    offsets = np.cumsum([0, *map(len, pieces)])
    for period in range(1, min(len(pieces) // 2, _LONGEST_PERIOD) + 1):
        steps = values[period:] - values[:-period]
        edges = np.flatnonzero(np.diff((steps == 0) | (steps == 1), prepend=False, append=False))
        for start, end in edges.reshape(-1, 2)[edges[1::2] - edges[::2] >= period].tolist():
            passage = pieces[start : start + period]
            if steps[start:end].any() and not any(map(str.isalpha, passage)):
                continue  # It is only counting.
            words = frozenset(each.casefold() for each in passage if each.isalnum()) or frozenset(passage)
            yield _Cycle(words, 1 + (end - start) / period, int(offsets[end + period] - offsets[start + period]))
