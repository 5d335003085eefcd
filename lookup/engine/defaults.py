"""Completes a request from the model's generation config, and checks it against the model."""

import dataclasses
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lookup.engine.generation_config import GenerationSettings
from lookup.engine.params import RANDOM_SEEDS, REPEAT_WINDOW, WHOLE_CONTEXT, Mode, SamplingParams
from lookup.engine.request import Penalties, ResolvedParams
from lookup.engine.suppression import Suppression
from lookup.errors import LoadError, RequestError, context_exceeded


class ModelDefaults:
    def __init__(
        self, settings: GenerationSettings, eos_ids: Iterable[int], vocab_size: int, context: int, mode: Mode
    ) -> None:
        self._settings = settings
        self._vocab_size = vocab_size
        self._context = context
        self._mode = mode
        self.eos_ids = frozenset(token for token in eos_ids if 0 <= token < vocab_size)
        self._biases = {token: bias for token, bias in settings.biases.items() if token < vocab_size}
        self._suppression = None
        if settings.suppress_tokens or settings.begin_suppress_tokens:
            self._suppression = Suppression(vocab_size, settings.suppress_tokens, settings.begin_suppress_tokens)
            if not self._suppression.leaves_a_token:
                raise LoadError("The model's generation config suppresses every token. Correct the file.")

    def prompt(self, token_ids: Sequence[int] | np.ndarray, needs_answer: bool = True) -> np.ndarray:
        if isinstance(token_ids, str):
            raise RequestError("The prompt must be token ids: see Engine.render and Engine.encode.", "prompt")
        if len(token_ids) == 0:
            raise RequestError("The prompt is empty.", "prompt")
        if len(token_ids) + needs_answer > self._context:
            raise context_exceeded(self._context, len(token_ids))
        return self._token_array(token_ids, "prompt")

    def resolve(self, params: SamplingParams, prompt_length: int) -> ResolvedParams:
        room = self._context - prompt_length
        limit = self._token_limit(params)
        max_tokens = room if limit is None else min(limit, room)
        if params.min_tokens > max_tokens:
            cause = "the context has room for" if max_tokens == room else "the answer is limited to"
            raise RequestError(f"min_tokens is {params.min_tokens}, but {cause} {max_tokens} tokens.", "min_tokens")
        stop_ids = frozenset(self._token_array(params.stop_token_ids, "stop_token_ids").tolist())
        stop_ids |= frozenset() if params.ignore_eos else self.eos_ids
        if params.min_tokens and len(stop_ids) == self._vocab_size:
            raise RequestError("min_tokens can't be met when every token is a stop token.", "min_tokens")
        biases = {**self._biases, **params.logit_bias}
        seed = self._setting(params, "seed")
        return ResolvedParams(
            max_tokens=max_tokens,
            limited_by_context=limit is None or limit > room,
            min_tokens=min(int(params.min_tokens) or self._default_min_tokens(prompt_length), max_tokens),
            temperature=self._setting(params, "temperature"),
            top_p=self._setting(params, "top_p"),
            top_k=min(max(self._setting(params, "top_k"), 0), self._vocab_size),
            min_p=self._setting(params, "min_p"),
            penalties=self._penalties(params),
            bias_ids=self._token_array(list(biases), "logit_bias"),
            bias_values=np.array(list(biases.values()), np.float32),
            suppression=self._suppression,
            seed=secrets.randbits(64) if seed in RANDOM_SEEDS else int(seed),
            stop_ids=stop_ids,
            stop_strings=params.stop_strings + (() if params.ignore_eos else self._settings.stop_strings),
            speculation=dataclasses.replace(params.speculation, mode=params.speculation.mode or self._mode),
        )

    def _setting(self, params: SamplingParams, name: str) -> Any:
        value = getattr(params, name)
        return self._settings.sampling[name] if value is None else value

    def _token_limit(self, params: SamplingParams) -> int | None:
        """As in vLLM, the model's limit is only a default, and the operator's is a cap."""
        wanted = self._settings.max_new_tokens if params.max_tokens is None else params.max_tokens
        return min((int(each) for each in (wanted, self._settings.token_cap) if each is not None), default=None)

    def _default_min_tokens(self, prompt_length: int) -> int:
        if self._settings.min_new_tokens is not None:
            return self._settings.min_new_tokens
        return max(self._settings.min_length - prompt_length, 0)

    def _penalties(self, params: SamplingParams) -> Penalties:
        window = self._window(params)
        if window == 0:
            return Penalties()
        return Penalties(
            repetition=params.repeat_penalty or self._setting(params, "repetition_penalty"),
            frequency=self._setting(params, "frequency_penalty"),
            presence=self._setting(params, "presence_penalty"),
            window=self._context if window == WHOLE_CONTEXT else min(int(window or 0), self._context),
        )

    def _window(self, params: SamplingParams) -> int | None:
        """`repeat_penalty` is llama.cpp's, and always has one. `repetition_penalty` is vLLM's, and gets no default."""
        window: int | None = self._setting(params, "repeat_last_n")
        if params.repeat_penalty is not None:
            return REPEAT_WINDOW if window is None else window
        return window if params.repetition_penalty is None else params.repeat_last_n

    def _token_array(self, token_ids: Sequence[int] | np.ndarray, param: str) -> np.ndarray:
        array = np.asarray(token_ids)
        valid = array.ndim == 1 and array.dtype.kind in "iu" and ((array >= 0) & (array < self._vocab_size)).all()
        if len(array) and not valid:
            raise RequestError(f"{param} must hold token ids from 0 to {self._vocab_size - 1}.", param)
        return array.astype(np.int32)
