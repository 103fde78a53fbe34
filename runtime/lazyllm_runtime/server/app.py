"""The routes."""

from collections.abc import Awaitable, Callable
from hmac import compare_digest
from time import time

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware

from lazyllm_runtime.server.api_errors import ApiError
from lazyllm_runtime.server.completion_request import require_model
from lazyllm_runtime.server.exchange import Exchange, json_response
from lazyllm_runtime.server.request_log import ID_HEADER, RequestLog
from lazyllm_runtime.server.response_request import not_stored
from lazyllm_runtime.server.service import Service


def create_app(
    service: Service, all_metrics: Callable[[], Awaitable[Collector]] | None = None, sends_id: bool = True
) -> FastAPI:
    """A replica reports `all_metrics` in place of its own, and leaves it to Ray to send a request's id."""
    settings = service.settings
    model = {"id": settings.model_name, "object": "model", "created": int(time()), "owned_by": "lazyllm-trt"}
    model["max_model_len"] = service.manifest.shape.max_context

    async def require_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode() if scheme.lower() == "bearer" else b""
        if settings.api_key is not None and not compare_digest(given, settings.api_key.encode()):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    app, api = FastAPI(openapi_url=None), APIRouter(prefix="/v1", dependencies=[Depends(require_key)])

    @api.get("/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @api.get("/models/{name:path}")
    async def describe_model(name: str) -> Response:
        require_model(name, settings)
        return json_response(model)

    @api.post("/completions")
    async def complete() -> Response:
        return Exchange(service, "completions")

    @api.post("/chat/completions")
    async def chat() -> Response:
        return Exchange(service, "chat")

    @api.post("/responses")
    async def respond() -> Response:
        return Exchange(service, "responses")

    @api.api_route("/responses/{rest:path}", methods=["GET", "DELETE"])
    @api.post("/responses/{name}/cancel")
    async def stored_response() -> Response:
        raise not_stored("this route", status=404)

    @api.post("/responses/compact")
    @api.post("/responses/input_tokens")
    async def unimplemented(request: Request) -> Response:
        raise ApiError(404, f"{request.url.path} is not implemented by this server", code="unsupported_parameter")

    @app.post("/tokenize", dependencies=[Depends(require_key)])
    async def tokenize() -> Response:
        return Exchange(service, "tokenize")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        try:
            service.check_health()
        except TimeoutError as error:
            raise ApiError(503, str(error)) from None
        return json_response({"status": "alive"})

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        if not service.has_loaded():
            raise ApiError(503, "the model has not loaded yet", headers={"Retry-After": "1"})
        return json_response({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        collector = await all_metrics() if all_metrics else service.metrics.registry
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    app.include_router(api)
    if origins := settings.cors_origins:
        app.add_middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After", ID_HEADER])
    app.add_middleware(ServerErrorMiddleware, _refuse)  # The application's own lies outside the log, and sends no id.
    app.add_middleware(RequestLog, sends_id)
    for kind in ApiError, HTTPException:
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        path = request.url.path
        hint = "; the base URL ends in /v1" if error.status_code == 404 and not path.startswith("/v1/") else ""
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {path}{hint}", headers=error.headers)
    if not isinstance(error, ApiError):
        error = ApiError(500, "the server failed; its log has the cause")
    return json_response(error.body, error.status, error.headers)
