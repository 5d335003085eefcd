"""An adapter as PEFT saves it: adapter_config.json beside its weights."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from lookup.errors import first_line
from lookup.models.adapters.spec import AdapterError, Base, Factors, check_fit, for_another_base, not_applied, pair_up
from lookup.models.json_files import read_object
from lookup.models.safetensor_files import list_tensors, read_together

CONFIG = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # the preferred one first

_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])(?:\.default)?\.weight")
# The text model's prefix in a causal model, in one without a head, and inside image-text models.
_TEXT_MODULE = re.compile(
    r"(?:(?:model\.)?(?:language_model|text_model)\.)?(?:model\.|backbone\.)?"
    r"(?P<rest>(?:layers|embed_tokens|embeddings|per_layer_).*)"
)
_ATTENTION_GATE = re.compile(
    r"(?<=\.self_attn\.)(?:g|gate)_proj$"
)  # LFM3's is published as one, and renamed on loading.
# Settings that change what an adapter computes, unless they are empty or false.
_FEATURES = {
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "lora_bias": "biases",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "weights for experts or other parameters",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "invocation_string": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# These subtract the adapter's first value from the base, so the adapter is wrong on the published weights.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def read_peft(folder: Path, base: Base) -> dict[str, Factors]:
    if not (folder / CONFIG).is_file():
        raise AdapterError(f"has no {CONFIG}. Name a folder that PEFT saved, or an adapter's GGUF file.")
    config = read_object(str(folder), folder / CONFIG)
    _refuse_features(config)
    halves = []
    for name, tensor in _read_weights(folder).items():
        if not (found := _FACTOR.fullmatch(name)):
            raise not_applied(f"{'weights for the embeddings, in' if 'embed' in name else 'the tensor'} {name:.160}")
        halves.append((found["module"], found["half"] == "B", tensor))

    modules: dict[str, Factors] = {}
    for stored, (down, up) in pair_up(halves).items():
        in_text = _TEXT_MODULE.fullmatch(stored)
        is_head = stored.endswith("lm_head")
        if not in_text and not is_head:
            if up.any():  # Training on text alone leaves a vision tower's at zero, where it changes nothing.
                raise not_applied(f"a module outside the text model of {base.name}, {stored:.160}")
            continue
        module = _name_in(base, f"model.{in_text['rest']}") if in_text else "lm_head"
        if module in modules:
            raise AdapterError(f"has weights for {module:.120} under two names. Save it again.")
        modules[module] = Factors(down, up, _scale(config, stored, rank=len(down)))
        check_fit(base, module, modules[module])
    if missing := _targets(config, base) - modules.keys():
        raise for_another_base(base, f"it has no weights for {min(missing)}, which its target_modules include")
    return modules


def _name_in(base: Base, module: str) -> str:
    spellings = (_ATTENTION_GATE.sub(name, module) for name in ("g_proj", "gate_proj"))
    return next((each for each in spellings if each in base.shapes), module)


def _refuse_features(config: dict[str, Any]) -> None:
    if str(kind := config.get("peft_type", "LORA")).upper() != "LORA":
        raise not_applied(f"the type {kind!s:.40} in place of LoRA")
    for key, feature in _FEATURES.items():
        if config.get(key):
            raise not_applied(f"{feature} ({key})")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise not_applied(f"an initialization that changes the base's weights (init_lora_weights is {start:.40})")


def _read_weights(folder: Path) -> dict[str, torch.Tensor]:
    file = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if file is None:
        raise AdapterError(f"has no {WEIGHT_FILES[0]}. If a download stopped early, run it again.")
    if file.suffix == ".safetensors":
        return read_together(list_tensors(str(folder), [file]))
    try:
        return {str(name): each.detach() for name, each in torch.load(file, "cpu", weights_only=True).items()}
    except Exception as error:  # Unpickling can raise anything.
        raise AdapterError(f"has a damaged {file.name}: {first_line(error)} Download it again.") from error


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    stated_rank = _setting(config, "r", "rank_pattern", module)
    if stated_rank != rank:
        raise AdapterError(
            f"has the rank {rank} for {module:.120}, where its {CONFIG} says {stated_rank:g}. "
            "Take both files from the same checkpoint."
        )
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _setting(config: dict[str, Any], key: str, patterns: str, module: str) -> float:
    """The value of the first pattern that matches the end of the module's name, or else the general one."""
    try:
        by_pattern = (config.get(patterns) or {}).items()
        matching = (value for pattern, value in by_pattern if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module))
        value = float(next(matching, config.get(key, 8)))  # PEFT's default for both
    except (AttributeError, TypeError, ValueError, OverflowError, re.error):
        value = math.nan
    if not math.isfinite(value):
        raise AdapterError(f"has an invalid {key} or {patterns} in its {CONFIG}. Correct the file.")
    return value


def _targets(config: dict[str, Any], base: Base) -> set[str]:
    """The base's modules that the config plainly names. An adapter for a model with fewer layers lacks some."""
    names = config.get("target_modules")
    if not isinstance(names, list) or config.get("exclude_modules") or config.get("layers_to_transform") is not None:
        return set()
    endings = tuple(f".{name}" for name in names)
    return {module for module in base.shapes if module.endswith(endings)}
