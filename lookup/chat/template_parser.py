"""transformers' parser, for a tokenizer whose `response_template` describes the model's answers."""

import json
from collections.abc import Iterable
from typing import Any

from lookup.chat.reply import Piece
from lookup.chat.syntax.calls import arguments_text
from lookup.chat.tools import INPUT, Tool

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")


class TemplateParser:
    """A call is known only once it is complete. From a part that can't be parsed on, the answer is content."""

    def __init__(self, parser: Any, tools: Iterable[Tool]) -> None:
        self._parser, self._tools = parser, {tool.name: tool for tool in tools}
        self._field: str | None = None
        self._unparsed = ""  # the text of a call so far
        self._space: str | None = None  # held back, since a field's text is trimmed; None at a field's start
        self._pieces(parser.initial_events)

    @property
    def reasoning(self) -> bool:
        return self._field in _REASONING_FIELDS

    def feed(self, text: str) -> list[Piece]:
        return self._advance(text)

    def finish(self) -> list[Piece]:
        return self._advance(None)

    def _advance(self, text: str | None) -> list[Piece]:
        try:
            if self._parser:
                return self._pieces(self._parser.finalize()[1] if text is None else self._parser.feed(text))
        except Exception:  # Each of its field parsers has errors of its own.
            self._parser = self._field = None
        rest, self._unparsed = self._unparsed + (text or ""), ""
        return [Piece("content", rest)] if rest else []

    def _pieces(self, events: list[dict[str, Any]]) -> list[Piece]:
        pieces = []
        for event in events:
            if event["type"] == "region_open":
                self._field, self._space = event["field"], None
            elif event["type"] == "region_close":
                pieces += self._calls(event["value"]) if self._unparsed else []
                self._field, self._unparsed = None, ""
            elif event["field"] == "tool_calls" or event["dirty"]:
                self._unparsed += event["text"]
            elif text := event["text"].lstrip() if self._space is None else self._space + event["text"]:
                self._space = text[len(text.rstrip()) :]
                pieces.append(Piece("reasoning" if self.reasoning else "content", text.rstrip()))
        return [piece for piece in pieces if piece.text]

    def _calls(self, value: Any) -> list[Piece]:
        pieces = []
        for call in value if isinstance(value, list) else [value]:
            match call.get("function", call) if isinstance(call, dict) else None:
                case {"name": str(name), **rest} if name in self._tools:
                    text = arguments_text(rest.get("arguments"))
                    text = str(json.loads(text)[INPUT]) if self._tools[name].takes_text else text
                    pieces += [Piece("call", name), Piece("arguments", text)]
                case _:
                    return [Piece("content", self._unparsed)]
        return pieces
