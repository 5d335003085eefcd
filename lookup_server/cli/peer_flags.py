"""Rewrites a command line for vLLM or llama-server as one of ours. docs/moving.md has the mapping."""

import json
import logging
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from lookup import LoadError

logger = logging.getLogger(__name__)

RENAMED = {
    **dict.fromkeys(("-m", "-hf", "-hfr", "--hf-repo"), "--model"),
    **dict.fromkeys(("-c", "--ctx-size"), "--max-model-len"),
    **dict.fromkeys(("-np", "--parallel"), "--max-num-seqs"),
    **dict.fromkeys(("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"), "--kv-cache-dtype"),
    **dict.fromkeys(("--no-enable-prefix-caching", "--no-cache-prompt"), "--no-prefix-cache"),
    "-t": "--threads",
    "-a": "--alias",
    "-q": "--quantization",
    "--temp": "--temperature",
    "--repeat-penalty": "--repetition-penalty",
    "--chat-template-file": "--chat-template",
    "--chat-template-kwargs": "--default-chat-template-kwargs",
    "--uvicorn-log-level": "--log-level",
}
_TYPES = {"half": "float16", "f16": "float16", "bf16": "bfloat16", "float": "float32", "f32": "float32"}
_DETECTED = "awq|awq_marlin|gptq|gptq_marlin|compressed-tensors|fp8|gguf|modelopt|modelopt_fp4|mxfp4"
_ONE_GPU = "One model runs on one GPU. Serve quantized weights that fit, or one server for each GPU behind a router."
_NO_LORA = "Merge the adapter into the weights, and serve those."
_NO_DRAFT_MODEL = "Speculation is on, and needs neither a draft model nor settings. Leave the flag out."
_TEXT_ONLY = "Only text is served. Leave the flag out."


@dataclass(frozen=True)
class Needless:
    """A flag that asks for what is done anyway, as long as its value matches."""

    values: str | None = None  # a pattern. None: it takes no value. If it matches "", the value is optional.
    otherwise: str = ""  # the remedy


def _all(flags: str, what: Needless | str) -> dict[str, Needless | str]:
    return dict.fromkeys(flags.split(), what)


# A string is the remedy for a flag that is refused.
FOREIGN: dict[str, Needless | str] = {
    **_all("--enable-prefix-caching --enable-auto-tool-choice --enable-chunked-prefill --enable-reasoning", Needless()),
    **_all("--enable-prompt-tokens-details --async-scheduling", Needless()),
    **_all("--jinja --metrics --cache-prompt -cb --cont-batching --spec-default", Needless()),
    **_all("--tool-call-parser --reasoning-parser --guided-decoding-backend --tokenizer-mode", Needless(".+")),
    **_all("--max-num-batched-tokens --block-size --swap-space -b --batch-size -ub --ubatch-size", Needless(".+")),
    **_all("-fa --flash-attn", Needless("|on|auto", "Attention is always fused. Leave the flag out.")),
    **_all("--reasoning-format", Needless("auto|deepseek", "Reasoning is always returned in its own field.")),
    **_all("--spec-type", Needless("ngram.*", _NO_DRAFT_MODEL)),
    **_all("-tp --tensor-parallel-size -pp --pipeline-parallel-size -dp --data-parallel-size", Needless("1", _ONE_GPU)),
    **_all(
        "-ngl --gpu-layers --n-gpu-layers",
        Needless(
            r"all|auto|-1|9\d|\d{3,}", "A model runs on one device, whole. Leave the flag out, or pass --device cpu."
        ),
    ),
    **_all(
        "--load-format", Needless("auto|safetensors|gguf", "The format is read from the files. Leave the flag out.")
    ),
    **_all("--task", Needless("auto|generate", _TEXT_ONLY)),
    **_all("-ts --tensor-split -sm --split-mode --enable-expert-parallel", _ONE_GPU),
    **_all("--enable-lora --lora-modules --lora --lora-scaled --max-loras --max-lora-rank", _NO_LORA),
    **_all("--speculative-config -md --model-draft -hfd --draft-max --draft-min", _NO_DRAFT_MODEL),
    **_all("--mmproj --limit-mm-per-prompt --embedding --embeddings --reranking --pooling", _TEXT_ONLY),
    **_all("--cpu-offload-gb -ot --override-tensor --cpu-moe --n-cpu-moe", "Try smaller weights, or --device cpu."),
    **_all("--rope-scaling --rope-scale --hf-overrides", "Set it in the config.json of a local copy of the model."),
    **_all("--ssl-keyfile --ssl-certfile --ssl-key-file --ssl-cert-file", "Put a proxy that ends TLS in front."),
    **_all("--disable-log-stats --disable-log-requests --no-enable-log-requests", Needless()),  # No prompt is logged.
    "--trust-remote-code": "Code that ships with a model is never run, and most models need none. Leave the flag out.",
    "--enforce-eager": "Leave the flag out, or pass --runner transformers, which uses no CUDA graphs.",
    "--tokenizer": "The tokenizer is the model's own. Put another beside the weights, in a local folder.",
    "--download-dir": "Set HF_HUB_CACHE.",
    "--seed": "Send `seed` with each request.",
    "--allowed-origins": "Pass --cors-origin for each.",
    "--config": "Pass the settings as flags, or as LOOKUP_ variables.",
    **_all("-hff --hf-file", "Write OWNER/REPO:FILE as the model."),
    **_all("-n --n-predict", """Pass --override-generation-config '{"max_new_tokens": N}'."""),
}


