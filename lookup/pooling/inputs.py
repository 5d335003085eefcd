"""Turns a request's texts or token ids into a model's inputs, within its length limit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from lookup.errors import RequestError
from lookup.pooling.base import PoolingRequest
from lookup.pooling.recipe import Recipe
from lookup.text.pacing import pace

_TEXTS_AT_ONCE = 64
_CHARACTERS_PER_TOKEN = 16  # more than in ordinary text
_MARGIN_TOKENS = 128  # at the end of a text's prefix, which the rest of the text could change
_TIKTOKEN_ADVICE = (
    "LangChain's OpenAIEmbeddings sends tiktoken's ids unless it is given check_embedding_ctx_length=False."
)


class Input(NamedTuple):
    tokens: np.ndarray  # int32
    types: np.ndarray | None = None  # the token type ids of a pair. None: all are 0.
    skipped: int = 0  # the first tokens, which the pooling leaves out


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around one text, or around a pair."""

    gaps: list[list[int]]  # before, between and after the texts
    gap_types: list[list[int]]
    text_types: list[int]

    @staticmethod
    def of(tokenizer: Tokenizer, texts: int) -> "Frame":
        sample = tokenizer.encode("a", "a" if texts == 2 else None)
        frame = Frame([[] for _ in range(texts + 1)], [[] for _ in range(texts + 1)], [0] * texts)
        gap = 0
        for token, token_type, text in zip(sample.ids, sample.type_ids, sample.sequence_ids, strict=True):
            if text is None:
                frame.gaps[gap].append(token)
                frame.gap_types[gap].append(token_type)
            else:
                frame.text_types[text] = token_type
                gap = text + 1
        return frame

    @property
    def size(self) -> int:
        return sum(map(len, self.gaps))

    def around(self, *texts: list[int]) -> Input:
        tokens = list(self.gaps[0])
        types = list(self.gap_types[0])
        for place, text in enumerate(texts):
            tokens += text + self.gaps[place + 1]
            types += [self.text_types[place]] * len(text) + self.gap_types[place + 1]
        return Input(np.array(tokens, np.int32), np.array(types, np.int32) if any(types) else None)


_NO_FRAME = Frame([[], []], [[], []], [0])


