"""Gives images' features to a transformers model, whose own vision tower is not loaded."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lookup.runners.base import ImageNodes

# These need more than features in place of embeddings: cross-attention, or a mask of their own over the prompt.
_OTHER_WAYS = ("git", "idefics", "mllama", "molmo2", "molmo3", "paligemma")


class PassImages(NamedTuple):
    """The placeholders among one forward pass's tokens."""

    places: torch.Tensor  # bool [row, column]
    features: torch.Tensor  # [level, placeholder, hidden], row by row


def pass_images(images: ImageNodes | None, nodes: np.ndarray) -> PassImages | None:
    """`nodes` is [row, column]. None if none of them is a placeholder."""
    if images is None or not (places := np.isin(nodes, images.nodes)).any():
        return None
    return PassImages(torch.from_numpy(places), images.features[:, np.searchsorted(images.nodes, nodes[places])])


def image_levels(config: Any) -> int:
    if config.model_type in _OTHER_WAYS or config.get_text_config(decoder=True) is config:
        return 0
    return 1 + len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ())


def whole_image_argument(config: Any) -> str | None:
    """For a model whose placeholders see their whole image: the argument that marks them."""
    if config.model_type == "gemma3":
        return "token_type_ids"
    both_ways = getattr(config.get_text_config(decoder=True), "use_bidirectional_attention", None) == "vision"
    return "mm_token_type_ids" if both_ways else None


@contextlib.contextmanager
def features_placed(module: Any, images: PassImages) -> Iterator[None]:
    """The features go in by hooks, and not as `inputs_embeds`, because some models need the token ids as well."""
    with contextlib.ExitStack() as hooks:
        for level, features in enumerate(images.features):
            after = module.get_decoder().layers[level - 1] if level else module.get_input_embeddings()
            hook = functools.partial(_place, images.places, features, level > 0)
            hooks.enter_context(after.register_forward_hook(hook))
        yield


def _place(places: torch.Tensor, features: torch.Tensor, adds: bool, module: Any, inputs: Any, output: Any) -> None:
    if output.shape[:-1] == places.shape:  # A model may also embed single tokens, to compare with.
        where = places.to(output.device)
        output[where] = features.to(output) + output[where] if adds else features.to(output)
