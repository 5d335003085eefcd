"""Chooses among the GGUF files of a folder or a hub repo: a model by its quantization, and the files beside it."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from lookup.errors import LoadError
from lookup.models.gguf.header import PART, parts_of

_LABEL = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_COMPANIONS = re.compile(r"mmproj|imatrix", re.IGNORECASE)
# How llama.cpp's names for drafters start, in the order in which we prefer them. Gemma's assistants count as MTP.
_DRAFTERS = ("mtp-", "dspark-", "dflash-", "eagle3-")


def model_files(names: Collection[str]) -> list[str]:
    """The first part of each model. Drafters count only where there is nothing else."""
    files = _first_parts(names)
    return [file for file in files if not _is_drafter(file)] or files


def drafter_beside(model: str, names: Collection[str]) -> str | None:
    """One in the model's folder or above it: that with the nearest name, and then the nearest quantization."""
    folders = PurePosixPath(model).parents

    def distance(file: str) -> tuple[int, int, int, bool, int]:
        prefix, _, rest = _unlabelled(file).partition("-")
        return (
            folders.index(PurePosixPath(file).parent),
            -_shared_words(rest, _unlabelled(model)),
            _DRAFTERS.index(f"{prefix.lower()}-"),
            _label(file) != _label(model),
            abs(_bits(file) - _bits(model)),
        )

    drafters = [file for file in _first_parts(names) if _is_drafter(file) and PurePosixPath(file).parent in folders]
    return min(drafters, key=distance, default=None)


def mmprojs_beside(model: str, names: Collection[str]) -> list[str]:
    """Those in the model's folder or above it: the nearest name first, and then the one nearest to 16 bits."""
    folders = PurePosixPath(model).parents

    def distance(file: str) -> tuple[int, int, int, str]:
        return (
            folders.index(PurePosixPath(file).parent),
            -_shared_words(_unlabelled(file).replace("MMPROJ", ""), _unlabelled(model)),
            abs(_bits(file) - 16),
            file,
        )

    files = (name for name in names if name.lower().endswith(".gguf") and "mmproj" in _stem(name).lower())
    return sorted((file for file in files if PurePosixPath(file).parent in folders), key=distance)


def choose_file(place: str, names: Collection[str], wanted: str | None) -> str:
    """`wanted` is a quantization or a file's name, in any letter case. A lone model needs neither."""
    if not (files := model_files(names)):
        raise LoadError(f"{place} has no GGUF files. Leave out :{wanted}, or name a repo that has them.")
    labels = {file: _label(file) for file in files}
    key = (wanted or "").strip().upper()
    named = [file for file in _first_parts(names) if key in (labels.get(file), *_spellings(file))]
    fitting = (named or [file for file in files if labels[file] == f"UD-{key}"]) if key else files
    if len(fitting) != 1:
        distinct = len(set(labels.values())) == len(files)
        fault = f"has no {wanted} file" if not fitting else f"has several {wanted or 'GGUF'} files"
        choices = sorted(labels.values()) if distinct else fitting or files
        raise LoadError(f"{place} {fault}. Write {place}:NAME, with one of {', '.join(choices)}.")
    if missing := [part for part in parts_of(fitting[0]) if part not in names]:
        raise LoadError(f"{missing[0]} is missing from {place}. A split model needs all its parts.")
    return fitting[0]


def _first_parts(names: Collection[str]) -> list[str]:
    files = (name for name in names if name.lower().endswith(".gguf") and not _COMPANIONS.search(_stem(name)))
    return sorted({parts_of(name)[0] for name in files})


def _is_drafter(file: str) -> bool:
    return _stem(file).lower().startswith(_DRAFTERS)


def _spellings(file: str) -> tuple[str, str]:
    return file.upper(), PurePosixPath(file).name.upper()


def _label(file: str) -> str:
    labels: list[str] = _LABEL.findall(_stem(file).upper())
    return labels[-1] if labels else PurePosixPath(file).name


def _unlabelled(file: str) -> str:
    return _LABEL.sub("", _stem(file).upper())


def _shared_words(one: str, other: str) -> int:
    """How many the two names start with."""
    pairs = zip(re.findall(r"[A-Z0-9]+", one), re.findall(r"[A-Z0-9]+", other), strict=False)
    same = [ours == theirs for ours, theirs in pairs]
    return [*same, False].index(False)


def _bits(file: str) -> int:
    """A file with no label is taken to be unquantized."""
    label = _label(file)
    return int(re.findall(r"\d+", label)[0]) if _LABEL.fullmatch(label) else 16


def _stem(file: str) -> str:
    name = PurePosixPath(file).name
    return part["stem"] if (part := PART.fullmatch(name)) else name[: -len(".gguf")]
