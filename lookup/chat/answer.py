"""The streaming parser's state for one answer."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from lookup.chat.reader import END, MismatchError, Reader, Reading
from lookup.chat.reply import Piece
from lookup.chat.tools import Tool

_INPUT_HEAD = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"')
_LONGEST_INPUT_HEAD = 1024
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4}|(?=[^\\]|\\[^u])))*'
)


class Answer(Reader):
    """A Parser that is driven by a format's `read` generator.

    A call is sent with its first arguments. Until then it can be taken back, and its text read again as content.
    """

    def __init__(self, read: Callable[["Answer"], Reading[None]], tools: Iterable[Tool], drops_space: bool) -> None:
        super().__init__()
        self.tools = {tool.name: tool for tool in tools}
        self.reasoning = False
        self.cut = False  # whether something other than the model ended the text
        self.repaired = False  # whether the open call was damaged, so that its reading is a guess
        self._ready: list[Piece] = []
        self.pieces = self._ready  # where the reading puts them
        self._drops_space = drops_space
        self._unsent: Tool | None = None
        self._sent_up_to: int | None = None  # the mark after the latest arguments of an open call
        self._arguments: list[str] = []  # of the open call
        self._tags: Sequence[str] = ()  # of the open call's format
        self._input: _Input | None = None
        self._reading = read(self)
        next(self._reading, None)

    def feed(self, text: str) -> list[Piece]:
        if self._drops_space and text:
            text = text.removeprefix(" ")
            self._drops_space = False
        self.add(text)
        next(self._reading, None)
        pieces = self._ready.copy()
        self._ready.clear()
        return pieces

    def finish(self, cut: bool = False) -> list[Piece]:
        self.cut = cut
        return self.feed(END)

    @contextlib.contextmanager
    def holding(self) -> Iterator[list[Piece]]:
        """The pieces of this block go to a list, and are not sent."""
        self.pieces = []
        yield self.pieces
        self.pieces = self._ready

    def say(self, text: str) -> None:
        if text:
            self.pieces.append(Piece("reasoning" if self.reasoning else "content", text))

    def begin_call(self, name: str) -> Tool:
        if name not in self.tools:
            raise MismatchError
        tool = self.tools[name]
        self._unsent = tool
        self._arguments = []
        self.repaired = False
        self._input = _Input() if tool.takes_text else None
        return tool

    def add_arguments(self, text: str) -> None:
        """`text` is JSON, and stands for all that has been read."""
        if self._unsent:
            self.pieces.append(Piece("call", self._unsent.name))
        self._unsent = None
        self._sent_up_to = self.mark()
        self._arguments.append(text)
        if text := self._input.decode(text) if self._input else text:
            self.pieces.append(Piece("arguments", text))

    def check_repair(self, text: str | None = None) -> None:
        """Fail a repaired call if this JSON, by default all its arguments so far, holds one of the format's tags."""
        if self.repaired:
            text = "".join(self._arguments) if text is None else text
            if any(json.dumps(tag, ensure_ascii=False)[1:-1] in text for tag in self._tags):
                raise MismatchError

    def read_call(self, reading: Reading[None], tags: Sequence[str] = ()) -> Reading[bool | None]:
        """Whether a call is complete, or None if there is none and its text is unread again.

        A repaired call is not complete if its arguments hold one of the format's `tags`, since the repair may be wrong.
        """
        if not self.may_reread:
            return None
        start = self.mark()
        self._sent_up_to = None
        self._tags = tags
        complete = True
        try:
            yield from reading
            self.check_repair()
        except MismatchError:
            complete = False
        if self._sent_up_to is None:
            self.rewind(start)
            return None
        if self._input and (rest := self._input.rest()):
            self.pieces.append(Piece("arguments", rest))
        if not complete:
            self.rewind(self._sent_up_to)
            self.pieces.append(Piece("incomplete", ""))
        return complete


class _Input:
    """The text of the string in {"input": "..."}, as that JSON arrives."""

    def __init__(self) -> None:
        self._json = ""
        self._inside = False
        self._others: list[str] = []  # what comes after the string, or in its place

    def decode(self, text: str) -> str:
        if self._json.startswith('"') if self._inside else self._json[_LONGEST_INPUT_HEAD:]:
            self._others.append(text)
            return ""
        self._json += text
        if not self._inside and (head := _INPUT_HEAD.match(self._json, endpos=_LONGEST_INPUT_HEAD)):
            self._json = self._json[head.end() :]
            self._inside = True
        if not self._inside or not (whole := _WHOLE_CHARACTERS.match(self._json)):
            return ""
        self._json = self._json[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False)).encode(errors="replace").decode()

    def rest(self) -> str:
        """Whatever was not that string."""
        rest = self._json + "".join(self._others)
        return "" if re.fullmatch(r'"\s*\}?' if self._inside else r"\{\s*\}", rest) else rest
