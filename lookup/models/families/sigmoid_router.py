"""DeepSeek-V3's router, which GLM and Nemotron-H use with the same settings and tensor names."""

from typing import Any

import torch

from lookup.errors import UnsupportedError
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import largest
from lookup.models.spec import MLP, MoE, SigmoidRouting
from lookup.models.tensors import Tensors

_GGUF_SIGMOID = 2  # of expert_gating_func


def describe(config: Config, weights: Tensors, experts: MLP) -> MoE:
    count = config.n_routed_experts
    scale = float(config.routed_scaling_factor)
    return MoE(
        count=count,
        top=config.num_experts_per_tok,
        router=weights.linear("gate", count, config.hidden_size),
        experts=experts,
        normalized=config.norm_topk_prob,
        scales=None if scale == 1 else torch.full((count,), scale),
        sigmoid=SigmoidRouting(
            weights.floats("gate.e_score_correction_bias", count), config.n_group, config.topk_group
        ),
    )


def gguf_settings(header: Header) -> dict[str, Any]:
    """In a file, 0 stands for a setting's default."""
    if header.get("expert_gating_func", 0) not in (0, _GGUF_SIGMOID):
        raise UnsupportedError("a router that is not the sigmoid one")
    groups = header.get("expert_group_count", 0) or 1
    return {
        "n_routed_experts": header.get("expert_count"),
        "num_experts_per_tok": header.get("expert_used_count"),
        "moe_intermediate_size": largest(header.get("expert_feed_forward_length")),
        "norm_topk_prob": header.get("expert_weights_norm", False),
        "routed_scaling_factor": header.get("expert_weights_scale", 0) or 1.0,
        "n_group": groups,
        "topk_group": header.get("expert_group_used_count", 0) or groups,
    }


def gguf_names(module: str) -> dict[str, str]:
    """Of the router and the shared expert."""
    return {
        f"{module}.gate": "ffn_gate_inp",
        f"{module}.gate.e_score_correction_bias": "exp_probs_b.bias",
        **{f"{module}.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    }