def translate(arguments: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """`takes_value` has our own flags. Anything unknown is left for the parser to refuse."""
    rest, ours, needless = deque(arguments), list[str](), list[str]()
    named = any(RENAMED.get(flag := word.partition("=")[0], flag) == "--model" for word in arguments)

    def words() -> list[str]:
        found = []
        while rest and not rest[0].startswith("-"):
            found.append(rest.popleft())
        return found

    while rest and rest[0] != "--":
        word = rest.popleft()
        given, equals, value = word.partition("=")
        flag = RENAMED.get(given.replace("_", "-"), given.replace("_", "-"))
        if not word.startswith("-") or (flag not in takes_value and flag not in FOREIGN):
            named |= not word.startswith("-")
            ours.append(word)
        elif isinstance(foreign := FOREIGN.get(flag), str):
            raise LoadError(f"{given} is not supported. {foreign}")
        elif foreign:
            optional = foreign.values is None or re.fullmatch(foreign.values, "")
            if not equals and rest and (not optional or (foreign.values and rest[0] in ("on", "off", "auto"))):
                value = rest.popleft()
            if not re.fullmatch(foreign.values or "", value, re.IGNORECASE):
                raise LoadError(f"{given} {value} is not supported. {foreign.otherwise}".replace("  ", " ").strip())
            needless.append(f"{given} {value}".strip())
        elif not takes_value[flag] or not (equals or rest):
            ours.append(flag + equals + value)
        else:
            values = [value if equals else rest.popleft()]
            values += words() if named and flag in ("--served-model-name", "--api-key") else []
            for each in values:
                ours += _setting(flag, each, ours, needless)
    if needless:
        logger.info("These flags are not needed here: %s.", ", ".join(needless))
    return ours + list(rest)


def _setting(flag: str, value: str, earlier: list[str], needless: list[str]) -> list[str]:
    if flag == "--served-model-name" and flag in earlier:
        return ["--alias", value]
    if flag == "--quantization" and re.fullmatch(_DETECTED, value, re.IGNORECASE):
        needless.append(f"{flag} {value} (a checkpoint's own format is detected; 16-bit weights stay as they are)")
        return []
    if flag == "--kv-cache-dtype" and re.match("fp8|i?q[458]", value, re.IGNORECASE):
        raise LoadError(f"A KV cache in {value} is not supported. The narrowest is --kv-cache-dtype float16.")
    return [flag, _TYPES.get(value.lower(), value) if flag in ("--dtype", "--kv-cache-dtype") else value]


def token_count(text: str | None) -> int | None:
    """As vLLM reads it: 32k is 32,000 and 32K is 32,768. 0, -1 and auto leave it to the model."""
    if text is None or text.strip().lower() in ("0", "-1", "auto"):
        return None
    if not (found := re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)([kKmM])", text.strip().replace("_", ""), re.ASCII)):
        raise LoadError(f"--max-model-len must be a number of tokens, such as 32768 or 32K, not {text!r}.")
    return int(found[1] or round(float(found[2]) * {"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20}[found[3]]))


def json_object(flag: str, text: str | None) -> dict[str, object]:
    try:
        value = json.loads(text or "{}")
    except ValueError as error:
        raise LoadError(f"{flag} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise LoadError(f"{flag} must be a JSON object.")
    return value
