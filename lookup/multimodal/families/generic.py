"""Any other image-text model that transformers knows, if its features only replace the placeholders' embeddings."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from lookup.errors import UnsupportedError
from lookup.models.tokenizer import load_tokenizer
from lookup.multimodal.families.base import Family, Layout

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

# Words in a model's class that show that it does more with an image, and what that is.
_BEYOND_EMBEDDINGS = {
    "get_rope_index": "gives images RoPE positions of their own",
    "cross_attention": "reads images through cross-attention",
    "deepstack": "adds image features at several layers",
    "per_layer_inputs": "has per-layer embeddings",
    "token_type_ids": "treats image tokens differently in its layers",
}


class Generic(Family):
    @property
    def marker(self) -> str:
        config = self.settings.config
        stated = config.get("image_token_id", config.get("image_token_index"))
        token = self.tokenizer.convert_ids_to_tokens(stated) if isinstance(stated, int) and stated >= 0 else None
        return str(token or self._token("image_token", "<image>"))

    @functools.cached_property
    def image_processor(self) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        auto: Any = AutoImageProcessor
        return auto.from_pretrained(self.path, backend="pil", trust_remote_code=False, **self.options)

    def check(self) -> None:
        from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_MAPPING

        kind = self.settings.model_type
        config_class = CONFIG_MAPPING[kind]
        base = MODEL_MAPPING.get(config_class, None)
        if base is None or config_class not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise UnsupportedError(f"transformers doesn't know {kind} as an image-text model")
        source = inspect.getsource(base)
        for word, feature in _BEYOND_EMBEDDINGS.items():
            if word in source:
                raise UnsupportedError(f"the {kind} architecture {feature}, which is not implemented")
        if not hasattr(base, "get_image_features"):
            raise UnsupportedError(f"the {kind} architecture has no tower that can run by itself")
        if getattr(self._processor, "image_token", None) != self.marker:
            raise UnsupportedError(f"the processor of the {kind} architecture doesn't mark images with {self.marker}")
        super().check()

    def layout(self, width: int, height: int) -> Layout:
        from PIL import Image

        ids = self._process(Image.new("RGB", (width, height), "white"))["input_ids"][0].tolist()
        placeholder = self.token_id(self.placeholder)
        return Layout(ids, [token == placeholder for token in ids])

    def features(self, model: Any, image: "Image") -> "Tensor":
        import torch

        inputs = self._process(image).to(device=model.device, dtype=model.dtype)
        wanted = inspect.signature(model.get_image_features).parameters
        output = model.get_image_features(**{name: value for name, value in inputs.items() if name in wanted})
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in output.pooler_output])[None]

    def _process(self, image: "Image") -> Any:
        return self._processor(images=[image], text=[self.marker], add_special_tokens=False, return_tensors="pt")

    @functools.cached_property
    def _processor(self) -> Any:
        """Without its parts for video and audio, which need other packages."""
        from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING

        whole = PROCESSOR_MAPPING[CONFIG_MAPPING[self.settings.model_type]]
        lenient: Any = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *arguments: None})
        accepted = inspect.signature(whole.__init__).parameters
        arguments = {name: value for name, value in self.settings.processor.items() if name in accepted}
        arguments |= dict.fromkeys(whole.get_attributes())
        arguments["image_processor"] = self.image_processor
        arguments["tokenizer"] = load_tokenizer(str(self.path), self.path)  # Some processors add tokens to theirs.
        return lenient(**arguments)
