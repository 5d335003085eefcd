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
from lookup.spec_decode.ngram.index import SEPARATOR, extend, tokens_of, with_room
from lookup.spec_decode.ngram.texts.base import NO_TEXT, Text, TextSources

_RECENT_TOKENS = MAX_DRAFT_NODES + 32  # all that one step can add, and what leads up to it
_NEEDLES = (8, 24, 64, 160)  # characters. The longest that is found gives the place.
_BEHIND, _AHEAD, _LEAST_AHEAD = 512, 4096, 768  # characters around that place

_ESCAPE = re.compile(r'\\["\\nrt]')
_PLAIN = {'\\"': '"', "\\\\": "\\", "\\n": "\n", "\\r": "\r", "\\t": "\t"}


class _Escaped(Text):
    followed = True
    trigger = "\\"
    priors = (1.0, 2.0, 3.5, 0.4, 0.5, 0.7, 0.0, 1.5, 0.5, 0.7, -0.4)

    def __init__(self) -> None:
        self._index = NO_TEXT
        self._text = ""
        self._decoded = 0  # tokens of the original that `_text` holds
        self._place = 0
        self._stretches: list[range] = []  # the places that have enough after them in the index

    @abstractmethod
    def _original(self, sources: TextSources) -> np.ndarray: ...

    def index(self, sources: TextSources, triggered: bool) -> np.ndarray:
        if not (triggered and sources.codec and len(original := tokens_of(self._original(sources)))):
            return self._index
        recent = sources.codec.decode(tokens_of(sources.context)[-_RECENT_TOKENS:].tolist())
        # A doubled backslash proves nothing: with one taken off, it matches the start of itself.
        if not (ends := [escape.end() for escape in _ESCAPE.finditer(recent) if escape[0][1] != "\\"]):
            return self._index
        self._text += sources.codec.decode(original[self._decoded :].tolist())
        self._decoded = len(original)
        written = recent[: ends[-1]]
        if not self._find(_ESCAPE.sub(lambda escape: _PLAIN[escape[0]], written)):
            return self._index
        known = any(self._place in stretch for stretch in self._stretches)
        # An escape that stands in the text too is being copied as it is.
        if not known and self._text.find(written[-_NEEDLES[1] :], 0, max(len(self._text) - len(recent), 0)) < 0:
            start = max(self._place - _BEHIND, 0)
            stop = self._place + _AHEAD
            escaped = json.dumps(self._text[start:stop], ensure_ascii=False)[1:-1]
            tokens = np.array([*sources.codec.encode_fragment(escaped), SEPARATOR], np.int32)
            self._index = with_room(self._index, len(tokens))
            extend(self._index, tokens, 0)
            self._stretches.append(range(start, min(stop - _LEAST_AHEAD, len(self._text) + 1)))
        return self._index

    def _find(self, written: str) -> bool:
        """Move to where the text has what was just written: onwards if it is there, or else to its latest copy."""
        place = None
        for needle in (written[-length:] for length in _NEEDLES):
            start = self._text.find(needle, max(self._place - len(needle), 0), self._place + _AHEAD)
            if start < 0 and (start := self._text.rfind(needle)) < 0:
                break
            place = start + len(needle)
        self._place = self._place if place is None else place
        return place is not None


class EscapedContext(_Escaped):
    source = Source.CONTEXT

    def _original(self, sources: TextSources) -> np.ndarray:
        return sources.context


class EscapedPrediction(_Escaped):
    source = Source.PREDICTION

    def _original(self, sources: TextSources) -> np.ndarray:
        return sources.prediction
