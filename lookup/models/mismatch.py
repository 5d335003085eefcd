"""Weights that are not what their config describes. Their files are whole, so downloading them again can't help."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lookup.errors import LoadError
from lookup.models.safetensor_files import StoredTensor

_HEAD_IS_MISSING = re.compile(r"(lm_head|embed_out)\.weight is missing")
_IN_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<layer>\d+)\.(?P<rest>.*)")
_MTP = re.compile(r"\b(mtp\w*|nextn|eh_proj|[eh]norm|shared_head)\.")  # multi-token prediction
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_KEYS_AND_VALUES = re.compile(r"self_attn\.[kv]_(proj|norm)\.")


def mismatch(model: str, fault: str) -> LoadError:
    if _HEAD_IS_MISSING.fullmatch(fault):
        return LoadError(
            f"{model} has no output head: {fault}. It was saved to embed or classify text, and can't generate any. "
            "Name the language model that it was made from."
        )
    return LoadError(
        f"The weights of {model} don't match its config.json: {fault}. "
        "Use the config.json that was saved with these weights, or choose another version of the model."
    )


def refuse_surplus(
    model: str, config: Any, used: Iterable[str], unused: Iterable[str], stored: Mapping[str, StoredTensor]
) -> None:
    """Leaving out a layer, or a weight of one, would give other tokens. `stored` has all tensors, by any prefix.

    Whatever lies outside the model's own layers may go unused: other towers, a tied head, an MTP head. So may
    buffers and the scales of activations, which are not called weight or bias.
    """
    stacks = {found["stack"] for found in map(_IN_LAYER.fullmatch, used) if found}
    in_layers = [found for found in map(_IN_LAYER.fullmatch, unused) if found and found["stack"] in stacks]
    if not in_layers:
        return
    layers = getattr(config, "num_hidden_layers", 0)
    first_sharing = layers - (getattr(config, "num_kv_shared_layers", None) or 0)
    mtp_layers = _mtp_layers(config, layers, in_layers, stored)
    by_place = {
        (found["layer"], found["rest"]): stored[found[0]] for found in map(_IN_LAYER.fullmatch, stored) if found
    }

    def counts(found: re.Match[str]) -> bool:
        layer = int(found["layer"])
        if layer in mtp_layers or (first_sharing <= layer < layers and _KEYS_AND_VALUES.match(found["rest"])):
            return False
        if not found["rest"].endswith(".bias"):
            return found["rest"].endswith("weight")
        # GPTQ's tools give every matrix a bias of zeros, and GPT-2 calls its attention mask a bias.
        bias = by_place.get((found["layer"], found["rest"]))
        return bias is not None and len(bias.shape) == 1 and bool(bias.read().any())

    if surplus := sorted((int(found["layer"]), found[0]) for found in in_layers if counts(found)):
        layer, name = surplus[-1]
        if layer >= layers:
            raise mismatch(model, f"they have {layer + 1} layers, and it says {layers}")
        raise mismatch(model, f"they have {name}, for which it has no use")


def _mtp_layers(config: Any, layers: int, unused: list[re.Match[str]], names: Collection[str]) -> set[int]:
    """Some families number their layers for multi-token prediction after the model's own."""
    later = [found for found in unused if int(found["layer"]) >= layers]
    if any(map(_MTP.search, names)):
        return {int(found["layer"]) for found in later if _MTP.search(found["rest"])}
    declared = max(getattr(config, key, None) or 0 for key in _MTP_COUNTS)
    return set(range(layers, layers + declared))
