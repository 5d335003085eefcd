"""A GGUF file as a model."""

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from lookup.errors import LoadError, UnsupportedError, first_line
from lookup.models.families import GGUF_FAMILIES, describe
from lookup.models.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from lookup.models.gguf.header import Header, read_header
from lookup.models.gguf.source import GgufSource, block_of
from lookup.models.gguf.translation import largest
from lookup.models.gguf.vocabulary import generation_config
from lookup.models.images import with_mmproj_images
from lookup.models.quantize import Q8_0
from lookup.models.spec import Model
from lookup.models.tensors import Tensors, TensorSource

logger = logging.getLogger(__name__)

_SIZES = [
    ("block_count",),
    ("embedding_length",),
    ("rope.dimension_count",),
    ("attention.key_length_swa",),
    ("attention.head_count", "attention.key_length"),
    ("ssm.group_count", "ssm.state_size"),
    ("ssm.time_step_rank",),
    ("ssm.inner_size",),
]
_WITH_MTP = ("glm4moe", "nemotron_h_moe", "qwen35", "qwen35moe")
_NO_MODELS = {"adapter": "a LoRA adapter", "mmproj": "the vision or audio tower of a model", "imatrix": "an imatrix"}


class GgufModel:
    """Only the native families are read, so what they lack is an error, and no reason to try transformers."""

    def __init__(self, name: str, file: Path) -> None:
        self._name = name
        self.header = read_header(file)
        self.files = self.weight_files = list(self.header.files)
        self._refuse_what_is_no_model()
        try:
            self.header.tensor("token_embd.weight")
            check_sizes(self.header, most_blocks=len(self.header.tensors))
            self._translation = GGUF_FAMILIES[self.header.architecture](self.header)
            if self._translation.model_type not in CONFIG_MAPPING:
                raise LoadError(
                    f"{name} has the architecture {self.header.architecture}, whose config this version of "
                    "transformers doesn't know. Run pip install --upgrade transformers."
                )
            self.generation_config = generation_config(self.header)
            no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
            self.config: Any = AutoConfig.for_model(
                self._translation.model_type, **self._translation.settings, **no_tokens
            )
        except LoadError:
            raise
        except UnsupportedError as error:
            raise self._unsupported(str(error)) from error
        except Exception as error:  # Any value can have any type, and a config refuses many.
            raise self._invalid_metadata(error) from error
        self.text_config = self.config
        self.eos_ids: list[int] = self.generation_config["eos_token_id"]
        self._weights = Counter[str]()  # by their type
        for tensor in self.header.tensors.values():
            self._weights[tensor.type] += tensor.rows * tensor.shape[-1]
        types = [kind for kind, _ in self._weights.most_common()]
        self.quantization = next((kind for kind in types if kind not in FLOAT_TYPES), None)
        # Routers and norms are fp32 in every file, but come from 16 bits.
        narrow = (FLOAT_TYPES[kind] for kind in types if kind in ("F16", "BF16"))
        self.dtype = next(narrow, torch.bfloat16 if self.quantization else torch.float32)
        self._log_requantizing()

    def allow_no_head(self) -> None:
        """A file with no head is tied already. A reranker's rows for its score are left to the pooler."""
        spare = (*self._translation.spare, "cls.output.weight")
        self._translation = dataclasses.replace(self._translation, spare=spare)

    def describe(self, wrap: Callable[[TensorSource], TensorSource]) -> Model:
        source = GgufSource(self.header, self._translation)
        try:
            model = with_mmproj_images(describe(self.config, Tensors(wrap(source))), self.header)
        except UnsupportedError as error:
            raise self._unsupported(str(error)) from error
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self._invalid_metadata(error) from error
        unread = source.unread()
        if (blocks := 1 + max(map(block_of, unread), default=-1)) > len(model.layers):
            raise LoadError(
                f"The weights of {self._name} don't match its metadata: they have {blocks} layers, and it says "
                f"{len(model.layers)}. Convert the model again with llama.cpp, or choose another file of it."
            )
        if unread:
            raise self._unsupported(f"the tensor {unread[0]!r:.80}")
        return model

    def float_bytes(self, dtype: torch.dtype) -> int:
        return self._weights.total() * dtype.itemsize

    def _refuse_what_is_no_model(self) -> None:
        header = self.header
        kind = "mmproj" if header.architecture == "clip" else str(header.metadata.get("general.type"))
        if kind in _NO_MODELS:
            remedy = "Name its base model, and give it in --lora-modules." if kind == "adapter" else "Name the model's."
            raise LoadError(f"{self._name} is the file of {_NO_MODELS[kind]}, not of a whole model. {remedy}")
        if is_only_head(header):
            raise LoadError(
                f"{self._name} is the file of a drafter, not of a whole model. Name the model that it was trained "
                "for, and give this file as --draft-model."
            )
        if not header.get("attention.causal", True):
            raise LoadError(
                f"{self._name} has attention that is not causal. It is an encoder, which embeds or classifies text, "
                "and can't generate any. Name a language model."
            )
        if header.architecture not in GGUF_FAMILIES:
            raise LoadError(
                f"{self._name} has the architecture {header.architecture!r:.40}, and GGUF files are read only for "
                f"{', '.join(GGUF_FAMILIES)}. Serve the original model, in transformers' format."
            )

    def _invalid_metadata(self, error: Exception) -> LoadError:
        return LoadError(f"The metadata of {self._name} makes no sense: {first_line(error)} Convert it again.")

    def _unsupported(self, feature: str) -> LoadError:
        return LoadError(
            f"{self._name} has {feature}, which is not implemented for GGUF files. "
            "Serve the original model, in transformers' format."
        )

    def _log_requantizing(self) -> None:
        if kinds := sorted(self._weights.keys() - FLOAT_TYPES.keys() - BLOCK_TYPES.keys()):
            before = sum(each.rows * each.row_bytes for each in self.header.tensors.values() if each.type in kinds)
            after = sum(self._weights[kind] for kind in kinds) * Q8_0.bits_per_weight / 8
            logger.warning(
                "Requantizing the %s weights of %s to Q8_0: they take %.0f MiB in place of %.0f, and a step reads as "
                "much more. A Q4_K_M file would be smaller in memory, and faster.",
                ", ".join(kinds),
                self._name,
                after / 2**20,
                before / 2**20,
            )


def check_sizes(header: Header, most_blocks: int) -> None:
    """A family makes tables of these sizes before it has compared them with any tensor's shape."""
    longest = max(max(tensor.shape) for tensor in header.tensors.values())
    for keys in _SIZES:
        most = most_blocks if keys == ("block_count",) else longest
        if (size := math.prod(int(largest(header.get(key, 1))) for key in keys)) > most:
            raise ValueError(f"{' times '.join(keys)} is {size:,}, which is more than its tensors allow")


def has_mtp(header: Header) -> bool:
    return header.architecture in _WITH_MTP and any(".nextn." in name for name in header.tensors)


def is_only_head(header: Header) -> bool:
    """Whether the file has a drafter's head, without the model that it is for."""
    has_no_trunk = not any(block_of(name) == 0 for name in header.tensors)
    return header.architecture in ("dflash", "eagle3", "gemma4-assistant") or (has_mtp(header) and has_no_trunk)
