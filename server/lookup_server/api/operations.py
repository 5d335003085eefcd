"""/health, /metrics and /version."""

from importlib import metadata

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from lookup_server.api.service import service_of
from lookup_server.http.errors import ApiError
from lookup_server.http.sse import JsonResponse

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> Response:
    service = service_of(request)
    service.require_ready()
    if not service.engine.alive:
        raise ApiError(503, "The engine has stopped.")
    return JsonResponse({"status": "ok"})


@router.get("/version")
async def version() -> Response:
    return JsonResponse({"version": metadata.version("lookup-server")})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(service_of(request).metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
