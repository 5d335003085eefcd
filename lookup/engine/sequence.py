"""One choice of a request. Its counters lie in a C struct, so that one compiled call can advance a whole batch."""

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


class _Record(ctypes.Structure):
    """Three cursors point into a sequence's tokens:

    tokens   | the prompt, and the answer so far                   |
    slots    | with keys and values | still to be written |
             0             computed ^           allocated ^ length ^
    """

    length: int
    computed: int
    allocated: int
    num_scheduled: int  # known tokens that the next step computes
    prompt_length: int
    min_length: int  # before which stop tokens are a last resort
    max_length: int
    first_unscored: int  # the first token of the prompt whose logprob is still wanted, or the prompt's length
    counts_row: int  # in the runner's token counts, or NO_ROW
    counted_length: int  # tokens that the runner has counted
    penalty_window: int  # how many of the last of those the penalties see, or 0 for all

    # Addresses of its arrays, for compiled code.
    tokens_at: int
    slots_at: int
    stop_ids_at: int
    num_stop_ids: int
    draft_state_at: int  # or 0

    seed: int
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
    accepted_drafter_tokens: int


_KINDS: dict[type, type[ctypes.c_int64 | ctypes.c_double]] = {int: ctypes.c_int64, float: ctypes.c_double}
_Record._fields_ = [(name, _KINDS[kind]) for name, kind in _Record.__annotations__.items()]
SEQUENCE_RECORD = np.dtype(_Record)


class SequenceState(_Record):
    """While it waits, it keeps only its answer so far."""

    __hash__ = object.__hash__
    text: TextStream  # from its first admission on

    def __init__(self, request: Request, choice: int) -> None:
        self.request = request
        self.choice = choice
        self.address = ctypes.addressof(self)
        params = request.params
        resolved = request.resolved
        self.prompt_length = self.length = len(request.prompt)
        self.max_length = self.length + resolved.max_tokens
        self.min_length = self.length + resolved.min_tokens
        self.counts_row = NO_ROW
        self.logprobs = -1 if params.logprobs is None else params.logprobs
        self.temperature = resolved.temperature
        self.top_p = resolved.top_p
        self.top_k = resolved.top_k
        self.min_p = resolved.min_p
        self.repetition = resolved.penalties.repetition
        self.frequency = resolved.penalties.frequency
        self.presence = resolved.penalties.presence
        self.penalty_window = resolved.penalties.window if resolved.penalties.active else 0
        digest = hashlib.blake2b(f"{resolved.seed} {choice}".encode(), digest_size=8).digest()
        self.seed = int.from_bytes(digest, "little", signed=True)
        adjusts_logits = resolved.penalties.active or resolved.min_tokens or len(resolved.bias_ids)
        self.needs_token_counts = bool(adjusts_logits and not request.pooled)
        # Stop strings and grammars decide what the next step does, so detokenizing can't overlap that step.
        self.detokenizes_in_step = bool(request.matcher or resolved.stop_strings)

        self.tokens = self.slots = self._answer = NONE
        self.initial_counts: np.ndarray | None = None  # its token counts, if they were made ahead of its step
        self.matcher: Matcher | None = None
        self.awaits_mask = False  # It is not scheduled until its grammar mask is ready.
        self.window: WindowCacheManager | None = None  # these two, while it runs on a model that has them
        self.state: StateCacheManager | None = None
        self.draft_state: DraftState | None = None  # under `auto`, while it runs
        self.key = -1  # `Segment.key` while it runs, and -1 otherwise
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

    @property
    def awaits_image(self) -> bool:
        """Whether the next token of a running sequence belongs to a picture that is not yet encoded."""
        images = self.request.images
        return images is not None and images.first_unready(self.computed) == self.computed

    def known_tokens(self) -> np.ndarray:
        """The prompt and the answer so far, of a waiting sequence."""
        return np.concatenate([self.request.prompt, self._answer]) if len(self._answer) else self.request.prompt

    def cache_keys(self, start: int, stop: int) -> np.ndarray:
        """These tokens as the prefix cache knows them, with a hash of its picture in place of each placeholder."""
        tokens = self.tokens if len(self.tokens) else self.known_tokens()
        if (images := self.request.images) is None:
            return tokens[start:stop]
        return np.concatenate([images.cache_keys[start:stop], tokens[max(start, self.prompt_length) : stop]])

    def rope_positions(self, positions: list[int]) -> np.ndarray | None:
        images = self.request.images
        return None if images is None else images.rope_positions_at(positions)

    def start_running(self) -> None:
        request = self.request
        if self.admitted_at is None:
            self.admitted_at = time.perf_counter()
            self.text = request.new_text()
            self.matcher = request.matcher and request.matcher.copy()
            stop_ids = request.resolved.stop_ids | (self.matcher.end_ids if self.matcher else frozenset())
            self._stop_ids = np.array(sorted(stop_ids), np.int32)
            self.stop_ids_at = self._stop_ids.ctypes.data
            self.num_stop_ids = len(stop_ids)
        self.tokens, self.slots = np.empty((2, self.max_length), np.int32)
        self.tokens[: self.length] = self.known_tokens()
        self._answer = NONE
        self.tokens_at = self.tokens.ctypes.data
        self.slots_at = self.slots.ctypes.data
        self.first_unscored = len(request.prompt_logprobs) + 1 if request.scoring_prompt else self.prompt_length

    def stop_running(self) -> None:
        self._answer = self.tokens[self.prompt_length : self.length].copy()
        self.tokens = self.slots = NONE
        self.window = self.state = self.draft_state = self.initial_counts = None
        self.computed = self.allocated = self.tokens_at = self.slots_at = self.draft_state_at = 0
        self.key = -1
        self.counts_row = NO_ROW

    def detokenize(
        self, tokens: list[int], length: int, finish_reason: FinishReason | None
    ) -> tuple[list[str], FinishReason | None]:
        """The text that each new token releases, and why the answer ends. A stop string leaves the later tokens out.

        The tokens follow `length` others. `finish_reason` is what verification found from their ids and number.
        """
        text = self.text
        texts: list[str] = []
        for token in tokens[:-1] if finish_reason == "stop" else tokens:
            if self.matcher:
                self.matcher.advance(token)
            texts.append(text.push(token, length + len(texts) + 1 >= self.min_length))
            if text.stop_string is not None:
                return texts, "stop"
        if finish_reason == "stop":
            texts.append("")
        if finish_reason and texts:
            texts[-1] += text.flush()
        return texts, finish_reason if text.stop_string is None else "stop"

    def summary(self) -> Summary:
        now = time.perf_counter()
        admitted = self.admitted_at or now
        first_token = self.first_token_at or now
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
            accepted_drafter_tokens=self.accepted_drafter_tokens,
            queue_seconds=admitted - self.request.arrived,
            prefill_seconds=first_token - admitted,
            decode_seconds=now - first_token,
            stop_string=stop_string if stop_string in self.request.params.stop_strings else None,
            context_full=self.finish_reason == "length" and self.request.resolved.limited_by_context,
        )
