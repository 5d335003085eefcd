"""Has the model answer prompts, many at once, and stores the answers with their hidden states."""

import dataclasses
import hashlib
import logging
import queue
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from lookup.chat.conversation import Chat, ChatFormat
from lookup.engine.engine import InternalEngine
from lookup.engine.events import Event, Failure
from lookup.engine.params import NEUTRAL_SAMPLING, SamplingParams
from lookup.engine.recording import Transcript
from lookup.errors import LoadError, RequestError
from lookup.training.questions import Questions
from lookup.training.texts import Text, Texts

logger = logging.getLogger(__name__)

AT_ONCE = 64  # requests
_PROMPT_TOKENS_AT_ONCE = 16384
_QUESTION_TOKENS = 64
_ANSWER_TOKENS = (128, 128, 192, 192, 384)  # Each answer has one of these limits, and one of the temperatures.
_TEMPERATURES = (0.3, 0.7)
_TOP_K = 40
_USES = 4  # of each of the user's prompts. After that the model asks its own questions.
_HELD_OUT_ONE_IN = 16
_HELD_OUT_A_RUN = 64
_FIRST_HELD_OUT = 3  # so that even the shortest run can test its head
_TAUGHT_PROMPT_TOKENS = 48
_LEAST_ANSWER_TOKENS = 3
_LOOP_TOKENS = 24  # An answer ends where it has repeated so many tokens of its own.
_FILE_BYTES = 2**26  # of states in memory
_FILE_SECONDS = 60
_LOG_SECONDS = 120


@dataclass(frozen=True)
class Prompt:
    """One of the user's."""

    name: str
    chat: Chat
    later_turns: Sequence[str] = ()  # what the user says after each answer


@dataclass
class _Job:
    prompt_tokens: int
    then: Callable[[str, Transcript], None]  # takes the answer
    id: int = 0
    pieces: list[str] = field(default_factory=list)


