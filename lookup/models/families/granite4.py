"""Granite 4: Mamba-2 or attention in each layer, and then an MLP that may have experts beside it."""

from lookup.errors import UnsupportedError
from lookup.models.families import granite, mamba2, parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, paired_rows
from lookup.models.spec import MLP, Layer, Linear, Model, Part
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, weights: Tensors) -> Layer:
        mixer = _mixer(config, weights, config.layer_types[index])
        routed = (granite.moe(config, weights / "block_sparse_moe"),) if config.num_local_experts else ()
        feed_forward = (*routed, _shared_mlp(config, weights / "shared_mlp"))
        return parts.pre_norm_layer(config, weights, mixer, feed_forward, float(config.residual_multiplier))

    return granite.with_multipliers(config, parts.decoder(config, tensors, layer))


def _mixer(config: Config, weights: Tensors, kind: str) -> Part:
    if kind in mamba2.ATTENTION_TYPES:
        rope = parts.rope(config) if config.position_embedding_type == "rope" else None
        return granite.attention(config, weights / "self_attn", rope)
    if kind not in mamba2.MAMBA_TYPES:
        raise UnsupportedError(f"layers of type {kind}")
    settings = mamba2.Settings(
        hidden=config.hidden_size,
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_dim=config.mamba_d_state,
        convolution_width=config.mamba_d_conv,
        convolution_biased=config.mamba_conv_bias,
        biased=config.mamba_proj_bias,
        epsilon=config.rms_norm_eps,
        activation=config.hidden_act,
        step_limits=config.time_step_limit,
    )
    return mamba2.describe(settings, weights / "mamba")


def _shared_mlp(config: Config, weights: Tensors) -> MLP:
    function = parts.activation(config.hidden_act)
    size = config.shared_intermediate_size
    gate, up = weights.matrix("input_linear.weight", 2 * size, config.hidden_size).split(size, size)
    return MLP(Linear(gate), Linear(up), weights.linear("output_linear", config.hidden_size, size), function)


def from_gguf(header: Header) -> Translation:
    """llama.cpp gives a model with no Mamba layer Granite 3's architectures. Only a shared expert sets it apart."""
    is_hybrid = header.architecture == "granitehybrid"
    sparse = header.get("expert_count", 0)
    shared_size = header.get("expert_shared_feed_forward_length", 0)
    if not is_hybrid and not (sparse and shared_size):
        return granite.from_gguf(header)
    settings = {"num_local_experts": 0, "num_experts_per_tok": 0} | granite.gguf_settings(header)
    layers = range(settings["num_hidden_layers"])
    settings |= {
        "layer_types": ["mamba" if f"blk.{n}.ssm_in.weight" in header.tensors else "attention" for n in layers],
        "shared_intermediate_size": shared_size or settings["intermediate_size"],
        "position_embedding_type": "rope" if header.get("rope.scaling.finetuned", True) else "nope",
        "mamba_n_heads": 1,  # The config checks this even if no layer uses it.
    }
    if is_hybrid:
        mamba = mamba2.gguf_settings(header, settings["rms_norm_eps"])
        settings |= {
            "mamba_n_heads": mamba.heads,
            "mamba_d_head": mamba.head_dim,
            "mamba_expand": mamba.heads * mamba.head_dim // mamba.hidden,
            "mamba_n_groups": mamba.groups,
            "mamba_d_state": mamba.state_dim,
            "mamba_d_conv": mamba.convolution_width,
            "mamba_conv_bias": mamba.convolution_biased,
            "mamba_proj_bias": mamba.biased,
        }
    suffix = "_shexp" if sparse else ""
    names = {
        "shared_mlp.input_linear": f"ffn_gate_up{suffix}",
        "shared_mlp.output_linear": f"ffn_down{suffix}",
        **granite.GGUF_NAMES,
        **mamba2.gguf_names("mamba"),
    }
    return Translation("granitemoehybrid", settings, names, paired_rows(settings), values=mamba2.gguf_values)
