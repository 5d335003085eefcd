"""Turns a model's name into a local folder or GGUF file."""

import fnmatch
import glob
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name

from lookup.errors import LoadError, first_line
from lookup.models.gguf.choice import choose_file, drafter_beside, mmprojs_beside, model_files
from lookup.models.gguf.header import parts_of
from lookup.models.weight_files import USUAL_NAMES, weight_files
from lookup.progress import Progress

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_MODULE_WEIGHTS = re.compile(r"\d+_\w+/(model\.safetensors|pytorch_model\.bin)")  # of sentence-transformers
_OTHER_FORMATS = ["onnx/*", "original/*"]


def fetch(model: str, progress: Progress, *, weights: bool = True, revision: str | None = None) -> Path:
    """The folder or file `model`, or else the hub's model of that name, from the cache where the hub is out of reach.

    `NAME:Q4_K_M` chooses one of the GGUF files in a folder or on the hub.
    """
    path = Path(model).expanduser()
    if path.is_file():
        return path
    place, wanted = split_name(model)
    if path.is_dir():
        place = model
        wanted = None
    if (folder := Path(place).expanduser()).is_dir():
        names = [] if wanted is None and (folder / "config.json").is_file() else _files_under(folder, "*")
        return folder / choose_file(place, names, wanted) if model_files(names) or wanted is not None else folder
    if place.lower().endswith(".gguf"):
        raise LoadError(f"There is no file {place}. For a GGUF file on the hub, write OWNER/REPO:Q4_K_M.")
    progress(f"Fetching {model}", 0, None)
    with _hub_errors(place):
        try:
            return _from_hub(place, wanted, weights, revision)
        except (LoadError, HFValidationError, RevisionNotFoundError):
            raise
        except Exception as error:
            if cached := _from_cache(place, wanted, weights, revision):
                logger.warning("Using the cached copy of %s. The hub's answer was: %s", model, first_line(error))
                return cached
            raise


def fetch_drafter_beside(model: str, file: Path, progress: Progress, revision: str | None = None) -> Path | None:
    """The drafter's GGUF file that is published with `file`, which `fetch` gave for `model`."""
    repo = split_name(model)[0]
    if (snapshot := hub_snapshot(model, file)) is None:
        chosen = drafter_beside(file.name, _files_under(file.parent, "*"))
        return file.parent / chosen if chosen else None
    own = file.relative_to(snapshot).as_posix()
    try:
        if (chosen := drafter_beside(own, _hub_files(repo, revision))) is None:
            return None
        progress(f"Fetching {chosen}", 0, None)
        paths = [hf_hub_download(repo, part, revision=revision) for part in parts_of(chosen)]
        return Path(paths[0])
    except Exception as error:  # The hub's client has many types for a failed download.
        if cached := drafter_beside(own, _files_under(snapshot, "**/*")):
            return snapshot / cached
        logger.warning("Can't fetch a drafter from %s, if it has one: %s", repo, first_line(error))
        return None


def mmprojs_on_disk(model: str, file: Path) -> list[Path]:
    """The vision towers' files that lie with `file`, which `fetch` gave for `model`. The likeliest is first."""
    snapshot = hub_snapshot(model, file)
    root = snapshot or file.parent
    names = _files_under(root, "**/*" if snapshot else "*")
    return [root / name for name in mmprojs_beside(file.relative_to(root).as_posix(), names)]


def fetch_mmproj_beside(model: str, file: Path) -> list[Path]:
    """The likeliest one in the same commit of the hub's repo, if there is any."""
    if (snapshot := hub_snapshot(model, file)) is None:
        return []
    repo = split_name(model)[0]
    try:
        names = mmprojs_beside(file.relative_to(snapshot).as_posix(), _hub_files(repo, snapshot.name))
        return [Path(hf_hub_download(repo, name, revision=snapshot.name)) for name in names[:1]]
    except Exception as error:  # The hub's client has many types for a failed download.
        logger.warning("Can't fetch an mmproj file from %s, if it has one: %s", repo, first_line(error))
        return []


def hub_snapshot(model: str, file: Path) -> Path | None:
    """The cache's folder for the commit that `file` is from. None if `model` names something on the disk."""
    if any(Path(place).expanduser().exists() for place in (model, split_name(model)[0])):
        return None
    return next((folder for folder in file.parents if folder.parent.name == "snapshots"), None)


def split_name(model: str) -> tuple[str, str | None]:
    """The folder or the repo, and what follows its colon."""
    return (found[1], found[2]) if (found := re.fullmatch(r"(..+):([^:]*)", model)) else (model, None)


def _hub_files(repo: str, revision: str | None) -> list[str]:
    return [file.rfilename for file in model_info(repo, revision=revision, timeout=10).siblings or ()]


def _from_hub(repo: str, wanted: str | None, weights: bool, revision: str | None) -> Path:
    names = _hub_files(repo, revision)
    has_folder = fnmatch.filter(names, "tokenizer*") if not weights else set(USUAL_NAMES).intersection(names)
    if wanted is None and (has_folder or not model_files(names)):
        small = snapshot_download(repo, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns=_OTHER_FORMATS)
        folder = Path(small)
        if weights and (files := weight_files(repo, folder, names)):
            if missing := set(files).difference(names):
                raise LoadError(f"{repo} lacks {min(missing)}, which its index lists. Choose another version of it.")
            files += filter(_MODULE_WEIGHTS.fullmatch, names)
            # The folder is named after its commit, so the weights are those that the index was read from.
            snapshot_download(repo, revision=folder.name, allow_patterns=[glob.escape(file) for file in files])
        return folder
    parts = parts_of(choose_file(repo, names, wanted))
    paths = [hf_hub_download(repo, part, revision=revision) for part in (parts if weights else parts[:1])]
    return Path(paths[0])


def _from_cache(repo: str, wanted: str | None, weights: bool, revision: str | None) -> Path | None:
    """The newest copy that is whole. Another program may have cached it, and a failed update may have moved its ref."""
    root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    ref = root / "refs" / (revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision
    copies = sorted(
        root.glob("snapshots/*"), key=lambda copy: (copy.name == commit, copy.stat().st_mtime), reverse=True
    )
    for copy in copies:
        if revision and copy.name != commit:
            break
        if wanted is None and _is_whole(repo, copy, weights):
            return copy
        with suppress(LoadError):
            return copy / choose_file(repo, _files_under(copy, "**/*"), wanted)
    return None


def _is_whole(repo: str, folder: Path, weights: bool) -> bool:
    if not weights:
        return any(folder.glob("tokenizer*"))
    with suppress(LoadError):
        files = weight_files(repo, folder, _files_under(folder, "*"))
        return bool(files) and all((folder / file).is_file() for file in ("config.json", *files))
    return False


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
    except RevisionNotFoundError as error:
        raise LoadError(f"{model} has no such branch, tag or commit. Check --revision.") from error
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
