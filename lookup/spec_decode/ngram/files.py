"""The container of corpus and history files.

    b"lookup <kind>\\n" | one line of JSON, padded with spaces to a multiple of 64 bytes | the payload

The JSON has `version`, `tokenizer` (a fingerprint), `model`, `bytes` (of the payload), and the kind's own facts.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lookup.errors import LoadError

VERSION = 1
_MAX_HEADER = 65536
_LOCK_SECONDS = 3


@dataclass(frozen=True)
class Vocabulary:
    """Which tokenizer a file's ids belong to."""

    fingerprint: str
    model: str  # for messages only: models that share a tokenizer share files


def damaged(path: Path, kind: str) -> LoadError:
    return LoadError(f"The {kind} file {path} is truncated or damaged. Restore it, or move it away and make a new one.")


def open_file(path: Path, kind: str, vocabulary: Vocabulary | None) -> tuple[dict[str, Any], np.ndarray]:
    """The header, and the payload as mapped, read-only bytes. With no `vocabulary`, any tokenizer's file will do."""
    magic = _magic(kind)
    try:
        with path.open("rb") as file:
            start = file.read(len(magic))
            if start != magic:
                if magic.startswith(start):
                    raise damaged(path, kind)
                raise LoadError(f"{path} is not a {kind} file. It was left as it is; name another file.")
            header, offset = _parse(file.readline(_MAX_HEADER), path, kind), file.tell()
            if os.fstat(file.fileno()).st_size != offset + header["bytes"]:
                raise damaged(path, kind)
            payload = np.asarray(np.memmap(file, np.uint8, "r"))[offset:]
    except OSError as error:
        raise LoadError(f"Can't read the {kind} file {path}: {error.strerror}.") from error
    if vocabulary and header["tokenizer"] != vocabulary.fingerprint:
        raise LoadError(
            f"The {kind} file {path} was made with the tokenizer of {header['model']}, not that of {vocabulary.model}. "
            "It was left as it is; name another file."
        )
    return header, payload


def check_replaceable(path: Path, kind: str, vocabulary: Vocabulary) -> None:
    """Only a good file of the same kind and tokenizer is ever overwritten."""
    if path.exists():
        open_file(path, kind, vocabulary)


def write_file(
    path: Path, kind: str, vocabulary: Vocabulary, facts: Mapping[str, Any], payload: np.ndarray, private: bool = False
) -> None:
    """Atomic: a reader, or a kill at any moment, finds the whole old file or the whole new one."""
    check_replaceable(path, kind, vocabulary)
    fields = {"version": VERSION, "tokenizer": vocabulary.fingerprint, "model": vocabulary.model, **facts}
    header = _magic(kind) + json.dumps({**fields, "bytes": payload.nbytes}).encode()
    with locked(path):
        replace(path, [header + b" " * (-(len(header) + 1) % 64) + b"\n", payload.data], 0o600 if private else 0o666)


def locked(path: Path) -> contextlib.AbstractContextManager[object]:
    """Keeps other processes from writing the file. Its holder may take it again. A long wait is an OSError."""
    path = path.resolve()
    return FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS, is_singleton=True)


def replace(path: Path, parts: list[bytes | memoryview], mode: int = 0o666) -> None:
    """The partial file has one name, so what a kill leaves is gone after the next write. Lock a shared file."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _magic(kind: str) -> bytes:
    return f"lookup {kind}\n".encode()


def _parse(line: bytes, path: Path, kind: str) -> dict[str, Any]:
    try:
        header = json.loads(line)
        if header["version"] > VERSION:
            raise LoadError(f"The {kind} file {path} has format version {header['version']}. Upgrade lookup-server.")
        if all(isinstance(header[key], wanted) for key, wanted in (("tokenizer", str), ("model", str), ("bytes", int))):
            return dict(header)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise damaged(path, kind)
