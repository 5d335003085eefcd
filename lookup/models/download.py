"""Turns a model's name into a local folder or GGUF file."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError

from lookup.errors import LoadError, first_line
from lookup.models.gguf.choice import choose_file, model_files
from lookup.models.gguf.header import parts_of
from lookup.progress import Progress

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def fetch(model: str, progress: Progress, *, weights: bool = True) -> Path:
    """The folder or file `model`, or else the hub's model of that name, from the cache where the hub is out of reach.

    `NAME:Q4_K_M` chooses one of the GGUF files in a folder or on the hub.
    """
    path = Path(model).expanduser()
    if path.is_file():
        return path
    place, wanted = (found[1], found[2]) if (found := re.fullmatch(r"(..+):([^:]*)", model)) else (model, None)
    if path.is_dir():
        place, wanted = model, None
    if (folder := Path(place).expanduser()).is_dir():
        names = [] if wanted is None and (folder / "config.json").is_file() else _files_under(folder, "*")
        return folder / choose_file(place, names, wanted) if model_files(names) or wanted is not None else folder
    if place.lower().endswith(".gguf"):
        raise LoadError(f"There is no file {place}. For a GGUF file on the hub, write OWNER/REPO:Q4_K_M.")
    progress(f"Fetching {model}", 0, None)
    with _hub_errors(place):
        if wanted is None:
            folder = _fetch_folder(model, weights)
            whole = any(any(folder.glob(pattern)) for pattern in (WEIGHT_FILES if weights else ["tokenizer*"]))
            if whole or not model_files(_hub_files(place)[0]):
                return folder
        names, cached = _hub_files(place)
        parts = parts_of(choose_file(place, names, wanted))
        if cached:
            return cached / parts[0]
        paths = [Path(hf_hub_download(place, part)) for part in (parts if weights else parts[:1])]
        return paths[0]


def _fetch_folder(model: str, weights: bool) -> Path:
    for pattern in WEIGHT_FILES:
        wanted = [*_SMALL_FILES, pattern] if weights else _SMALL_FILES
        folder = Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["onnx/*", "original/*"]))
        if not weights or any(folder.glob(pattern)):
            break
    return folder


def _hub_files(repo: str) -> tuple[list[str], Path | None]:
    """The names of the files on the hub. Where it is out of reach: of those in the cache, and their folder."""
    try:
        return [file.rfilename for file in model_info(repo, timeout=10).siblings or ()], None
    except Exception as error:
        try:
            cached = Path(snapshot_download(repo, local_files_only=True, allow_patterns=[]))
        except Exception:
            raise error from None
        logger.warning("The hub is out of reach, so only the files of %s that are in its cache can be chosen.", repo)
        return _files_under(cached, "**/*"), cached


def _files_under(folder: Path, pattern: str) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.glob(pattern)]


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except HFValidationError as error:
        raise LoadError(f"There is no folder {model}, and it is not a hub name of the form owner/model.") from error
    except GatedRepoError as error:
        raise LoadError(f"{model} is gated. Accept its terms on huggingface.co, and set HF_TOKEN.") from error
    except Exception as error:  # The hub's client has many types for a failed download.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise LoadError(
                f"Can't find {model}, as a folder or on the Hugging Face hub. "
                "Check the name, or set HF_TOKEN if the model is private."
            ) from error
        raise LoadError(
            f"Can't find {model} here, and downloading it failed: {first_line(error)} "
            "Check the name, the network and the free disk space, or name a local folder."
        ) from error
