"""The context and the prediction as they would stand inside a JSON string, where an agent's edit repeats a file.

Quotes and line breaks are escaped there, so the tokens differ from the prompt's on every line. Escaping a whole context
would stall the batch, and most answers never need it. So when an answer writes an escape, its last characters are
looked for in the plain text, and only the stretch around that place is escaped and tokenized.
"""

import json
import re
from abc import abstractmethod

import numpy as np

from lookup.limits import MAX_DRAFT_NODES
from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.index import LENGTH, SEPARATOR, extend, tokens_of, with_room
from lookup.spec_decode.ngram.texts.base import NO_TEXT, Codec, Text, TextSources
from lookup.spec_decode.ngram.texts.plain import Context, Prediction

_RECENT_TOKENS = MAX_DRAFT_NODES + 32  # all that one step can add, and what leads up to it
_NEEDLES = (8, 24, 64, 160)  # characters. The longest that is found gives the place.
_BEHIND, _AHEAD, _LEAST_AHEAD = 512, 4096, 768  # characters around that place

# Many tokenizers end a token after the backslash, so an answer that ends in one has begun any of four escapes.
_ESCAPE = re.compile(r'\\(?:["\\nrt]|\Z)')
_PLAIN = {'\\"': '"', "\\\\": "\\", "\\n": "\n", "\\r": "\r", "\\t": "\t", "\\": '"\n\r\t'}


class _Escaped(Text):
    followed = True
    trigger = "\\"
    priors = (1.0, 2.0, 3.5, 0.4, 0.5, 0.7, 0.0, 1.5, 0.5, 0.7, -0.4)

    def __init__(self) -> None:
        self._index = NO_TEXT
        self._text = ""
        self._decoded = 0  # tokens of the original that `_text` holds
        self._place = 0
        self._cursor: int | None = None
        self._stretches: list[range] = []  # the places that have enough after them in the index

    @abstractmethod
    def _original(self, sources: TextSources) -> np.ndarray: ...

    def index(self, sources: TextSources, triggered: bool) -> np.ndarray:
        if not (triggered and sources.codec and len(original := tokens_of(self._original(sources)))):
            return self._index
        recent_tokens = tokens_of(sources.context)[-_RECENT_TOKENS:]
        recent = sources.codec.decode(recent_tokens.tolist())
        # A doubled backslash proves nothing: with one taken off, it matches the start of itself.
        if not (escapes := [escape for escape in _ESCAPE.finditer(recent) if escape[0] != "\\\\"]):
            return self._index
        self._text += sources.codec.decode(original[self._decoded :].tolist())
        self._decoded = len(original)
        last = escapes[-1]
        before = _ESCAPE.sub(lambda escape: _PLAIN[escape[0]], recent[: last.start()])
        if not self._find(before, endings=_PLAIN[last[0]]):
            return self._index
        if any(self._place in stretch for stretch in self._stretches):
            return self._index
        # An escape that stands in the text too is being copied as it is.
        written = recent[: last.end()]
        if self._text.find(written[-_NEEDLES[1] :], 0, max(len(self._text) - len(recent), 0)) < 0:
            self._add_stretch(sources.codec, recent_tokens)
        return self._index

    def take_cursor(self) -> int | None:
        cursor = self._cursor
        self._cursor = None
        return cursor

    def _find(self, before: str, endings: str) -> bool:
        """Move to where the text has `before` and then one of `endings`: onwards, or else to the latest copy."""
        place = None
        for length in _NEEDLES:
            needles = [(before + ending)[-length:] for ending in endings]
            start = max(self._place - length, 0)
            onwards = [self._text.find(needle, start, self._place + _AHEAD) for needle in needles]
            if max(onwards) >= 0:
                found = min(position for position in onwards if position >= 0)
            elif (found := max(map(self._text.rfind, needles))) < 0:
                break
            place = found + len(needles[0])
        self._place = self._place if place is None else place
        return place is not None

    def _add_stretch(self, codec: Codec, recent_tokens: np.ndarray) -> None:
        start = max(self._place - _BEHIND, 0)
        stop = self._place + _AHEAD
        escaped = json.dumps(self._text[start:stop], ensure_ascii=False)[1:-1]
        tokens = np.array([*codec.encode_fragment(escaped), SEPARATOR], np.int32)
        if (end := _end_of_longest_match(tokens, recent_tokens)) is not None:
            self._cursor = int(self._index[LENGTH]) + end
        self._index = with_room(self._index, len(tokens))
        extend(self._index, tokens, 0)
        self._stretches.append(range(start, min(stop - _LEAST_AHEAD, len(self._text) + 1)))


def _end_of_longest_match(tokens: np.ndarray, recent: np.ndarray) -> int | None:
    """The first position in `tokens` that has the most of `recent`'s last tokens before it, if it has two or more."""
    best = None
    ends = np.arange(1, len(tokens) + 1)
    for length, token in enumerate(recent[::-1], start=1):
        ends = ends[ends >= length]
        ends = ends[tokens[ends - length] == token]
        if not len(ends):
            break
        if length > 1:
            best = int(ends[0])
    return best


class EscapedContext(_Escaped):
    source = Source.CONTEXT
    original = Context

    def _original(self, sources: TextSources) -> np.ndarray:
        return sources.context


class EscapedPrediction(_Escaped):
    source = Source.PREDICTION
    original = Prediction

    def _original(self, sources: TextSources) -> np.ndarray:
        return sources.prediction
