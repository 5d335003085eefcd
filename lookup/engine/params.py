"""What a caller can ask of the engine. Each type checks itself when it is made."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

from lookup.errors import LoadError, RequestError
from lookup.limits import MAX_DRAFT_NODES, MAX_OUTLINE_LENGTH, MAX_TOP
from lookup.spec_decode.classic import Match

Mode = Literal["auto", "lookup", "drafter", "classic", "off"]
TREE_MODES = ("auto", "lookup", "drafter")  # The last two are `auto` without the trained drafter, and with only that.
RunnerName = Literal["auto", "cpu", "cuda", "transformers"]
DtypeName = Literal["auto", "bfloat16", "float16", "float32"]
KvCacheDtypeName = Literal["auto", "bfloat16", "float16", "float32", "int8"]
QuantizationName = Literal["q8_0", "q4_0"]
GenerationConfigName = Literal["auto", "vllm"]

CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPU_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

WHOLE_CONTEXT = -1  # as `repeat_last_n`
REPEAT_WINDOW = 64  # llama-server's default
RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp's seed is unsigned, so its clients send either

# The fields of SamplingParams that can have a default, and what they are without one.
NEUTRAL_SAMPLING: dict[str, float | None] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repeat_last_n": None,
    "seed": RANDOM_SEEDS[0],
}

MAX_CHOICES = 128
MAX_PREDICTION_LENGTH = 2**18
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = MAX_TOP


def _require(name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """None passes. So does a number in the range, which NaN and infinity never are."""
    if value is None:
        return
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high or value == math.inf:  # type: ignore[operator]
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} must be {'an integer' if whole else 'a number'} {bounds}, not {value!r:.40}.", name)


def _require_one_of(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise RequestError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r:.40}.", name)


def _check_adapters(modules: object) -> None:
    if not isinstance(modules, Mapping):
        raise LoadError(f"lora_modules must map each adapter's name to its path, not {modules!r:.40}.")
    for name, path in modules.items():
        if not isinstance(name, str) or not name.strip():
            raise LoadError(f"The adapter {path} needs a name: pass --lora-modules NAME=PATH.")
        if not isinstance(path, str | PathLike) or not str(path).strip():
            raise LoadError(f"The adapter {name} needs a path or a hub name, not {path!r:.40}.")


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """How a request is drafted. It changes the speed, never the answer. The last three fields tune `classic`."""

    mode: Mode | None = None  # None: the engine's setting
    max_ngram_size: int = 3
    num_pred_tokens: int = 10
    match: Match = "earliest"

    def __post_init__(self) -> None:
        _require_one_of("speculation.mode", "auto" if self.mode is None else self.mode, Mode)
        _require("speculation.max_ngram_size", self.max_ngram_size, 1, 64, whole=True)
        _require("speculation.num_pred_tokens", self.num_pred_tokens, 1, MAX_DRAFT_NODES, whole=True)
        _require_one_of("speculation.match", self.match, Match)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to answer one prompt. Sampling fields left at None come from the model's generation config."""

    max_tokens: int | None = None  # clamped to the room left in the context; 0 only computes the prompt
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 keep every token
    min_p: float | None = None
    repetition_penalty: float | None = None  # on tokens of the prompt and the answer
    frequency_penalty: float | None = None  # these two, on tokens of the answer
    presence_penalty: float | None = None
    # As in llama.cpp, all three penalties then look at so many last tokens, the prompt's included. -1 is all.
    repeat_last_n: int | None = None
    repeat_penalty: float | None = None  # `repetition_penalty` with a window, which is 64 unless one is set
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # -1 is random
    n: int = 1  # choices, which share the prompt's computation
    stop: str | Sequence[str] = ()
    # What opens and closes reasoning, in which `stop` does not apply. The first is empty if the prompt has opened it.
    reasoning_markers: tuple[str, str] | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_tokens: int = 0  # nothing but the length ends an answer sooner
    logprobs: int | None = None  # report each token's logprob, and this many likeliest tokens
    prompt_logprobs: bool = False  # the same for the prompt
    skip_special_tokens: bool = True
    grammar: str | None = None  # in llguidance's Lark syntax, which embeds a JSON schema as `%json {...}`
    prediction: str | None = None  # text that the answer is likely to repeat, for `auto` to draft from
    outline: str | None = None  # the same for fixed text around values, as in a tool call, with 0 in place of each
    speculation: Speculation = Speculation()
    adapter: str | None = None  # one of `EngineOptions.lora_modules`
    cache_salt: str = ""  # requests with different salts share nothing
    cache_prompt: bool = True  # if not, later requests can neither reuse nor draft from this one's text

    def __post_init__(self) -> None:
        _require("max_tokens", self.max_tokens, 0, whole=True)
        _require("temperature", self.temperature, 0, 2)
        _require("top_p", self.top_p, 0, 1)
        _require("top_k", self.top_k, -1, whole=True)
        _require("min_p", self.min_p, 0, 1)
        _require("repeat_penalty", self.repeat_penalty, 0.01, 100)
        _require("repetition_penalty", self.repetition_penalty, 0.01, 100)
        if self.repeat_penalty is not None and self.repetition_penalty not in (None, self.repeat_penalty):
            raise RequestError("repeat_penalty and repetition_penalty differ. Set only one.", "repeat_penalty")
        _require("frequency_penalty", self.frequency_penalty, -2, 2)
        _require("presence_penalty", self.presence_penalty, -2, 2)
        _require("repeat_last_n", self.repeat_last_n, WHOLE_CONTEXT, whole=True)
        _require("seed", self.seed, -(2**63), 2**64 - 1, whole=True)
        _require("n", self.n, 1, MAX_CHOICES, whole=True)
        _require("min_tokens", self.min_tokens, 0, math.inf if self.max_tokens is None else self.max_tokens, whole=True)
        _require("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS, whole=True)
        if not isinstance(self.adapter, str | None):
            raise RequestError(f"adapter must be an adapter's name, not {self.adapter!r:.40}.", "adapter")
        for bias in self.logit_bias.values():
            _require("logit_bias", bias, -100, 100)
        if len(self.prediction or "") > MAX_PREDICTION_LENGTH:
            raise RequestError(f"prediction may have at most {MAX_PREDICTION_LENGTH} characters.", "prediction")
        if len(self.outline or "") > MAX_OUTLINE_LENGTH:
            raise RequestError(f"outline may have at most {MAX_OUTLINE_LENGTH} characters.", "outline")
        if self.reasoning_markers and not self.reasoning_markers[1]:
            raise RequestError("The second of reasoning_markers must not be empty.", "reasoning_markers")
        if len(self.stop_strings) > MAX_STOPS:
            raise RequestError(f"stop may hold at most {MAX_STOPS} strings.", "stop")
        if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop_strings):
            raise RequestError(f"Each stop must be a string of 1 to {MAX_STOP_LENGTH} characters.", "stop")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The engine's settings, named as the flags of `lookup serve` are. None leaves the choice to the engine."""

    device: str = "auto"
    dtype: DtypeName = "auto"
    runner: RunnerName = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_queue: int | None = None  # requests beyond `max_num_seqs`; None is no limit
    kv_cache_gib: float | None = None  # If it is set, the prefix cache may fill all of it on a CPU too.
    prefix_cache: bool = True
    speculation: Mode = "auto"
    corpus: str | PathLike[str] | None = None  # a file from `lookup corpus build`
    history: str | PathLike[str] | None = None  # a file that keeps the history across restarts
    use_history: bool = True  # whether other requests' text is drafted from at all
    chat_template: str | None = None  # Jinja source, in place of the model's own
    quantization: QuantizationName | None = None  # of unquantized weights, as they load
    kv_cache_dtype: KvCacheDtypeName = "auto"
    revision: str | None = None  # a branch, tag or commit on the hub
    local_path: Path | None = None  # the model's folder or GGUF file, if the caller has fetched it already
    gpu_memory_utilization: float | None = None  # the share of a GPU's memory to stay within; `kv_cache_gib` wins
    draft_model: str | PathLike[str] | None = None  # a trained drafter. None: the model's own, if it has one
    use_drafter: bool = True  # whether any trained drafter is loaded
    bigram_table: bool = True  # whether idle time goes into computing the bigram table
    generation_config: GenerationConfigName = "auto"  # "vllm" ignores the model's sampling defaults
    lora_modules: Mapping[str, str | PathLike[str]] = field(default_factory=dict, hash=False)  # adapters, by name
    language_model_only: bool = False  # whether images are refused
    max_images: int = 16  # in a prompt
    mmproj: str | PathLike[str] | None = None  # a GGUF's vision tower. None: the one beside it
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for the image processor
    # In place of the model's generation config: the keys of NEUTRAL_SAMPLING, and max_new_tokens.
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    tensor_parallel_size: int = 1  # the GPUs, or the groups of cores, that the model is divided among

    def __post_init__(self) -> None:
        try:
            _require_one_of("dtype", self.dtype, DtypeName)
            _require_one_of("kv_cache_dtype", self.kv_cache_dtype, KvCacheDtypeName)
            if self.quantization is not None:
                _require_one_of("quantization", self.quantization, QuantizationName)
            _require_one_of("runner", self.runner, RunnerName)
            _require_one_of("speculation", self.speculation, Mode)
            _require_one_of("generation_config", self.generation_config, GenerationConfigName)
            _require("threads", self.threads, 1, 1024, whole=True)
            _require("tensor_parallel_size", self.tensor_parallel_size, 1, 1024, whole=True)
            _require("max_model_len", self.max_model_len, 2, whole=True)
            _require("max_num_seqs", self.max_num_seqs, 1, 1024, whole=True)
            _require("max_queue", self.max_queue, 0, whole=True)
            _require("max_images", self.max_images, 0, whole=True)
            _require("kv_cache_gib", self.kv_cache_gib, 0)
            _require("gpu_memory_utilization", self.gpu_memory_utilization, 0.01, 1)
            _require("max_new_tokens", self.sampling_defaults.get("max_new_tokens"), 1, whole=True)
            for name in self.sampling_defaults.keys() - {"max_new_tokens"}:
                if name not in NEUTRAL_SAMPLING:
                    raise LoadError(
                        f"{name} can't have a default. {', '.join(NEUTRAL_SAMPLING)} and max_new_tokens can."
                    )
                SamplingParams(**{name: self.sampling_defaults[name]})
        except RequestError as error:
            raise LoadError(str(error)) from None
        _check_adapters(self.lora_modules)
        settings = self.mm_processor_kwargs
        if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
            raise LoadError(
                f"mm_processor_kwargs must map the image processor's settings to values, not {settings!r:.40}."
            )
        if self.tensor_parallel_size > 1 and self.runner == "transformers":
            raise LoadError("--tensor-parallel-size needs the cpu or the cuda runner. Leave out --runner transformers.")
        if self.mmproj and self.language_model_only:
            raise LoadError("--mmproj and --language-model-only contradict each other. Pass only one.")
        if self.draft_model and not self.use_drafter:
            raise LoadError("--draft-model and --no-drafter contradict each other. Pass only one.")
        if self.history and not self.use_history:
            raise LoadError("--history and --no-history contradict each other. Pass only one.")
