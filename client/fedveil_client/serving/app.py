"""An app that answers only those who may ask."""

import secrets
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from fedveil.addresses import is_loopback
from fedveil.errors import FedveilError

_REFUSALS: dict[int | str, dict[str, Any]] = {
    401: {"description": "The token is missing or wrong."},
    503: {"description": "The site has no model yet, or cannot read its records."},
}


def guarded_app(title: str, routes: APIRouter, token: str | None) -> FastAPI:
    """The routes go under /v1, and need the token."""
    # FastAPI's own pages load their scripts from the internet.
    app = FastAPI(title=title, version=version("fedveil"), docs_url=None, redoc_url=None)

    def check_token(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if token is not None and not (given and secrets.compare_digest(given.credentials.encode(), token.encode())):
            raise HTTPException(
                401, "Send the site's token, as Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"}
            )

    @app.exception_handler(FedveilError)
    def explain(_: Request, error: FedveilError) -> Response:
        return JSONResponse({"detail": str(error)}, 400)

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        # Or a web page could point a name of its own at this machine, and read the answers with no token.
        if token is None and not is_loopback(request.headers.get("host", "")):
            return JSONResponse({"detail": "Without a token, the service answers only as localhost."}, 403)
        response = await answer(request)
        response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
        return response

    @app.get("/healthz", include_in_schema=False)
    def health() -> PlainTextResponse:
        return PlainTextResponse("ok\n")

    app.include_router(routes, prefix="/v1", dependencies=[Depends(check_token)], responses=_REFUSALS)
    return app
