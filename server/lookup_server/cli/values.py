"""Reads the values of flags."""

import json
import re
from pathlib import Path

from lookup import LoadError


def parse_count(text: str) -> int | None:
    """As vLLM reads it: 32k is 32,000 and 32K is 32,768. None if it is no such number."""
    if not (found := re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)([kKmMgG])", text.strip().replace("_", ""), re.ASCII)):
        return None
    units = {"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20, "g": 1e9, "G": 2**30}
    return int(found[1] or round(float(found[2]) * units[found[3]]))


def token_count(text: str | None) -> int | None:
    """0, -1 and auto leave it to the model."""
    if text is None or text.strip().lower() in ("0", "-1", "auto"):
        return None
    if (count := parse_count(text)) is None:
        raise LoadError(f"--max-model-len must be a number of tokens, such as 32768 or 32K, not {text!r}.")
    return count


def json_object(flag: str, text: str | None) -> dict[str, object]:
    try:
        value = json.loads(text or "{}")
    except ValueError as error:
        raise LoadError(f"{flag} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise LoadError(f"{flag} must be a JSON object.")
    return value


def web_origin(text: str) -> str:
    """As a browser would send it."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise LoadError(f"--cors-origin must be * or a scheme and host, such as https://example.com, not {text!r}.")
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin)


def host_names(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not all(re.fullmatch(r"[\w.-]+(:\d+)?", name, re.ASCII) for name in names):
        raise LoadError(f"--allowed-host must be a name, such as llm.example.com, not {text!r}.")
    return names


def read_text(setting: str, file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise LoadError(f"Can't read {setting} {file}: {reason}.") from error
