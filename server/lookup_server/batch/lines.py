"""Reads the input: JSON Lines, with one request on each."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lookup import LoadError

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")


@dataclass(frozen=True, kw_only=True)
class Line:
    number: int
    id: str  # of its result. It has the line's number and a digest of its text, so a result fits no other line.
    custom_id: str | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why it can't be run

    @property
    def model(self) -> str | None:
        name = self.body.get("model")
        return name if isinstance(name, str) and name else None

    @property
    def embeds(self) -> bool:
        return self.url == "/v1/embeddings"


def read_lines(path: Path, model: str | None) -> Iterator[Line]:
    """`model` is that of the flag. It is part of each id, so that one output never mixes two runs' models."""
    first_uses: dict[str, int] = {}
    for number, text in _texts(path):
        digest = hashlib.sha256(json.dumps([model, text]).encode()).hexdigest()[:24]
        line_id = f"batch_req_{number}_{digest}"
        custom_id = None
        try:
            fields = _parse(text)
            custom_id = _custom_id(fields)
            if first_uses.setdefault(custom_id, number) != number:
                raise ValueError(f"Line {first_uses[custom_id]} has the same custom_id.")
            line = Line(number=number, id=line_id, custom_id=custom_id, url=_url(fields), body=_body(fields))
        except ValueError as error:
            line = Line(number=number, id=line_id, custom_id=custom_id, fault=f"Line {number}: {error}")
        yield line


def _texts(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. A byte that is not valid UTF-8 spoils only its own line."""
    if not path.is_file():
        reason = "is not a regular file, which is needed to resume" if path.exists() else "does not exist"
        raise LoadError(f"The input {path} {reason}.")
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if text := line.lstrip("\ufeff").strip():  # Files that were joined have a BOM each.
                    yield number, text
    except (OSError, UnicodeError) as error:
        raise LoadError(f"Can't read {path}: {error}.") from error


def _parse(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text.encode())
    except UnicodeError:
        raise ValueError("It is not valid UTF-8. Save the file in that encoding.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not valid JSON: {error.msg}, at column {error.colno}.") from None
    except RecursionError:
        raise ValueError("It is nested too deeply.") from None
    if not isinstance(fields, dict):
        raise ValueError("It must be one JSON object, with a custom_id, a url and a body.")
    return {name.lower(): value for name, value in fields.items()}


def _custom_id(fields: dict[str, Any]) -> str:
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or not custom_id:
        raise ValueError(f"custom_id must be a string that is not empty, not {json.dumps(custom_id):.60}.")
    return custom_id


def _url(fields: dict[str, Any]) -> str:
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise ValueError(f"method must be POST, not {json.dumps(fields['method']):.60}.")
    url = "/" + str(fields.get("url")).strip().strip("/").lower()
    if url not in URLS:
        raise ValueError(f"url must be one of {', '.join(URLS)}, not {json.dumps(fields.get('url')):.60}.")
    return url


def _body(fields: dict[str, Any]) -> dict[str, Any]:
    """A result is always whole, so a request's wish for a stream is left out."""
    body = fields.get("body")
    if not isinstance(body, dict):
        raise ValueError(f"body must be a JSON object, not {json.dumps(body):.60}.")
    return {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
