"""Builds a corpus from files and folders."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from lookup.chat.conversation import ChatFormat
from lookup.errors import LoadError
from lookup.offline.gitignore import without_ignored
from lookup.offline.reading import CHAT_SUFFIXES, parse_chats, read_text, walk
from lookup.offline.tokenizer import backend_of, open_tokenizer
from lookup.progress import Progress
from lookup.spec_decode.ngram import corpus, files

logger = logging.getLogger(__name__)

_PIECE_CHARACTERS = 2**18  # The tokenizer needs about a hundred times a text's size in memory.
_BATCH_CHARACTERS = 2**21


def build_corpus(inputs: list[Path], output: Path, model: str, progress: Progress, encoding: str = "utf-8") -> None:
    paths = list(dict.fromkeys(path for each in inputs for path in _files_of(each)))
    tokenizer, vocabulary = open_tokenizer(model, progress)
    files.check_replaceable(output, corpus.KIND, vocabulary)
    backend = backend_of(tokenizer)
    chat_format = functools.cache(lambda: ChatFormat(tokenizer))

    def texts() -> Iterator[str]:
        sizes = [path.stat().st_size for path in paths]
        done = 0
        total = sum(sizes)
        for path, size in zip(paths, sizes, strict=True):
            documents = _documents(path, encoding, chat_format, named=path in inputs)
            characters = sum(map(len, documents))
            read = 0
            for piece in (piece for document in documents for piece in _pieces(document)):
                read += len(piece)
                progress("Tokenizing", done + size * read // characters, total)
                yield piece
            done += size

    encoded = [
        np.array(tokens.ids, np.int32)
        for batch in _batches(texts())
        for tokens in backend.encode_batch_fast(batch, add_special_tokens=False)
    ]
    progress("Indexing", 0, None)
    corpus.write_corpus(output, vocabulary, encoded)


def _files_of(path: Path) -> list[Path]:
    found = list(walk(path))
    return without_ignored(path, found) if path.is_dir() else found


def _documents(path: Path, encoding: str, chat_format: Callable[[], ChatFormat], named: bool) -> list[str]:
    """A fault in a file that the user named is an error. In a folder's file it is only a notice."""
    text = None
    try:
        if (text := read_text(path, encoding)) is None:
            logger.warning("Skipped the binary file %s", path)
        elif path.suffix.lower() in CHAT_SUFFIXES:
            return [chat_format().written(message) for chat in parse_chats(text, path) for message in chat.messages]
        elif named and path.suffix.lower() == ".json":
            logger.warning("%s was read as plain text. Chats must be JSON Lines, in a .jsonl file.", path)
    except LoadError as error:
        if named:
            raise
        logger.warning("%s %s", error, "It was skipped." if text is None else "It was read as plain text.")
    return [text] if text else []


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        stop = start + _PIECE_CHARACTERS
        if stop < len(text):
            stop = text.rfind("\n", start, stop) + 1 or stop
        yield text[start:stop]
        start = stop


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch = []
    characters = 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch
