"""The output. Each result is appended as it comes, so the file itself is the record of what is done."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from lookup import LoadError
from lookup_server.batch.lines import Line

_START = b'{"id": "batch_req_'  # of every result


class Results:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self.succeeded: set[str] = set()  # ids
        self.failed: set[str] = set()

    def __len__(self) -> int:
        return len(self.succeeded) + len(self.failed)

    def has(self, line: Line) -> bool:
        return line.id in self.succeeded or line.id in self.failed

    def add_response(self, line: Line, status: int, request_id: str, body: dict[str, Any]) -> None:
        response = {"status_code": status, "request_id": request_id, "body": body}
        error = None
        if status != 200:
            error = {"code": body["error"]["code"] or body["error"]["type"], "message": body["error"]["message"]}
        self._add({"id": line.id, "custom_id": line.custom_id, "response": response, "error": error})

    def add_error(self, line: Line, code: str, message: str) -> None:
        error = {"code": code, "message": message}
        self._add({"id": line.id, "custom_id": line.custom_id, "response": None, "error": error})

    def resume(self, ids: Collection[str]) -> None:
        """Count the results that are there, and drop a torn last line. A file that is refused is left as it is."""
        self._file.seek(0)
        end = 0
        for number, data in enumerate(self._file, 1):
            # After a power cut, a file system may fill the unwritten end with zeros.
            if not data.endswith(b"\n") and _START.startswith(data.rstrip(b"\0")[: len(_START)]):
                self._require_our_id(data, number, ids)
                self._file.truncate(end)
                return
            if data.strip():
                self._count(self._read(data, number, ids))
            end += len(data)
            if not data.endswith(b"\n"):
                self._write(b"\n")
                return

    def _require_our_id(self, data: bytes, number: int, ids: Collection[str]) -> None:
        """A line that is torn after its id still shows which input it belongs to."""
        if found := re.match(rb'{"id": "(\w+)"', data):
            self._require_known(found[1].decode(), number, ids)

    def _read(self, data: bytes, number: int, ids: Collection[str]) -> dict[str, Any]:
        try:
            result = json.loads(data)
        except (ValueError, RecursionError):
            result = None
        if not isinstance(result, dict) or not isinstance(result.get("id"), str) or "error" not in result:
            raise LoadError(f"{self._path}, line {number}, is not a batch's result. Pass another --output.")
        self._require_known(result["id"], number, ids)
        return result

    def _require_known(self, result_id: str, number: int, ids: Collection[str]) -> None:
        if result_id not in ids:
            raise LoadError(
                f"{self._path}, line {number}, is the result of another input or another --model. Pass another "
                "--output. If you have only corrected that request, delete its result."
            )

    def _add(self, result: dict[str, Any]) -> None:
        self._write(json.dumps(result).encode() + b"\n")
        self._count(result)

    def _count(self, result: dict[str, Any]) -> None:
        (self.failed if result["error"] else self.succeeded).add(result["id"])

    def _write(self, data: bytes) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise LoadError(f"Can't write {self._path}: {error.strerror}. The same command resumes.") from error


@contextlib.contextmanager
def open_results(path: Path, ids: Collection[str]) -> Iterator[Results]:
    """`ids` are those of all the input's lines. The system releases the lock however the process ends."""
    if path.exists() and not path.is_file():
        raise LoadError(f"The output {path} is not a regular file, which is needed to resume.")
    real = path.resolve()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(real.with_name(f".{real.name}.lock"), timeout=0))
            file = real.open("a+b")
            stack.callback(_close, file)
        except Timeout:
            raise LoadError(f"Another run is writing {path}. Wait for it, or pass another --output.") from None
        except OSError as error:
            raise LoadError(f"Can't write {path}: {error.strerror}.") from error
        results = Results(path, file)
        results.resume(ids)
        yield results
        os.fsync(file.fileno())


def _close(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # Every write is flushed, so this can only repeat an error that was reported.
        file.close()
