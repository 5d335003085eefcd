"""Gemma 3, with a fixed number of placeholders, and Gemma 4, with a budget of them."""

import functools
from typing import TYPE_CHECKING, Any

from lookup.errors import UnsupportedError
from lookup.multimodal.families.base import Family, Layout

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class Gemma3(Family):
    image_processor_class = "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil"

    @property
    def marker(self) -> str:
        return self._token("boi_token", "<start_of_image>")

    @property
    def placeholder(self) -> str:
        """llama.cpp's converter drops this token's embedding. Any other token can hold the place."""
        return self.marker if self.settings.mmproj else self._token("image_token", "<image_soft_token>")

    @property
    def delimiters(self) -> list[str]:
        return [self._token("eoi_token", "<end_of_image>")]

    def check(self) -> None:
        super().check()
        if self.options.get("do_pan_and_scan"):
            raise UnsupportedError("do_pan_and_scan is not implemented")

    def layout(self, width: int, height: int) -> Layout:
        count = self.settings.config.get("mm_tokens_per_image", 256)
        return self._layout(f"\n\n{self.marker}", count, f"{self.delimiters[0]}\n\n")

    def features(self, model: Any, image: "Image") -> "Tensor":
        pixels = self._inputs(model, image, do_pan_and_scan=False)["pixel_values"]
        features: Tensor = model.get_image_features(pixels).pooler_output
        return features


class Gemma4(Family):
    image_processor_class = "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil"

    @property
    def marker(self) -> str:
        return self._token("image_token", "<|image|>")

    @property
    def delimiters(self) -> list[str]:
        return [self._token("boi_token", "<|image>"), self._token("eoi_token", "<image|>")]

    def layout(self, width: int, height: int) -> Layout:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        processor = self.image_processor
        pooling = processor.pooling_kernel_size
        patches = processor.max_soft_tokens * pooling**2
        height, width = get_aspect_ratio_preserving_size(height, width, processor.patch_size, patches, pooling)
        start, end = self.delimiters
        return self._layout(start, height * width // (processor.patch_size * pooling) ** 2, end)

    def features(self, model: Any, image: "Image") -> "Tensor":
        inputs = self._inputs(model, image)
        positions = inputs["image_position_ids"]
        is_real = positions[0, :, 0] >= 0  # Without the padding, attention needs no mask.
        output = model.get_image_features(inputs["pixel_values"][:, is_real], positions[:, is_real])
        features: Tensor = output.pooler_output[0]
        return features[None]


class Gemma4Unified(Gemma4):
    """It has no layers in its tower, and embeds each placeholder's whole square of pixels."""

    @functools.cached_property
    def image_processor(self) -> Any:
        """Its own needs torchvision, and gives what Gemma 4's does with patches as large as those squares."""
        processor = super().image_processor
        processor.patch_size *= processor.pooling_kernel_size
        processor.pooling_kernel_size = 1
        return processor
