"""Qwen2-VL and later, and Qwen3.5: a grid of placeholders in the picture's own shape."""

from typing import TYPE_CHECKING, Any

from lookup.multimodal.families.base import Family, Layout

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class Qwen(Family):
    image_processor_class = "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil"

    @property
    def marker(self) -> str:
        return self._token("image_token", "<|image_pad|>")

    @property
    def delimiters(self) -> list[str]:
        return ["<|vision_start|>", "<|vision_end|>"]

    def layout(self, width: int, height: int) -> Layout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        processor = self.image_processor
        side = processor.patch_size * processor.merge_size
        height, width = smart_resize(height, width, side, processor.size.shortest_edge, processor.size.longest_edge)
        rows = height // side
        columns = width // side
        return self._layout(rows * columns, grid=(rows, columns))

    def features(self, model: Any, image: "Image") -> "Tensor":
        import torch

        inputs = self._inputs(model, image)
        output = model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        return torch.stack([output.pooler_output, *getattr(output, "deepstack_features", ())])
