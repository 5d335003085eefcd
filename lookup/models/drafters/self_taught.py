"""Heads from `lookup train-drafter`: what their config adds to EAGLE-3's, and which one a model uses with no flag."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from lookup.errors import LoadError
from lookup.host import cache_folder
from lookup.models.checkpoint import Checkpoint
from lookup.models.config_files import CONFIG
from lookup.models.digest import weights_digest
from lookup.models.json_files import read_object, wrong_value

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of everything in a head's folder
ORIGIN_KEY = "lookup_server"
WEIGHTS = "model.safetensors"
_SHORTLIST_KEY = "shortlist"


class Origin(NamedTuple):
    model: str  # for messages only
    weights_digest: str
    from_prompts: bool  # whether it has ever learned from a user's prompts
    format_version: int = FORMAT_VERSION


def read_origin(name: str, settings: Mapping[str, Any]) -> Origin | None:
    """None for a head that was made elsewhere."""
    if (stored := settings.get(ORIGIN_KEY)) is None:
        return None
    match stored:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise LoadError(f"The drafter {name} has format version {version}. Upgrade lookup-server.")
        case {
            "format_version": int(),
            "model": str(model),
            "weights_digest": str(digest),
            "from_prompts": bool(taught),
        }:
            return Origin(model, digest, taught)
    raise wrong_value(name, CONFIG, ORIGIN_KEY, stored, "what `lookup train-drafter` wrote")


def shortlist_metadata(tokens: np.ndarray, vocab_size: int) -> dict[str, str]:
    """A bit for each token, in hex. As a tensor, other engines would refuse it."""
    return {_SHORTLIST_KEY: np.packbits(np.bincount(tokens, minlength=vocab_size) > 0).tobytes().hex()}


def read_shortlist(name: str, folder: Path, vocab_size: int) -> np.ndarray:
    try:
        with safe_open(folder / WEIGHTS, "np") as file:
            bits = np.frombuffer(bytes.fromhex(file.metadata()[_SHORTLIST_KEY]), np.uint8)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise LoadError(f"The {WEIGHTS} of {name} is not one that lookup train-drafter wrote. Delete it.") from error
    return np.flatnonzero(np.unpackbits(bits, count=vocab_size))


def heads_folder() -> Path:
    return cache_folder() / "heads"


def find_cached_head(target: Checkpoint) -> Path | None:
    if not os.path.isdir(heads_folder()):  # `Path.is_dir` raises where the cache can't be searched.
        return None
    digest = weights_digest(target.weight_files)
    folder = heads_folder() / digest
    try:
        if not (folder / WEIGHTS).is_file():
            return None
        origin = read_origin(str(folder), read_object(str(folder), folder / CONFIG))
    except (LoadError, OSError) as error:
        logger.warning("Not using the drafter %s: %s", folder, error)
        return None
    if origin and origin.weights_digest == digest and not origin.from_prompts:
        return folder
    reason = "It has learned from prompts" if origin and origin.from_prompts else "It was made for other weights"
    logger.warning("Not using the drafter %s: %s. Only --draft-model loads such a head.", folder, reason)
    return None
