"""What every family of image-text models provides."""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lookup.errors import UnsupportedError
from lookup.multimodal.settings import VisionSettings

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The tokens that replace a picture's marker."""

    ids: list[int]
    is_placeholder: list[bool]
    grid: tuple[int, int] | None = None  # the placeholders' rows and columns, for multimodal RoPE


class Family(ABC):
    """transformers' whole processors need torchvision, so a family uses only the one for images, on Pillow."""

    image_processor_class: str  # its module under transformers.models, and its name

    def __init__(self, path: Path, settings: VisionSettings, options: Mapping[str, Any], tokenizer: Any) -> None:
        """`options` are the user's, for the image processor."""
        self.path = path
        self.settings = settings
        self.options = options
        self.tokenizer = tokenizer

    @property
    @abstractmethod
    def marker(self) -> str:
        """The token that the chat template writes for a picture."""

    @property
    def placeholder(self) -> str:
        """The token whose embedding a feature replaces."""
        return self.marker

    @property
    def delimiters(self) -> list[str]:
        """The other tokens that stand only in or around pictures."""
        return []

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout:
        """Raises ValueError for a size that the model can't take."""

    @abstractmethod
    def features(self, model: Any, image: "Image") -> "Tensor":
        """[level, placeholder, hidden]. `model` is transformers' base model, without its text model."""

    def prepare_tower(self, model: Any) -> None:  # noqa: B027
        """Called once, when the tower has been loaded."""

    @functools.cached_property
    def image_processor(self) -> Any:
        module, _, name = self.image_processor_class.rpartition(".")
        processor_class = getattr(importlib.import_module(f"transformers.models.{module}"), name)
        return processor_class.from_dict({**self.settings.image_processor, **self.options})

    def check(self) -> None:
        """Raises UnsupportedError for what would not give transformers' answers."""
        known = self.image_processor.valid_kwargs.__annotations__
        if unknown := sorted(self.options.keys() - known.keys()):
            raise UnsupportedError(f"its image processor has no setting {unknown[0]!r:.60}")

    def token_id(self, token: str) -> int | None:
        found: int | None = self.tokenizer.backend_tokenizer.token_to_id(token)
        return found

    def _token(self, role: str, default: str) -> str:
        return str(getattr(self.tokenizer, role, None) or default)

    def _layout(self, *pieces: str | int, grid: tuple[int, int] | None = None) -> Layout:
        """A piece is text, or a number of placeholders."""
        placeholder = self.token_id(self.placeholder)
        if placeholder is None:
            raise UnsupportedError(f"its tokenizer lacks {self.placeholder}")
        ids: list[int] = []
        is_placeholder: list[bool] = []
        for piece in pieces:
            is_text = isinstance(piece, str)
            new = self.tokenizer.encode(piece, add_special_tokens=False) if is_text else [placeholder] * int(piece)
            ids += new
            is_placeholder += [not is_text] * len(new)
        return Layout(ids, is_placeholder, grid)

    def _inputs(self, model: Any, image: "Image", **options: Any) -> Any:
        inputs = self.image_processor([image], return_tensors="pt", **options)
        return inputs.to(device=model.device, dtype=model.dtype)


def blank_pixels(width: int, height: int) -> np.ndarray:
    """[channel, row, column] in no memory, for transformers' functions that want only a picture's shape."""
    return np.broadcast_to(np.uint8(0), (3, height, width))
