"""Rewrites a command line for vLLM or llama-server as one of ours. docs/moving.md has the mapping."""

import difflib
import json
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from lookup_server.cli.peer_drafter import DRAFTER_FLAGS, PeerDrafter
from lookup_server.cli.peer_table import FOREIGN, NEEDLESS_PREFIXES, RENAMED, Hardware, Needless
from lookup_server.cli.values import parse_count

_TYPES = {"half": "float16", "f16": "float16", "bf16": "bfloat16", "float": "float32", "f32": "float32"}
_DETECTED = "(awq|gptq)(_marlin)?|moe_wna16|auto-round|compressed-tensors|fp8|gguf|modelopt(_fp4)?|mxfp4"
_ON_OR_OFF = {
    **dict.fromkeys(("on", "true", "enabled", "1"), True),
    **dict.fromkeys(("off", "false", "disabled", "0"), False),
    "auto": None,
}
_THEIR_DEFAULTS = {("--runner", "generate"), ("--reasoning", "auto"), ("--reasoning-effort", "default")}
_TASK_SWITCHES = {"--embedding": "embed", "--embeddings": "embed", "--rerank": "rerank", "--reranking": "rerank"}
_TASKS = {"embedding": "embed", "score": "rerank", "classify": "rerank", "none": "auto"}
_JSON_FLAGS = ("--limit-mm-per-prompt", "--mm-processor-kwargs")
_LIST_FLAGS = ("--served-model-name", "--api-key", "--allowed-media-domains")  # Several values may follow each.
_HUB_VARIABLES = {"--hf-token": "HF_TOKEN", "--download-dir": "HF_HUB_CACHE"}
# Their flags that take a value, and are honoured though none of ours has the same form.
_CONVERTED = (
    *_HUB_VARIABLES,
    "--hf-file",
    "--allowed-origins",
    "--cors-origins",
    "--kv-cache-memory-bytes",
    "--reasoning",
    "--reasoning-effort",
)


@dataclass(frozen=True)
class Conditional:
    """A flag that is needless on some hardware, and on any other is refused or divides the model."""

    hardware: Hardware
    written: str
    refusal: str
    ranks: int | Literal["all"] | None = None  # the GPUs that it divides the model among


@dataclass
class Translation:
    settings: list[tuple[str, str | None]] = field(default_factory=list)  # our flags. A switch has no value.
    positional: list[str] = field(default_factory=list)
    needless: list[str] = field(default_factory=list)
    conditional: list[Conditional] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    hub_variables: dict[str, str] = field(default_factory=dict)  # for the environment
    hub_file: str | None = None
    drafter: PeerDrafter = field(default_factory=PeerDrafter)
    template_variables: dict[str, object] = field(default_factory=dict)


def translate(arguments: list[str], takes_value: Mapping[str, bool], into: Translation | None = None) -> Translation:
    """`takes_value` has our own flags. It reads to the end, whatever is refused on the way."""
    return _Translator(arguments, takes_value, into or Translation()).run()


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not re.fullmatch(r"-[\d.]*", word)


def _canonical_flag(word: str) -> str:
    """vLLM can set one key of a JSON flag, as in --compilation-config.mode."""
    flag = word.partition("=")[0].replace("_", "-")
    base = flag.partition(".")[0]
    return base if base in FOREIGN or base in _JSON_FLAGS else RENAMED.get(flag, flag)


def _ranks(flag: str, value: str) -> int | Literal["all"] | None:
    if flag in ("-sm", "--split-mode") and value.lower() in ("layer", "row", "tensor"):
        return "all"
    if flag in ("-ts", "--tensor-split") and re.fullmatch(r"(?=[0.]*[1-9])([\d.]+)([,/]\1)+", value):
        return len(re.split("[,/]", value))  # equal parts
    return None


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


