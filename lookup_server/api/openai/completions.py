"""POST /v1/completions."""

import codecs
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import field_validator

from lookup import Token
from lookup.engine.params import MAX_CHOICES
from lookup_server.api.choices import Delta
from lookup_server.api.generation import Generation, Job, generate
from lookup_server.api.openai.envelope import Envelope, finite
from lookup_server.api.openai.sampling_schema import ChoicesRequest
from lookup_server.api.service import Service
from lookup_server.http.errors import ApiError

router = APIRouter()


class CompletionRequest(ChoicesRequest):
    unsupported = {"best_of": (1,), "response_format": ({"type": "text"},), "suffix": ("",)}

    prompt: list[Any]  # each a string or token ids
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        def is_one(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})

        if is_one(prompt):
            return [prompt]
        if not isinstance(prompt, list) or not all(map(is_one, prompt)):
            raise ValueError("Input should be a string, a list of token ids, or a list of either")
        return prompt


@router.post("/v1/completions")
async def create_completion(request: Request) -> Response:
    return await _Completion(*await generate(request, CompletionRequest, _job)).respond()


def _job(service: Service, body: CompletionRequest) -> Job:
    scores_prompt = body.echo and (body.logprobs is not None or body.max_tokens == 0)
    params = body.sampling_params(
        n=body.n, max_tokens=body.max_tokens, logprobs=body.logprobs, prompt_logprobs=scores_prompt
    )
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ApiError(400, f"The number of prompts times n may be at most {MAX_CHOICES}.", "prompt")
    prompts = [service.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in body.prompt]
    return Job(prompts=prompts, params=params, stream=body.stream)


class _Offsets:
    """Where each token starts in a choice's text, in characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.next = 0

    def take(self, data: bytes) -> int:
        start = self.next
        self.next += len(self._decoder.decode(data))
        return max(0, start)


class _Completion(Envelope):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _body: CompletionRequest

    def __init__(self, body: CompletionRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._offsets: dict[int, _Offsets] = {}

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        first, choice = delta.index not in self._offsets, self.whole(delta)
        has_news = first or delta.pieces or delta.scored or delta.finish_reason or self._token_fields(delta)
        return [choice] if has_news else []

    def whole(self, choice: Delta) -> dict[str, Any]:
        body, text, scored = self._body, choice.text("content"), choice.scored
        fields, first = self._token_fields(choice), choice.index not in self._offsets
        offsets = self._offsets.setdefault(choice.index, _Offsets())
        given, prompt = body.prompt[choice.index // body.n], self._generation.job.prompts[choice.index // body.n]
        if first and body.return_token_ids:
            fields["prompt_token_ids"] = prompt
        if first and body.echo:
            echo = given if isinstance(given, str) else self._tokenizer.decode(prompt)
            tokens = [Token(id=prompt[0]), *choice.prompt_logprobs]
            echoed = [(token, self._tokenizer.token_bytes(token.id)) for token in tokens]
            # The tokens may start with a BOS or a space that the text lacks.
            offsets.next = len(echo) - len(b"".join(data for _, data in echoed).decode(errors="replace"))
            text, scored = echo + text, echoed + scored
        logprobs = None if body.logprobs is None else self._logprobs(scored, offsets)
        return {
            "index": choice.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            **fields,
        }

    def _logprobs(self, scored: Sequence[tuple[Token, bytes]], offsets: _Offsets) -> dict[str, Any]:
        def likeliest(token: Token, data: bytes) -> dict[str, float]:
            top: dict[str, float] = {}
            for other, logprob in token.top_logprobs:
                top.setdefault(
                    _spelling(data if other == token.id else self._tokenizer.token_bytes(other)), finite(logprob)
                )
            top.setdefault(_spelling(data), finite(token.logprob))
            return top

        return {
            "tokens": [_spelling(data) for _, data in scored],
            "token_logprobs": [None if token.logprob is None else finite(token.logprob) for token, _ in scored],
            "top_logprobs": [None if token.logprob is None else likeliest(token, data) for token, data in scored],
            "text_offset": [offsets.take(data) for _, data in scored],
        }


def _spelling(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
