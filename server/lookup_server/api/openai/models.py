"""/v1/models, with the fields of both OpenAI and Anthropic."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response

from lookup_server.api.service import PoolerService, Service, models_of, names_of
from lookup_server.http.sse import JsonResponse

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    models = models_of(request)
    started = models.frontend.started
    cards = [_card(service, name, started) for service in models.services for name in names_of(service)]
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return JsonResponse({"object": "list", "data": cards, **page})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    models = models_of(request)
    service, name = models.find(name)
    return JsonResponse(_card(service, name, models.frontend.started))


def _card(service: Service | PoolerService, name: str, started: int) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": started,
        "owned_by": "lookup-server",
        "task": service.task,
        "sees_images": service.sees_images,
        "root": name if name in service.adapters else service.model_name,  # For an alias, it is not the id.
        "parent": service.model_name if name in service.adapters else None,
        "max_model_len": service.max_model_len,
        "drafter": service.drafter,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": service.max_model_len,
        "max_tokens": service.max_model_len,
    }
