"""/v1/models, with the fields of both OpenAI and Anthropic."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response

from lookup_server.api.service import Service, service_of
from lookup_server.http.sse import JsonResponse

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    service = service_of(request)
    page = {"has_more": False, "first_id": service.names[0], "last_id": service.names[-1]}
    return JsonResponse({"object": "list", "data": [_card(service, name) for name in service.names], **page})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    service = service_of(request)
    return JsonResponse(_card(service, service.require_model(name)))


def _card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "lookup-server",
        "max_model_len": service.max_model_len,
        "drafter": service.drafter,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": service.max_model_len,
        "max_tokens": service.max_model_len,
    }
