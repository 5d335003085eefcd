"""/v1/models."""

from typing import Any

from fastapi import APIRouter, Request, Response

from lookup_server.api.service import Service, service_of
from lookup_server.http.sse import JsonResponse

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    return JsonResponse({"object": "list", "data": [_card(service_of(request))]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    service = service_of(request)
    service.require_model(name)
    return JsonResponse(_card(service))


def _card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "lookup-server",
        "max_model_len": service.max_model_len,
    }
