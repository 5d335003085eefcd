"""GET /openapi.json. The routes read their own bodies, so FastAPI can't see the schemas."""

import functools
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from lookup_server.api.anthropic.messages_schema import CountRequest, MessagesRequest
from lookup_server.api.openai.chat_schema import ChatRequest
from lookup_server.api.openai.completions import CompletionRequest
from lookup_server.api.openai.embeddings import EmbeddingRequest
from lookup_server.api.openai.responses_schema import ResponseRequest
from lookup_server.api.openai.tokens import DetokenizeRequest, TokenizeRequest
from lookup_server.api.rerank import RERANK_PATHS, RerankRequest
from lookup_server.http.body import RequestBody
from lookup_server.http.sse import JsonResponse

router = APIRouter()

_BODIES: dict[str, type[RequestBody]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponseRequest,
    "/v1/messages": MessagesRequest,
    "/v1/messages/count_tokens": CountRequest,
    "/v1/embeddings": EmbeddingRequest,
    **dict.fromkeys(RERANK_PATHS, RerankRequest),
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
}


@router.get("/openapi.json", include_in_schema=False)
def openapi(request: Request) -> Response:
    return JsonResponse(_describe(request.app))


@functools.lru_cache(1)
def _describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=version("lookup-server"), routes=app.routes)
    references, schemas = models_json_schema(
        [(body, "validation") for body in _BODIES.values()], ref_template="#/components/schemas/{model}"
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    for path, methods in document["paths"].items():
        if "post" in methods:
            content = {"application/json": {"schema": references[_BODIES[path], "validation"]}}
            methods["post"]["requestBody"] = {"required": True, "content": content}
    return document
