"""Reads text that is still arriving.

A reading is a generator that yields whenever it needs more text, so a parser is written as if the text were whole.
The result must not depend on how the text is cut. So a pattern's match must be final: it ends with a literal or a
lookahead, never with something optional or repeated.
"""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

END = "\ud800"  # follows the last text. No decoded text holds a lone surrogate.
SPACE = r"\s{0,32}"  # bounded, because a search tries it at every position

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
        self._text, self._ended = "", False  # what is unread
        self._taken: list[str] = []

    def add(self, text: str) -> None:
        self._text += text
        self._ended = text.endswith(END)

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        self._text = self.since(mark) + self._text
        del self._taken[mark:]

    def take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        self._taken.append(taken)
        return taken

    def peek(self, pattern: str) -> Reading[Match | None]:
        while (found := _compiled(pattern).match(self._text, partial=not self._ended)) and found.partial:
            yield
        return found

    def match(self, pattern: str) -> Reading[Match | None]:
        if found := (yield from self.peek(pattern)):
            self.take(found.end())
        return found

    def expect(self, pattern: str) -> Reading[Match]:
        if found := (yield from self.match(pattern)):
            return found
        raise MismatchError

    def until(self, pattern: str, emit: Emit) -> Reading[str | None]:
        """Emit the text before a match, and return the match's own text, still unread. None means the end."""
        search = _compiled(pattern).search
        while True:
            found = search(self._text, partial=not self._ended)
            if length := min(found.start() if found else len(self._text), len(self._text) - self._ended):
                emit(self.take(length))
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
