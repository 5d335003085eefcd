"""A head's folder. Every file in it is replaced whole, so a kill or a full disk leaves the last good one.

config.json  model.safetensors    the best head so far, as other engines read it
training/                         what a later run goes on from. It can be deleted.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from lookup.errors import LoadError
from lookup.models.config_files import CONFIG
from lookup.models.drafters.self_taught import (
    ORIGIN_KEY,
    WEIGHTS,
    Origin,
    read_origin,
    read_shortlist,
    shortlist_metadata,
)
from lookup.models.json_files import read_object
from lookup.spec_decode.ngram.files import replace
from lookup.training.layout import TAPS_KEY, Weights
from lookup.training.texts import Texts, damaged

_HELD_OUT_TOKENS = 2**14  # that are kept, at about three bytes for each channel
_LOCK = ".lock"
_READ_SETTINGS = ("vocab_size", "hidden_size", "intermediate_size", "head_dim", TAPS_KEY)


class Best(NamedTuple):
    weights: Weights
    shortlist: torch.Tensor  # of tokens


class Latest(NamedTuple):
    """Where training stands. It may be worse than the best head, while its learning rate is high."""

    weights: Weights
    trained_files: int  # the number of the last file of texts that a finished training has seen


class HeadFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / "training"
        self.work.mkdir(mode=0o700, exist_ok=True)  # It may hold the user's prompts.
        for partial in (*path.glob(".*.partial"), *self.work.glob(".*.partial")):
            partial.unlink()
        self.texts = Texts(self.work, "texts")
        self.config = read_object(str(path), path / CONFIG)
        self.held_out = Texts(self.work, "held-out", max_bytes=3 * self.config["hidden_size"] * _HELD_OUT_TOKENS)
        self._latest = self.work / "latest.safetensors"

    def best(self) -> Best | None:
        if not (self.path / WEIGHTS).exists():
            return None
        weights, _ = _read(self.path / WEIGHTS)
        return Best(weights, torch.from_numpy(read_shortlist(str(self.path), self.path, self.config["vocab_size"])))

    def latest(self) -> Latest | None:
        if not self._latest.exists():
            return None
        weights, facts = _read(self._latest)
        return Latest(weights, int(facts.get("trained_files", 0)))

    def save_best(self, best: Best) -> None:
        metadata = {"format": "pt", **shortlist_metadata(best.shortlist.numpy(), self.config["vocab_size"])}
        is_private = self.config[ORIGIN_KEY]["from_prompts"]
        replace(self.path / WEIGHTS, [save(best.weights, metadata)], mode=0o600 if is_private else 0o666)

    def save_latest(self, latest: Latest) -> None:
        replace(self._latest, [save(latest.weights, {"trained_files": str(latest.trained_files)})])


@contextlib.contextmanager
def open_folder(path: Path, config: Mapping[str, Any], origin: Origin) -> Iterator[HeadFolder]:
    """`config` is for a new head. One that exists keeps its own. An OSError in the block becomes a LoadError."""
    try:
        if path.exists() and not (path / CONFIG).exists() and any(each.name[0] != "." for each in path.iterdir()):
            raise _foreign(path)
        _stored_config(path, origin)  # so that nothing is left in a folder that is refused
        path.mkdir(parents=True, exist_ok=True)
        with FileLock(path / _LOCK, timeout=0):
            _write_config(path, _stored_config(path, origin) or config, origin)
            yield HeadFolder(path)
    except Timeout:
        raise LoadError(f"Another lookup train-drafter is working in {path}. Wait for it to end.") from None
    except OSError as error:
        raise LoadError(
            f"Can't write to {path}: {error.strerror or error}. Any head that is there is whole, and the next run goes "
            "on from what was saved."
        ) from error


def _stored_config(path: Path, origin: Origin) -> dict[str, Any] | None:
    if not (path / CONFIG).exists():
        return None
    config = read_object(str(path), path / CONFIG)
    if (stored := read_origin(str(path), config)) is None:
        raise _foreign(path)
    if stored.weights_digest != origin.weights_digest:
        raise LoadError(f"{path} holds a head for other weights, those of {stored.model}. Name another --output.")
    if missing := [key for key in _READ_SETTINGS if key not in config]:
        raise LoadError(f"{path / CONFIG} has lost its {missing[0]}. Restore it, or name another --output.")
    return config


def _write_config(path: Path, config: Mapping[str, Any], origin: Origin) -> None:
    """A head is marked before it sees its first prompt, and stays marked."""
    if (stored := read_origin(str(path), config)) and (stored.from_prompts or not origin.from_prompts):
        return
    replace(path / CONFIG, [json.dumps({**config, ORIGIN_KEY: origin._asdict()}, indent=2).encode() + b"\n"])


def _foreign(path: Path) -> LoadError:
    return LoadError(f"{path} holds other files than a head of lookup train-drafter. Name an empty folder as --output.")


def _read(path: Path) -> tuple[Weights, dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise damaged(path, error) from error
