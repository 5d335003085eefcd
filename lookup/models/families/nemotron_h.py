"""Nemotron-H and Nemotron 3: each layer is just one of Mamba-2, attention without RoPE, an ungated MLP, or experts."""

import dataclasses

from lookup.errors import UnsupportedError
from lookup.models.families import mamba2, parts, sigmoid_router
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings, paired_rows
from lookup.models.spec import MLP, SILU, Block, Branch, Layer, Linear, Model, Norm, Part
from lookup.models.tensors import Tensors

EMBEDDING = "embeddings"
GGUF_NAMES = {
    f"model.{EMBEDDING}": "token_embd",
    "model.norm_f": "output_norm",
    "norm": "attn_norm",
    "mixer.q_proj": "attn_q",
    "mixer.k_proj": "attn_k",
    "mixer.v_proj": "attn_v",
    "mixer.o_proj": "attn_output",
    "mixer.up_proj": "ffn_up",
    "mixer.down_proj": "ffn_down",
    "mixer.experts.up_proj": "ffn_up_exps.weight",
    "mixer.experts.down_proj": "ffn_down_exps.weight",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    **mamba2.gguf_names("mixer"),
    **sigmoid_router.gguf_names("mixer"),
}
# A tensor that only one kind of layer has, and that kind's letter in `hybrid_override_pattern`. Attention's is *.
_GGUF_KINDS = {"ssm_in": "M", "ffn_gate_inp": "E", "ffn_up": "-"}


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, weights: Tensors) -> Layer:
        return describe_layer(config, weights, config.layers_block_type[index])

    return parts.decoder(config, tensors, layer, norm(config, tensors, "model.norm_f"), embedding=EMBEDDING)


def describe_layer(config: Config, weights: Tensors, kind: str) -> Layer:
    before = norm(config, weights, "norm")
    return Layer((Block(tuple(Branch(before, part) for part in _mixer(config, weights / "mixer", kind))),))


def norm(config: Config, weights: Tensors, module: str) -> Norm:
    return Norm(weights.floats(f"{module}.weight", config.hidden_size), float(config.layer_norm_epsilon))


def _mixer(config: Config, weights: Tensors, kind: str) -> tuple[Part, ...]:
    if kind in mamba2.MAMBA_TYPES:
        return (mamba2.describe(_mamba_settings(config), weights),)
    if kind in mamba2.ATTENTION_TYPES:
        return (parts.attention(config, weights, rope=None),)
    if kind not in ("mlp", "moe"):
        raise UnsupportedError(f"layers of type {kind}")
    if config.mlp_hidden_act != "relu2":
        raise UnsupportedError(f"the {config.mlp_hidden_act} activation in an MLP with no gate")
    return _moe(config, weights) if kind == "moe" else (_mlp(config, weights, config.intermediate_size),)


def _mamba_settings(config: Config) -> mamba2.Settings:
    return mamba2.Settings(
        hidden=config.hidden_size,
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_dim=config.ssm_state_size,
        convolution_width=config.conv_kernel,
        convolution_biased=config.use_conv_bias,
        biased=config.use_bias,
        epsilon=config.layer_norm_epsilon,
        activation=config.mamba_hidden_act,
        step_limits=config.time_step_limit,
    )


def _mlp(config: Config, weights: Tensors, size: int) -> MLP:
    up = weights.linear("up_proj", size, config.hidden_size, config.mlp_bias)
    down = weights.linear("down_proj", config.hidden_size, size, config.mlp_bias)
    return MLP(None, up, down, SILU)


def _moe(config: Config, weights: Tensors) -> tuple[Part, ...]:
    """The routed experts, and the shared one."""
    count = config.n_routed_experts
    hidden = config.hidden_size
    size = config.moe_intermediate_size
    width = config.moe_latent_size or hidden

    def stacked(name: str, rows: int, columns: int) -> Linear:
        if weights.has(f"experts.{name}"):  # as transformers has them in memory
            return Linear(weights.matrix(f"experts.{name}", count, rows, columns))
        return parts.stack(weights / "experts", name, count, rows, columns)

    each = MLP(None, stacked("up_proj", size, width), stacked("down_proj", width, size), SILU)
    routed = sigmoid_router.describe(config, weights, each)
    if config.moe_latent_size:
        narrow = weights.linear("fc1_latent_proj", width, hidden, config.mlp_bias)
        widen = weights.linear("fc2_latent_proj", hidden, width, config.mlp_bias)
        routed = dataclasses.replace(routed, latent=(narrow, widen))
    return routed, _mlp(config, weights / "shared_experts", config.moe_shared_expert_intermediate_size)


def from_gguf(header: Header) -> Translation:
    """The converter reorders the rows of queries and keys alike. That is undone, so that an adapter fits them."""
    settings = decoder_settings(header)
    del settings["rope_parameters"]
    epsilon = settings.pop("rms_norm_eps")
    mamba = mamba2.gguf_settings(header, epsilon)
    settings |= {
        "hybrid_override_pattern": "".join(_gguf_kind(header, n) for n in range(settings["num_hidden_layers"])),
        "layer_norm_epsilon": epsilon,
        "mlp_bias": any(name.endswith((".ffn_up.bias", ".ffn_up_shexp.bias")) for name in header.tensors),
        "mamba_num_heads": mamba.heads,
        "mamba_head_dim": mamba.head_dim,
        "n_groups": mamba.groups,
        "ssm_state_size": mamba.state_dim,
        "conv_kernel": mamba.convolution_width,
        "use_conv_bias": mamba.convolution_biased,
        "use_bias": mamba.biased,
    }
    # A dense model's file may state a count of experts too, and an MTP head's own file has none of the model's layers.
    if any(name.endswith(".ffn_gate_inp.weight") for name in header.tensors):
        settings |= sigmoid_router.gguf_settings(header) | {
            "moe_shared_expert_intermediate_size": header.get("expert_shared_feed_forward_length"),
            "moe_latent_size": header.get("moe_latent_size", 0) or None,
        }
    rows = paired_rows(settings, "mixer")
    return Translation("nemotron_h", settings, GGUF_NAMES, rows, values=mamba2.gguf_values)


def _gguf_kind(header: Header, layer: int) -> str:
    return next((kind for name, kind in _GGUF_KINDS.items() if f"blk.{layer}.{name}.weight" in header.tensors), "*")
