"""What the servers are asked: the bundled tasks, or the user's own."""

import itertools
import logging
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from lookup import LoadError
from lookup.offline.reading import CHAT_SUFFIXES, RecordedChat, parse_chats, read_text, walk

logger = logging.getLogger(__name__)

PlainMessage = dict[str, str]

DEFAULT_MAX_TOKENS = 128
_EDIT_MAX_TOKENS = 256


@dataclass(frozen=True)
class Task:
    id: str
    bucket: str
    messages: list[PlainMessage]  # of the first request
    later_turns: Sequence[str] = ()  # what the user says after each answer
    max_tokens: int = DEFAULT_MAX_TOKENS


def user(text: str) -> PlainMessage:
    return {"role": "user", "content": text}


def load_tasks(path: Path | None) -> list[Task]:
    """The tasks of a file or a folder, or else the bundled ones. Their ids are distinct."""
    if path is None:
        return _bundled()
    tasks = _read_folder(path) if path.is_dir() else _read_file(path, "all", path.name)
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


def _read_folder(folder: Path) -> list[Task]:
    """A subfolder is a bucket."""
    tasks = []
    for file in walk(folder):
        name = file.relative_to(folder)
        if read_text(file) is None:
            logger.warning("Skipped the binary file %s", file)
        else:
            tasks += _read_file(file, name.parts[0] if name.parts[1:] else "all", name.as_posix(), in_folder=True)
    return tasks


def _read_file(path: Path, bucket: str, name: str, in_folder: bool = False) -> list[Task]:
    if (text := read_text(path)) is None:
        raise LoadError(f"{path} is not a text file. Save it as UTF-8.")
    suffix = path.suffix.lower()
    if suffix in CHAT_SUFFIXES or (not in_folder and (suffix == ".json" or re.match(r"\s*(\[\s*)?\{", text))):
        return [_from_chat(chat, path, bucket, name) for chat in parse_chats(text, path)]
    return [Task(name, bucket, [user(text.strip())])] if text.strip() else []


def _from_chat(chat: RecordedChat, path: Path, bucket: str, name: str) -> Task:
    fields, messages = chat.fields, list(chat.messages)
    while messages and messages[-1]["role"] == "assistant":  # a recorded answer
        messages.pop()
    if not any(message["content"].strip() for message in messages):
        raise LoadError(f"{path}, line {chat.line}: the prompt is empty.")
    limit = fields.get("max_tokens", fields.get("max_completion_tokens", DEFAULT_MAX_TOKENS))
    digits = str(limit).strip().removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 10 and int(digits)):
        raise LoadError(f"{path}, line {chat.line}: max_tokens must be a whole number above 0, not {limit!r:.40}.")
    later = []
    if "turns" in fields and all(message["role"] == "user" for message in messages):
        messages, later = messages[:1], [message["content"] for message in messages[1:]]
    task_id = str(fields.get("id", fields.get("question_id", f"{name}:{chat.line}")))
    return Task(task_id, bucket if chat.bucket == "all" else chat.bucket.strip(), messages, later, int(digits))
