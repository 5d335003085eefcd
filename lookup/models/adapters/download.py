"""Turns an adapter's name into a local PEFT folder or GGUF file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

from lookup.models.adapters.peft import CONFIG, WEIGHT_FILES
from lookup.models.adapters.spec import AdapterError
from lookup.models.download import fetch, split_name
from lookup.models.gguf.choice import model_files
from lookup.progress import Progress


def fetch_adapter(place: str, progress: Progress) -> Path:
    """GGUF files are chosen as a model's are, and a PEFT repo's other files, such as checkpoints, stay on the hub."""
    path = Path(place).expanduser()
    if path.is_file():
        return path.parent if path.name in (CONFIG, *WEIGHT_FILES) else path
    if (path / CONFIG).is_file():
        return path
    if not path.exists() and split_name(place)[1] is None:
        progress(f"Fetching {place}", 0, None)
        names: list[str] = []
        # The hub's client has many types for a failed download. `fetch` meets the same fault, and explains it.
        with suppress(Exception):
            names = [file.rfilename for file in model_info(place, timeout=10).siblings or ()]
            if CONFIG in names:
                return _download(place, names)
        if names and CONFIG not in names and not model_files(names):
            raise AdapterError(f"has no {CONFIG} and no GGUF file. Name the repo of an adapter, not of a whole model.")
        if not model_files(names) and (cached := _from_cache(place)):
            return cached
    return fetch(place, progress)


def _download(repo: str, names: Sequence[str]) -> Path:
    folder = Path(hf_hub_download(repo, CONFIG)).parent
    if weights := next((name for name in WEIGHT_FILES if name in names), None):
        hf_hub_download(repo, weights, revision=folder.name)  # The folder is named after its commit.
    return folder


def _from_cache(repo: str) -> Path | None:
    with suppress(ValueError):  # It is no hub name.
        for name in WEIGHT_FILES:
            if isinstance(file := try_to_load_from_cache(repo, name), str):
                return Path(file).parent
    return None
