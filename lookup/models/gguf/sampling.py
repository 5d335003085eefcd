"""A GGUF file's general.sampling keys, as the generation config that llama-server would make of them."""

from collections.abc import Mapping
from typing import Any

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_PENALTY_WINDOW = 64
_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty", "penalty_last_n": "repeat_last_n"}
# A key that is off at its neutral value, and the keys that mean nothing while it is.
_SWITCHES = {
    "repetition_penalty": (1, ["repeat_last_n"]),
    "xtc_probability": (0, ["xtc_threshold"]),
    "mirostat": (0, ["mirostat_tau", "mirostat_eta"]),
}
# The samplers that are on without a key of their own, in llama.cpp's usual order: the setting of each, and its "off".
_SAMPLERS = {
    "penalties": ("repetition_penalty", 1.0),
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
    "temperature": ("temperature", 1.0),
}
_ALIASES = {"temp": "temperature", "nucleus": "top_p"}


def sampling_config(stated: Mapping[str, Any]) -> dict[str, Any]:
    """What the engine doesn't implement is passed on under llama-server's name for it, for the engine to refuse."""
    config: dict[str, Any] = dict(_DEFAULTS)
    for key, value in stated.items():
        config[_RENAMED.get(key, key)] = round(value, 6) if isinstance(value, float) else value
    config["temperature"] = max(config["temperature"], 0.0)  # Below zero is greedy too.
    if sequence := config.pop("sequence", None):
        config |= _settings_for_sequence(sequence)
    for switch, (neutral, dependents) in _SWITCHES.items():
        if config.get(switch, neutral) == neutral:
            for key in (switch, *dependents):
                config.pop(key, None)
    if "repetition_penalty" in config:
        config.setdefault("repeat_last_n", _PENALTY_WINDOW)
    return config


def _settings_for_sequence(sequence: str) -> dict[str, Any]:
    """A sampler that the sequence leaves out is off. Another order than the usual one is passed on."""
    names = [name.strip().lower().replace("-", "_") for name in sequence.split(";")]
    names = [_ALIASES.get(name, name) for name in names if name]
    settings: dict[str, Any] = {key: off for name, (key, off) in _SAMPLERS.items() if name not in names}
    if [name for name in names if name in _SAMPLERS] != [name for name in _SAMPLERS if name in names]:
        settings["samplers"] = names
    return settings
