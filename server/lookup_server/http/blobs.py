"""Takes images' long strings out of a JSON body, and decodes them a piece at a time.

`json.loads` holds the GIL throughout, which for a few photos would pause every stream. And a single emoji elsewhere
in the body would make it hold four bytes for each of their characters.
"""

import json
import re
import secrets

from lookup.text.pacing import pace

_PIECE = 2**18  # bytes. Shorter strings are left in the body.
_NEAR = 256  # bytes that are searched for a key, or for a place to cut
# In valid JSON, a quote right after a letter is not escaped and ends a string. So the last quote opens a value.
_KEY = re.compile(rb'"(?:url|image_url|data)"\s*:\s*"\Z')
_NO_ESCAPE = re.compile(rb"[^\\]{6}")


def split_blobs(body: bytearray) -> tuple[bytearray, dict[str, str]]:
    """The body with a random name in place of each long ASCII string of an image, and those strings by name."""
    rest = bytearray()
    blobs = {}
    copied = 0
    searched = 0  # There is no string to take before this byte.
    while searched + _PIECE < len(body):
        pace()
        start = body.rfind(b'"', searched, searched + _PIECE) + 1
        stop = body.find(b'"', searched + _PIECE)
        if stop < 0:
            break
        searched = stop
        is_blob = stop - start >= _PIECE and _KEY.search(body, max(start - _NEAR, 0), start)
        if is_blob and (text := _decoded(body, start, stop)):
            name = secrets.token_hex()
            blobs[name] = text
            rest += body[copied:start] + name.encode()
            copied = stop
    return (rest + body[copied:] if blobs else body), blobs


def _decoded(body: bytearray, start: int, stop: int) -> str | None:
    """None for anything unusual, which is then left to the ordinary decoder and its errors."""
    pieces = []
    while start < stop:
        pace()
        end = stop
        if start + _PIECE + _NEAR < stop:
            if not (plain := _NO_ESCAPE.search(body, start + _PIECE, start + _PIECE + _NEAR)):
                return None
            end = plain.end()
        try:
            piece = json.loads(f'"{body[start:end].decode("ascii")}"')
        except ValueError:  # also if the quote at `stop` is escaped
            return None
        if not piece.isascii():
            return None
        pieces.append(piece)
        start = end
    return "".join(pieces)
