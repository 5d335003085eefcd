"""Times the engine on held-out prompts, with a head and without it."""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass

from lookup.engine.engine import Engine
from lookup.engine.params import Mode, SamplingParams, Speculation
from lookup.training.texts import Text

_MODES: tuple[Mode, ...] = ("lookup", "auto")
_SHORT_PROMPT = 256  # Longer ones go last.
_FIRST_TOKENS = 12
_MAX_TOKENS = 96


@dataclass
class Decoding:
    """Of the tokens after each answer's first."""

    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps


@dataclass(frozen=True)
class Speed:
    prompts: int
    lookup: Decoding
    both: Decoding
    has_bigram_table: bool

    @property
    def speed_up(self) -> float:
        return self.both.tokens_per_second / self.lookup.tokens_per_second


def measure_speed(engine: Engine, texts: Iterable[Text], deadline: float) -> Speed | None:
    """The modes take turns on each prompt, and no answer can draft from another.

    The answers start short and double, so that even a slow model ends near the deadline.
    """
    totals = {mode: Decoding() for mode in _MODES}
    salts = map(str, itertools.count())
    # The head's hidden states leave less of the KV cache for a context.
    context = engine.status().max_model_len
    asked = [(text.tokens[: text.first].tolist(), text.taught) for text in texts if len(text.tokens) <= context]
    prompts = 0
    for prompt, length in sorted(asked, key=lambda each: len(each[0]) > _SHORT_PROMPT):
        start = time.monotonic()
        for mode in _MODES[:: -1 if prompts % 2 else 1]:
            params = SamplingParams(
                temperature=0,
                max_tokens=min(length, _FIRST_TOKENS << prompts, _MAX_TOKENS),
                speculation=Speculation(mode=mode),
                cache_salt=next(salts),
            )
            *_, last = engine.generate(prompt, params)
            assert last.summary
            totals[mode].tokens += last.summary.completion_tokens - 1
            totals[mode].steps += last.summary.decode_steps
            totals[mode].seconds += last.summary.decode_seconds
        prompts += 1
        now = time.monotonic()
        if now + 2 * (now - start) > deadline:
            break
    if not all(total.steps for total in totals.values()):
        return None
    return Speed(prompts, totals["lookup"], totals["auto"], has_bigram_table=engine.status().base_table_filled == 1)
