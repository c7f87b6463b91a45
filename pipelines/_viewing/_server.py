"""Answers the page. It listens on loopback, only under its token, and has no route that names a file."""

import asyncio
import json
import secrets
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from beam_envlog._analysis.viewer._catalogue import Catalogue
from beam_envlog._lists._tick_files import MARKS
from beam_envlog.errors import Error
from beam_envlog.pipelines._failures import describe
from beam_envlog.pipelines._flag_names import with_flags

LOOPBACK = "127.0.0.1"
_MOST_FRAMES = 32
_MOST_BODY_BYTES, _LONGEST_CELL = 16 << 20, 10_000
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    """The port in Host is not checked, as SSH may forward another."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, given = headers.get("host", ""), scope["path"].lstrip("/").partition("/")[0]
        is_ours = host.partition(":")[0] in (LOOPBACK, "localhost") and headers.get("origin") in (
            None,
            f"http://{host}",
        )
        if is_ours and secrets.compare_digest(given.encode(), token.encode()):
            await app(scope, receive, send)
        else:
            await PlainTextResponse("Open the address that beam-envlog view has printed.", 403)(scope, receive, send)

    return guard


def _route(path: str, answer: Callable[[Request], Awaitable[str | bytes]], kind: str, method: str = "GET") -> Route:
    async def respond(request: Request) -> Response:
        try:
            content = await answer(request)
        except (Error, OSError) as error:
            return PlainTextResponse(with_flags(describe(error)[0]).encode(errors="backslashreplace"), 409, _HEADERS)
        except (LookupError, TypeError, ValueError):
            return PlainTextResponse("The server cannot make sense of this request.", 400, _HEADERS)
        return Response(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content, 200, _HEADERS, kind
        )

    return Route(path, respond, methods=[method], name=path)


async def _marks_in(request: Request) -> tuple[list[int], dict[str, str]]:
    if int(request.headers["content-length"]) > _MOST_BODY_BYTES:
        raise ValueError
    asked = json.loads(await request.body())
    places, cells = list(asked["places"]), {key: str.strip(cell) for key, cell in dict(asked["cells"]).items()}
    is_valid = all(type(place) is int and place >= 0 for place in places) and cells.get("ticked", "") in ("", "yes")
    if not is_valid or any(key not in MARKS or len(own) > _LONGEST_CELL or "\0" in own for key, own in cells.items()):
        raise ValueError
    return places, cells


def serve(
    listening: socket.socket, token: str, page: str, catalogue: Catalogue, of_command: Callable[[], dict[str, Any]]
) -> None:
    reading = ThreadPoolExecutor(1)  # Each thread has decoders of its own, which go on from where they are.

    def read(function: Callable[..., Any], *arguments: int) -> Awaitable[Any]:
        return asyncio.wrap_future(reading.submit(function, *arguments))

    async def whole_page(request: Request) -> str:
        return page

    async def changes(request: Request) -> str:
        return await run_in_threadpool(catalogue.changes_since, request.path_params["since"], of_command())

    def details(request: Request) -> Awaitable[str]:
        return read(catalogue.details, request.path_params["place"])

    def frames(request: Request) -> Awaitable[bytes]:
        place, start, stop = (request.path_params[name] for name in ("place", "start", "stop"))
        return read(catalogue.frames, place, start, min(stop, start + _MOST_FRAMES))

    async def mark(request: Request) -> str:
        await run_in_threadpool(catalogue.mark, *await _marks_in(request))
        return "{}"

    routes = [
        _route("/", whole_page, "text/html"),
        _route("/changes/{since:int}", changes, "application/json"),
        _route("/episodes/{place:int}", details, "application/json"),
        _route("/episodes/{place:int}/frames/{start:int}/{stop:int}", frames, "application/octet-stream"),
        _route("/marks", mark, "application/json", "POST"),
    ]
    app = _guarded(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token)
    quiet: dict[str, Any] = {"log_config": None, "access_log": False, "proxy_headers": False}
    uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", timeout_graceful_shutdown=2, **quiet)).run(
        [listening]
    )
