"""POST /v1/completions."""

import codecs
from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import field_validator

from lookup import Token
from lookup.chat.lark import Lark
from lookup.engine.params import MAX_CHOICES
from lookup.text.infill import infill
from lookup.text.tokenizer import Tokenizer
from lookup_server.api.choices import Delta
from lookup_server.api.generation import Generation, generate
from lookup_server.api.job import Job
from lookup_server.api.openai.envelope import Envelope, finite, token_id_text
from lookup_server.api.sampling_schema import ChoicesRequest
from lookup_server.api.service import Service
from lookup_server.http.errors import ApiError
from lookup_server.http.sse import Deferred

router = APIRouter()


class CompletionRequest(ChoicesRequest):
    prompt: list[Any]  # each a string or token ids
    suffix: str = ""
    add_special_tokens: bool = True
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
    body, generation = await generate(request, CompletionRequest, _job)
    return await _Completion(body, generation).respond()


def _job(service: Service, body: CompletionRequest) -> Job:
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ApiError(400, f"The number of prompts times n may be at most {MAX_CHOICES}.", "prompt")
    prompts, stop_ids = _prompts(service.tokenizer, body, service.max_model_len)
    constraint = body.constraint()
    lark = Lark({})
    limit = body.limit(least=0 if body.echo else 1)
    params = body.sampling_params(
        stop_ids,
        n=body.n,
        max_tokens=limit,
        logprobs=body.logprobs,
        prompt_logprobs=body.echo and (body.logprobs is not None or limit == 0),
        grammar=lark.source(constraint.expression(lark)) if constraint else None,
    )
    return Job(
        prompts=prompts,
        params=params,
        stream=body.stream,
        markers=frozenset() if body.skip_special_tokens else None,
        keeps_stop_string=body.include_stop_str_in_output,
        fields={"grammar": constraint.param} if constraint else {},
    )


def _prompts(tokenizer: Tokenizer, body: CompletionRequest, context: int) -> tuple[list[list[int]], list[int]]:
    """With the tokens that end an answer to them."""
    if not body.suffix:
        encode = partial(tokenizer.encode, add_special_tokens=body.add_special_tokens, must_fit=body.must_fit)
        return [body.truncated(encode(each) if isinstance(each, str) else each, context) for each in body.prompt], []
    if body.echo or not all(isinstance(prompt, str) for prompt in body.prompt):
        raise ApiError(400, "suffix needs a prompt that is text, and can't be used with echo.", "suffix")
    infills = [infill(tokenizer, prompt, body.suffix, body.must_fit) for prompt in body.prompt]
    return [body.truncated(each.prompt, context) for each in infills], infills[0].stop_ids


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
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _body: CompletionRequest

    def __init__(self, body: CompletionRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._offsets: dict[int, _Offsets] = {}

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        first = delta.index not in self._offsets
        choice = self.whole(delta)
        has_news = first or delta.pieces or delta.scored or self._token_fields(delta)
        chunks = [{**choice, "finish_reason": None}] if has_news else []
        return (
            [*chunks, self.whole(Delta(delta.index, finish_reason=reason))]
            if (reason := delta.finish_reason)
            else chunks
        )

    def whole(self, choice: Delta) -> dict[str, Any]:
        body = self._body
        text = choice.text("content")
        scored = choice.scored
        fields = self._token_fields(choice)
        first = choice.index not in self._offsets
        offsets = self._offsets.setdefault(choice.index, _Offsets())
        given = body.prompt[choice.index // body.n]
        prompt = self._generation.job.prompts[choice.index // body.n]
        if first and body.return_token_ids:
            fields["prompt_token_ids"] = prompt
        if first and body.echo:
            whole = isinstance(given, str) and body.truncate_prompt_tokens is None
            echo = given if whole else self._tokenizer.decode(prompt)
            tokens = [Token(id=prompt[0]), *choice.prompt_logprobs]
            echoed = [(token, self._tokenizer.token_bytes(token.id)) for token in tokens]
            # The tokens may start with a BOS or a space that the text lacks.
            offsets.next = len(echo) - len(b"".join(data for _, data in echoed).decode(errors="replace"))
            text = echo + text
            scored = echoed + scored
        logprobs = None if body.logprobs is None else self._logprobs(scored, offsets)
        return {
            "index": choice.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            **fields,
        }

    def _logprobs(self, scored: Sequence[tuple[Token, bytes]], offsets: _Offsets) -> dict[str, Any]:
        def likeliest(each: tuple[Token, bytes]) -> dict[str, float] | None:
            token, data = each
            if token.logprob is None:
                return None
            top: dict[str, float] = {}
            for other, logprob in token.top_logprobs:
                other_data = data if other == token.id else self._tokenizer.token_bytes(other)
                top.setdefault(self._token_text(other, other_data), finite(logprob))
            top.setdefault(self._token_text(token.id, data), finite(token.logprob))
            return top

        return {
            "tokens": [self._token_text(token.id, data) for token, data in scored],
            "token_logprobs": [None if token.logprob is None else finite(token.logprob) for token, _ in scored],
            "top_logprobs": Deferred(likeliest, scored),
            "text_offset": [offsets.take(data) for _, data in scored],
        }

    def _token_text(self, token: int, data: bytes) -> str:
        if self._body.return_tokens_as_token_ids:
            return token_id_text(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
