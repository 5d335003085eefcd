"""Runs a chain of tokens on a copy of a model's own cache, and checks whether a model allows that."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lookup.errors import first_line
from lookup.runners.transformers.model import CausalModel, PassOutput

_PROMPT = 12
_CHAIN = 6
_STRIDE = 37
# How far rounding may move a token's logits, as a share of their spread.
_TOLERANCES = {torch.float16: 0.01, torch.bfloat16: 0.05}
_FLOAT32_TOLERANCE = 2e-4


def run_on_copy(model: CausalModel, tokens: torch.Tensor, cache: Any, keep: int, **optional: Any) -> PassOutput:
    """One pass that leaves `cache` at its position. Keys and values are only appended to, so the two share them."""
    shared = {id(part): part for part in attention_parts(cache).values()}
    ahead = copy.deepcopy(cache, shared)
    with token_by_token(ahead, tokens.shape[1]):
        output = model(tokens, ahead, keep, **optional)
    longer = attention_parts(output.cache)
    for (layer, name), part in attention_parts(cache).items():
        length = part.shape[-2]
        if longer[layer, name].shape[-2] == length + tokens.shape[1]:  # A sliding window may have dropped some.
            setattr(cache.layers[layer], name, longer[layer, name][..., :length, :])
    return output


def attention_parts(cache: Any) -> dict[tuple[int, str], torch.Tensor]:
    """Any attention layers' keys and values, [1, head, token, size], by layer and attribute."""
    return {
        (number, name): part
        for number, layer in enumerate(getattr(cache, "layers", ()))
        for name in ("keys", "values")
        if (part := getattr(layer, name, None)) is not None and part.ndim == 4
    }


@contextmanager
def token_by_token(cache: Any, count: int) -> Iterator[None]:
    """Have the recurrences take `count` tokens as decoding does. The weights are still read once for all of them.

    Mamba's scan for prompts ignores the cached state, and Mamba-2's pads to a whole chunk. A layer avoids its scan if
    the cache asks for every token's state. transformers' own way to ask would also store all those states.
    """
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        yield
        return
    cache.get_recurrent_states_to_keep = lambda *args, **kwargs: count
    try:
        yield
    finally:
        del cache.get_recurrent_states_to_keep


@torch.inference_mode()
def why_no_drafts(model: CausalModel, vocab_size: int) -> str | None:
    """None if verifying, rejecting and replaying a chain all give the logits of decoding one token at a time."""
    tokens = torch.arange(1, _PROMPT + 3 * _CHAIN + 1, device=model.device)[None] * _STRIDE % vocab_size
    prompt = tokens[:, :_PROMPT]
    answer = tokens[:, _PROMPT:]
    try:
        cache = model(prompt, None, keep=1).cache
        if cache is None:
            return "it returns no cache."
        steps = []
        for token in answer[:, : 2 * _CHAIN + 1].split(1, dim=1):
            logits, cache, _ = model(token, cache, keep=1)
            steps.append(logits[0])
        expected = torch.cat(steps).split(_CHAIN)
        first, second, third = answer.split(_CHAIN, dim=1)
        tolerance = _TOLERANCES.get(model.module.dtype, _FLOAT32_TOLERANCE)

        accepted = run_on_copy(model, first, model(prompt, None, keep=1).cache, keep=_CHAIN)
        if not _agree(accepted.logits[0], expected[0], tolerance):
            return "its logits change when it continues with several tokens at once."

        cache = accepted.cache
        run_on_copy(model, third, cache, keep=1)  # a draft that is rejected
        with token_by_token(cache, _CHAIN):
            replayed = model(second, cache, keep=_CHAIN)
        following = model(third[:, :1], replayed.cache, keep=1)
        logits = torch.cat([replayed.logits[0], following.logits[0]])
        if not _agree(logits, torch.cat(expected[1:]), tolerance):
            return "a copy of its cache doesn't restore its state."
    except (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # Models refuse several tokens with an assertion, a shape error or one of their own.
        return f"it can't continue with several tokens at once: {first_line(error)}"
    return None


def _agree(logits: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Both are [token, vocabulary]."""
    if logits.shape != expected.shape:
        return False
    errors = (logits.float() - expected.float()).std(dim=-1)
    return bool((errors <= tolerance * expected.float().std(dim=-1)).all())
