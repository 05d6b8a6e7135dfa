"""What every request passes. Whoever can use the UI can run programs here, so no route is left to Gradio's checks."""

import base64
import hmac
import re
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunewright.inference.server.gate import is_loopback

# The browser loads nothing from elsewhere, whatever a library asks for.
POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"
# Gradio's routes that serve a file or fetch an address. The pages need none of them.
_CLOSED = re.compile(r"/gradio_api/+(file|proxy|deep_link)")


class Gate:
    def __init__(self, app: ASGIApp, password: str | None) -> None:
        self._app, self._password = app, password

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = POLICY
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(scope, Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send_with_policy)

    def _refusal(self, scope: Scope, headers: Headers) -> PlainTextResponse | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if self._password and not self._is_logged_in(headers.get("authorization", "")):
            return PlainTextResponse("Log in.", 401, {"WWW-Authenticate": 'Basic realm="Tunewright", charset="UTF-8"'})
        if not (self._password or _is_local(host)):  # a web page can point its own name at this machine
            return PlainTextResponse("Without WEBUI_PASSWORD, the UI answers only to localhost.", 403)
        # Behind a proxy the names may differ, and then only the browser knows that the request is the page's own.
        if origin and origin.partition("://")[2] != host and headers.get("sec-fetch-site") != "same-origin":
            return PlainTextResponse("The UI takes no requests from other sites.", 403)
        return PlainTextResponse("The UI serves no files.", 403) if _CLOSED.search(scope["path"]) else None

    def _is_logged_in(self, authorization: str) -> bool:
        with suppress(ValueError):
            _, _, password = base64.b64decode(authorization.partition(" ")[2]).partition(b":")
            return hmac.compare_digest(password, str(self._password).encode())
        return False


def _is_local(host: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    return False
