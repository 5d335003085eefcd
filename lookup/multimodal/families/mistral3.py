"""Mistral3, with Pixtral's tower: rows of placeholders, with a token after each row."""

from typing import TYPE_CHECKING, Any

from lookup.multimodal.families.base import Family, Layout, blank_pixels

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class Mistral3(Family):
    image_processor_class = "pixtral.image_processing_pil_pixtral.PixtralImageProcessorPil"

    @property
    def marker(self) -> str:
        return str(self.settings.processor.get("image_token", "[IMG]"))

    @property
    def delimiters(self) -> list[str]:
        stated = self.settings.processor
        return [stated.get("image_break_token", "[IMG_BREAK]"), stated.get("image_end_token", "[IMG_END]")]

    def layout(self, width: int, height: int) -> Layout:
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        side = self._side
        longest = self.image_processor.size.longest_edge
        height, width = get_resize_output_image_size(blank_pixels(width, height), longest, side, "channels_first")
        if not height or not width:
            raise ValueError("it is too narrow for its length")
        row_break, end = self.delimiters
        pieces: list[str | int] = [width // side, row_break] * (height // side)
        return self._layout(*pieces[:-1], end)

    def prepare_tower(self, model: Any) -> None:
        """The mask only keeps several pictures apart."""

        def without_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | {"attention_mask": None}

        model.vision_tower.transformer.register_forward_pre_hook(without_mask, with_kwargs=True)

    def features(self, model: Any, image: "Image") -> "Tensor":
        inputs = self._inputs(model, image, patch_size=self._side)
        pixels = inputs["pixel_values"]
        sizes = inputs["image_sizes"]
        features: Tensor
        if model.config.vision_feature_layer == -1:
            # `get_image_features` keeps every layer's states, and fails on an icon that has one placeholder.
            states = model.vision_tower(pixels, image_sizes=sizes).last_hidden_state[0]
            features = model.multi_modal_projector(states, sizes)
        else:
            features = model.get_image_features(pixels, sizes).pooler_output[0]
        levels: Tensor = features[None]
        return levels

    @property
    def _side(self) -> int:
        """Of the square of pixels that a placeholder stands for."""
        config = self.settings.config
        return int(config["vision_config"].get("patch_size", 16) * config.get("spatial_merge_size", 2))
