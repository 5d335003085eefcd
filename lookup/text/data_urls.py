"""Decodes an image's base64 a piece at a time, so that a photo never holds the GIL for long."""

import binascii
import re

from lookup.errors import RequestError
from lookup.text.pacing import pace

_PIECE = 2**18  # characters
_DATA_URL = re.compile(r"\s{0,16}data:", re.IGNORECASE)
_HEAD = re.compile(r"\s{0,16}data:[^,]{0,256};\s?base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(text: str) -> bool:
    return _DATA_URL.match(text) is not None


def decode_base64(text: str, name: str) -> bytes:
    """Bare, or in a data: URL, whose media type is not consulted. It may have line breaks, and lack its padding."""
    head = _HEAD.match(text)
    if not head and is_data_url(text):
        raise RequestError(f"{name}: a data: URL must start like data:image/png;base64,", name, "invalid_image")
    pieces = []
    rest = b""  # an unfinished group of four
    try:
        for start in range(head.end() if head else 0, len(text), _PIECE):
            pace()
            digits = rest + text[start : start + _PIECE].encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n")
            whole = len(digits) // 4 * 4
            pieces.append(binascii.a2b_base64(digits[:whole], strict_mode=True))
            rest = digits[whole:]
        pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise RequestError(f"{name}: the image's data is not valid base64.", name, "invalid_image") from None
    return b"".join(pieces)
