"""Splits an answer's text, as it arrives, into reasoning, content and tool calls."""

from dataclasses import dataclass
from typing import Literal, Protocol

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class Piece:
    """A `call` starts a tool call, and its text is the tool's name. `arguments` belong to the latest call."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class Parser(Protocol):
    @property
    def reasoning(self) -> bool:
        """Whether the text so far ends within reasoning."""

    def feed(self, text: str) -> list[Piece]: ...

    def finish(self) -> list[Piece]:
        """What was held back."""


class Verbatim:
    """Everything is content."""

    reasoning = False

    def feed(self, text: str) -> list[Piece]:
        return [Piece("content", text)] if text else []

    def finish(self) -> list[Piece]:
        return []


class ThoughtParser:
    """Takes a leading <think> block as reasoning, and hands the rest to `answer`. `opened`: the prompt began one."""

    def __init__(self, answer: Parser, opened: bool) -> None:
        self._answer, self._held = answer, ""
        self._state = "thought" if opened else "start"
        self._trimming = opened

    @property
    def reasoning(self) -> bool:
        return self._state == "thought"

    def feed(self, text: str) -> list[Piece]:
        text, self._held = self._held + text, ""
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        if self._state == "answer":
            return self._answer.feed(text)
        if self._state == "start":
            if text.lstrip().startswith(THINK):
                self._state, self._trimming = "thought", True
                return self.feed(text.lstrip().removeprefix(THINK))
            if THINK.startswith(text.lstrip()):
                self._held = text
                return []
            self._state = "answer"
            return self.feed(text)
        thought, closed, rest = split_at(text, END_THINK)
        pieces = [Piece("reasoning", thought)] if thought else []
        if not closed:
            self._held = rest
            return pieces
        self._state, self._trimming = "answer", True
        return pieces + self.feed(rest.lstrip().removeprefix(END_THINK))

    def finish(self) -> list[Piece]:
        if self.reasoning:
            return [Piece("reasoning", self._held)] if self._held.strip() else []
        return self._answer.feed(self._held) + self._answer.finish()


def split_at(text: str, marker: str) -> tuple[str, bool, str]:
    """The text that is surely before the marker and the space that leads to it, whether it is there, and the rest."""
    cut = text.find(marker)
    found = cut >= 0
    if not found:
        starts = range(max(0, len(text) - len(marker) + 1), len(text))
        cut = next((start for start in starts if marker.startswith(text[start:])), len(text))
    before = text[:cut].rstrip()
    return before, found, text[len(before) :]