class Writer:
    """A hash of a prompt's text decides whether it is held out, so no run trains on one that another holds out."""

    def __init__(
        self, engine: InternalEngine, hidden: int, training: Texts, held_out: Texts, prompts: Sequence[Prompt]
    ) -> None:
        self._engine = engine
        self._hidden = hidden
        self._training = training
        self._held_out = held_out
        self._rng = random.Random(f"{training.last_number} {held_out.last_number}")  # A later run asks new questions.
        self._questions = Questions(engine.tokenizer, self._rng)
        self._format = ChatFormat(engine.tokenizer) if prompts else None
        self._prompts = self._usable(prompts)
        self._ended: queue.SimpleQueue[tuple[_Job, Event]] = queue.SimpleQueue()
        self._jobs: dict[int, _Job] = {}
        self._is_stopping = False
        self._new: list[Text] = []
        self._new_held_out: list[Text] = []
        self._held_out_prompts = {tuple(text.tokens[: text.first].tolist()) for text in held_out}
        self._held_out_room = _HELD_OUT_A_RUN
        self._to_hold_out = 0  # questions, whatever their hash
        self.tokens = 0  # written for training, in this run

    def write(self, deadline: float, on_progress: Callable[[], object]) -> bool:
        """Until then. It returns True sooner if more files would push out some that the head has not seen."""
        room = max(self._training.max_bytes * 3 // 4, 1)
        file_bytes = min(_FILE_BYTES, room // 4)
        saved_at = logged_at = time.monotonic()
        self._is_stopping = False
        self._to_hold_out = 0 if self._held_out.files else _FIRST_HELD_OUT
        while room > 0 and time.monotonic() < deadline:
            while len(self._jobs) < AT_ONCE and self._prompt_tokens() < _PROMPT_TOKENS_AT_ONCE:
                self._begin()
            self._take_answer(timeout=min(max(deadline - time.monotonic(), 0), 1))
            on_progress()
            seconds = time.monotonic() - saved_at
            if self._new and (seconds > _FILE_SECONDS or sum(text.states.nbytes for text in self._new) > file_bytes):
                room -= self._save(seconds)
                saved_at = time.monotonic()
            if time.monotonic() - logged_at > _LOG_SECONDS:
                logger.info("The model has written %d tokens.", self.tokens)
                logged_at = time.monotonic()

        self._is_stopping = True
        for request in self._jobs:
            self._engine.cancel(request)
        while self._jobs:
            self._take_answer(timeout=None)
        self._save(time.monotonic() - saved_at)
        return room <= 0

    def _save(self, seconds: float) -> int:
        """Returns the bytes of the new training file."""
        if self._new_held_out:
            self._held_out.add(self._new_held_out, seconds=0)
        size = self._training.add(self._new, seconds) if self._new else 0
        self._new = []
        self._new_held_out = []
        return size

    def _prompt_tokens(self) -> int:
        return sum(job.prompt_tokens for job in self._jobs.values())

    def _usable(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[int]]]:
        for _ in range(_USES if prompts else 0):
            usable = []
            for prompt in self._rng.sample(prompts, len(prompts)):
                if tokens := self._render(prompt):
                    usable.append(prompt)
                    yield prompt, tokens
            if not (prompts := usable):
                raise LoadError("The model can answer none of the prompts. The lines above say why.")

    def _render(self, prompt: Prompt) -> list[int] | None:
        assert self._format
        try:
            tokens = self._format.render(prompt.chat, must_fit=True)
            self._engine.defaults.prompt(tokens)
        except RequestError as error:
            logger.warning("Skipped the prompt %r: %s", prompt.name[:100], error)
            return None
        return tokens

    def _begin(self) -> None:
        held_out = self._to_hold_out > 0
        self._to_hold_out -= held_out
        if not held_out and (given := next(self._prompts, None)):
            prompt, tokens = given
            self._answer(tokens, _is_held_out(repr(prompt.chat.messages)), prompt)
            return
        opener, tokens = self._questions.begin()
        params = self._params(temperature=1.0, top_k=100, max_tokens=_QUESTION_TOKENS, stop="\n")
        self._submit(tokens, params, partial(self._on_question, opener, held_out))

    def _on_question(self, opener: str, held_out: bool, rest: str, transcript: Transcript) -> None:
        if self._is_stopping or not rest.strip():
            return
        question = (opener + rest).strip()
        tokens = self._questions.prompt(question)
        if len(tokens) < self._engine.status().max_model_len:
            self._answer(tokens, held_out or _is_held_out(question))

    def _answer(self, tokens: list[int], held_out: bool, prompt: Prompt | None = None) -> None:
        """A held-out answer is greedy, so that its tokens say whether a guess would be accepted."""
        temperature = self._rng.choice(_TEMPERATURES)
        if tuple(tokens) in self._held_out_prompts or (held_out and not self._held_out_room):
            return
        if held_out:
            self._held_out_room -= 1
            self._held_out_prompts.add(tuple(tokens))
            temperature = 0.0
        params = self._params(temperature=temperature, top_k=_TOP_K, max_tokens=self._rng.choice(_ANSWER_TOKENS))
        self._submit(tokens, params, partial(self._on_answer, held_out, prompt))

    def _on_answer(self, held_out: bool, prompt: Prompt | None, answer: str, transcript: Transcript) -> None:
        if text := self._text_of(transcript, held_out):
            (self._new_held_out if held_out else self._new).append(text)
            self.tokens += 0 if held_out else text.taught
        if prompt and prompt.later_turns and not self._is_stopping:
            turn, *later_turns = prompt.later_turns
            messages = [
                *prompt.chat.messages,
                {"role": "assistant", "content": answer},
                {"role": "user", "content": turn},
            ]
            prompt = Prompt(prompt.name, dataclasses.replace(prompt.chat, messages=messages), later_turns)
            if tokens := self._render(prompt):
                self._answer(tokens, held_out, prompt)

    def _text_of(self, transcript: Transcript, held_out: bool) -> Text | None:
        """Only a held-out text keeps its whole prompt, which is asked again for timing."""
        answer_start = transcript.prompt_length
        stop = answer_start + _length_before_loop(transcript.tokens[answer_start:].tolist())
        first = answer_start
        if not held_out:  # Not from the first token's state, which is an attention sink and like no other.
            first = min(max(answer_start - _TAUGHT_PROMPT_TOKENS, len(self._questions.lead_in), 2), answer_start)
        states = transcript.states[first - 1 : stop]
        if stop - answer_start < _LEAST_ANSWER_TOKENS or not states.isfinite().all():  # float16 can overflow.
            return None
        tokens = torch.from_numpy(transcript.tokens[0 if held_out else first - 1 : stop]).long()
        return Text(tokens, states.unflatten(1, (-1, self._hidden)).clone())

    def _params(self, **settings: object) -> SamplingParams:
        """None of the model's own defaults apply, since a penalty would part its answer from its logits."""
        fields = NEUTRAL_SAMPLING | {"seed": self._rng.getrandbits(62)} | settings
        return SamplingParams(**fields)  # type: ignore[arg-type]

    def _submit(self, tokens: list[int], params: SamplingParams, then: Callable[[str, Transcript], None]) -> None:
        job = _Job(len(tokens), then)

        def on_event(event: Event) -> None:
            if not isinstance(event, Failure):
                job.pieces.append(event.text)
            if isinstance(event, Failure) or event.finish_reason:
                self._ended.put((job, event))

        job.id = self._engine.submit(tokens, params, on_event)
        self._jobs[job.id] = job

    def _take_answer(self, timeout: float | None) -> None:
        try:
            job, event = self._ended.get(timeout=timeout)
        except queue.Empty:
            return
        del self._jobs[job.id]
        if isinstance(event, Failure):
            raise LoadError(f"The model could not write its answers: {event.message}")
        if transcript := self._engine.take_transcript(job.id):
            job.then("".join(job.pieces), transcript)


def _is_held_out(prompt: str) -> bool:
    return hashlib.sha256(prompt.encode()).digest()[0] % _HELD_OUT_ONE_IN == 0


def _length_before_loop(answer: list[int]) -> int:
    """A loop teaches nothing that lookup doesn't know, and would flatter any measurement."""
    seen = set()
    for start in range(len(answer) - _LOOP_TOKENS + 1):
        run = tuple(answer[start : start + _LOOP_TOKENS])
        if run in seen:
            return max(start, _LOOP_TOKENS)
        seen.add(run)
    return len(answer)
