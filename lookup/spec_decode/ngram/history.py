"""Earlier answers, in a fixed amount of memory, and their file."""

import logging
import threading
import zlib
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lookup.errors import LoadError
from lookup.spec_decode.ngram import files
from lookup.spec_decode.ngram.index import CAPACITY, LENGTH, SEPARATOR, extend, new_index

logger = logging.getLogger(__name__)

KIND = "history"
HISTORY_TOKENS = 2**20  # 36 MiB with the index
SAVE_SECONDS = 60.0

Answer = tuple[int, np.ndarray]  # a tenant, and tokens that end with a SEPARATOR


class History:
    """A ring, in which each answer overwrites the oldest. Each position has an owner, and a search sees only its own.

    A link to a position that has been overwritten leads to a text that fails the search's comparison, like any other
    with the same hash. So nothing is ever rebuilt.
    """

    def __init__(self, capacity: int = HISTORY_TOKENS) -> None:
        self.index = new_index(capacity)
        self.owners = np.zeros(capacity, np.int64)
        self.on_add: Callable[[Answer], object] | None = None
        self._next = 0

    def add(self, tenant: int, answer: np.ndarray) -> None:
        capacity = int(self.index[CAPACITY])
        filled = int(self.index[LENGTH])
        if not capacity:
            return
        document = np.append(answer[: capacity // 2 - 1], SEPARATOR).astype(np.int32)
        if self._next + len(document) > capacity:
            filled = self._next
            self._next = 0
        start = self._next
        self._next += len(document)
        self.owners[start : self._next] = tenant
        self.index[LENGTH] = start
        extend(self.index, document, tenant)
        self.index[LENGTH] = max(filled, self._next)
        if self.on_add:
            self.on_add((tenant, document))


class HistoryFile:
    """Loads a history from its file, and adds its new answers to the file at intervals and on `close`.

    A save holds the file's lock, and keeps what other servers have added. The payload is each answer's tenant as
    int64, and then the tokens as int32, with -1 after each answer.
    """

    def __init__(self, history: History, path: Path, vocabulary: files.Vocabulary) -> None:
        self._path = path
        self._vocabulary = vocabulary
        self._capacity = int(history.index[CAPACITY])
        self._added: deque[Answer] = deque()  # by the engine's thread
        self._unsaved: list[Answer] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_saving, name="lookup-history", daemon=True)
        try:
            saved = self._save()  # now, so that a folder that can't be written is not first noticed at shutdown
        except OSError as error:
            raise LoadError(f"Can't write the history file {path}: {error.strerror or error}.") from error
        for tenant, document in saved:
            history.add(tenant, document[:-1])
        history.on_add = self._added.append

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _read(self) -> list[Answer]:
        header, payload = files.open_file(self._path, KIND, self._vocabulary)
        answers = header.get("answers")
        intact = zlib.crc32(payload.data) == header.get("crc32")
        if isinstance(answers, int) and 0 <= 8 * answers <= len(payload) and intact and len(payload) % 4 == 0:
            tenants = payload[: 8 * answers].view("<i8")
            tokens = payload[8 * answers :].view("<i4")
            if len(ends := np.flatnonzero(tokens == SEPARATOR) + 1) == answers:
                return list(zip(tenants.tolist(), np.split(tokens, ends), strict=False))
        raise files.damaged(self._path, KIND)

    def _save(self) -> list[Answer]:
        files.check_replaceable(self._path, KIND, self._vocabulary)  # A stranger's file gets no lock beside it.
        with files.locked(self._path):
            answers = self._newest([*(self._read() if self._path.exists() else ()), *self._unsaved])
            tenants = np.array([tenant for tenant, _ in answers], "<i8")
            tokens = np.concatenate([np.empty(0, "<i4"), *(document for _, document in answers)], dtype="<i4")
            payload = np.concatenate([tenants.view(np.uint8), tokens.view(np.uint8)])
            facts = {"answers": len(tenants), "crc32": zlib.crc32(payload.data)}
            files.write_file(self._path, KIND, self._vocabulary, facts, payload, private=True)
        self._unsaved = []
        return answers

    def _newest(self, answers: list[Answer]) -> list[Answer]:
        """As many as the history holds."""
        tokens = np.cumsum([len(document) for _, document in reversed(answers)])
        return answers[np.count_nonzero(tokens > self._capacity) :]

    def _keep_saving(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(SAVE_SECONDS)
            self._unsaved = self._newest([*self._unsaved, *(self._added.popleft() for _ in range(len(self._added)))])
            if self._unsaved:
                try:
                    self._save()
                except (OSError, LoadError) as error:
                    logger.error("The history was not saved to %s: %s", self._path, error)
