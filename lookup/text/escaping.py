"""Escapes special tokens in users' text, so that they are encoded as ordinary text.

They are marked before a template sees them, and the prompt is then encoded in pieces that are cut inside each one.
transformers' own sanitizer can't let through the markup that we add to a message, and its marks are lost where a
template prints a value with Python's `repr`. Digits survive every filter.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from lookup.text.pacing import pace

# Both marks share a prefix: a search for a fixed prefix is ten times as fast, and the search holds the GIL.
_MARK = str(10**30 + secrets.randbelow(9 * 10**30))
_START = f"{_MARK}1"
_END = f"{_MARK}2"


class SpecialTokenEscaper:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        longest_first = sorted({text for text in control_tokens if len(text) > 1}, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def mark(self, value: Any) -> Any:
        """A string, or all the strings and keys in JSON data."""
        if isinstance(value, str):
            return self._control.sub(rf"{_START}\g<0>{_END}", value)
        if isinstance(value, Mapping):
            pace()
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if not isinstance(value, list | tuple):
            return value
        marked = [self.mark(item) for item in value]
        self._separate([item for item in marked if isinstance(item, dict) and isinstance(item.get("text"), str)])
        return marked

    def _separate(self, parts: list[dict[str, Any]]) -> None:
        """A template may trim and join text parts. If that would spell a token, each ends with a lone mark."""
        if len(parts) < 2:
            return
        texts = [part["text"].strip() for part in parts]
        if len(self._control.findall("".join(texts))) > sum(len(self._control.findall(text)) for text in texts):
            for part in parts:
                kept = part["text"].rstrip()
                part["text"] = kept + _END + part["text"][len(kept) :]

    def pieces(self, text: str) -> list[str]:
        """Text without its marks, cut so that no piece holds the whole of a marked token."""
        pieces = [""]
        # A template that splits a string at a token leaves lone marks. The text is cut there too.
        for number, part in enumerate(re.split(f"{_MARK}(?:1({self._control.pattern}){_END}|1|2)", text)):
            pace()
            if part is None:
                pieces.append("")
                continue
            while number % 2 and (found := self._control.search(part)):
                pieces[-1] += part[: found.start() + 1]
                pieces.append("")
                part = part[found.start() + 1 :]
            pieces[-1] += part
        return pieces
