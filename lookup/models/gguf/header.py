"""A GGUF file's metadata and its list of tensors. Every size is checked against the file before it is used."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lookup.errors import LoadError
from lookup.models.gguf.ollama import standard_metadata, standard_tensors

PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
_MAX_ITEMS = 2**22  # in an array or a table; the largest vocabularies have an eighth of this many merges
_MAX_STRING = 2**26
_REQUIRED: Any = object()


@dataclass(frozen=True, slots=True)
class GgufTensor:
    file: Path
    name: str
    shape: tuple[int, ...]  # outermost first, as torch has it
    type: str  # such as Q4_K
    start: int  # in the file
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def read(self, rows: np.ndarray) -> np.ndarray:
        """uint8 [row, byte]. Nothing is mapped, so no page of the file stays in the process."""
        if not len(rows):
            return np.empty((0, self.row_bytes), np.uint8)
        distinct, places = np.unique(rows, return_inverse=True)
        result = np.empty((len(distinct), self.row_bytes), np.uint8)
        firsts = np.flatnonzero(np.diff(distinct, prepend=-2) != 1)
        with self.file.open("rb") as file:
            for first, run in zip(firsts, np.split(result, firsts[1:]), strict=True):
                file.seek(self.start + int(distinct[first]) * self.row_bytes)
                if file.readinto(run.data) != run.size:
                    raise LoadError(f"{self.file} was cut short while it was being read.")
        return result if np.array_equal(distinct, rows) else result[places]


@dataclass(frozen=True)
class Header:
    """Of one file, or of all the parts of a split one."""

    files: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unnamed"))

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A setting of the architecture, such as `block_count`."""
        if (value := self.metadata.get(f"{self.architecture}.{key}", default)) is _REQUIRED:
            raise LoadError(f"{self.files[0]} has no {self.architecture}.{key}. Convert the model again.")
        return value

    def tensor(self, name: str) -> GgufTensor:
        if name not in self.tensors:
            raise LoadError(
                f"{self.files[0]} is not a whole model: {name} is missing. The file was written that way, so convert "
                "the model again with llama.cpp, or choose another file of it."
            )
        return self.tensors[name]


def parts_of(name: str) -> list[str]:
    """The names of all the files of the model that this file belongs to."""
    if not (part := PART.fullmatch(name)) or not int(part["count"]):
        return [name]
    return [f"{part['stem']}-{n + 1:05}-of-{part['count']}{part['suffix']}" for n in range(int(part["count"]))]


def read_header(file: Path) -> Header:
    """The text model's, in llama.cpp's terms. `file` may be any part of a split model."""
    whole = _read_parts(file)
    return Header(whole.files, whole.metadata, standard_tensors(whole.architecture, whole.tensors))


def _read_parts(file: Path) -> Header:
    first = read_part(file.with_name(parts_of(file.name)[0]))
    if (count := first.metadata.get("split.count") or 1) == 1:
        return first
    files = tuple(map(file.with_name, parts_of(file.name)))
    if len(files) != count:
        raise LoadError(
            f"{file} is one of {count} parts, and its name doesn't say where the others are. "
            "Keep the names that the parts were published with, such as NAME-00001-of-00002.gguf."
        )
    tensors = first.tensors | {name: each for other in files[1:] for name, each in read_part(other).tensors.items()}
    if (stated := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise LoadError(
            f"The parts of {file} hold {len(tensors)} tensors, not {stated}. Take all the parts from the same upload."
        )
    return Header(files, first.metadata, tensors)


def read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise LoadError(
                    f"{path} is not a GGUF file. Name one, or the folder that holds config.json and the weights."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except FileNotFoundError as error:
        raise LoadError(f"{path} is missing. A split model needs all its parts in one folder.") from error
    except OSError as error:
        raise LoadError(f"Can't read {path}: {error.strerror}.") from error


class _TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_number: int
    offset: int  # from the start of the tensors' data


class _Parser:
    """`gguf`'s own reader takes seconds over a vocabulary, and believes the counts that it finds."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._at = 4

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            kind = "a big-endian GGUF file" if version and not version % 2**16 else f"a GGUF file of version {version}"
            raise LoadError(f"{self._path} is {kind}. Little-endian files of versions 2 and 3 are read.")
        tensor_count = self._count(24)
        key_count = self._count(13)
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        entries = [self._entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged(f"its alignment is {alignment!r:.40}")
        data_start = -(-self._at // alignment) * alignment
        tensors = [self._tensor(entry, data_start) for entry in entries]
        end = max((each.start + each.rows * each.row_bytes for each in tensors), default=0)
        size = len(self._data)
        if end > size:
            raise self._damaged(f"its tensors end at byte {end:,}, and it has {size:,}")
        by_name = {each.name: each for each in tensors}
        return Header((self._path,), standard_metadata(metadata, by_name), by_name)

    def _entry(self) -> _TensorEntry:
        name = self._string()
        rank = self._number("I")
        if not 0 < rank <= 4:
            raise self._damaged(f"the tensor {name!r:.80} has {rank} dimensions")
        shape = tuple(self._numbers("Q", rank))[::-1]
        type_number = self._number("I")
        offset = self._number("Q")
        return _TensorEntry(name, shape, type_number, offset)

    def _tensor(self, entry: _TensorEntry, data_start: int) -> GgufTensor:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        name, shape, number, offset = entry
        if number not in GGML_QUANT_SIZES:
            raise LoadError(
                f"The tensor {name!r:.80} of {self._path} has the unknown type {number}. "
                "Choose another quantization, such as Q4_K_M; a newer gguf package may know this one."
            )
        kind = GGMLQuantizationType(number)
        columns, size = GGML_QUANT_SIZES[kind]
        if shape[-1] % columns or not all(shape):
            raise self._damaged(f"the tensor {name!r:.80} of type {kind.name} can't have the shape {shape}")
        return GgufTensor(self._path, name, shape, kind.name, data_start + offset, shape[-1] // columns * size)

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self._number("I"), self._count(1))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self._damaged(f"its header has a value of type {kind}")
        return self._numbers(_NUMBERS[kind], count)

    def _count(self, least_bytes: int) -> int:
        """Of things that each take at least so many bytes."""
        count: int = self._number("Q")
        if count > _MAX_ITEMS or self._at + count * least_bytes > len(self._data):
            raise self._damaged(f"its header promises {count:,} entries, and it has {len(self._data):,} bytes")
        return count

    def _string(self) -> str:
        (length,) = _LENGTH.unpack(self._bytes(8))
        if length > _MAX_STRING:
            raise self._damaged(f"its header promises a text of {length:,} bytes")
        return self._bytes(length).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self._bytes(count * struct.calcsize(f"<{code}"))))

    def _bytes(self, size: int) -> bytes:
        start = self._at
        self._at = self._at + size
        if self._at > len(self._data):
            raise self._damaged("it ends inside its header")
        return self._data[start : self._at]

    def _damaged(self, fault: str) -> LoadError:
        return LoadError(f"{self._path} is truncated or damaged: {fault}. Download it again.")
