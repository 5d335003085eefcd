"""What the servers are asked: the bundled tasks, or the user's own."""

import itertools
import logging
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from lookup import LoadError
from lookup.offline.reading import CHAT_SUFFIXES, RecordedChat, not_text, parse_chats, read_text, walk
from lookup_server.bench.requests import LIMITS, request_fields, request_message

logger = logging.getLogger(__name__)

PlainMessage = dict[str, Any]

DEFAULT_MAX_TOKENS = 128
_EDIT_MAX_TOKENS = 256


@dataclass(frozen=True)
class Task:
    id: str
    bucket: str
    messages: list[PlainMessage]  # of the first request
    later_turns: Sequence[str] = ()  # what the user says after each answer
    max_tokens: int = DEFAULT_MAX_TOKENS
    fields: Mapping[str, Any] = field(default_factory=dict)  # the requests' other fields, such as `tools`


def user(text: str) -> PlainMessage:
    return {"role": "user", "content": text}


def load_tasks(path: Path | None, encoding: str = "utf-8") -> list[Task]:
    """The tasks of a file or a folder, or else the bundled ones. Their ids are distinct."""
    if path is None:
        return _bundled()
    tasks = _read_folder(path, encoding) if path.is_dir() else _read_file(path, encoding, "all", path.name)
    if not tasks:
        raise LoadError(f"There are no prompts in {path}.")
    uses = Counter(task.id for task in tasks)
    return [replace(task, id=f"{task.id} ({n})") if uses[task.id] > 1 else task for n, task in enumerate(tasks, 1)]


def select(
    tasks: Iterable[Task], buckets: Sequence[str] = (), per_bucket: int | None = None, max_tokens: int | None = None
) -> list[Task]:
    """The buckets take turns, so that a run which is cut short has some of each."""
    groups: dict[str, list[Task]] = {}
    for task in tasks:
        group = groups.setdefault(task.bucket.casefold(), [])
        bucket = group[0].bucket if group else task.bucket
        group.append(replace(task, bucket=bucket, max_tokens=max_tokens or task.max_tokens))
    if unknown := [name for name in buckets if name.casefold() not in groups]:
        raise LoadError(f"There is no bucket {unknown[0]!r}. The prompts have: {', '.join(groups)}.")
    chosen = [groups[name][:per_bucket] for name in dict.fromkeys(map(str.casefold, buckets or groups))]
    return [task for row in itertools.zip_longest(*chosen) for task in row if task]


def _bundled() -> list[Task]:
    buckets = tomllib.loads(resources.files("lookup_server.bench").joinpath("tasks.toml").read_text("utf-8"))
    return [
        Task(
            entry["id"],
            bucket,
            [user(entry["turns"][0])],
            entry["turns"][1:],
            _EDIT_MAX_TOKENS if bucket == "edit-heavy" else DEFAULT_MAX_TOKENS,
        )
        for bucket, entries in buckets.items()
        for entry in entries
    ]


def _read_folder(folder: Path, encoding: str) -> list[Task]:
    """A subfolder is a bucket."""
    tasks = []
    for file in walk(folder):
        name = file.relative_to(folder)
        if read_text(file, encoding) is None:
            logger.warning("Skipped the binary file %s", file)
        else:
            bucket = name.parts[0] if name.parts[1:] else "all"
            tasks += _read_file(file, encoding, bucket, name.as_posix(), in_folder=True)
    return tasks


def _read_file(path: Path, encoding: str, bucket: str, name: str, in_folder: bool = False) -> list[Task]:
    if (text := read_text(path, encoding)) is None:
        raise not_text(path)
    suffix = path.suffix.lower()
    if suffix in CHAT_SUFFIXES or (not in_folder and (suffix == ".json" or re.match(r"\s*(\[\s*)?\{", text))):
        return [_from_chat(chat, path, bucket, name) for chat in parse_chats(text, path)]
    return [Task(name, bucket, [user(text.strip())])] if text.strip() else []


def _from_chat(chat: RecordedChat, path: Path, bucket: str, name: str) -> Task:
    fields = chat.fields
    try:
        sent = request_fields(chat)
    except ValueError as error:
        raise LoadError(f"{path}, line {chat.line}: {error}.") from None
    if chat.other_parts:
        raise LoadError(
            f"{path}, line {chat.line}: a message has a part that is not text, {chat.other_parts[0]!r:.40}."
        )
    messages = [request_message(message) for message in chat.messages]
    while messages and messages[-1]["role"] == "assistant" and not sent.get("continue_final_message"):
        messages.pop()  # a recorded answer
    if not any(message["content"].strip() for message in messages):
        raise LoadError(f"{path}, line {chat.line}: the prompt is empty.")
    limit = next((fields[key] for key in LIMITS if key in fields), DEFAULT_MAX_TOKENS)
    digits = str(limit).strip().removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 10 and int(digits)):
        raise LoadError(f"{path}, line {chat.line}: max_tokens must be a whole number above 0, not {limit!r:.40}.")
    later = []
    first = 1 + (messages[0]["role"] == "system")
    if "turns" in fields and all(message["role"] == "user" for message in messages[first - 1 :]):
        later = [message["content"] for message in messages[first:]]
        messages = messages[:first]
    task_id = str(fields.get("id", fields.get("question_id", f"{name}:{chat.line}")))
    return Task(task_id, bucket if chat.bucket == "all" else chat.bucket.strip(), messages, later, int(digits), sent)
