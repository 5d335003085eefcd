"""One choice of a request. Its numbers lie in a C structure, so that one compiled call can advance a whole batch."""

import ctypes
import hashlib
import time

import numpy as np

from lookup.engine.events import FinishReason, Summary
from lookup.engine.request import Request
from lookup.kv_cache.allocator import NONE
from lookup.kv_cache.states import StateCacheManager
from lookup.kv_cache.windows import WindowCacheManager
from lookup.runners.sampling import NO_ROW
from lookup.spec_decode.speculator import DraftState
from lookup.text.matcher import Matcher
from lookup.text.stream import TextStream


class _Numbers(ctypes.Structure):
    """Three cursors point into a sequence's tokens:

    tokens   | prompt            | answer    |
             0         computed ^     held ^ ^ length
    slots    | keys and values are in | reserved |
    """

    length: int
    computed: int
    held: int
    count: int  # known tokens that the next step computes
    prompt_length: int
    min_length: int  # before which stop tokens are a last resort
    max_length: int
    unscored: int  # the first token of the prompt whose logprob is owed, or the prompt's length
    counts_row: int
    counted_length: int  # tokens that the runner's tally has counted
    penalty_window: int  # how many of the last of those it keeps, or 0 for all

    # Addresses, and what goes with them.
    tokens_at: int
    slots_at: int
    ending_ids_at: int
    ending_count: int
    draft_state_at: int  # or 0

    randomness: int
    temperature: float
    top_p: float
    min_p: float
    repetition: float
    frequency: float
    presence: float
    top_k: int
    logprobs: int  # how many likeliest tokens to report, or -1 for no logprobs

    decode_steps: int
    spec_steps: int
    draft_tokens: int
    accepted_tokens: int
    predicted_tokens: int
    accepted_prediction_tokens: int


_KINDS: dict[type, type[ctypes.c_int64 | ctypes.c_double]] = {int: ctypes.c_int64, float: ctypes.c_double}
_Numbers._fields_ = [(name, _KINDS[kind]) for name, kind in _Numbers.__annotations__.items()]
NUMBERS = np.dtype(_Numbers)


class SequenceState(_Numbers):
    """While it waits, it holds only its answer so far."""

    __hash__ = object.__hash__
    text: TextStream  # from its first admission on

    def __init__(self, request: Request, choice: int) -> None:
        self.request, self.choice, self.address = request, choice, ctypes.addressof(self)
        params, resolved = request.params, request.resolved
        self.prompt_length = self.length = len(request.prompt)
        self.max_length = self.length + resolved.max_tokens
        self.min_length = self.length + resolved.min_tokens
        self.counts_row, self.logprobs = NO_ROW, -1 if params.logprobs is None else params.logprobs
        self.temperature, self.top_p, self.top_k, self.min_p = (
            resolved.temperature,
            resolved.top_p,
            resolved.top_k,
            resolved.min_p,
        )
        self.repetition = resolved.penalties.repetition
        self.frequency = resolved.penalties.frequency
        self.presence = resolved.penalties.presence
        self.penalty_window = resolved.penalties.window if resolved.penalties.active else 0
        digest = hashlib.blake2b(f"{resolved.seed} {choice}".encode(), digest_size=8).digest()
        self.randomness = int.from_bytes(digest, "little", signed=True)
        self.adjusted = bool(resolved.penalties.active or resolved.min_tokens or len(resolved.bias_ids))
        # Its text decides whether it goes on, or with which tokens. So it can't wait until the next step is under way.
        self.detokenizes_in_step = bool(request.matcher or resolved.stop_strings)

        self.tokens = self.slots = self._answer = NONE
        self.matcher: Matcher | None = None
        self.awaits_mask = False  # It then sits out the steps.
        self.window: WindowCacheManager | None = None  # these two, while it runs on a model that has them
        self.state: StateCacheManager | None = None
        self.draft_state: DraftState | None = None  # under `auto`, while it runs
        self.key = -1  # for the runner, while it runs
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = 0
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def remaining(self) -> int:
        return self.max_length - self.length

    @property
    def pending(self) -> int:
        """Known tokens that are not yet computed."""
        return self.length - self.computed

    @property
    def decoding(self) -> bool:
        return self.computed + 1 == self.length > self.prompt_length

    def known_tokens(self) -> np.ndarray:
        """Of a waiting sequence."""
        return np.concatenate([self.request.prompt, self._answer]) if len(self._answer) else self.request.prompt

    def start_running(self) -> None:
        """Get ready to run."""
        request = self.request
        if self.admitted_at is None:
            self.admitted_at, self.text = time.perf_counter(), request.new_text()
            self.matcher = request.matcher and request.matcher.copy()
            ending_ids = request.resolved.stop_ids | (self.matcher.end_ids if self.matcher else frozenset())
            self._ending_ids = np.array(sorted(ending_ids), np.int32)
            self.ending_ids_at, self.ending_count = self._ending_ids.ctypes.data, len(ending_ids)
        self.tokens, self.slots = np.empty((2, self.max_length), np.int32)
        self.tokens[: self.length], self._answer = self.known_tokens(), NONE
        self.tokens_at, self.slots_at = self.tokens.ctypes.data, self.slots.ctypes.data
        self.unscored = len(request.prompt_logprobs) + 1 if request.scoring_prompt else self.prompt_length

    def stop_running(self) -> None:
        self._answer = self.tokens[self.prompt_length : self.length].copy()
        self.tokens = self.slots = NONE
        self.window = self.state = self.draft_state = None
        self.computed = self.held = self.tokens_at = self.slots_at = self.draft_state_at = 0
        self.key, self.counts_row = -1, NO_ROW

    def detokenize(
        self, tokens: list[int], length: int, ending: FinishReason | None
    ) -> tuple[list[str], FinishReason | None]:
        """The text that each new token releases, and why the answer ends. A stop string leaves the later tokens out.

        The tokens follow `length` others. `ending` is what their ids and their number say.
        """
        text, texts = self.text, list[str]()
        for token in tokens[:-1] if ending == "stop" else tokens:
            if self.matcher:
                self.matcher.advance(token)
            texts.append(text.push(token, length + len(texts) + 1 >= self.min_length))
            if text.stop_string is not None:
                return texts, "stop"
        if ending == "stop":
            texts.append("")
        if ending and texts:
            texts[-1] += text.flush()
        return texts, ending if text.stop_string is None else "stop"

    def summary(self) -> Summary:
        now = time.perf_counter()
        admitted, first_token = self.admitted_at or now, self.first_token_at or now
        stop_string = self.text.stop_string if self.admitted_at else None
        return Summary(
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.generated,
            decode_steps=self.decode_steps,
            spec_steps=self.spec_steps,
            draft_tokens=self.draft_tokens,
            accepted_tokens=self.accepted_tokens,
            accepted_prediction_tokens=self.accepted_prediction_tokens,
            rejected_prediction_tokens=self.predicted_tokens - self.accepted_prediction_tokens,
            queue_seconds=admitted - self.request.arrived,
            prefill_seconds=first_token - admitted,
            decode_seconds=now - first_token,
            stop_string=stop_string if stop_string in self.request.params.stop_strings else None,
            context_full=self.finish_reason == "length" and self.request.resolved.limited_by_context,
        )
