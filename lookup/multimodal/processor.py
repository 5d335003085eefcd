"""Writes out the placeholders of a prompt's pictures, from their sizes alone."""

import functools
import threading
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from lookup.errors import LoadError, RequestError, UnsupportedError, first_line
from lookup.models.tokenizer import load_tokenizer
from lookup.multimodal.families import FAMILIES
from lookup.multimodal.families.base import Family, Layout
from lookup.multimodal.families.generic import Generic
from lookup.multimodal.mmproj import gguf_settings
from lookup.multimodal.prompt import ImagePrompt, Picture, PromptImage
from lookup.multimodal.settings import folder_settings

_CACHED_LAYOUTS = 64
_TRIAL_SIZE = (640, 480)


def open_processor(
    name: str,
    path: Path,
    mmproj: str | PathLike[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
) -> "ImageProcessor | None":
    """None for a text-only model. `tokenizer` is transformers' one for the model, if it has been loaded already."""
    if path.is_dir() and mmproj is not None:
        raise LoadError(f"--mmproj is for a GGUF model, and {name} is not one. Leave it out.")
    settings = folder_settings(name, path) if path.is_dir() else gguf_settings(name, path, mmproj)
    if settings is None:
        return None
    if tokenizer is None:
        tokenizer = load_tokenizer(name, path)
    family = FAMILIES.get(settings.model_type, Generic)(path, settings, dict(kwargs or {}), tokenizer)
    if kwargs:
        try:
            family.check()
            family.layout(*_TRIAL_SIZE)
        except Exception as error:  # transformers raises many types for a wrong setting.
            raise LoadError(f"{name} can't take these --mm-processor-kwargs: {first_line(error)}") from error
    return ImageProcessor(name, family)


class ImageProcessor:
    """Any thread may use it. transformers' classes and Pillow are imported at the first picture."""

    def __init__(self, name: str, family: Family) -> None:
        self.name = name
        self.family = family
        tokens = [family.marker, family.placeholder, *family.delimiters]
        known = {token: found for token in tokens if (found := family.token_id(token)) is not None}
        self.markers = tuple(known)
        self.token_ids = frozenset(known.values())
        self._marker_id = known.get(family.marker)
        self._layout_of_size = functools.lru_cache(_CACHED_LAYOUTS)(family.layout)
        self._lock = threading.Lock()
        self._is_checked = False

    def expand(self, ids: Sequence[int], pictures: Sequence[Picture]) -> ImagePrompt:
        """`ids` have the template's marker for each picture. The result has the ids of transformers' processor."""
        layouts = [self.layout(picture) for picture in pictures]
        markers = [place for place, token in enumerate(ids) if token == self._marker_id]
        if len(markers) != len(pictures):
            raise RequestError(
                f"The chat template wrote {self.family.marker} {len(markers)} times, for {len(pictures)} images. "
                "It may not take images in a message of that role.",
                "messages",
            )
        ends = [*markers, len(ids)]
        expanded = list(ids[: ends[0]])
        images = []
        for picture, layout, marker, end in zip(pictures, layouts, markers, ends[1:], strict=True):
            self._append(expanded, layout.ids)
            places = np.flatnonzero(layout.is_placeholder) + len(expanded) - len(layout.ids)
            images.append(PromptImage(picture, places.astype(np.int32)))
            self._append(expanded, ids[marker + 1 : end])
        return ImagePrompt(expanded, tuple(images), _rope_positions(len(expanded), images, layouts))

    def layout(self, picture: Picture) -> Layout:
        """Raises RequestError if the model can't take this picture, or any."""
        self._check(picture)
        try:
            return self._layout_of_size(picture.width, picture.height)
        except UnsupportedError as error:
            raise self._unsupported(picture, error) from error
        except (ValueError, ArithmeticError) as error:
            size = f"{picture.width:,} by {picture.height:,} pixels"
            message = f"The image in {picture.name} has {size}, which {self.name} can't take: {first_line(error)}"
            raise RequestError(message, picture.name, "invalid_image") from error

    def _check(self, picture: Picture) -> None:
        with self._lock:  # transformers' lazy imports are not safe on two threads at once.
            if self._is_checked:
                return
            try:
                self.family.check()
            except Exception as error:  # A missing package or a wrong setting, of many types.
                raise self._unsupported(picture, error) from error
            self._is_checked = True

    def _unsupported(self, picture: Picture, error: Exception) -> RequestError:
        return RequestError(f"{self.name} can't be served with images: {first_line(error)}", picture.name)

    def _append(self, ids: list[int], more: Sequence[int]) -> None:
        """White space on both sides of the seam is tokenized again as one run, as it would be in a whole text."""
        tokenizer = self.family.tokenizer

        def is_space(token: int) -> bool:
            return bool(tokenizer.decode([token]).isspace())

        after = next((place for place, token in enumerate(more) if not is_space(token)), len(more))
        start = len(ids)
        while after and start and is_space(ids[start - 1]):
            start -= 1
        if start == len(ids):
            ids += more
            return
        run = tokenizer.decode([*ids[start:], *more[:after]])
        ids[start:] = [*tokenizer.encode(run, add_special_tokens=False), *more[after:]]


def _rope_positions(length: int, images: Sequence[PromptImage], layouts: Sequence[Layout]) -> np.ndarray | None:
    """A placeholder has its picture's start, plus its row and its column. Text goes on after the longer edge."""
    if not layouts or layouts[0].grid is None:
        return None
    positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    for image, layout in zip(images, layouts, strict=True):
        assert layout.grid is not None
        start = positions[0, image.places[0]]
        positions[:, image.places] = start + np.indices((1, *layout.grid)).reshape(3, -1)
        positions[:, image.places[-1] + 1 :] -= len(image.places) - max(layout.grid)
    return positions