class InputBuilder:
    """For embedders, and for cross-encoders that take a pair of texts."""

    def __init__(self, tokenizer: Tokenizer, recipe: Recipe, max_tokens: int, vocab_size: int) -> None:
        self.max_tokens = max_tokens
        self._tokenizer = tokenizer
        self._recipe = recipe
        self._vocab_size = vocab_size
        self._frame = Frame.of(tokenizer, texts=2 if recipe.task == "rerank" else 1)

    def build(self, request: PoolingRequest) -> list[Input]:
        return list(self._pairs(request) if self._recipe.task == "rerank" else self._singles(request))

    def _singles(self, request: PoolingRequest) -> Iterator[Input]:
        frame = self._frame if request.add_special_tokens else _NO_FRAME
        room = self._limit(request, frame.size) - frame.size
        prompt = self._prompt(request)
        skipped = 0
        if prompt and not self._recipe.pools_prompt:
            skipped = len(frame.gaps[0]) + len(next(self._encode([prompt])))
        texts = self._encode([prompt + each for each in request.inputs if isinstance(each, str)])
        for index, given in enumerate(request.inputs):
            is_text = isinstance(given, str)
            tokens = next(texts) if isinstance(given, str) else self._unframed(request, index, given, frame)
            if len(tokens) > room and request.truncate is None:
                raise self._too_long(request, index, len(tokens) + frame.size)
            built = frame.around(tokens[:room])
            if not len(built.tokens):
                raise RequestError(f"{request.field}[{index}] is empty.", request.field)
            yield built._replace(skipped=min(skipped, len(built.tokens) - 1)) if is_text else built

    def _pairs(self, request: PoolingRequest) -> Iterator[Input]:
        room = self._limit(request, self._frame.size + 1) - self._frame.size
        query = next(self._encode([self._prompt(request) + (request.query or "")]))
        for index, whole in enumerate(self._encode(self._documents(request))):
            document = whole[: request.max_document_tokens]
            if len(query) + len(document) <= room:
                yield self._frame.around(query, document)
            elif request.truncate is None and request.max_document_tokens is None:
                raise self._too_long(request, index, len(query) + len(document) + self._frame.size)
            else:  # transformers' "longest first": the shorter text keeps up to half of the room.
                shorter = min(len(query), len(document), room // 2)
                of_query = shorter if len(query) <= len(document) else room - shorter
                yield self._frame.around(query[:of_query], document[: room - of_query])

    def _documents(self, request: PoolingRequest) -> list[str]:
        documents = [each for each in request.inputs if isinstance(each, str)]
        if len(documents) < len(request.inputs):
            raise RequestError(f"{request.field} must hold texts, not token ids.", request.field)
        return documents

    def _encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Without special tokens. A text that is far over the limit comes back in part, but still over the limit."""
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            pace()
            group = [self._readable_part(text) for text in texts[first : first + _TEXTS_AT_ONCE]]
            if self._recipe.lower_case:
                group = [text.lower() for text in group]
            # Unlike `encode`, it releases the GIL.
            yield from (each.ids for each in self._tokenizer.encode_batch_fast(group, add_special_tokens=False))

    def _readable_part(self, text: str) -> str:
        """Tokenizing takes a hundred times a text's size in memory, so a huge one is read only to past the limit."""
        enough = self.max_tokens + _MARGIN_TOKENS
        size = enough * _CHARACTERS_PER_TOKEN
        while size < len(text):
            pace()
            if len(self._tokenizer.encode_batch_fast([text[:size]])[0]) > enough:
                return text[:size]
            size *= 2
        return text

    def _unframed(self, request: PoolingRequest, index: int, given: Sequence[int], frame: Frame) -> list[int]:
        """Token ids without their special tokens. Another tokenizer's ids would give a meaningless vector."""
        pace()
        place = f"{request.field}[{index}]"
        tokens = list(given)
        if not tokens:
            raise RequestError(f"{place} is empty.", request.field)
        if not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            message = f"{place} must hold this model's token ids, from 0 to {self._vocab_size - 1}. {_TIKTOKEN_ADVICE}"
            raise RequestError(message, request.field)
        before, after = frame.gaps
        inner = tokens[len(before) : len(tokens) - len(after)]
        if before + inner + after != tokens:
            fault = f"which puts {before} before a text and {after} after it"
        elif request.add_special_tokens and not frame.size and not self._is_canonical(tokens[: self.max_tokens]):
            fault = "which would split their text otherwise"
        else:
            return inner
        raise RequestError(
            f"The token ids of {place} don't come from this model's tokenizer, {fault}. {_TIKTOKEN_ADVICE} "
            "To embed the ids as they are, set add_special_tokens to false.",
            request.field,
        )

    def _is_canonical(self, tokens: list[int]) -> bool:
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return bool(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids == tokens)

    def _prompt(self, request: PoolingRequest) -> str:
        prompts = self._recipe.prompts
        if request.instruction is not None:
            return request.instruction
        if request.prompt_name is None:
            return self._recipe.default_prompt
        for name, prompt in prompts.items():
            if name.casefold() == request.prompt_name.casefold():
                return prompt
        known = ", ".join(map(repr, prompts)) or "none"
        raise RequestError(f"This model has no prompt {request.prompt_name!r:.80}. It has {known}.", "prompt_name")

    def _limit(self, request: PoolingRequest, reserved: int) -> int:
        if request.truncate in (None, -1):
            return self.max_tokens
        if request.truncate is None or not reserved < request.truncate <= self.max_tokens:
            raise RequestError(
                f"truncate_prompt_tokens must be from {reserved + 1} to {self.max_tokens}, or -1 for the most.",
                "truncate_prompt_tokens",
            )
        return request.truncate

    def _too_long(self, request: PoolingRequest, index: int, tokens: int) -> RequestError:
        at_least = "at least " if tokens > self.max_tokens + _MARGIN_TOKENS else ""
        with_query = " with the query" if self._recipe.task == "rerank" else ""
        return RequestError(
            f"This model's maximum context length is {self.max_tokens} tokens. {request.field}[{index}] has "
            f"{at_least}{tokens} tokens{with_query}. Shorten it, or set truncate_prompt_tokens to -1.",
            request.field,
            "context_length_exceeded",
        )
