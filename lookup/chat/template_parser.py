"""transformers' parser, for a tokenizer whose `response_template` describes the model's answers."""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from lookup.chat.reply import Piece
from lookup.chat.syntax.calls import arguments_text
from lookup.chat.tools import INPUT, Tool

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")


class TemplateParser:
    """A call is known only once it is complete. From a part that can't be parsed on, the answer is content."""

    def __init__(self, parser: Any, tools: Iterable[Tool]) -> None:
        self._parser = parser
        self._tools = {tool.name: tool for tool in tools}
        self._field: str | None = None
        self._in_call = False
        self._unparsed: list[str] = []  # the text that no piece stands for yet, with its markup
        self._space: list[str] | None = None  # held back, since a field's text is trimmed; None at a field's start
        self._pieces(parser.initial_events)

    @property
    def reasoning(self) -> bool:
        return self._field in _REASONING_FIELDS

    def feed(self, text: str) -> list[Piece]:
        # The parser loses the events of a feed that fails, so a feed holds no more than one character.
        return _joined(piece for character in text for piece in self._advance(character))

    def finish(self, cut: bool = False) -> list[Piece]:
        return self._advance(None)

    def _advance(self, text: str | None) -> list[Piece]:
        self._unparsed.append(text or "")
        try:
            if self._parser:
                return self._pieces(self._parser.finalize()[1] if text is None else self._parser.feed(text))
        except Exception:  # Each of its field parsers has errors of its own.
            self._parser = None
            self._field = None
        rest = "".join(self._unparsed)
        self._unparsed = []
        return [Piece("content", rest)] if rest else []

    def _pieces(self, events: list[dict[str, Any]]) -> list[Piece]:
        pieces = []
        for event in events:
            if event["type"] == "region_open":
                self._field = event["field"]
                self._space = None
            elif event["type"] == "region_close":
                pieces += self._calls(event["value"]) if self._in_call else []
                self._field = None
                self._in_call = False
                self._unparsed = []
            elif event["field"] == "tool_calls" or event["dirty"]:
                self._in_call = True
            else:
                self._unparsed = ["".join(self._unparsed).partition(event["text"])[2]]
                pieces.append(Piece("reasoning" if self.reasoning else "content", self._trimmed(event["text"])))
        return [piece for piece in pieces if piece.text]

    def _trimmed(self, text: str) -> str:
        body = text.rstrip()
        if not body:
            if self._space is not None:
                self._space.append(text)
            return ""
        trimmed = body.lstrip() if self._space is None else "".join(self._space) + body
        self._space = [text[len(body) :]]
        return trimmed

    def _calls(self, value: Any) -> list[Piece]:
        pieces = []
        for call in value if isinstance(value, list) else [value]:
            match call.get("function", call) if isinstance(call, dict) else None:
                case {"name": str(name), **rest} if name in self._tools:
                    text = arguments_text(rest.get("arguments"))
                    text = str(json.loads(text)[INPUT]) if self._tools[name].takes_text else text
                    pieces += [Piece("call", name), Piece("arguments", text)]
                case _:
                    return [Piece("content", "".join(self._unparsed))]
        return pieces


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for kind, run in groupby(pieces, lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        joined += [Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return joined
