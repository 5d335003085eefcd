"""Completes a request from the model's generation config, and checks it against the model."""

import dataclasses
import logging
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lookup.engine.params import NEUTRAL_SAMPLING, Mode, SamplingParams
from lookup.engine.request import Rules
from lookup.errors import RequestError, context_exceeded

logger = logging.getLogger(__name__)


class ModelDefaults:
    def __init__(
        self,
        generation_config: Mapping[str, Any],
        eos_ids: Iterable[int],
        vocab_size: int,
        context: int,
        mode: Mode,
        overrides: Mapping[str, Any],
    ) -> None:
        self._vocab_size, self._context, self._mode = vocab_size, context, mode
        self.eos_ids = frozenset(token for token in eos_ids if 0 <= token < vocab_size)
        self._sampling: dict[str, Any] = dict(NEUTRAL_SAMPLING)
        for name in NEUTRAL_SAMPLING:
            if (value := generation_config.get(name)) is not None:
                try:
                    SamplingParams(**{name: value})
                    self._sampling[name] = value
                except RequestError as error:
                    logger.warning("Not using a default of the model's generation config: %s", error)
        if generation_config.get("do_sample") is False:
            self._sampling["temperature"] = 0.0
        self._sampling |= {name: value for name, value in overrides.items() if value is not None}

    def prompt(self, token_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        if isinstance(token_ids, str):
            raise RequestError("The prompt must be token ids: see Engine.render and Engine.encode.", "prompt")
        if len(token_ids) == 0:
            raise RequestError("The prompt is empty.", "prompt")
        if len(token_ids) >= self._context:
            raise context_exceeded(self._context, len(token_ids))
        return self._token_array(token_ids, "prompt")

    def rules(self, params: SamplingParams, prompt_length: int) -> Rules:
        def setting(name: str) -> Any:
            value = getattr(params, name)
            return self._sampling[name] if value is None else value

        room = min(self._context - prompt_length, self._sampling.get("max_new_tokens", self._context))
        stop_ids = frozenset(self._token_array(params.stop_token_ids, "stop_token_ids").tolist())
        stop_ids |= frozenset() if params.ignore_eos else self.eos_ids
        if params.min_tokens and len(stop_ids) == self._vocab_size:
            raise RequestError("min_tokens can't be met when every token is a stop token.", "min_tokens")
        return Rules(
            max_tokens=room if params.max_tokens is None else min(int(params.max_tokens), room),
            temperature=setting("temperature"),
            top_p=setting("top_p"),
            top_k=min(max(setting("top_k"), 0), self._vocab_size),
            min_p=setting("min_p"),
            repetition_penalty=setting("repetition_penalty"),
            bias_ids=self._token_array(list(params.logit_bias), "logit_bias"),
            bias_values=np.array(list(params.logit_bias.values()), np.float32),
            seed=secrets.randbits(64) if params.seed is None else int(params.seed),
            stop_ids=stop_ids,
            speculation=dataclasses.replace(params.speculation, mode=params.speculation.mode or self._mode),
        )

    def _token_array(self, token_ids: Sequence[int] | np.ndarray, param: str) -> np.ndarray:
        array = np.asarray(token_ids)
        valid = array.ndim == 1 and array.dtype.kind in "iu" and ((array >= 0) & (array < self._vocab_size)).all()
        if len(array) and not valid:
            raise RequestError(f"{param} must hold token ids from 0 to {self._vocab_size - 1}.", param)
        return array.astype(np.int32)
