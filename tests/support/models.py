"""Tiny models with random weights, saved as real checkpoints."""

import copy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 259  # three control tokens and the bytes; no multiple of any tile
EOS = 2
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

DENSE = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
}
WINDOW = 9
ONE_SLIDING_LAYER = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


# The families of the native runners, with each feature that they implement.
NATIVE = {
    "llama": ("llama", DENSE),
    "llama2": ("llama", {**DENSE, "num_key_value_heads": 6, **_rope("linear", factor=2.0)}),
    "llama3": (
        "llama",
        {
            **DENSE,
            "head_dim": 64,
            "tie_word_embeddings": True,
            **_rope(
                "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
            ),
        },
    ),
    "llama-biased": ("llama", {**DENSE, "attention_bias": True, "mlp_bias": True, **_rope("dynamic", factor=2.0)}),
    "mistral": ("mistral", {**DENSE, "num_key_value_heads": 1, "sliding_window": WINDOW}),
    "qwen2": ("qwen2", {**DENSE, **ONE_SLIDING_LAYER}),
    "qwen2.5": ("qwen2", {**DENSE, **_rope("yarn", factor=4.0, original_max_position_embeddings=128)}),
    "qwen3": ("qwen3", {**DENSE, "head_dim": 20, **ONE_SLIDING_LAYER}),
    "smollm3": (
        "smollm3",
        {**DENSE, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "phi3": ("phi3", {**DENSE, "sliding_window": WINDOW, **_rope("default", partial_rotary_factor=0.5)}),
    "phi3-longrope": ("phi3", {**DENSE, "original_max_position_embeddings": 128, "rope_parameters": LONGROPE}),
}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 2.0}
_GEMMA3 = {
    **DENSE,
    "head_dim": 16,
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 20,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    },
}
_GEMMA4 = {
    **DENSE,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_SMALL = {
    **_GEMMA4,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
_YARN = {"factor": 32.0, "original_max_position_embeddings": 16}
_QWEN3_VL = {**DENSE, "head_dim": 16, **_rope("default", mrope_section=[4, 2, 2], mrope_interleaved=True)}
_QWEN3_5 = {
    **DENSE,
    "num_hidden_layers": 3,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    **_rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True),
}
_GRANITE4 = {
    **DENSE,
    **_GRANITE,
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 56,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "tie_word_embeddings": True,
}
_NEMOTRON_H = {
    **{key: value for key, value in DENSE.items() if key != "num_hidden_layers"},
    "hybrid_override_pattern": "M*-M",
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 24,
    "chunk_size": 16,
    "rescale_prenorm_residual": False,
}
_SIGMOID_EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_SIGMOID_EXPERTS |= {"routed_scaling_factor": 1.5}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}

