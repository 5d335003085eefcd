"""A transformers model, with the differences between forward signatures smoothed over."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")  # by version and architecture


def without_cudnn_attention() -> AbstractContextManager[object]:
    """torch prefers it on recent GPUs. It plans anew for every length, and has given wrong results on some."""
    wanted = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]
    context: AbstractContextManager[object] = sdpa_kernel(wanted)
    return context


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
        self, tokens: torch.Tensor, cache: Any, keep: int, **optional: torch.Tensor
    ) -> tuple[torch.Tensor, Any]:
        """The logits of the last `keep` columns, and the cache, if the model has one."""
        offered = {"logits_to_keep": keep, "use_cache": True, **optional}
        arguments = {name: value for name, value in offered.items() if name in self._accepts}
        with without_cudnn_attention():
            if self._cache_argument is None:
                return self.module(input_ids=tokens, **arguments).logits[:, -keep:], None
            output = self.module(input_ids=tokens, **{self._cache_argument: cache}, **arguments)
        return output.logits[:, -keep:], getattr(output, self._cache_argument, None)
