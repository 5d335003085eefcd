"""Turns images' stand-ins into what a chat template accepts.

Where it takes an image part, it gets one. Elsewhere, as in most templates' tool results, the text gets the marker that
the template writes for a user's image, so the image stays in its place.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from lookup.errors import RequestError
from lookup.text.image_parts import STAND_IN, ImageSource, joined_texts

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_BEFORE = {"type": "text", "text": "Before1"}
_AFTER = {"type": "text", "text": "After1"}
_IMAGE = {"type": "image"}
_QUESTION = {"role": "user", "content": [{"type": "text", "text": "Question1"}]}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "look", "arguments": {}}}


class ImageTemplate:
    def __init__(self, try_template: Callable[[Sequence[Message]], str], markers: Collection[str]) -> None:
        """`markers` are the texts of the model's image tokens."""
        self._try_template = try_template
        self._markers = markers
        self._marker = self._find_marker()
        self._roles_with_images = frozenset(filter(self._takes_images, _ROLES))
        self._roles_with_strings = frozenset(role for role in _ROLES if "Before1" in self._render(role, "Before1"))

    def place(
        self, messages: Sequence[Message], images: Sequence[ImageSource]
    ) -> tuple[list[Message], list[ImageSource]]:
        """The messages for the template, and the images in the order that they now have."""
        if not self._marker:
            name = images[0].name
            raise RequestError(f"{name}: the chat template has no place for an image. Use the model's own.", name)
        placed: list[ImageSource] = []
        fitted = []
        for message in messages:
            content = message.get("content")
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
            numbers = [int(number) for part in parts for number in STAND_IN.findall(_text_of(part))]
            placed += [images[number] for number in numbers]
            fitted.append({**message, "content": self._content(message.get("role"), parts)} if numbers else message)
        if lost := [image.name for image in images if image not in placed]:
            raise RequestError(f"{lost[0]}: the chat template has no place for an image in this message.", lost[0])
        return fitted, placed

    def _content(self, role: object, parts: Sequence[Any]) -> Any:
        if role in self._roles_with_images:
            return [piece for part in parts for piece in _split(part)]
        with_markers = functools.partial(STAND_IN.sub, lambda _: self._marker)
        if role in self._roles_with_strings and all(map(_text_of, parts)):
            return with_markers(joined_texts([part["text"] for part in parts]))
        return [{**part, "text": with_markers(part["text"])} if _text_of(part) else part for part in parts]

    def _find_marker(self) -> str:
        """What an image adds to a user's message, or nothing if that holds no image token."""
        without = self._render("user", [_BEFORE, _AFTER])
        with_image = self._render("user", [_BEFORE, _IMAGE, _AFTER])
        start = _shared_length(without, with_image)
        ending = _shared_length(without[start:][::-1], with_image[start:][::-1])
        added = with_image[start : len(with_image) - ending]
        return added if without and any(marker in added for marker in self._markers) else ""

    def _takes_images(self, role: str) -> bool:
        prompt = self._render(role, [_BEFORE, _IMAGE, _AFTER])
        return "Before1" in prompt and "After1" in prompt and self._marker.strip() in prompt

    def _render(self, role: str, content: Any) -> str:
        message = {"role": role, "content": content}
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        conversations: dict[str, list[Message]] = {
            "system": [message, _QUESTION],
            "user": [message],
            "assistant": [_QUESTION, message, _QUESTION],
            "tool": [_QUESTION, call, {**message, "tool_call_id": _CALL["id"], "name": "look"}],
        }
        return self._try_template(conversations[role])


def _shared_length(one: str, other: str) -> int:
    shorter = min(len(one), len(other))
    return next((at for at in range(shorter) if one[at] != other[at]), shorter)


def _text_of(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else None
    return text if isinstance(text, str) else ""


def _split(part: Any) -> list[Any]:
    """A text part as text parts and image parts."""
    pieces = STAND_IN.split(_text_of(part))  # Every second one is a stand-in's number.
    if len(pieces) == 1:
        return [part]
    return [_IMAGE if at % 2 else {"type": "text", "text": piece} for at, piece in enumerate(pieces) if piece]