# Experts, and attention beyond Llama's.
MODERN = {
    "mixtral": ("mixtral", {**DENSE, **_EXPERTS, "sliding_window": WINDOW}),
    "qwen3-moe": ("qwen3_moe", {**DENSE, **_QWEN_EXPERTS, "mlp_only_layers": [0], "norm_topk_prob": False}),
    "granite": ("granite", {**DENSE, **_GRANITE}),
    "granite-moe": ("granitemoe", {**DENSE, **_GRANITE, **_EXPERTS, "tie_word_embeddings": True}),
    "gpt-oss": (
        "gpt_oss",
        {**DENSE, **_EXPERTS, "head_dim": 16, "sliding_window": WINDOW, "swiglu_limit": 1.5}
        | _rope("yarn", **_YARN, truncate=False),
    ),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-text": ("gemma3_text", {**_GEMMA3, "final_logit_softcapping": 3.0}),
    "gemma4": ("gemma4_text", _GEMMA4_SMALL),
    "gemma4-moe": ("gemma4_text", {**_GEMMA4, **_KEYS_AS_VALUES, **_GEMMA4_EXPERTS}),
    "gemma4-unified": ("gemma4_unified_text", {**_GEMMA4, **_KEYS_AS_VALUES}),
    "ministral3": ("ministral3", {**DENSE, "head_dim": 16, **_rope("yarn", **_YARN, llama_4_scaling_beta=0.5)}),
    "qwen3-vl": ("qwen3_vl_text", _QWEN3_VL),
    "qwen3-vl-moe": ("qwen3_vl_moe_text", {**_QWEN3_VL, **_QWEN_EXPERTS}),
}
HYBRID = {
    "qwen3.5": ("qwen3_5_text", _QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", {**_QWEN3_5, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 56}),
    "lfm2": (
        "lfm2",
        {**DENSE, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
        | {"block_multiple_of": 32},
    ),
}
FAMILY_MODELS = NATIVE | MODERN | HYBRID
# Mamba-2, the sigmoid router and more. Suites that are slow for each model pick from these by name.
RECENT = {
    "granite4": ("granitemoehybrid", _GRANITE4),
    "granite4-moe": (
        "granitemoehybrid",
        {**_GRANITE4, **_EXPERTS, "position_embedding_type": "rope", "mamba_proj_bias": True, "mamba_conv_bias": False}
        | {"time_step_limit": (0.5, 2.0)},
    ),
    "nemotron-h": ("nemotron_h", {**_NEMOTRON_H, "mlp_bias": True}),
    "nemotron-h-moe": (
        "nemotron_h",
        {**_NEMOTRON_H, **_SIGMOID_EXPERTS, "hybrid_override_pattern": "ME*E", "moe_latent_size": 48}
        | {"moe_shared_expert_intermediate_size": 56},
    ),
    "muse-glimmer": (
        "muse_glimmer_text",
        {**DENSE, "head_dim": 16, "sliding_window": WINDOW, "final_logit_softcapping": 3.0, "output_multiplier": 0.8}
        | {"qk_scale_factor": 1.5},
    ),
    "lfm3": (
        "lfm3",
        {**DENSE, "num_hidden_layers": 3, "head_dim": 16, "sliding_window": WINDOW}
        | {"layer_types": ["conv", "full_attention", "sliding_attention"]},
    ),
    "glm4-moe": (
        "glm4_moe",
        {**DENSE, **_SIGMOID_EXPERTS, "head_dim": 16, "attention_bias": True, "use_qk_norm": True}
        | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2},
    ),
}
# Those that are published inside a multimodal model: its type, its vision tower, and its own settings.
WRAPPED = {
    "gemma3": ("gemma3", {**_TOWER, "image_size": 8, "patch_size": 4}, {"mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}, {}),
    "ministral3": ("mistral3", {**_TOWER, "model_type": "pixtral", "image_size": 32}, {"tie_word_embeddings": False}),
    "muse-glimmer": ("muse_glimmer", _TOWER, {"out_hidden_size": 64, "projector_hidden_size": 16}),
    "qwen3-vl": ("qwen3_vl", {**_QWEN_TOWER, "deepstack_visual_indexes": []}, {"tie_word_embeddings": True}),
    "qwen3-vl-moe": ("qwen3_vl_moe", {**_QWEN_TOWER, "deepstack_visual_indexes": []}, {}),
    "qwen3.5": ("qwen3_5", _QWEN_TOWER, {}),
}
OTHER = {
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "initializer_range": 0.15}),
    "gemma2": ("gemma2", {**DENSE, "head_dim": 16, "sliding_window": WINDOW}),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.15}),
    "llama-gelu": ("llama", {**DENSE, "hidden_act": "gelu"}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.5}),
}


def byte_tokenizer(template=TEMPLATE):
    control = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {piece: i for i, piece in enumerate(control + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(control)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=control[EOS], chat_template=template)


def tiny_config(name, settings=None, wrapped=True):
    kind, family = {**FAMILY_MODELS, **RECENT, **OTHER}[name]
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": EOS, "pad_token_id": 0}
    config = AutoConfig.for_model(kind, **copy.deepcopy({**ids, **family, **(settings or {})}))
    if name not in WRAPPED or not wrapped:
        return config
    wrapper, tower, own = WRAPPED[name]
    return AutoConfig.for_model(wrapper, text_config=config, vision_config=dict(tower), **own)


def _auto_class(config):
    return AutoModelForCausalLM if config.get_text_config() is config else AutoModelForImageTextToText


def save_tiny_model(folder, name, dtype=torch.bfloat16, template=TEMPLATE, settings=None, **save_options):
    config = tiny_config(name, settings)
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    with torch.no_grad():  # Biases start as zeros and norms as ones, which would hide one that is left out.
        for key, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if key.endswith("A_log"):  # Slow decays, so that a wrong old state still shows many tokens later.
                tensor.uniform_(-6, -3)
            elif key.endswith("mixer.dt_bias"):  # Nemotron-H starts with steps too small to fill a state.
                tensor.normal_()
            elif (tensor.ndim == 1 and tensor.requires_grad) or key.endswith(("proj_bias", "layer_scalar")):
                tensor += 0.2 * torch.randn_like(tensor)
            elif key.endswith("e_score_correction_bias"):
                tensor.normal_(std=0.2)
            elif name not in NATIVE and key.endswith(("router.weight", "gate.weight", "conv1d.weight")):
                tensor.normal_(std=0.3)
    model.to(dtype).save_pretrained(folder, **save_options)
    if name == "qwen3-vl-moe" and not save_options:  # Its experts are published the other way round.
        file = Path(folder) / "model.safetensors"
        tensors = {k: (v.mT if k.endswith("_proj") else v).contiguous().clone() for k, v in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
    byte_tokenizer(template).save_pretrained(folder)
    return folder


def reference_model(model):
    return _auto_class(AutoConfig.from_pretrained(model)).from_pretrained(model, dtype=torch.float32).eval()


@torch.inference_mode()
def reference_logits(reference, tokens):
    """[position, vocabulary], from one plain forward pass with no cache."""
    return reference(torch.tensor([list(tokens)], dtype=torch.long), use_cache=False).logits[0]
