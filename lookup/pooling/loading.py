"""Tells what a model is for, and loads an embedder or a reranker. Imports are late, so `task_of` needs no torch."""

from os import PathLike
from pathlib import Path

from lookup.engine.params import EngineOptions
from lookup.errors import LoadError
from lookup.models.gguf.header import read_header
from lookup.pooling.base import Pooler, Task
from lookup.pooling.recipe import folder_task, gguf_task, read_recipe
from lookup.progress import Progress, silent


def task_of(name: str, path: Path) -> Task:
    """`path` is the folder or the GGUF file that `fetch` gave for `name`."""
    return folder_task(name, path) if path.is_dir() else gguf_task(read_header(path))


def load_pooler(model: str | PathLike[str], options: EngineOptions, progress: Progress = silent) -> Pooler:
    """Raises LoadError."""
    from lookup.models.download import fetch
    from lookup.pooling.builder import build_pooler

    name = str(model)
    path = options.local_path or fetch(name, progress, revision=options.revision)
    task = task_of(name, path)
    if task == "generate":
        raise LoadError(
            f"{name} generates text, and doesn't say how to pool it. An embedder has sentence-transformers' "
            "modules.json, or a pooling type in its GGUF file."
        )
    if options.lora_modules:
        raise LoadError(f"Adapters are served only on models that generate. Merge the adapter into {name}.")
    return build_pooler(name, path, read_recipe(name, path, task), options, progress)
