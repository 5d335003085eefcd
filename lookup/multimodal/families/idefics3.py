"""Idefics3 and SmolVLM: a picture is cut into square tiles, and a last tile shows all of it."""

import hashlib
import math
from typing import TYPE_CHECKING, Any

from lookup.multimodal.families.base import Family, Layout, blank_pixels

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

_AROUND = "<fake_token_around_image>"
_WHOLE = "<global-img>"
_NAMED_TILES = range(1, 7)  # The vocabulary has tokens for these rows and columns.


class Idefics3(Family):
    image_processor_class = "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil"

    @property
    def marker(self) -> str:
        return "<image>"

    @property
    def delimiters(self) -> list[str]:
        return [_AROUND, _WHOLE, *(_tile_name(row, column) for row in _NAMED_TILES for column in _NAMED_TILES)]

    def layout(self, width: int, height: int) -> Layout:
        count = self.settings.processor.get("image_seq_len", 169)
        rows, columns = self._tiles(width, height)
        if rows * columns == 1:
            return self._layout(_AROUND + _WHOLE, count, _AROUND)
        pieces: list[str | int] = []
        for row in range(rows):
            for column in range(columns):
                line_break = "\n" if row and not column else ""
                pieces += [line_break + _AROUND + _tile_name(row + 1, column + 1), count]
        return self._layout(*pieces, f"\n\n{_AROUND}{_WHOLE}", count, _AROUND)

    def features(self, model: Any, image: "Image") -> "Tensor":
        """A tile at a time stays in the processor's caches. Equal tiles, such as a page's blank ones, are run once."""
        import torch

        tiles = self.image_processor([image], return_tensors="pt", do_pad=False)["pixel_values"][0]
        digests = [hashlib.sha256(tile.contiguous().numpy().data).digest() for tile in tiles]
        encoded = {
            digest: model.get_image_features(tile[None, None].to(model.device).contiguous()).pooler_output[0]
            for digest, tile in dict(zip(digests, tiles, strict=True)).items()
        }
        return torch.cat([encoded[digest] for digest in digests])[None]

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns. The longer edge is stretched to whole tiles, and then the other."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        processor = self.image_processor
        if not processor.do_image_splitting:
            return 1, 1
        if processor.do_resize:
            height, width = get_resize_output_image_size(blank_pixels(width, height), processor.size.longest_edge)
        side = processor.max_image_size["longest_edge"]
        ratio = width / height
        along = math.ceil(max(width, height) / side)
        across = math.ceil(int(along * side / ratio if width >= height else along * side * ratio) / side)
        if not across:
            raise ValueError("it is too narrow for its length")
        return (across, along) if width >= height else (along, across)


def _tile_name(row: int, column: int) -> str:
    return f"<row_{row}_col_{column}>"
