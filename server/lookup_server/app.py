"""The FastAPI application."""

from collections.abc import Sequence

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from lookup_server import playground
from lookup_server.api import openapi, operations, rerank
from lookup_server.api.anthropic import messages
from lookup_server.api.openai import chat, completions, embeddings, models, responses, tokens
from lookup_server.api.service import Models
from lookup_server.http.access import RefuseForeignOrigins, RequireKey
from lookup_server.http.errors import HANDLED, handle_error
from lookup_server.http.middleware import Observe
from lookup_server.http.rebinding import RefuseForeignHosts


def create_app(
    served: Models,
    api_keys: Sequence[str] = (),
    cors_origins: Sequence[str] = (),
    host_names: Sequence[str] | None = (),
    with_playground: bool = True,
) -> FastAPI:
    """`host_names` are the public names under which browsers may use a server that has no keys. None allows any."""
    app = FastAPI(title="lookup-server", openapi_url=None)
    for routes in (chat, completions, responses, messages, tokens, embeddings, rerank, models, operations, openapi):
        app.include_router(routes.router)
    if with_playground:
        app.include_router(playground.router)
    for kind in HANDLED:
        app.add_exception_handler(kind, handle_error)

    # The last added is the first to see a request. A browser's preflight has no key.
    app.add_middleware(RequireKey, api_keys)
    if cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
    app.add_middleware(RefuseForeignOrigins, cors_origins)
    if host_names is not None and not api_keys and "*" not in cors_origins:
        app.add_middleware(RefuseForeignHosts, host_names, cors_origins)
    app.add_middleware(Observe, served)
    return app
