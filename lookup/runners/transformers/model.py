"""A transformers model, with the differences between forward signatures smoothed over, and its runners' base."""

import dataclasses
import inspect
from abc import abstractmethod
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lookup.runners.base import ForwardBatch, Runner
from lookup.runners.sampler import sample
from lookup.runners.sampling import SamplingMetadata, StepOutput
from lookup.runners.transformers.images import PassImages, features_placed, whole_image_argument

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")  # by version and architecture


def without_cudnn_attention() -> AbstractContextManager[object]:
    """torch prefers it on recent GPUs. It plans anew for every length, and has given wrong results on some."""
    wanted = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]
    context: AbstractContextManager[object] = sdpa_kernel(wanted)
    return context


class PassOutput(NamedTuple):
    logits: torch.Tensor  # [row, kept column, vocabulary]
    cache: Any  # if the model has one
    hidden: torch.Tensor | None  # [row, column, hidden], after the last norm, if it was asked for


class CausalModel:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.device: torch.device = module.device
        self._accepts = inspect.signature(module.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._accepts), None)

    @property
    def takes_padding(self) -> bool:
        """Whether positions come from an argument or the mask, and not from the cache's length."""
        return "position_ids" in self._accepts or self.module.config.model_type in ("bloom", "mpt")

    def __call__(
        self,
        tokens: torch.Tensor,
        cache: Any,
        keep: int,
        images: PassImages | None = None,
        pools: bool = False,
        **optional: torch.Tensor,
    ) -> PassOutput:
        """`keep` is how many of the last columns get logits, and may be 0."""
        no_columns = tokens.new_empty(0)  # To transformers, 0 means all of them.
        offered = {"logits_to_keep": keep or no_columns, "use_cache": True, **optional}
        if images and (name := whole_image_argument(self.module.config)):
            past = cache.get_seq_length() if cache else 0
            offered[name] = functional.pad(images.places.to(tokens), (past, 0))
        arguments = {name: value for name, value in offered.items() if name in self._accepts}
        if self._cache_argument:
            arguments[self._cache_argument] = cache
        hidden: list[torch.Tensor] = []
        with without_cudnn_attention(), ExitStack() as hooks:
            if images:
                hooks.enter_context(features_placed(self.module, images))
            if pools:
                decoder = self.module.get_decoder()
                hooks.enter_context(decoder.register_forward_hook(lambda _, inputs, result: hidden.append(result[0])))
            output = self.module(input_ids=tokens, **arguments)
        return PassOutput(
            logits=output.logits[:, output.logits.shape[1] - keep :],
            cache=getattr(output, self._cache_argument, None) if self._cache_argument else None,
            hidden=hidden[0] if pools else None,
        )


class TransformersRunner(Runner):
    name = "transformers"

    @abstractmethod
    def _compute(self, batch: ForwardBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The outputs' logits, and the pooled nodes' hidden states if there are any."""

    @torch.inference_mode()
    def logits(self, batch: ForwardBatch) -> torch.Tensor:
        return self._compute(batch)[0]

    @torch.inference_mode()
    def run(self, batch: ForwardBatch, sampling: SamplingMetadata) -> StepOutput:
        logits, hidden = self._compute(batch)
        output = sample(logits, sampling, self.token_counts)
        return output if hidden is None else dataclasses.replace(output, hidden=hidden.float().numpy(force=True))
