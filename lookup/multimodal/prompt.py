"""A prompt with images. It can be pickled, and needs neither torch nor Pillow."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Picture:
    """An image file whose header has been checked."""

    data: bytes = field(repr=False)
    digest: bytes  # of `data`
    width: int  # These two are after any EXIF rotation.
    height: int
    name: str  # of its part of the request, for errors


@dataclass(frozen=True, eq=False)
class PromptImage:
    picture: Picture
    places: np.ndarray  # int32, rising: the positions of its placeholder tokens, which other tokens may lie between


class ImagePrompt(list[int]):
    """Token ids, with each image's placeholders written out."""

    def __init__(
        self, ids: Iterable[int], images: tuple[PromptImage, ...], rope_positions: np.ndarray | None = None
    ) -> None:
        """`rope_positions` is int32 [3, token], for several RoPE axes. Later tokens go on from its maximum."""
        super().__init__(ids)
        self.images = images
        self.rope_positions = rope_positions
