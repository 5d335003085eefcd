"""What an answer's text is split into as it arrives: reasoning, content and tool calls."""

from dataclasses import dataclass
from typing import Literal, Protocol

Kind = Literal["reasoning", "content", "call", "arguments", "incomplete"]


@dataclass(frozen=True, slots=True)
class Piece:
    """A `call` starts a tool call, and its text is the tool's name. `arguments` belong to the latest call.

    `incomplete` has no text. It says that the latest call broke off.
    """

    kind: Kind
    text: str


class Parser(Protocol):
    @property
    def reasoning(self) -> bool:
        """Whether the text so far ends within reasoning."""

    def feed(self, text: str) -> list[Piece]: ...

    def finish(self, cut: bool = False) -> list[Piece]:
        """What was held back. `cut` says that a limit or a stop string ended the answer, and not the model."""


class Verbatim:
    """Everything is content."""

    reasoning = False

    def feed(self, text: str) -> list[Piece]:
        return [Piece("content", text)] if text else []

    def finish(self, cut: bool = False) -> list[Piece]:
        return []
