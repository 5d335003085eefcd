"""Takes the images out of a conversation, and leaves a stand-in for each in its message's text.

Escaping, and fitting a conversation to its template, work on text. A stand-in goes wherever they move that text, so
they need not know of images.
"""

import io
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

from lookup.errors import RequestError
from lookup.multimodal.pictures import read_picture
from lookup.multimodal.prompt import Picture
from lookup.text.data_urls import decode_base64, is_data_url
from lookup.text.pacing import pace

_MARK = str(10**30 + secrets.randbelow(9 * 10**30))  # No user can spell it.
STAND_IN = re.compile(rf"{_MARK}(\d+):")

_IMAGE_TYPES = ("image", "image_url", "input_image", "image_pil")
_IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path")


class ImageSource:
    """An image that is read once, and not before the conversation's images have been counted."""

    def __init__(self, name: str, read: Callable[[], bytes]) -> None:
        self.name = name  # of its part of the request
        self._read = read
        self._picture: Picture | None = None

    def picture(self) -> Picture:
        """Not a `cached_property`: in Python 3.11 all instances share its lock, so one fetch would hold up the rest."""
        if self._picture is None:
            pace()
            self._picture = read_picture(self._read(), self.name)
        return self._picture


def take_images(messages: Sequence[Mapping[str, Any]]) -> tuple[list[Mapping[str, Any]], list[ImageSource]]:
    """The messages with a text part in place of each image, and the images by their stand-ins' numbers."""
    images: list[ImageSource] = []

    def as_text(part: Any, name: str) -> Any:
        if not isinstance(part, Mapping) or str(part.get("type")).lower() not in _IMAGE_TYPES:
            return part
        value = image_value(part)
        source = value if isinstance(value, ImageSource) else ImageSource(name, partial(_file_bytes, value, name))
        images.append(source)
        return {"type": "text", "text": f"{_MARK}{len(images) - 1}:"}

    taken = []
    for number, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(content := message.get("content"), list | tuple):
            pace()
            parts = [as_text(part, f"messages[{number}].content[{at}]") for at, part in enumerate(content)]
            message = {**message, "content": parts}
        taken.append(message)
    return taken, images


def image_value(part: Mapping[str, Any]) -> Any:
    """What an image part holds, in the form of OpenAI, vLLM or transformers. None if it holds nothing."""
    value = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    return value.get("url") if isinstance(value, Mapping) else value


def joined_texts(texts: Sequence[str]) -> str:
    """A line break parts two texts. What goes around an image is for the template to say."""
    pieces = list(texts[:1])
    for before, text in pairwise(texts):
        pieces.append(text if STAND_IN.fullmatch(before) or STAND_IN.fullmatch(text) else f"\n{text}")
    return "".join(pieces)


def _file_bytes(value: Any, name: str) -> bytes:
    """For a Python caller's image. The server makes its own `ImageSource`, and never gets here."""
    from PIL import Image

    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str) and is_data_url(value):
        return decode_base64(value, name)
    if isinstance(value, str) and re.match("https?://", value, re.IGNORECASE):
        raise RequestError(f"{name}: the engine fetches no URL. Download the image, and pass its bytes.", name)
    try:
        if isinstance(value, str | PathLike):
            return Path(value).expanduser().read_bytes()
        if isinstance(value, Image.Image):
            return _as_png(value)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"{name}: can't read the image {str(value)!r:.200}: {reason}.", name) from error
    raise RequestError(f"{name} must hold a PIL image, a file's bytes, a path or a data: URL.", name)


def _as_png(image: Any) -> bytes:
    """Without loss, and with its EXIF rotation."""
    file = io.BytesIO()
    writable = image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B") else image.convert("RGBA")
    writable.save(file, "PNG", compress_level=0, exif=image.getexif())
    return file.getvalue()
