"""Reads text that is still arriving.

A reading is a generator that yields whenever it needs more text, so a parser is written as if the text were whole.
The result must not depend on how the text is cut. So a pattern's match must be final: it ends with a literal or a
lookahead, never with something optional or repeated. And the `regex` module prefers a whole match to a partial one that
starts earlier, so one alternative of a search must not lie inside another.
"""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

END = "\ud800"  # follows the last text. No decoded text holds a lone surrogate.
SPACE = r"\s{0,32}"  # bounded, because a search tries it at every position

# Reading stays linear in the text, because the characters that are read again are held to a multiple of it.
_REREAD_FACTOR = 8
_REREAD_ALLOWANCE = 4096

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Match = regex.Match[str]
Emit = Callable[[str], object]

_compiled: Callable[[str], regex.Pattern[str]] = functools.cache(regex.compile)


class MismatchError(Exception):
    """The text is not what was being read."""


@functools.cache
def loosely(markup: str) -> str:
    """A pattern for markup with any white space before and between its parts."""
    return "".join(
        SPACE + regex.escape(part) for part in regex.findall(r"<[^<>\s]*>?|\[[A-Z_]+\]|[^<\[\s]+|\S", markup)
    )


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0  # where the unread part of that text starts
        self._ended = False
        self._taken: list[str] = []
        self._position = 0  # in the whole text
        self._furthest = 0
        self._reread = 0

    @property
    def may_reread(self) -> bool:
        """Whether to start a reading that may have to be rewound."""
        return self._reread <= _REREAD_FACTOR * self._furthest + _REREAD_ALLOWANCE

    def add(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._ended = text.endswith(END)

    def mark(self) -> int:
        return len(self._taken)

    def rewind(self, mark: int) -> None:
        again = "".join(self._taken[mark:])
        del self._taken[mark:]
        self._position -= len(again)
        self._reread += len(again)
        if len(again) <= self._at:
            self._at -= len(again)
        else:
            self._text = again + self._text[self._at :]
            self._at = 0

    def take(self, length: int) -> str:
        taken = self._text[self._at : self._at + length]
        self._taken.append(taken)
        self._at += len(taken)
        self._position += len(taken)
        self._furthest = max(self._furthest, self._position)
        return taken

    def look_ahead(self, reading: Reading[Result]) -> Reading[Result]:
        """The result of a reading, whose text is then unread again."""
        if not self.may_reread:
            raise MismatchError
        start = self.mark()
        result = yield from reading
        self.rewind(start)
        return result

    def peek(self, pattern: str) -> Reading[Match | None]:
        while (found := _compiled(pattern).match(self._text, self._at, partial=not self._ended)) and found.partial:
            yield
        return found

    def match(self, pattern: str) -> Reading[Match | None]:
        if found := (yield from self.peek(pattern)):
            self.take(len(found[0]))
        return found

    def expect(self, pattern: str) -> Reading[Match]:
        if found := (yield from self.match(pattern)):
            return found
        raise MismatchError

    def until(self, pattern: str, emit: Emit) -> Reading[str | None]:
        """Emit the text before a match, and return the match's own text, still unread. None means the end."""
        search = _compiled(pattern).search
        while True:
            found = search(self._text, self._at, partial=not self._ended)
            stop = min(found.start() if found else len(self._text), len(self._text) - self._ended)
            if stop > self._at:
                emit(self.take(stop - self._at))
            if found and not found.partial:
                return found[0]
            if self._ended:
                return None
            yield

    def through(self, pattern: str, emit: Emit) -> Reading[str]:
        """As `until`, for a match that must come, and is then read."""
        found = yield from self.until(pattern, emit)
        if found is None or END in found:
            raise MismatchError
        return self.take(len(found))

    def skip_space(self) -> Reading[None]:
        yield from self.until(r"\S", len)
