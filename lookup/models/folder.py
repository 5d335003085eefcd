"""A folder in transformers' format as a model."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from lookup.errors import LoadError, UnsupportedError
from lookup.models.config_files import CONFIG, GENERATION_CONFIG, blaming_config, load_config, stated_eos_ids
from lookup.models.families import EMBEDDINGS, describe, require_family
from lookup.models.images import with_images
from lookup.models.json_files import read_object, wrong_value
from lookup.models.mismatch import refuse_surplus
from lookup.models.packed.scheme import Scheme
from lookup.models.prefixes import text_tensors
from lookup.models.safetensor_files import FLOAT_TYPES, list_tensors, read_together
from lookup.models.safetensor_source import SafetensorSource
from lookup.models.spec import Model
from lookup.models.tensors import Tensors, TensorSource
from lookup.models.weight_files import weight_files


class FolderModel:
    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self.files = [file for file in sorted(folder.iterdir()) if file.is_file()]
        self.weight_files = [folder / file for file in weight_files(name, folder, {file.name for file in self.files})]
        self._refuse_what_is_no_model(folder)
        self.generation_config = read_object(name, folder / GENERATION_CONFIG)
        self.eos_ids = stated_eos_ids(name, folder)
        self.config: Any = load_config(name, folder)
        with blaming_config(name):
            self.text_config: Any = self.config.get_text_config(decoder=True)
        if self.text_config is not self.config:  # The wrapper owns the head, and so says whether it is tied.
            tied = (getattr(each, "tie_word_embeddings", False) for each in (self.config, self.text_config))
            self.text_config.tie_word_embeddings = any(tied)
        self.all_tensors = list_tensors(name, (file for file in self.weight_files if file.suffix == ".safetensors"))
        self.tensors = text_tensors(self.all_tensors, EMBEDDINGS.get(self.text_config.model_type))
        stated = (getattr(config, "quantization_config", None) for config in (self.config, self.text_config))
        self._scheme = read_scheme(name, folder, stated)
        self._source = SafetensorSource(name, self.tensors, self._scheme)
        self.quantization = self._scheme.name if self._scheme else None
        self.unread = self._scheme.unread if self._scheme else None  # why the weights are left to transformers
        if not self.tensors:
            self.unread = "weights that are not in safetensors files"
        self.dtype = self._dtype()

    def allow_no_head(self) -> None:
        """The embedding stands in for a head that is missing, and takes no more memory."""
        if self.tensors and not any(name.startswith("lm_head.") for name in self.tensors):
            self.config.tie_word_embeddings = True
            self.text_config.tie_word_embeddings = True

    def describe(self, wrap: Callable[[TensorSource], TensorSource]) -> Model:
        if self.unread:
            raise UnsupportedError(self.unread)
        with blaming_config(self._name):
            require_family(self.text_config)
            if not any(name.startswith("model.layers.") for name in self.tensors):  # transformers may know them.
                raise UnsupportedError(f"tensors with names such as {min(self.all_tensors):.80}")
            model = describe(self.text_config, Tensors(wrap(self._source)))
            stored = self.all_tensors | self.tensors
            refuse_surplus(self._name, self.text_config, self._source.asked, self._source.unread(), stored)
            return with_images(model, self.config)

    def float_bytes(self, dtype: torch.dtype) -> int:
        if not self.unread:
            return self._source.weight_count() * dtype.itemsize
        files = {tensor.file for tensor in self.tensors.values()} or self.weight_files
        return sum(file.stat().st_size for file in files)

    def state_dict(self, dtype: torch.dtype, changed: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        text = {tensor.name for tensor in self.tensors.values()}
        others = read_together({name: each for name, each in self.all_tensors.items() if name not in text})
        return others | self._source.state_dict(dtype) | {self.tensors[name].name: changed[name] for name in changed}

    def _dtype(self) -> torch.dtype:
        """The narrowest type that holds every unquantized matrix exactly.

        Routers don't count: transformers saves some in fp32, and that must not double the whole model's size.
        """
        matrices = {
            name: tensor.dtype
            for name, tensor in self.tensors.items()
            if len(tensor.shape) > 1 and not name.endswith(".gate.weight")
        }
        if self._scheme:
            matrices = {
                name: kind for name, kind in matrices.items() if name.endswith(".weight") and kind in FLOAT_TYPES
            }
        kinds = set(matrices.values())
        return FLOAT_TYPES.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32

    def _refuse_what_is_no_model(self, folder: Path) -> None:
        name = self._name
        has_config = (folder / CONFIG).is_file()
        if (folder / "adapter_config.json").is_file() and not self.weight_files:
            raise LoadError(
                f"{name} is a LoRA adapter, not a whole model. Name its base model, and add "
                f"--lora-modules NAME={name}. Or merge the two with peft's merge_and_unload(), and name the result."
            )
        if (folder / "params.json").is_file() and not (has_config and self.weight_files):
            raise LoadError(
                f"{name} has only Mistral's or Meta's own format (params.json and consolidated weights), which is not "
                "read. Name a version in transformers' format, or a GGUF file."
            )
        if not has_config:
            raise LoadError(f"{name} has no config.json. Name a model in transformers' format, or a GGUF file.")
        if not self.weight_files:
            raise LoadError(
                f"The server can't load {name}: it has no weights in safetensors files or in pytorch_model.bin. "
                "Name a version that has them, or a GGUF file."
            )
        if missing := [file for file in self.weight_files if not file.is_file()]:
            raise LoadError(
                f"{name} lacks {missing[0].name}, which its index lists. If a download stopped early, run it again."
            )


def read_scheme(model: str, folder: Path, stated: Iterable[object]) -> Scheme | None:
    """`stated` has the `quantization_config` of the config, and that of its text model."""
    settings = next(filter(None, stated), None) or read_object(model, folder / "hf_quant_config.json")
    if not isinstance(settings, dict):
        raise wrong_value(model, CONFIG, "quantization_config", settings, "a JSON object")
    return Scheme(settings) if settings else None
