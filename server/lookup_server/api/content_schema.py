"""The parts of a message. A note stands in for an image, a file or any other medium that the model can't read."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, InstanceOf, model_validator
from pydantic.json_schema import SkipJsonSchema

from lookup.text.image_parts import ImageSource
from lookup_server.http.body import Schema
from lookup_server.http.errors import ApiError

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIUM_TYPE = re.compile(
    r"(?:input_|output_|computer_|container_)?(image|audio|video|file|document|screenshot|upload|encrypted_content)"
    r"(?:_url|_embeds|_pil|_reference)?"
)
_DATA_URL = re.compile(r"data:([a-z]+)/[^,]{1,100};base64,")


def note(medium: str, readable: str = "text") -> str:
    return f"[{medium.replace('_', ' ').capitalize()} left out: this model can read only {readable}.]"


def medium_of(kind: object) -> str | None:
    """What a part of this type holds, if that is not text."""
    found = _MEDIUM_TYPE.fullmatch(kind.lower()) if isinstance(kind, str) else None
    return found[1] if found else None


@dataclass(eq=False)
class Medium:
    """A part that is not text. The model is not known yet when it is parsed, so `attach_images` sets the last two."""

    type: str
    fields: dict[str, Any] = field(repr=False)  # as they were sent
    model_sees: bool = False
    image: ImageSource | None = None

    @property
    def readable(self) -> str:
        return "text and images" if self.model_sees else "text"


MediumField = SkipJsonSchema[InstanceOf[Medium] | None]  # Our validators set it, and a client can't.


class TextPart(Schema):
    text: str  # for a medium, its note
    medium: MediumField = None

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if isinstance(data.get("medium"), Medium):
            return data
        kind = str(data.get("type") or "text").lower()
        if medium := medium_of(kind):
            return {"text": note(medium), "medium": Medium(kind, data)}
        if kind not in (*_TEXT_TYPES, "refusal"):
            raise ValueError(f"content of type {kind!r:.40} is not supported, only text")
        return {"text": data.get("refusal" if kind == "refusal" else "text")}

    @classmethod
    def of(cls, medium: Medium) -> "TextPart":
        return cls(text=note(medium_of(medium.type) or "file"), medium=medium)

    @property
    def unreadable(self) -> Medium | None:
        """The medium that the model gets only a note of."""
        return None if self.medium is None or self.medium.image else self.medium

    def for_template(self) -> dict[str, Any]:
        medium = self.medium
        if medium is None or not medium.model_sees:
            return {"type": "text", "text": self.text}
        if medium.image:
            return {"type": "image", "image": medium.image}
        return {"type": "text", "text": note(medium_of(medium.type) or "file", medium.readable)}


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of text parts")
    return [{"text": content}] if isinstance(content, str) else content


Content = Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]


def joined(content: Sequence[TextPart]) -> str:
    return "\n".join(part.text for part in content)


def template_content(content: Sequence[TextPart]) -> str | list[dict[str, Any]]:
    if any(part.medium and part.medium.model_sees for part in content):
        return [part.for_template() for part in content]
    return joined(content)


def as_json_text(fields: dict[str, Any], without: Collection[str]) -> str:
    """For the record of a tool that only another provider has, which no chat template knows."""

    def readable(value: Any) -> Any:
        match value:
            case {"type": "document", "source": {"type": kind} as source, **labels}:
                return readable({**labels, "source": source if kind in ("text", "content") else note("document")})
            case {"type": kind} if medium := medium_of(kind):
                return note(medium)
            case dict():
                kept = (name for name in value if value[name] is not None and not name.startswith("encrypted_"))
                return {name: readable(value[name]) for name in kept}
            case list():
                return [readable(item) for item in value]
            case str() if found := _DATA_URL.match(value):
                return note(medium_of(found[1]) or "file")
        return value

    return json.dumps(readable({name: fields[name] for name in fields if name not in without}), ensure_ascii=False)


def refuse_new_media(name: str, roles: Sequence[str], contents: Sequence[Sequence[Medium | None]]) -> None:
    """A person who has just attached a medium is told that the model can't see it. Anywhere else, the note is enough.

    A client sends its whole history again with each turn, so to refuse a medium there would end the session. Agents
    also hand over a tool's image in a user message right after the tool's result, which no person wrote.

    `roles` has "tool" for a call and for a result. `contents` has each part's medium, if the model can't read it.
    """
    newest = max((index for index, role in enumerate(roles) if role == "user"), default=None)
    if newest is None or "tool" in roles[newest:]:
        return
    if next((role for role in reversed(roles[:newest]) if role in ("assistant", "tool")), None) == "tool":
        return
    for number, medium in enumerate(contents[newest]):
        if medium:
            param = f"{name}[{newest}].content[{number}]"
            message = (
                f"{param}: content of type {medium.type!r} is not supported, only {medium.readable}. "
                "Send the message without it."
            )
            raise ApiError(400, message, param, "unsupported_content")
