"""Who gets in: whoever has the token of the printed address, which a cookie then remembers."""

import secrets
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ltune.web.ui.site import problem

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'self'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_LOCKED = "Open the address that `ltune ui` printed, with its token. Each start of the server makes a new one."


@dataclass
class Access:
    app: ASGIApp
    token: str

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(errors="replace"), self.token.encode())

    def _in_place_of_the_page(self, request: Request) -> Response | None:
        cookie = f"ltune-{request.url.port or 80}"  # a browser shares cookies between ports
        if self._is_token(request.query_params.get("token", "")):
            address = request.url.remove_query_params("token")
            path = f"/{address.path.lstrip('/')}"
            response = RedirectResponse(f"{path}?{address.query}" if address.query else path, 303)
            response.set_cookie(cookie, self.token, httponly=True, samesite="lax")
            return response
        is_known = self._is_token(request.cookies.get(cookie, "")) or request.url.path.startswith("/static/")
        return None if is_known else problem(request, 403, "This page needs its token", _LOCKED)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        response = self._in_place_of_the_page(Request(scope)) if scope["type"] == "http" else None
        await (response or self.app)(scope, receive, with_headers)
