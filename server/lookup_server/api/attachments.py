"""Finds the media in a request to a model that sees, and decides what the model is shown of each."""

from collections.abc import Iterator
from functools import partial

from pydantic import BaseModel

from lookup import RequestError
from lookup.text.image_parts import ImageSource, image_value
from lookup.text.pacing import pace
from lookup_server.api.content_schema import Medium, medium_of
from lookup_server.api.media import MediaPolicy, read_base64

# The fields, of any API's schemas, that lead to a message's parts.
_CONTAINERS = ("system", "messages", "input", "content", "output", "source")


def attach_images(body: BaseModel, policy: MediaPolicy) -> None:
    """Give each image its source. None is read until a prompt needs it."""
    for name, medium in _media(body, ""):
        medium.model_sees = True
        if medium_of(medium.type) in ("image", "screenshot"):
            medium.image = ImageSource(name, partial(_read, medium.fields, name, policy))


def _media(node: BaseModel, path: str) -> Iterator[tuple[str, Medium]]:
    pace()
    fields = vars(node)
    if medium := fields.get("medium"):
        yield path, medium
    for key in _CONTAINERS:
        child = fields.get(key)
        name = f"{path}.{key}" if path else key
        if isinstance(child, BaseModel):
            yield from _media(child, name)
        elif isinstance(child, list):
            for number, item in enumerate(child):
                yield from _media(item, f"{name}[{number}]")


def _read(fields: dict[str, object], name: str, policy: MediaPolicy) -> bytes:
    match fields.get("source") or image_value(fields):
        case {"data": str(data)}:
            return read_base64(data, name)
        case {"url": str(url)} | str(url):
            return policy.read(url, name)
    message = f"{name} must hold an image's URL or its base64 data. This server stores no files, so it knows no ids."
    raise RequestError(message, name, "invalid_image")
