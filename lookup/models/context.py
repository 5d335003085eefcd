"""How long a model's context may be, once RoPE scaling is counted."""

import logging
from typing import Any

from lookup.errors import LoadError
from lookup.models.families.parts import Config, head_dim

logger = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 8192


def fit_context(model: str, config: Config, wanted: int | None) -> int:
    """The context to serve. Scalings whose angles would depend on what a batch holds are pinned in `config`."""
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not stated or stated <= 0:
        stated = wanted or _UNSTATED_CONTEXT
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [rope for rope in parameters.values() if isinstance(rope, dict)]
    usual = max(stated, *map(_scaled_context, by_layer_type or [parameters]))
    # These scalings don't say whether the stated context is the one before or after them, so the longer one must be
    # asked for. Gemma 3 scales only one type of layer, and states the context after that.
    is_ambiguous = parameters.get("rope_type") in ("linear", "dynamic")
    limit = max(stated, int(stated * parameters["factor"])) if is_ambiguous else usual
    if wanted and wanted > limit:
        raise LoadError(f"{model} has a context of {limit} tokens. Lower --max-model-len from {wanted}.")
    context: int = wanted or usual
    if parameters.get("rope_type") == "dynamic" and context > stated:
        _pin_dynamic(config, parameters, context / stated)
    if parameters.get("rope_type") == "longrope":
        short: int = parameters["original_max_position_embeddings"]
        if wanted is None and short < limit:
            logger.warning(
                "Serving a context of %d tokens. --max-model-len, up to %d, turns on LongRoPE.", short, limit
            )
            return short
        if context > short:
            parameters["short_factor"] = parameters["long_factor"]
    return context


def _scaled_context(rope: dict[str, Any]) -> int:
    """Llama 3's scaling has a factor too, but it is not the ratio of the two contexts."""
    if rope.get("rope_type") not in ("yarn", "longrope") or rope.get("factor") is None:
        return 0
    return int(rope["original_max_position_embeddings"] * float(rope["factor"]))


def _pin_dynamic(config: Config, rope: dict[str, Any], stretch: float) -> None:
    """Dynamic NTK scaling raises the base as a sequence grows. This takes the base of the longest one throughout."""
    factor = rope.pop("factor")
    rotated = int(head_dim(config) * rope.get("partial_rotary_factor", 1.0))
    rope["rope_theta"] *= (factor * (stretch - 1) + 1) ** (rotated / (rotated - 2))
    rope["rope_type"] = "default"