class _Translator:
    def __init__(self, arguments: list[str], takes_value: Mapping[str, bool], result: Translation) -> None:
        self._rest = deque(arguments)
        self._takes_value = takes_value
        self._has_model_flag = any(_canonical_flag(word) == "--model" for word in arguments)
        self._result = result

    def run(self) -> Translation:
        result = self._result
        last_flag = ""
        followed: list[str] = []  # the flag before each run of arguments
        while self._rest:
            word = self._rest.popleft()
            if word == "--":
                result.positional += self._rest
                followed += [word] if self._rest else []
                break
            if _is_flag(word):
                last_flag = _canonical_flag(word)
                self._read_flag(word)
            else:
                result.positional += [word, *self._take_values()]
                followed.append(last_flag)
        # A stray one may be a key, so it is neither quoted nor looked up on the hub.
        if len(result.positional) > 1 and (len(followed) > 1 or followed[0] in _LIST_FLAGS):
            result.refusals.append(
                f"{len(result.positional)} arguments follow no flag. Only the models may: put them first."
            )
            result.positional.clear()
        return result

    def _read_flag(self, word: str) -> None:
        result = self._result
        given, equals, attached = word.partition("=")
        flag = _canonical_flag(word)
        foreign = FOREIGN.get(flag, Needless() if flag.startswith(NEEDLESS_PREFIXES) else None)
        values = [attached] if equals else []
        if isinstance(foreign, Needless):
            self._read_needless(given, flag, foreign, values)
        elif self._takes_value.get(flag) or flag in _CONVERTED:
            self._read_setting(given, flag, values)
        elif flag in self._takes_value and not equals:
            result.settings.append((flag, None))
        elif flag in _TASK_SWITCHES and not equals:
            if ("--task", "rerank") not in result.settings:
                result.settings.append(("--task", _TASK_SWITCHES[flag]))
        elif flag == "--offline" and not equals:
            result.hub_variables["HF_HUB_OFFLINE"] = "1"
        elif flag in self._takes_value or flag in _TASK_SWITCHES or flag == "--offline":
            result.refusals.append(f"{given} takes no value.")
        else:
            self._take_values()
            result.refusals.append(f"{given} is not supported. {foreign}" if foreign else self._unknown(given))

    def _take_values(self, most: int | None = None) -> list[str]:
        values: list[str] = []
        while self._rest and len(values) != most and not _is_flag(self._rest[0]):
            values.append(self._rest.popleft())
        return values

    def _is_known(self, word: str) -> bool:
        flag = _canonical_flag(word)
        return flag in self._takes_value or flag in FOREIGN or flag in _CONVERTED or flag in _TASK_SWITCHES

    def _unknown(self, given: str) -> str:
        close = difflib.get_close_matches(given, [*self._takes_value, *RENAMED, *FOREIGN], n=1, cutoff=0.85)
        return f"{given} is not a known flag. " + (f"Did you mean {close[0]}?" if close else "See lookup serve --help.")

    @property
    def _model_is_named(self) -> bool:
        """Until it is, the second word after a flag may be the model."""
        return self._has_model_flag or bool(self._result.positional)

    def _read_needless(self, given: str, flag: str, rule: Needless, values: list[str]) -> None:
        result = self._result
        if not values and rule.takes == "on or off":
            values = self._take_values(1) if self._rest and self._rest[0].lower() in _ON_OR_OFF else []
        elif not values and rule.takes != "nothing":
            values = self._take_values(None if rule.takes == "values" and self._model_is_named else 1)
            if not values:
                result.refusals.append(f"{given} needs a value.")
                return
        value = " ".join(values)
        written = " ".join([given, *value.split()])
        refusal = f"{written} is not supported. {rule.otherwise}"
        if (flag, value) == ("-ngl", "0"):
            result.settings.append(("--device", "cpu"))
        elif flag in DRAFTER_FLAGS:
            result.drafter.read(given, flag, value)
            if (flag, value) == ("--spec-type", "none"):
                result.settings.append(("--speculation", "off"))
        elif (flag, value) == ("--reasoning-budget", "0"):
            result.template_variables["enable_thinking"] = False
        elif re.fullmatch(rule.values, value, re.IGNORECASE | re.DOTALL):
            result.needless.append(written)
        elif rule.any_value_on:
            result.conditional.append(Conditional(rule.any_value_on, written, refusal, _ranks(flag, value)))
        else:
            result.refusals.append(refusal)

    def _read_setting(self, given: str, flag: str, values: list[str]) -> None:
        # A key may begin with a dash. But in `--api-key $UNSET --port 80`, the key is not "--port".
        if not values and self._rest and not self._is_known(self._rest[0]):
            values = [self._rest.popleft()]
        if not values:
            self._result.refusals.append(f"{given} needs a value.")
        elif self._model_is_named and flag in _LIST_FLAGS:
            values += self._take_values()
        elif flag == "--lora-modules":
            while self._rest and re.match(r"\s*\{|[^-].*=", self._rest[0]):
                values.append(self._rest.popleft())
        for value in values:
            self._convert(given, flag, value)

    def _convert(self, given: str, flag: str, value: str) -> None:
        result = self._result
        settings = result.settings
        lowered = value.lower()
        match flag:
            case "--served-model-name" if flag in dict(settings):
                settings.append(("--alias", value))
            case "--quantization" if re.fullmatch(_DETECTED, lowered):
                note = "a checkpoint's own format is detected; 16-bit weights stay as they are"
                result.needless.append(f"{given} {value} ({note})")
            case "--kv-cache-dtype" if re.fullmatch(r"fp8\w*|q8_0", lowered):
                settings.append((flag, "int8"))
            case "--kv-cache-dtype" if re.match("i?q[4-6]", lowered):
                remedy = "The narrowest is --kv-cache-dtype int8."
                result.refusals.append(f"A KV cache in {value} is not supported. {remedy}")
            case "--dtype" | "--kv-cache-dtype":
                settings.append((flag, _TYPES.get(lowered, value)))
            case "--threads" | "--max-num-seqs" | "--max-new-tokens" if value in ("-1", "-2"):
                result.needless.append(f"{given} {value}")
            case "--runner" | "--reasoning" | "--reasoning-effort" if (flag, lowered) in _THEIR_DEFAULTS:
                result.needless.append(f"{given} {value}")
            case "--runner" if lowered == "pooling":
                if "--task" not in dict(settings):
                    settings.append(("--task", "embed"))
            case "--task":
                settings.append((flag, _TASKS.get(lowered, lowered)))
            case _ if flag in _JSON_FLAGS and "." in given:
                nested = _json_or_text(value)
                for key in reversed(given.split(".")[1:]):
                    nested = {key.replace("-", "_"): nested}
                settings.append((flag, json.dumps(nested)))
            case "--device":
                settings.append((flag, "cpu" if lowered == "none" else re.sub(r"^cuda(?=\d+$)", "cuda:", lowered)))
            case "--allowed-origins" | "--cors-origins":  # a JSON list, or a list with commas
                origins = re.findall(r"""[^\s,"']+""", value.strip().removeprefix("[").removesuffix("]"))
                settings += [("--cors-origin", origin) for origin in origins]
            case "--kv-cache-memory-bytes" if (size := parse_count(value)) is not None:
                settings.append(("--kv-cache-gib", str(size / 2**30)))
            case "--reasoning" if _ON_OR_OFF.get(lowered) is not None:
                result.template_variables["enable_thinking"] = _ON_OR_OFF[lowered]
            case "--kv-cache-memory-bytes" | "--reasoning":
                result.refusals.append(f"{given} can't be {value!r}.")
            case "--reasoning-effort":
                result.template_variables["reasoning_effort"] = lowered
            case "--hf-file":
                result.hub_file = value
            case "--hf-token" | "--download-dir":
                result.hub_variables[_HUB_VARIABLES[flag]] = value
            case _:
                settings.append((flag, value))
