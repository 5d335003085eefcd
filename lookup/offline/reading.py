"""Reads users' text files and JSON Lines of chats."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lookup.chat.tools import Tool
from lookup.errors import LoadError

logger = logging.getLogger(__name__)

CHAT_SUFFIXES = (".jsonl", ".ndjson")
_ENCODINGS_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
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


def not_text(path: Path) -> LoadError:
    return LoadError(f"{path} is not a text file. If it is UTF-16 with no BOM, pass --encoding utf-16-le.")


def read_text(path: Path, encoding: str = "utf-8") -> str | None:
    """A file's text with LF line ends, or None if it is binary. `encoding` is for a file with no BOM."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LoadError(f"Can't read {path}: {error.strerror}.") from error
    if (marked := json.detect_encoding(data)) in _ENCODINGS_WITH_BOM:
        encoding = marked
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if "\0" in data.decode(encoding, errors="replace"):
            return None
        offset = len(data) - len(error.object) + error.start  # A codec may count from after the BOM.
        line = data[:offset].decode(encoding, errors="replace").count("\n") + 1
        raise LoadError(
            f"{path}, line {line}: the byte 0x{data[offset]:02X} at offset {offset} is not valid "
            f"{encoding.removesuffix('-sig')}. Correct it, or give the file's encoding with --encoding."
        ) from None
    if "\0" in text:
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
    other_parts: list[str]  # the types of the content parts that are not text, which `messages` lacks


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
            yield RecordedChat(
                line=number,
                messages=_messages(record),
                tools=_tools(record),
                bucket=bucket,
                fields=record,
                other_parts=_other_parts(record),
            )
        except (ValueError, RecursionError) as error:
            reason = f"it is not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise LoadError(f"{path}, line {number}: {reason}.") from None


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object")
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _turns(record: dict[str, Any]) -> list[Any]:
    turns = record.get("messages", record.get("conversations", record.get("turns")))
    if turns is None:
        turns = [record[key] for key in ("prompt", "text") if key in record][:1]
    if not isinstance(turns, list) or not turns:
        raise ValueError("expected a list of `messages`, or a `prompt` or `text`")
    return turns


def _messages(record: dict[str, Any]) -> list[dict[str, Any]]:
    answers = [{"role": "assistant", "content": record[key]} for key in _ANSWER_KEYS if key in record]
    messages = [_message(turn) for turn in _turns(record) + answers[:1]]
    if isinstance(system := record.get("system"), str) and system and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}))
    return messages


def _other_parts(record: dict[str, Any]) -> list[str]:
    contents = [_fields(turn).get("content") for turn in _turns(record) if isinstance(turn, dict)]
    parts = [_fields(part) for content in contents if isinstance(content, list) for part in content]
    return [str(part.get("type")) for part in parts if not isinstance(part.get("text"), str)]


def _message(turn: Any) -> dict[str, Any]:
    fields = {"content": turn} if isinstance(turn, str) else _fields(turn)
    role = str(fields.get("role", fields.get("from", "user")))
    content = fields.get("content", fields.get("value", ""))
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in map(_fields, content) if isinstance(part.get("text"), str))
    if not isinstance(content, str):
        raise ValueError("a message's content must be text")
    role = role.strip().lower()
    message = {"role": _ROLES.get(role, role), "content": content}
    message |= {key: str(fields[key]) for key in ("name", "tool_call_id", "reasoning_content") if key in fields}
    if isinstance(fields.get("reasoning"), str):
        message.setdefault("reasoning_content", fields["reasoning"])
    calls = [_call(call) for call in listed(fields, "tool_calls")]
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
    tools = _valid_unicode(listed(record, "tools"))
    functions = [_function(tool) for tool in tools if is_function(tool)]
    return [Tool(each["name"], str(each.get("description", "")), each.get("parameters", {})) for each in functions]


def is_function(tool: Any) -> bool:
    """A tool with a `function` key is one, whatever its `type` says."""
    fields = _fields(tool)
    return "function" in fields or str(fields.get("type", "function")).strip().lower() == "function"


def _function(entry: Any) -> dict[str, Any]:
    function = _fields(_fields(entry).get("function", entry))
    if not isinstance(function.get("name"), str):
        raise ValueError("a tool or a call must have a name")
    return function


def listed(fields: dict[str, Any], key: str) -> list[Any]:
    """Data sets often keep such a list as JSON text."""
    value = fields.get(key) or []
    value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise ValueError(f"`{key}` must be a list")
    return value


def _valid_unicode(value: Any) -> Any:
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
