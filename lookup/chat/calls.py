"""Finds tool calls in an answer as it arrives. Whatever turns out not to be a call is given back as content."""

import json
import re
from collections.abc import Collection
from typing import Any

from lookup.chat.reply import Piece, split_at
from lookup.chat.tools import HERMES, CallFormat

_NAME = r"[\w.:/-]+"
_OBJECT_HEAD = re.compile(rf'\{{\s*"name"\s*:\s*"({_NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)')
_NAME_HEAD = re.compile(rf"({_NAME})(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{{)")
_UNFINISHED_NAME_HEAD = re.compile(rf"(?:{_NAME}[\w\[\]]*\s*)?")
_FIRST_KEY = re.compile(r'\{\s*(?:"(\w*)"|[^"\s])')
_CALL_KEYS = ("name", "arguments", "parameters", "type", "id")
_CLOSER = HERMES.end.strip()


class _Scanner:
    """Follows JSON far enough to find where an object ends. A tag outside a string ends it too, unfinished."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._in_string, self._escaped = depth, False, False

    def find_end(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == "<":
                return index
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return index + 1
        return None


class CallParser:
    """Arguments are passed on as they come. Each state uses what it can of `_text`, and says whether to go on."""

    reasoning = False

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._state = self._head if form.bare else self._content
        self._text = ""
        self._skipped = ""  # markup before a head, which is content if no call follows
        self._scanner, self._scanned = _Scanner(), 0
        self._wrapped = False  # whether the arguments lie within a call's object
        self._called = False
        self._pieces: list[Piece] = []

    def feed(self, text: str) -> list[Piece]:
        self._text += text
        while self._text and self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return [piece for piece in pieces if piece.text]

    def finish(self) -> list[Piece]:
        rest = self._skipped + self._text
        markup = self._called and (self._state == self._between or not rest.strip())
        return [Piece("content", rest)] if rest and not markup else []

    def _content(self) -> bool:
        before, found, self._text = split_at(self._text, self._form.opener)
        self._pieces.append(Piece("content", before))
        if found:
            self._skip(self._text.index(self._form.opener) + len(self._form.opener))
            self._state = self._head
        return found

    def _head(self) -> bool:
        opener, first = self._form.opener, not self._skipped.strip() and not self._called
        if first and self._text.startswith(opener):
            self._skip(len(opener))
            return True
        if first and opener.startswith(self._text):
            return False
        if self._text[0].isspace() or (self._text[0] == "[" and not first):
            self._skip(1)
            return True
        self._wrapped = self._text[0] == "{"
        if head := (_OBJECT_HEAD if self._wrapped else _NAME_HEAD).match(self._text):
            return self._begin(head[1], head.end()) if self._wrapped or not self._form.bare else self._give_back()
        if self._wrapped:
            return self._whole_object()
        return False if not self._form.bare and _UNFINISHED_NAME_HEAD.fullmatch(self._text) else self._give_back()

    def _whole_object(self) -> bool:
        """A call with its keys in another order, or with no arguments, is known only once it is complete."""
        if (key := _FIRST_KEY.match(self._text)) and key[1] not in _CALL_KEYS:
            return self._give_back()
        end = self._scanner.find_end(self._text[self._scanned :])
        if end is None:
            self._scanned = len(self._text)
            return False
        end += self._scanned
        try:
            call = json.loads(self._text[:end])
        except (ValueError, RecursionError):
            return self._give_back()
        arguments = call.get("arguments", call.get("parameters"))
        if not isinstance(call.get("name"), str) or (arguments is None and self._form.bare and len(call) > 1):
            return self._give_back()
        self._begin(call["name"], end)
        if self._state == self._arguments:
            self._pieces.append(Piece("arguments", arguments_text(arguments)))
            self._state = self._between
        return True

    def _begin(self, name: str, length: int) -> bool:
        if name not in self._names:
            return self._give_back()
        self._pieces.append(Piece("call", name))
        self._text, self._skipped, self._called = self._text[length:], "", True
        self._state, self._scanner, self._scanned = self._arguments, _Scanner(), 0
        return True

    def _arguments(self) -> bool:
        end = self._scanner.find_end(self._text)
        self._pieces.append(Piece("arguments", self._text[:end]))
        self._text = "" if end is None else self._text[end:]
        if end is not None:
            self._state, self._scanner = (self._tail, _Scanner(1)) if self._wrapped else (self._between, _Scanner())
        return True

    def _tail(self) -> bool:
        end = self._scanner.find_end(self._text)
        self._text = "" if end is None else self._text[end:]
        if end is not None:
            self._state, self._scanner = self._between, _Scanner()
        return True

    def _between(self) -> bool:
        text = self._text = self._text.lstrip(" \t\r\n,;]")
        if text.startswith(_CLOSER):
            self._text = text.removeprefix(_CLOSER)
        elif _CLOSER.startswith(text):
            return False
        else:
            self._state = self._head if text.startswith("{") else self._content
        return True

    def _skip(self, length: int) -> None:
        self._skipped, self._text = self._skipped + self._text[:length], self._text[length:]

    def _give_back(self) -> bool:
        self._pieces.append(Piece("content", self._skipped))
        self._state, self._skipped, self._scanner, self._scanned = self._content, "", _Scanner(), 0
        return True


def arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
