"""Reads a model's generation config. Each of its keys is honoured, or refused, or can't change an answer."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers import GenerationConfig

from lookup.engine.params import NEUTRAL_SAMPLING, EngineOptions, SamplingParams
from lookup.errors import LoadError, RequestError
from lookup.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# What the sampler lacks, with the value that turns each off. null turns off any, as does an empty list or object.
UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("top_h", "max_time", "exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")),
    # llama-server's
    **dict.fromkeys(("xtc_probability", "mirostat", "dry_multiplier", "dynatemp_range"), 0),
    "top_n_sigma": -1,
    "samplers": None,
}

# A key that starts with one of these can't change an answer.
HARMLESS = (
    # The checkpoint reads the end tokens, and the tokenizer adds the others.
    *("eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    # `max_length` sizes transformers' output, and is often its old default of 20. As in vLLM, the context replaces it.
    *("max_length", "num_return_sequences", "output_", "return_dict_in_generate"),
    # How the same tokens are computed
    *("use_cache", "cache_", "max_cache_len", "compile_config", "disable_compile", "prefill_chunk_size"),
    *("continuous_batching_config", "low_memory", "renormalize_logits", "remove_invalid_values"),
    # Speculation
    *("assistant_", "is_assistant", "num_assistant_tokens", "target_lookbehind", "use_mtp", "speculation_type"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
    # The tuning of what is unsupported
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "xtc_threshold", "mirostat_"),
    # Where the file came from
    *("_", "transformers_version"),
)

_ALWAYS_READ = ("suppress_tokens", "begin_suppress_tokens")
_LARGEST_BIAS = 1e20  # A greater one could overflow float32, or outweigh `min_tokens`.


@dataclass
class GenerationSettings:
    """What a model asks of every answer, and the defaults of what a request can set."""

    sampling: dict[str, Any] = field(default_factory=NEUTRAL_SAMPLING.copy)
    max_new_tokens: int | None = None  # for a request that sets no limit
    token_cap: int | None = None  # the operator's, on every request
    min_new_tokens: int | None = None
    min_length: int = 0  # with the prompt. It applies only without `min_new_tokens`.
    stop_strings: tuple[str, ...] = ()
    biases: dict[int, float] = field(default_factory=dict)
    suppress_tokens: set[int] = field(default_factory=set)
    begin_suppress_tokens: set[int] = field(default_factory=set)  # as an answer's first token


def read_settings(checkpoint: Checkpoint, options: EngineOptions) -> GenerationSettings:
    """Raises LoadError, which names every key that can't be followed."""
    overrides = {key: value for key, value in options.sampling_defaults.items() if value is not None}
    stated = {
        key: value
        for key, value in checkpoint.generation_config.items()
        if value not in (None, [], {})
        and key not in overrides
        and (options.generation_config == "auto" or key in _ALWAYS_READ)
    }
    # A GGUF file's keys are all llama.cpp's. A generation_config.json may also hold some that only its authors read.
    meaningful = vars(GenerationConfig()) if checkpoint.path.is_dir() else stated
    reader = _Reader(checkpoint)
    problems = {}
    for key, value in stated.items():
        if key in reader.honoured:
            try:
                reader.honoured[key](value)
            except RequestError as error:
                problems[key] = str(error)
        elif key.startswith(HARMLESS):
            continue
        elif key not in UNSUPPORTED and key not in meaningful:
            logger.info("Neither transformers nor this server reads %r in the generation config.", key)
        elif value != UNSUPPORTED.get(key, False):
            problems[key] = f"{key} is {value!r:.60}, which is not supported."
    if problems:
        remedy = "Pass --generation-config vllm to serve it without its sampling defaults."
        if problems.keys() & _ALWAYS_READ:
            remedy = "Correct the file."
        raise LoadError(
            f"The generation config of {checkpoint.name} can't be followed. {' '.join(problems.values())} {remedy}"
        )

    settings = reader.settings
    if reader.greedy:
        settings.sampling["temperature"] = 0.0
    if "repetition_penalty" in overrides:  # The model's window belongs to the model's penalty.
        settings.sampling["repeat_last_n"] = None
    settings.token_cap = overrides.pop("max_new_tokens", None)
    settings.sampling |= overrides
    if settings.max_new_tokens:
        logger.info(
            "The model limits an answer to %d tokens, unless its request sets a limit.", settings.max_new_tokens
        )
    return settings


class _Reader:
    """`honoured` has a function for each key, which takes its value into `settings`, or raises RequestError."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.settings = GenerationSettings()
        self.greedy = False
        self.honoured: Mapping[str, Callable[[Any], None]] = {
            **{key: partial(self._sampling, key) for key in NEUTRAL_SAMPLING if key != "seed"},
            **{key: partial(self._suppressed, key) for key in _ALWAYS_READ},
            "do_sample": self._do_sample,
            "max_new_tokens": partial(self._length, "max_new_tokens", 1),
            "min_new_tokens": partial(self._length, "min_new_tokens", 0),
            "min_length": partial(self._length, "min_length", 0),
            "stop_strings": self._stop_strings,
            "bad_words_ids": self._bad_words,
            "sequence_bias": self._sequence_bias,
        }

    def _sampling(self, key: str, value: Any) -> None:
        value = _as_integer(value)
        SamplingParams(**{key: value})
        self.settings.sampling[key] = value

    def _do_sample(self, value: object) -> None:
        _expect(value in (True, False), "do_sample", "true or false", value)
        self.greedy = not value

    def _length(self, key: str, least: int, value: Any) -> None:
        value = _as_integer(value)
        _expect(type(value) is int and value >= least, key, f"an integer of at least {least}", value)
        setattr(self.settings, key, value)

    def _stop_strings(self, value: Any) -> None:
        _expect(isinstance(value, str | list), "stop_strings", "a string or a list of strings", value)
        try:
            self.settings.stop_strings = SamplingParams(stop=value).stop_strings
        except RequestError as error:
            raise RequestError(f"stop_strings is not valid: {error}") from None

    def _suppressed(self, key: str, value: Any) -> None:
        _expect(_is_token_list(value), key, "a list of token ids", value)
        getattr(self.settings, key).update(value)

    def _bad_words(self, value: Any) -> None:
        valid = isinstance(value, list) and all(map(_is_single_token, value))
        _expect(valid, "bad_words_ids", "a list of single tokens, such as [[7], [8]]", value)
        # transformers never takes an end token for a bad word.
        self.settings.suppress_tokens |= {token for (token,) in value} - set(self._checkpoint.eos_ids)

    def _sequence_bias(self, value: Any) -> None:
        valid = isinstance(value, list) and all(map(_is_biased_token, value))
        _expect(valid, "sequence_bias", "a list of single tokens with their biases, such as [[[7], -1.5]]", value)
        for (token,), bias in value:
            if bias == -math.inf:
                self.settings.suppress_tokens.add(token)
            else:
                self.settings.biases[token] = bias


def _expect(valid: bool, key: str, kind: str, value: object) -> None:
    if not valid:
        raise RequestError(f"{key} must be {kind}, not {value!r:.60}.")


def _as_integer(value: object) -> Any:
    """Some programs write 40 as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)


def _is_single_token(value: Any) -> bool:
    return _is_token_list(value) and len(value) == 1


def _is_biased_token(entry: object) -> bool:
    match entry:
        case [tokens, int(bias) | float(bias)]:
            return _is_single_token(tokens) and (abs(bias) <= _LARGEST_BIAS or bias == -math.inf)
    return False
