"""POST /v1/rerank, in Jina's and Cohere's form, or in TEI's if the documents are sent as `texts`."""

import uuid
from typing import Any, Self

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator, model_validator

from lookup.pooling.base import PoolingRequest
from lookup_server.api.pooling import MAX_INPUTS, PoolingBody, run_pooling
from lookup_server.http.sse import Deferred, json_response

router = APIRouter()

RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking")


class RerankRequest(PoolingBody):
    task = "rerank"
    unsupported = {
        "rank_fields": ([], ["text"]),
        "max_chunks_per_doc": (1,),
        "raw_scores": (False,),
        "use_activation": (True,),
        "truncation_side": ("right",),
    }

    query: str
    documents: list[str] | None = Field(default=None, max_length=MAX_INPUTS, fail_fast=True)
    texts: list[str] | None = Field(default=None, max_length=MAX_INPUTS, fail_fast=True)
    top_n: int = Field(default=0, ge=0)  # 0 is all, as in vLLM.
    return_documents: bool = True
    return_text: bool = False  # for `texts`
    instruction: str | None = None
    max_tokens_per_doc: int = Field(default=0, ge=0)  # 0 is no limit.

    @field_validator("documents", mode="before")
    @classmethod
    def _as_texts(cls, given: Any) -> Any:
        """A document may be an object with a `text`."""
        if not isinstance(given, list):
            return given
        return [each.get("text", each) if isinstance(each, dict) else each for each in given]

    @model_validator(mode="after")
    def _has_documents(self) -> Self:
        if (self.documents is None) == (self.texts is None):
            raise ValueError("Send either documents or texts")
        return self

    @property
    def candidates(self) -> list[str]:
        return self.documents or self.texts or []

    def to_request(self) -> PoolingRequest:
        return PoolingRequest(
            inputs=self.candidates,
            query=self.query,
            instruction=self.instruction,
            truncate=self.truncation,
            max_document_tokens=self.max_tokens_per_doc or None,
            field="documents" if self.texts is None else "texts",
        )


async def rerank(request: Request) -> Response:
    pooled = await run_pooling(request, RerankRequest)
    body = pooled.body
    scores = pooled.result.values
    best_first = np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()

    def as_tei(index: int) -> dict[str, Any]:
        text = {"text": body.candidates[index]} if body.return_text else {}
        return {"index": index, "score": float(scores[index]), **text}

    def as_jina(index: int) -> dict[str, Any]:
        document = {"document": {"text": body.candidates[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": float(scores[index]), **document}

    if body.texts is not None:
        return json_response(Deferred(as_tei, best_first))
    return json_response(
        {
            "id": f"rerank-{uuid.uuid4().hex}",
            "object": "list",
            "model": pooled.model,
            "usage": pooled.usage,
            "results": Deferred(as_jina, best_first),
        }
    )


for path in RERANK_PATHS:
    router.add_api_route(path, rerank, methods=["POST"])
