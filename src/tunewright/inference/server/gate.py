"""What every request passes before it is parsed: who asks, how much it sends, and whether there is room for it."""

import asyncio
import hmac
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunewright.inference.server.protocol import ApiError

MOST_BODY_BYTES, MOST_REQUESTS, BODY_SECONDS = 16 * 2**20, 256, 60


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse(error.body, error.status, {"Retry-After": "1"} if error.status == 429 else None)


class Gate:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key, self._room = app, key, MOST_REQUESTS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        self._room -= 1
        try:
            self._check(scope["method"], Headers(scope=scope))
            body = await asyncio.wait_for(_body(receive), BODY_SECONDS)
        except TimeoutError:
            await error_response(ApiError(408, f"The body took over {BODY_SECONDS} seconds."))(scope, receive, send)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        else:
            await self._until_disconnected(scope, body, receive, send)
        finally:
            self._room += 1

    def _check(self, method: str, headers: Headers) -> None:
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
            if not (matches and scheme.lower() == "bearer"):
                raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        elif not is_loopback(_hostname(headers.get("host", ""))):  # a web page can point its own name at this machine
            raise ApiError(403, "Without API_KEY, the server answers only to localhost.")
        # A browser sends other types from any page without asking.
        if method == "POST" and not headers.get("content-type", "").lower().startswith("application/json"):
            raise ApiError(415, "Send JSON, with Content-Type: application/json.")
        if self._room < 0:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "rate_limit_exceeded")

    async def _until_disconnected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Cancels the work for a client that has gone, whether or not it asked for a stream."""
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        work, gone = asyncio.ensure_future(self._app(scope, replay.get, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
            with suppress(asyncio.CancelledError):
                await work


async def _body(receive: Receive) -> bytes:
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > MOST_BODY_BYTES:
            raise ApiError(413, f"The body is over the limit of {MOST_BODY_BYTES // 2**20} MiB.")
        if not message.get("more_body"):
            return bytes(body)


def _hostname(header: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{header}").hostname or ""
    return ""
