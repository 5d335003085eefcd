"""The one internal request that every API is translated to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lookup import SamplingParams
from lookup.chat.reply import Parser, Verbatim


@dataclass(frozen=True, kw_only=True)
class Job:
    prompts: Sequence[Sequence[int]]  # each gets `params.n` choices
    params: SamplingParams
    stream: bool
    new_parser: Callable[[], Parser] = Verbatim
    markers: frozenset[int] | None = frozenset()  # the special tokens that stay in the text; None is all of them
    keeps_stop_string: bool = False
    max_calls: float = math.inf  # Later ones are dropped.
    fields: Mapping[str, str] = field(default_factory=dict)  # the API's names for the engine's parameters
