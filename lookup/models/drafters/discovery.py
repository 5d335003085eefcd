"""Finds a target's drafter, and tells its kind from its files."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from lookup.errors import LoadError, UnsupportedError, first_line
from lookup.models.checkpoint import Checkpoint
from lookup.models.config_files import blaming_config
from lookup.models.download import fetch, fetch_drafter_beside, split_name
from lookup.models.drafters import assistant, dflash, draft_model, eagle3, mtp, muse_glimmer
from lookup.models.drafters.fit import check_tokenizers, read_pieces
from lookup.models.drafters.head_files import HeadFiles, HeadFolder, HeadGguf, HeadTranslation
from lookup.models.drafters.self_taught import find_cached_head, read_origin, read_shortlist
from lookup.models.drafters.spec import Drafter
from lookup.models.families import check_numbers
from lookup.models.gguf.header import Header, read_header
from lookup.models.gguf.model import check_sizes, has_mtp
from lookup.models.spec import Model
from lookup.progress import Progress

DescribeHead = Callable[[HeadFiles, Model], Drafter]

# By a GGUF file's general.architecture.
_GGUF_HEADS: dict[str, tuple[Callable[[Header], HeadTranslation], DescribeHead]] = {
    "dflash": (dflash.from_gguf, dflash.describe),
    "eagle3": (eagle3.from_gguf, eagle3.describe),
    "gemma4-assistant": (assistant.from_gguf, assistant.describe),
}
# By the `speculators_model_type` of a config.
_SPECULATORS: dict[str, DescribeHead] = {
    "dflash": dflash.describe,
    "dspark": dflash.describe,
    "eagle3": eagle3.describe,
}
_OTHER_SPECULATORS = {"dflash2": "DFlash2", "eagle": "EAGLE-1 or EAGLE-2", "peagle": "P-EAGLE"}
_MAX_BLOCKS = 1024  # An MTP head's own file counts the model's blocks too, so its tensors set no limit.


@dataclass(frozen=True)
class DrafterFiles:
    name: str
    named: bool  # by the user, and not just found
    path: Path
    target: Checkpoint

    def describe(self, target: Model) -> Drafter:
        """Raises LoadError for a mismatch, and UnsupportedError for a design that we don't implement."""
        drafter = self._from_folder(target) if self.path.is_dir() else self._from_gguf(target)
        with blaming_config(self.name):
            check_numbers(drafter.model)
        return drafter

    def _from_folder(self, target: Model) -> Drafter:
        files = HeadFolder(self.name, self.path, self.target.quantize_to)
        with blaming_config(self.name):
            if read_origin(self.name, files.settings):
                head = eagle3.describe(files, target)
                return replace(head, frequent_rows=read_shortlist(self.name, self.path, target.vocab_size))
            if describe := _head_in(files):
                files.require_readable()
                return describe(files, target)
        return self._draft_model(target)

    def _from_gguf(self, target: Model) -> Drafter:
        is_inside = self.path == self.target.path
        header = (self.target.header if is_inside else None) or read_header(self.path)
        kind = (mtp.from_gguf, mtp.describe) if has_mtp(header) else _GGUF_HEADS.get(header.architecture)
        if kind is None:
            return self._draft_model(target)
        translate, describe = kind
        is_dflash = describe is dflash.describe and "markov_w1.weight" not in header.tensors
        if is_dflash and self.target.text_config.model_type == muse_glimmer.TARGET_TYPE:
            describe = muse_glimmer.describe_gguf
        try:
            check_sizes(header, _MAX_BLOCKS)
            drafter = describe(HeadGguf(self.name, header, translate(header), self.target.quantize_to), target)
            if not is_inside:
                self._check_tokenizer()
        except (LoadError, UnsupportedError):
            raise
        except Exception as error:  # Any value can have any type, and a config refuses many.
            raise LoadError(
                f"The metadata of {self.name} makes no sense: {first_line(error)} Convert it again."
            ) from error
        return drafter

    def _draft_model(self, target: Model) -> Drafter:
        checkpoint = Checkpoint(self.name, self.path)
        if not checkpoint.quantized:
            checkpoint.quantize_to = self.target.quantize_to
        drafter = draft_model.describe(checkpoint, target)
        self._check_tokenizer()
        return drafter

    def _check_tokenizer(self) -> None:
        check_tokenizers(self.name, read_pieces(self.name, self.path), read_pieces(self.target.name, self.target.path))


def find_drafter(
    target: Checkpoint, named: str | None, progress: Progress, revision: str | None = None
) -> DrafterFiles | None:
    """The drafter that is `named`, or else one that came with the target, or else a head that was trained on it here.

    `revision` is the target's, and applies only to files of the same repo.
    """
    if named is not None:
        is_same_repo = split_name(named)[0] == split_name(target.name)[0]
        return DrafterFiles(named, True, fetch(named, progress, revision=revision if is_same_repo else None), target)
    if shipped := find_shipped_drafter(target, progress, revision):
        return shipped
    folder = find_cached_head(target)
    return DrafterFiles(str(folder), False, folder, target) if folder else None


def find_shipped_drafter(target: Checkpoint, progress: Progress, revision: str | None) -> DrafterFiles | None:
    """The target's own head, or else a drafter's GGUF file beside the target's."""
    if _has_own_head(target):
        return DrafterFiles(target.name, False, target.path, target)
    if target.header and (file := fetch_drafter_beside(target.name, target.path, progress, revision)):
        return DrafterFiles(file.name, False, file, target)
    return None


def _has_own_head(target: Checkpoint) -> bool:
    """Many fine-tunes have lost the tensors, and kept the setting."""
    if target.header:
        return has_mtp(target.header)
    return mtp.has_head(target.text_config.model_type, target.all_tensors)


def _head_in(files: HeadFolder) -> DescribeHead | None:
    """None for what should be a draft model."""
    settings = files.settings
    architectures = str(settings.get("architectures")).lower()
    if algorithm := settings.get("speculators_model_type"):
        if algorithm not in _SPECULATORS:
            raise UnsupportedError(_OTHER_SPECULATORS.get(algorithm, f"speculators of the type {algorithm!r:.40}"))
        return _SPECULATORS[algorithm]
    if settings.get("model_type") in assistant.MODEL_TYPES:
        return assistant.describe
    if settings.get("model_type") == muse_glimmer.MODEL_TYPE:
        return muse_glimmer.describe
    if "dflash2" in architectures:
        raise UnsupportedError("DFlash2")
    if "dflash" in architectures or "dspark" in architectures or "dflash_config" in settings:
        return dflash.describe
    if "eagle3" in architectures or "draft_vocab_size" in settings or files.has_module("midlayer"):
        return eagle3.describe
    if mtp.has_head(str(settings.get("model_type")), files.names):
        return mtp.describe
    if files.has_module("fc"):
        raise UnsupportedError("EAGLE-1 or EAGLE-2")
    return None
