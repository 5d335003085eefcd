"""Ollama has a converter of its own. This puts what it writes into llama.cpp's terms, and leaves other files alone."""

import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lookup.models.gguf.header import GgufTensor

# Ollama keeps the vision and audio towers, their projectors and the MTP head in the model's own file.
_NOT_TEXT = re.compile(r"(v|a|mm|mtp|resampler)\.|(?!blk\.).*(vision|visual|audio|projector)")
# Its name for a setting or a tensor, and llama.cpp's.
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "ssm_dt": "ssm_dt.bias",
}
_TENSORS_BY_ARCHITECTURE = {
    "gpt-oss": {"ffn_norm.weight": "post_attention_norm.weight"},
    "lfm2": {"output_norm.weight": "token_embd_norm.weight"},
}
_PRE_TOKENIZERS = {"lfm2": "lfm2", "mistral3": "tekken"}  # where Ollama names none
_IN_BLOCK = re.compile(r"(blk\.\d+\.)?(.*)", re.DOTALL)
_SCALED_GEMMA3_LAYERS = (34, 48, 62)  # all but the 270M and 1B models


def standard_metadata(stored: Mapping[str, Any], tensors: Mapping[str, "GgufTensor"]) -> dict[str, Any]:
    metadata = dict(stored)
    if metadata.get("general.architecture") == "gptoss":
        metadata = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in metadata.items()}
        metadata["general.architecture"] = "gpt-oss"
        metadata["tokenizer.ggml.pre"] = "gpt-4o"
        metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
        if down := tensors.get("blk.0.ffn_down_exps.weight"):
            metadata["gpt-oss.feed_forward_length"] = down.shape[-1]
    architecture = str(metadata.get("general.architecture"))
    for theirs, usual in _KEYS.items():
        if f"{architecture}.{theirs}" in metadata:
            metadata.setdefault(f"{architecture}.{usual}", metadata[f"{architecture}.{theirs}"])
    if architecture in _PRE_TOKENIZERS and metadata.get("tokenizer.ggml.pre", "default") == "default":
        metadata["tokenizer.ggml.pre"] = _PRE_TOKENIZERS[architecture]
    if architecture == "gemma3":
        _complete_gemma3(metadata, tensors)
    if architecture == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama":
        metadata["tokenizer.ggml.model"] = "gemma4"
    if architecture == "lfm2" and "output_norm.weight" in tensors and (gate := tensors.get("blk.0.ffn_gate.weight")):
        metadata["lfm2.feed_forward_length"] = gate.shape[0]  # Ollama's is the size before LFM2 adjusts it.
    return metadata


def standard_tensors(architecture: str, tensors: Mapping[str, "GgufTensor"]) -> dict[str, "GgufTensor"]:
    """Only those of the text model."""
    spellings = _TENSORS | _TENSORS_BY_ARCHITECTURE.get(architecture, {})
    result = {}
    for name, tensor in tensors.items():
        if _NOT_TEXT.match(name):
            continue
        usual = _IN_BLOCK.sub(lambda found: (found[1] or "") + spellings.get(found[2], found[2]), name, count=1)
        if usual in tensors:
            result[name] = tensor
        else:
            result[usual] = dataclasses.replace(tensor, name=usual)
    return result


def _complete_gemma3(metadata: dict[str, Any], tensors: Mapping[str, "GgufTensor"]) -> None:
    """Ollama leaves out the settings that it has built in, and lists an image's token that has no embedding."""
    metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    metadata.setdefault("gemma3.rope.freq_base", 1e6)
    if metadata.get("gemma3.block_count") in _SCALED_GEMMA3_LAYERS:
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)
    if embedding := tensors.get("token_embd.weight"):
        for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
            values = metadata.get(key)
            if isinstance(values, list) and len(values) == embedding.shape[0] + 1:
                metadata[key] = values[:-1]
