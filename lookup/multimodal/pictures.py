"""Image files: a quick check when a request arrives, and the pixels when a tower wants them."""

import hashlib
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from lookup.errors import RequestError, first_line
from lookup.multimodal.prompt import Picture

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 2**26  # 67 megapixels. Phones take 48, 50 or 64.
_QUICKLY_DECODED = 2**22  # pixels
_ORIENTATION = 0x0112  # the EXIF tag
# What makes a picture upright, by its orientation.
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SIDEWAYS = (5, 6, 7, 8)
_PARSING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, KeyError, TypeError, struct.error)


def read_picture(data: bytes, name: str) -> Picture:
    """Raises a RequestError that names the part. The file's own signature decides its format."""
    with _blaming(name), _open(data, name) as image:
        width, height = image.size
        if _orientation(image) in _SIDEWAYS:
            width, height = height, width
        _check_data(image)
    return Picture(data, hashlib.sha256(data).digest(), width, height, name)


def decode(picture: Picture) -> "Image":
    """Upright, in 8-bit RGB, and on white where it was transparent. Of an animation, the first frame."""
    from PIL.Image import Transpose

    with _blaming(picture.name), _open(picture.data, picture.name) as file:
        transpose = _TRANSPOSES.get(_orientation(file))
        image = _as_rgb(file)
    return image.transpose(Transpose[transpose]) if transpose else image


def _open(data: bytes, name: str) -> "ImageFile":
    """Reads only the header. `Image.open` would warn of a huge picture before we could refuse it."""
    from PIL import GifImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    image: ImageFile
    if data.startswith(b"\x89PNG"):
        image = PngImagePlugin.PngImageFile(io.BytesIO(data))
    elif data.startswith(b"\xff\xd8\xff"):
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    elif data.startswith(b"GIF8"):
        image = GifImagePlugin.GifImageFile(io.BytesIO(data))
    elif data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        image = WebPImagePlugin.WebPImageFile(io.BytesIO(data))
    elif data:
        raise _refusal(name, "is not a PNG, JPEG, WebP or GIF image. Convert it to one of these.")
    else:
        raise _refusal(name, "is empty. Send a PNG, JPEG, WebP or GIF image.")
    if image.width * image.height > MAX_PIXELS:
        size = f"{image.width:,} by {image.height:,}"
        raise _refusal(name, f"has {size} pixels, and the limit is {MAX_PIXELS:,} in all. Scale it down.")
    return image


def _check_data(image: "ImageFile") -> None:
    """Finds a cut or damaged file in the cheapest way that its format has."""
    if image.format == "PNG":
        image.verify()  # every chunk's checksum
    elif image.format == "JPEG":
        image.draft(None, (1, 1))  # at an eighth of its width and height
        image.load()
    elif image.format == "GIF" or image.width * image.height <= _QUICKLY_DECODED:
        image.load()  # A larger WebP file has only had its chunks' lengths checked.


def _orientation(image: "Image") -> int:
    from PIL.Image import Image

    try:
        orientation = Image.getexif(image).get(_ORIENTATION)  # A PNG's own method would decode the picture.
    except _PARSING_ERRORS:  # Viewers show a picture whose metadata is broken.
        return 1
    return orientation if isinstance(orientation, int) else 1


def _as_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    with_alpha = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(with_alpha, mask=with_alpha)
    return page


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    from PIL.Image import DecompressionBombError

    try:
        yield
    except RequestError:
        raise
    except DecompressionBombError as error:  # A GIF's frame can be larger than its header says.
        raise _refusal(name, f"has more pixels than the limit of {MAX_PIXELS:,}. Scale it down.") from error
    except _PARSING_ERRORS as error:
        raise _refusal(name, f"is damaged or cut short: {first_line(error)} Send the whole file.") from error


def _refusal(name: str, fault: str) -> RequestError:
    return RequestError(f"The image in {name} {fault}", name, "invalid_image")
