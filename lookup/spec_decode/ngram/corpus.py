"""A static corpus: an index (see `index.py`) as a file's payload. It is mapped, so opening it reads only the header."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lookup.errors import LoadError
from lookup.spec_decode.ngram import files
from lookup.spec_decode.ngram.index import (
    BUCKETS,
    CAPACITY,
    LENGTH,
    SEPARATOR,
    TOKENS,
    file_all,
    index_size,
    new_index,
    tokens_of,
)

KIND = "corpus"
MAX_TOKENS = 2**31 - 1


@dataclass(frozen=True)
class Corpus:
    index: np.ndarray
    vocabulary: files.Vocabulary
    documents: int
    version: int

    @property
    def tokens(self) -> int:
        return int(self.index[LENGTH]) - self.documents


def open_corpus(path: Path, vocabulary: files.Vocabulary | None = None) -> Corpus:
    header, payload = files.open_file(path, KIND, vocabulary)
    if len(payload) < 4 * TOKENS or len(payload) % 4 or not isinstance(header.get("documents"), int):
        raise files.damaged(path, KIND)
    index = payload.view(np.int32)
    length, capacity, buckets = (int(index[field]) for field in (LENGTH, CAPACITY, BUCKETS))
    if not (0 <= length <= capacity and buckets > 0 and len(index) == index_size(capacity, buckets)):
        raise files.damaged(path, KIND)
    return Corpus(index, files.Vocabulary(header["tokenizer"], header["model"]), header["documents"], header["version"])


def write_corpus(path: Path, vocabulary: files.Vocabulary, documents: Iterable[np.ndarray]) -> None:
    """Index `documents`, each an array of token ids."""
    separator = np.array([SEPARATOR], np.int32)
    _write(path, vocabulary, [part for document in documents if len(document) for part in (document, separator)])


def merge_corpora(path: Path, inputs: list[Path]) -> None:
    vocabulary = open_corpus(inputs[0]).vocabulary
    _write(path, vocabulary, [tokens_of(open_corpus(each, vocabulary).index) for each in inputs])


def _write(path: Path, vocabulary: files.Vocabulary, parts: list[np.ndarray]) -> None:
    length = sum(map(len, parts))
    if not length:
        raise LoadError("The inputs hold no text, so no corpus was written.")
    if length > MAX_TOKENS:
        raise LoadError(f"A corpus holds at most {MAX_TOKENS:,} tokens, and the inputs have {length:,}.")
    try:
        index = new_index(length)
        index[LENGTH] = length
        np.concatenate(parts, out=tokens_of(index))
        file_all(index)
        files.write_file(path, KIND, vocabulary, {"documents": int(np.sum(tokens_of(index) == SEPARATOR))}, index)
    except MemoryError as error:
        raise LoadError(f"There is not enough memory to index {length:,} tokens. Use fewer inputs.") from error
    except OSError as error:
        raise LoadError(f"Can't write {path}: {error.strerror}.") from error
