"""Reads users' text files and JSON Lines of chats."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from lookup.chat.tools import Tool
from lookup.errors import LoadError

logger = logging.getLogger(__name__)
logging.getLogger("bs4.dammit").disabled = True  # It warns of a binary file without naming it.

CHAT_SUFFIXES = (".jsonl", ".ndjson")
_ANSWER_KEYS = ("answer", "completion", "response", "output")
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}


def walk(path: Path) -> Iterator[Path]:
    """Hidden files and folders, such as .git and .env, are read only when they are named."""
    if not path.exists():
        raise LoadError(f"There is no file or folder {path}.")
    if not path.is_dir():
        yield path
        return
    for folder, folders, names in os.walk(path, onerror=lambda error: logger.warning("Skipped: %s", error)):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        visible = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in visible if file.is_file())


def read_text(path: Path) -> str | None:
    """A file's text with LF line ends, or None if it is binary."""
    try:
        # Valid UTF-8 is never left to a guess, which often takes a short text for something else.
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8"]).unicode_markup
    except OSError as error:
        raise LoadError(f"Can't read {path}: {error.strerror}.") from error
    if text is None or "\0" in text:
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True)
class RecordedChat:
    """One line of a JSON Lines file."""

    line: int
    messages: list[dict[str, Any]]  # in transformers' form
    tools: list[Tool]
    bucket: str
    fields: dict[str, Any]  # all of the line, with its keys in lower case


def parse_chats(text: str, path: Path) -> Iterator[RecordedChat]:
    """Each line has `messages`, `conversations`, `prompt`, `turns` or `text`, and may have an `answer` after them."""
    if text.lstrip().startswith("["):
        raise LoadError(f"{path} is a JSON array. Write one object on each line, as `jq -c '.[]'` does.")
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip().removeprefix("\ufeff")  # Joined files have a BOM at each seam.
        if not line:
            continue
        try:
            record = _fields(json.loads(line))
            bucket = str(record.get("bucket") or record.get("category") or "all")
            yield RecordedChat(number, _messages(record), _tools(record), bucket, record)
        except (ValueError, RecursionError) as error:
            reason = f"it is not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise LoadError(f"{path}, line {number}: {reason}.") from None


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object")
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _messages(record: dict[str, Any]) -> list[dict[str, Any]]:
    turns = record.get("messages", record.get("conversations", record.get("turns")))
    if turns is None:
        turns = [record[key] for key in ("prompt", "text") if key in record][:1]
    if not isinstance(turns, list) or not turns:
        raise ValueError("expected a list of `messages`, or a `prompt` or `text`")
    answers = [{"role": "assistant", "content": record[key]} for key in _ANSWER_KEYS if key in record]
    return [_message(turn) for turn in turns + answers[:1]]


def _message(turn: Any) -> dict[str, Any]:
    fields = {"content": turn} if isinstance(turn, str) else _fields(turn)
    role, content = str(fields.get("role", fields.get("from", "user"))), fields.get("content", fields.get("value", ""))
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in map(_fields, content) if isinstance(part.get("text"), str))
    if not isinstance(content, str):
        raise ValueError("a message's content must be text")
    role = role.strip().lower()
    message = {"role": _ROLES.get(role, role), "content": content}
    message |= {key: str(fields[key]) for key in ("tool_call_id", "reasoning_content") if key in fields}
    calls = [_call(call) for call in _listed(fields, "tool_calls")]
    return dict(_valid_unicode({**message, "tool_calls": calls} if calls else message))


def _call(call: Any) -> dict[str, Any]:
    function = _function(call)
    arguments: Any = function.get("arguments") or {}
    with contextlib.suppress(TypeError, ValueError):  # They may be an object already, or have broken off.
        arguments = json.loads(arguments)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(_fields(call).get("id", "")), "type": "function", "function": function}


def _tools(record: dict[str, Any]) -> list[Tool]:
    """Those that are functions."""
    listed = _valid_unicode(_listed(record, "tools"))
    functions = [_function(tool) for tool in listed if _fields(tool).get("type", "function") == "function"]
    return [Tool(each["name"], str(each.get("description", "")), each.get("parameters", {})) for each in functions]


def _function(entry: Any) -> dict[str, Any]:
    function = _fields(_fields(entry).get("function", entry))
    if not isinstance(function.get("name"), str):
        raise ValueError("a tool or a call must have a name")
    return function


def _listed(fields: dict[str, Any], key: str) -> list[Any]:
    """Data sets often keep such a list as JSON text."""
    value = fields.get(key) or []
    value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise ValueError(f"`{key}` must be a list")
    return value


def _valid_unicode(value: Any) -> Any:
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
