"""POST /tokenize and /detokenize, in vLLM's form."""

from fastapi import APIRouter, Request, Response
from pydantic import Field

from lookup_server.api.conversation_schema import MAX_MESSAGES, MessageBody
from lookup_server.api.intake import take_in
from lookup_server.api.openai.chat_schema import ChatRequest
from lookup_server.api.sampling_schema import TokenIds
from lookup_server.api.service import service_of
from lookup_server.http.body import RequestBody
from lookup_server.http.errors import ApiError
from lookup_server.http.sse import JsonResponse
from lookup_server.http.visits import Visit

router = APIRouter()


class TokenizeRequest(ChatRequest):
    messages: list[MessageBody] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(RequestBody):
    tokens: TokenIds


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    service = service_of(request)

    def answer(body: TokenizeRequest, visit: Visit) -> Response:
        if (body.prompt is None) != bool(body.messages):
            raise ApiError(400, "Send either prompt or messages.", "prompt")
        if body.prompt is None:
            tokens = service.chat_format.render(body.as_chat())
        else:
            tokens = service.tokenizer.encode(body.prompt, body.add_special_tokens)
        return _held(visit, {"count": len(tokens), "max_model_len": service.max_model_len, "tokens": tokens})

    return await take_in(request, TokenizeRequest, answer)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    tokenizer = service_of(request).tokenizer

    def answer(body: DetokenizeRequest, visit: Visit) -> Response:
        if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < tokenizer.size:
            raise ApiError(400, f"tokens must hold token ids from 0 to {tokenizer.size - 1}.", "tokens")
        return _held(visit, {"prompt": tokenizer.decode(body.tokens)})

    return await take_in(request, DetokenizeRequest, answer)


def _held(visit: Visit, content: object) -> Response:
    """A client may be slow to read it."""
    response = JsonResponse(content)
    visit.hold(2 * len(response.body))
    return response
