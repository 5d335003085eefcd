"""POST /tokenize and /detokenize, and GET /tokenizer_info, in vLLM's form."""

from fastapi import APIRouter, Request, Response
from pydantic import Field

from lookup_server.api.conversation_schema import MAX_MESSAGES, MessageBody
from lookup_server.api.openai.chat_schema import ChatRequest
from lookup_server.api.preprocessing import preprocess
from lookup_server.api.sampling_schema import TokenIds
from lookup_server.api.service import models_of
from lookup_server.api.unsupported import UNSUPPORTED
from lookup_server.http.body import RequestBody
from lookup_server.http.errors import ApiError
from lookup_server.http.in_flight import InFlightRequest
from lookup_server.http.sse import JsonResponse

router = APIRouter()

_OF_A_CONVERSATION = (
    *("tools", "documents", "chat_template_kwargs", "continue_final_message", "verbosity"),
    *("reasoning_effort", "reasoning", "enable_thinking", "thinking"),
)


class TokenizeRequest(ChatRequest):
    messages: list[MessageBody] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool | None = None  # By default, only a prompt gets them.


class DetokenizeRequest(RequestBody):
    unsupported = UNSUPPORTED

    tokens: TokenIds
    skip_special_tokens: bool = False


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    service = models_of(request).generator(request.query_params.get("model"))
    return JsonResponse(service.tokenizer.info())


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    def answer(body: TokenizeRequest, request_state: InFlightRequest) -> Response:
        service = models_of(request).generator(body.model)
        if (body.prompt is None) != bool(body.messages):
            raise ApiError(400, "Send either prompt or messages.", "prompt")
        if body.prompt is None:
            if body.add_special_tokens:
                message = "add_special_tokens needs a prompt. The chat template writes those of messages."
                raise ApiError(400, message, "add_special_tokens", "unsupported_parameter")
            tokens = body.prompt_tokens(service, body.as_chat(service))
        else:
            for name in _OF_A_CONVERSATION:
                if name in body.model_fields_set and getattr(body, name):
                    raise ApiError(400, f"{name} needs messages, not a prompt.", name, "unsupported_parameter")
            encoded = service.tokenizer.encode(body.prompt, body.add_special_tokens is not False)
            tokens = body.truncated(encoded, service.max_model_len)
        return _counted_response(
            request_state, {"count": len(tokens), "max_model_len": service.max_model_len, "tokens": tokens}
        )

    return await preprocess(request, TokenizeRequest, answer)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    def answer(body: DetokenizeRequest, request_state: InFlightRequest) -> Response:
        tokenizer = models_of(request).generator(body.model).tokenizer
        if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < tokenizer.size:
            raise ApiError(400, f"tokens must hold token ids from 0 to {tokenizer.size - 1}.", "tokens")
        skipped = tokenizer.special_ids if body.skip_special_tokens else frozenset()
        return _counted_response(
            request_state, {"prompt": tokenizer.decode([token for token in body.tokens if token not in skipped])}
        )

    return await preprocess(request, DetokenizeRequest, answer)


def _counted_response(request_state: InFlightRequest, content: object) -> Response:
    """It counts against the memory budget, since a client may be slow to read it."""
    response = JsonResponse(content)
    request_state.hold(2 * len(response.body))
    return response
