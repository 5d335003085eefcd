"""The answers that a head learns from, with their hidden states. They lie on disk, and are read one at a time.

Each file has the safetensors `tokens`, `spans` (each text's start, first taught position, stop and first row of
states), and the states as the product of int8 `levels`, `row_scales` and `channel_scales`. A file is written whole, and
the oldest go when there are too many.
"""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from lookup.errors import LoadError, first_line
from lookup.spec_decode.ngram.files import replace

MAX_BYTES = 2**33
_FREE_SHARE = 0.5  # of the disk's free space, that the files may take
_TINY = 1e-12


def damaged(path: Path, error: Exception) -> LoadError:
    return LoadError(f"{path} is damaged: {first_line(error)} Delete it, and run the command again.")


class Text(NamedTuple):
    tokens: torch.Tensor  # int64
    states: torch.Tensor  # [row, tap, hidden], of the last tokens

    @property
    def taught(self) -> int:
        """For so many tokens there is the state before, which the head reads, and the token's own, which it learns."""
        return len(self.states) - 1

    @property
    def first(self) -> int:
        return len(self.tokens) - self.taught


class TextFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.number = int(path.stem.rpartition("-")[2])
        self.bytes = path.stat().st_size
        try:
            with safe_open(path, "pt") as file:
                self.seconds = float(file.metadata()["seconds"])  # that it took to write
                self.tokens: torch.Tensor = file.get_tensor("tokens").long()
                self.spans: list[list[int]] = file.get_tensor("spans").tolist()
                self._channel_scales = file.get_tensor("channel_scales").clone()
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise damaged(path, error) from error

    def taught(self, index: int) -> int:
        _, first, stop, _ = self.spans[index]
        return stop - first

    def read(self, index: int) -> Text:
        """The file is mapped only meanwhile, so that the process doesn't keep what it has read."""
        start, first, stop, row = self.spans[index]
        rows = slice(row, row + 1 + stop - first)
        with safe_open(self.path, "pt") as file:
            states = file.get_slice("levels")[rows].float().mul_(file.get_slice("row_scales")[rows])
        return Text(self.tokens[start:stop], states.mul_(self._channel_scales))


class Texts:
    """The files of one kind in a folder. The oldest go when they take more than `max_bytes`, or half the free disk."""

    def __init__(self, folder: Path, kind: str, max_bytes: int = MAX_BYTES) -> None:
        self._folder = folder
        self._kind = kind
        self.files = sorted(map(TextFile, folder.glob(f"{kind}-*[0-9].safetensors")), key=lambda file: file.number)
        room = _FREE_SHARE * (shutil.disk_usage(folder).free + self.bytes)
        self.max_bytes = int(min(max_bytes, max(room, self.bytes)))

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)

    @property
    def last_number(self) -> int:
        return self.files[-1].number if self.files else 0

    @property
    def taught_tokens(self) -> int:
        return self.taught_after(0)

    def taught_after(self, number: int) -> int:
        """The tokens of the files that came after this one."""
        return sum(file.taught(index) for file, index in self.places() if file.number > number)

    def token_counts(self, vocab_size: int) -> torch.Tensor:
        """Of the taught tokens."""
        tokens = [file.tokens[first:stop] for file in self.files for _, first, stop, _ in file.spans]
        return torch.cat(tokens).bincount(minlength=vocab_size).float()

    def places(self) -> list[tuple[TextFile, int]]:
        return [(file, index) for file in self.files for index in range(len(file.spans))]

    def __iter__(self) -> Iterator[Text]:
        return (file.read(index) for file, index in self.places())

    def add(self, texts: Sequence[Text], seconds: float) -> int:
        """Write a file, and return its size."""
        contents = save(_tensors(texts), {"seconds": str(seconds)})
        path = self._folder / f"{self._kind}-{self.last_number + 1:06}.safetensors"
        replace(path, [contents])
        self.files.append(TextFile(path))
        while self.files[1:] and self.bytes > self.max_bytes:
            self.files.pop(0).path.unlink()
        return len(contents)


def _tensors(texts: Sequence[Text]) -> dict[str, torch.Tensor]:
    """A few channels of a residual are a hundred times the others, so each channel has a scale too."""
    spans = []
    start = 0
    row = 0
    for text in texts:
        spans.append((start, start + text.first, start + len(text.tokens), row))
        start += len(text.tokens)
        row += len(text.states)
    states = torch.cat([text.states for text in texts]).float()
    channel_scales = states.abs().mean(0).clamp_(min=_TINY)
    row_scales = (states.div_(channel_scales).abs().amax(2, keepdim=True) / 127).clamp_(min=_TINY)
    return {
        "tokens": torch.cat([text.tokens for text in texts]).int(),
        "spans": torch.tensor(spans, dtype=torch.int32),
        "levels": states.div_(row_scales).round_().to(torch.int8),
        "row_scales": row_scales,
        "channel_scales": channel_scales,
    }
