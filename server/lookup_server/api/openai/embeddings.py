"""POST /v1/embeddings."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Iterator
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field, TypeAdapter, field_validator

from lookup.pooling.base import PoolingRequest
from lookup_server.api.pooling import MAX_INPUTS, Pooled, PoolingBody, run_pooling
from lookup_server.http.body import lower

router = APIRouter()

_JSON: TypeAdapter[Any] = TypeAdapter(Any)  # It writes floats several times faster than the json module.
_VALUES_AT_ONCE = 2**15  # The event loop is held for a millisecond or two.


class EmbeddingRequest(PoolingBody):
    task = "embed"
    unsupported = {
        "messages": (),
        "embed_dtype": ("float32",),
        "endianness": ("little", "native"),
        "normalize": (),
        "use_activation": (True,),
        "embd_normalize": (2,),
        "truncation_side": ("right",),
    }

    input: list[Any] = Field(max_length=MAX_INPUTS, description="A text, token ids, or an array of either.")
    encoding_format: Annotated[Literal["float", "base64"], lower] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True

    @field_validator("input", mode="before", json_schema_input_type=str | list[int] | list[str] | list[list[int]])
    @classmethod
    def _as_inputs(cls, given: Any) -> list[Any]:
        inputs = [given] if _is_input(given) and given != [] else given
        if not isinstance(inputs, list) or not all(map(_is_input, inputs)):
            raise ValueError("Input should be a text, an array of token ids, or an array of either")
        return inputs

    def to_request(self) -> PoolingRequest:
        return PoolingRequest(
            inputs=self.input,
            dimensions=self.dimensions,
            truncate=self.truncation,
            prompt_name=self.prompt_name,
            add_special_tokens=self.add_special_tokens,
        )


def _is_input(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    pooled = await run_pooling(request, EmbeddingRequest)
    if pooled.result.values.size <= _VALUES_AT_ONCE:
        return Response(b"".join(_parts(pooled)), media_type="application/json")

    async def taking_turns() -> AsyncGenerator[bytes, None]:
        for part in _parts(pooled):
            yield part
            await asyncio.sleep(0)

    return StreamingResponse(taking_turns(), media_type="application/json")


def _parts(pooled: Pooled[EmbeddingRequest]) -> Iterator[bytes]:
    vectors = pooled.result.values
    in_base64 = pooled.body.encoding_format == "base64"
    rows = max(_VALUES_AT_ONCE // vectors.shape[1], 1)
    yield _JSON.dump_json({"object": "list", "model": pooled.model, "usage": pooled.usage})[:-1] + b',"data":['
    for first in range(0, len(vectors), rows):
        numbered = enumerate(vectors[first : first + rows], first)
        items = [
            {"object": "embedding", "index": index, "embedding": _as_base64(vector) if in_base64 else vector.tolist()}
            for index, vector in numbered
        ]
        yield (b"," if first else b"") + _JSON.dump_json(items)[1:-1]
    yield b"]}"


def _as_base64(vector: np.ndarray) -> Any:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
