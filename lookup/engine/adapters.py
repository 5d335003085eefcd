"""What the engine knows of each LoRA adapter."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lookup.engine.params import EngineOptions
from lookup.progress import silent
from lookup.runners.base import NO_ADAPTER


class Adapter(NamedTuple):
    number: int  # `Segment.adapter`
    digest: bytes  # what the history knows it by


BASE_MODEL = Adapter(NO_ADAPTER, b"")


def identify_adapters(names: Sequence[str], options: EngineOptions) -> dict[str, Adapter]:
    """`names` are the runner's. A history file outlives a name, so with one the digest covers the adapter's files."""
    adapters = {}
    for number, name in enumerate(names):
        digest = hashlib.sha256(name.encode(errors="surrogatepass"))
        for path in _files(os.fspath(options.lora_modules[name])) if options.history else ():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        adapters[name] = Adapter(number, digest.digest())
    return adapters


def _files(place: str) -> list[Path]:
    from lookup.models.adapters.download import fetch_adapter
    from lookup.models.adapters.peft import CONFIG, WEIGHT_FILES

    path = fetch_adapter(place, silent)
    if not path.is_dir():
        return [path]
    return [path / name for name in (CONFIG, *WEIGHT_FILES) if (path / name).is_file()]
