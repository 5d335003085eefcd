"""/health, /metrics and /version."""

from importlib import metadata

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from lookup_server.api.service import PoolerService, Service, models_of, names_of, require_alive
from lookup_server.http.errors import ApiError
from lookup_server.http.sse import JsonResponse
from lookup_server.metrics import render

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(request: Request, model: str | None = None) -> Response:
    """200 while any model lives, because a restart would take the others with a dead one. `?model=` asks about one."""
    models = models_of(request)
    models.require_ready()
    if model is not None:
        require_alive(_by_name(request, model))
        return JsonResponse({"status": "ok"})
    alive = {service.metrics.label: service.alive for service in models.services}
    if not any(alive.values()):
        raise ApiError(503, "The engine has stopped.")
    if len(alive) == 1 and not models.services[0].adapters:
        return JsonResponse({"status": "ok"})
    alive |= {adapter: service.alive for service in models.services for adapter in service.adapters}
    states = {name: "ok" if is_alive else "stopped" for name, is_alive in alive.items()}
    return JsonResponse({"status": "ok" if all(alive.values()) else "degraded", "models": states})


def _by_name(request: Request, name: str) -> Service | PoolerService:
    """This route needs no key, so it neither lists the names nor wants a local model's folders."""
    for service in models_of(request).services:
        if name.casefold() in map(str.casefold, [service.metrics.label, *names_of(service)]):
            return service
    raise ApiError(404, f"The model {name[:200]!r} does not exist.", "model", "model_not_found")


@router.get("/version")
async def version() -> Response:
    return JsonResponse({"version": metadata.version("lookup-server")})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    text = render([service.metrics for service in models_of(request).services])
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
