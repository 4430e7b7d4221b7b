"""What stands between the network and an app: the listening socket, and the checks that every request passes."""

import errno
import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import uvicorn
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ltune.errors import UserError, require

_SHUTDOWN_SECONDS = 3


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name.lower() == "localhost"


def _plainly(status: int, message: str) -> Response:
    return PlainTextResponse(message, status)


@dataclass
class Guard:
    """An app that refuses the requests of other sites' pages, and bodies past a limit."""

    app: ASGIApp
    host: str
    """The address that is listened on. Beyond loopback, clients may know the machine by any name."""
    max_body_bytes: int
    refusal: Callable[[int, str], Response] = _plainly
    """The response for a status and a message."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
        elif objection := self._objection(Headers(scope=scope)):
            await self.refusal(403, objection)(scope, receive, send)
        else:
            await self._call_with_limit(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if is_loopback(self.host) and not is_loopback(name):  # a site can point its own name at 127.0.0.1
            return "The Host header does not name this machine. Use localhost or 127.0.0.1."
        if origin is not None and origin.partition("://")[2] != host:
            return "The request comes from another site's page."
        return None

    async def _call_with_limit(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_refused = False

        async def reworded(message: Message) -> None:
            """Starlette's refusal does not name the limit."""
            nonlocal is_refused
            if message.get("status") == 413:
                is_refused, limit = True, f"{self.max_body_bytes / 2**20:,.10g} MiB"
                await self.refusal(413, f"The request is larger than the limit of {limit}.")(scope, receive, send)
            elif not is_refused:
                await send(message)

        with suppress(ClientDisconnect):
            await RequestBodyLimitMiddleware(self.app, self.max_body_bytes)(scope, receive, reworded)


def listen(host: str, port: int) -> socket.socket:
    """Port 0 is any free one. Clients may connect from now on, and are answered once `serve` runs."""
    require(0 <= port < 2**16, f"--port must be from 0 to 65535, not {port}.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Choose another with --port, or any free one with 0.") from None
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.") from None


def address_of(listener: socket.socket) -> str:
    """Such as http://127.0.0.1:8000. It reaches the listener from this machine."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_of(app: ASGIApp) -> uvicorn.Server:
    """It logs no requests, whose addresses may hold a token, and believes no proxy's headers."""
    return uvicorn.Server(
        uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
    )


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until Ctrl-C or SIGTERM, which is raised again once the server has shut down."""
    with listener:
        server_of(app).run([listener])
