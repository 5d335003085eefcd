"""Reads the values of flags."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


def merged_objects(flag: str, texts: Sequence[str]) -> dict[str, Any]:
    """A repeated flag's JSON objects. Those that they hold under the same key are merged too."""
    merged: dict[str, Any] = {}
    for text in texts:
        for key, value in json_object(flag, text).items():
            both_objects = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merged[key] | value if both_objects else value
    return merged


def image_limit(texts: Sequence[str]) -> int | None:
    """vLLM's {"image": 4}, {"image": {"count": 4}} or image=4,video=0. No other medium is served anyway."""
    limit = None
    for text in texts:
        if re.fullmatch(r"(\s*\w+\s*=\s*\d{1,9}\s*,?)+", text, re.ASCII):
            text = json.dumps({medium: int(count) for medium, count in re.findall(r"(\w+)\s*=\s*(\d+)", text)})
        for medium, value in json_object("--limit-mm-per-prompt", text).items():
            if medium.lower() not in ("image", "video", "audio"):
                raise LoadError(f'--limit-mm-per-prompt has no medium {medium!r}. Write, say, {{"image": 4}}.')
            count = value.get("count", limit) if isinstance(value, dict) else value
            if medium.lower() != "image" or count is None:
                continue
            if type(count) is not int or count < 0:
                raise LoadError(f"--limit-mm-per-prompt must give a whole number of images, not {count!r}.")
            limit = count
    return limit


def lora_adapters(modules: Sequence[str], files: Sequence[str]) -> dict[str, str]:
    """By name, from the values of --lora-modules and --lora."""
    pairs = [_lora_module(text) for text in modules if text.strip()]
    paths = [path.strip() for each in files for path in each.split(",") if path.strip()]
    pairs += [(re.sub(r"(?i)\.(gguf|safetensors)$", "", Path(path).name), path) for path in paths]
    adapters: dict[str, str] = {}
    for name, path in pairs:
        if not name:
            raise LoadError(f"--lora {path} gives the adapter no name. Pass --lora-modules NAME={path}.")
        if name.casefold() in map(str.casefold, adapters):
            raise LoadError(f"Two adapters are named {name!r}. Name each with --lora-modules NAME=PATH.")
        adapters[name] = path
    return adapters


def _lora_module(text: str) -> tuple[str, str]:
    name: object
    path: object
    if text.lstrip().startswith("{"):
        fields = json_object("--lora-modules", text)
        name = fields.get("name")
        path = fields.get("path")
    else:
        name, _, path = text.partition("=")
    if not (isinstance(name, str) and isinstance(path, str) and name.strip() and path.strip()):
        raise LoadError(f'--lora-modules must be NAME=PATH, or JSON with "name" and "path", not {text!r}.')
    return name.strip(), path.strip()


def media_domains(text: str) -> list[str]:
    domains = text.replace(",", " ").split()
    for domain in domains:
        if not re.fullmatch(r"(https?://)?([\w.-]+|\[[\da-f:]+\])(:\d+)?/?", domain, re.IGNORECASE):
            raise LoadError(f"--allowed-media-domains must list hosts, such as images.example.com, not {domain!r}.")
    return domains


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
