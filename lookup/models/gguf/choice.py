"""Chooses among the GGUF files of a folder or a hub repo, by the name of a quantization."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from lookup.errors import LoadError
from lookup.models.gguf.header import PART, parts_of

_LABEL = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_COMPANIONS = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)


def model_files(names: Collection[str]) -> list[str]:
    """The first part of each model."""
    files = (name for name in names if name.lower().endswith(".gguf") and not _COMPANIONS.search(_stem(name)))
    return sorted({parts_of(name)[0] for name in files})


def choose_file(place: str, names: Collection[str], wanted: str | None) -> str:
    """`wanted` is a quantization or a file's name, in any letter case. A lone model needs neither."""
    if not (files := model_files(names)):
        raise LoadError(f"{place} has no GGUF files. Leave out :{wanted}, or name a repo that has them.")
    labels = {file: (_LABEL.findall(_stem(file).upper()) or [PurePosixPath(file).name])[-1] for file in files}
    key = (wanted or "").strip().upper()
    named = [file for file in files if key in (labels[file], file.upper(), PurePosixPath(file).name.upper())]
    fitting = (named or [file for file in files if labels[file] == f"UD-{key}"]) if key else files
    if len(fitting) != 1:
        distinct = len(set(labels.values())) == len(files)
        fault = f"has no {wanted} file" if not fitting else f"has several {wanted or 'GGUF'} files"
        choices = sorted(labels.values()) if distinct else fitting or files
        raise LoadError(f"{place} {fault}. Write {place}:NAME, with one of {', '.join(choices)}.")
    if missing := [part for part in parts_of(fitting[0]) if part not in names]:
        raise LoadError(f"{missing[0]} is missing from {place}. A split model needs all its parts.")
    return fitting[0]


def _stem(file: str) -> str:
    name = PurePosixPath(file).name
    return part["stem"] if (part := PART.fullmatch(name)) else name[: -len(".gguf")]
