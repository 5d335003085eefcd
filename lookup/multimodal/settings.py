"""What a model's files say about its images. Reading them needs neither torch nor Pillow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lookup.models.gguf.header import Header
from lookup.models.json_files import read_object


@dataclass(frozen=True, kw_only=True)
class VisionSettings:
    """In transformers' terms, whatever the files' format."""

    config: dict[str, Any]  # of the whole model
    image_processor: dict[str, Any]
    processor: dict[str, Any]
    mmproj: Header | None = None

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))


def folder_settings(name: str, folder: Path) -> VisionSettings | None:
    """None unless the folder has both a tower's config and an image processor's."""
    config = read_object(name, folder / "config.json")
    if not config.get("vision_config"):
        return None
    processor = read_object(name, folder / "processor_config.json")
    image_processor = processor.get("image_processor") or read_object(name, folder / "preprocessor_config.json")
    if not image_processor:
        return None
    return VisionSettings(config=config, image_processor=image_processor, processor=processor)
