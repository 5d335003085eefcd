"""/health and /metrics."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from lookup_server.api.service import service_of
from lookup_server.http.errors import ApiError
from lookup_server.http.sse import JsonResponse

router = APIRouter()


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    service = service_of(request)
    service.require_ready()
    if not service.engine.status().alive:
        raise ApiError(503, "The engine has stopped.")
    return JsonResponse({"status": "ok"})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(service_of(request).metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
