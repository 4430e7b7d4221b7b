"""The routes."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

import uvicorn
from fastapi import Depends, FastAPI
from fastapi import Request as HttpRequest
from fastapi.sse import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from ltune.errors import did_you_mean
from ltune.web.guards import Guard, server_of
from ltune.web.serving.answers import Answer
from ltune.web.serving.embeddings import Embedding
from ltune.web.serving.intake import chat_answer, text_answer
from ltune.web.serving.models import Model
from ltune.web.serving.protocol import Body, ChatBody, EmbeddingsBody, Refusal, TextBody, read
from ltune.web.serving.worker import Worker

MAX_BODY_BYTES = 2 * 2**20
_MAX_BODY_BYTES_WITH_IMAGES = 32 * 2**20
_Asking = TypeVar("_Asking", bound=Body)


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, worker: Worker) -> None:
        super().__init__(server_of(app).config)
        self._worker = worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would cancel the answers that are under way, and their clients would not learn why."""
        self._worker.close()
        await super().shutdown(sockets)


def create_server(models: dict[str, Model], worker: Worker, host: str, key: str | None) -> uvicorn.Server:
    """It runs until Ctrl-C or SIGTERM, which is raised again once it has shut down."""
    return _Server(_create_app(models, worker, host, key), worker)


async def _cancel_when_gone(http: HttpRequest, work: Answer | Embedding) -> None:
    """The server also reports a disconnection once the response is complete."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    work.cancel()


def _create_app(models: dict[str, Model], worker: Worker, host: str, key: str | None) -> ASGIApp:
    cards = {name: {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ltune"} for name in models}
    watchers: set[asyncio.Task[None]] = set()

    async def authorize(http: HttpRequest) -> None:
        given = http.headers.get("authorization", "").encode("latin-1")
        if key and not secrets.compare_digest(given, f"Bearer {key}".encode()):
            raise Refusal(
                401, "The API key is wrong or missing. Send the server's LTUNE_API_KEY.", None, "invalid_api_key"
            )

    def named(name: str) -> Model:
        if name not in models:
            problem = f"There is no model {name[:100]}.{did_you_mean(name[:100], models)} These are served: "
            raise Refusal(404, f"{problem}{', '.join(models)}.", "model", "model_not_found")
        return models[name]

    def watch(http: HttpRequest, work: Answer | Embedding) -> None:
        watchers.add(watcher := asyncio.create_task(_cancel_when_gone(http, work)))
        watcher.add_done_callback(watchers.discard)

    async def respond(
        http: HttpRequest, kind: type[_Asking], prepare: Callable[[Model, _Asking, Any], Answer]
    ) -> Response:
        content, loop = await http.body(), asyncio.get_running_loop()
        body = await asyncio.to_thread(read, kind, content)
        answer = await asyncio.to_thread(prepare, named(body.model), body, loop)
        worker.submit(answer.choices)
        watch(http, answer)
        if body.stream:
            return EventSourceResponse(answer.events())
        return JSONResponse(await answer.whole())

    app = FastAPI(dependencies=[Depends(authorize)], openapi_url=None)

    @app.exception_handler(Refusal)
    async def refuse(_: HttpRequest, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(_: HttpRequest, error: HTTPException) -> Response:
        routes = "GET /v1/models, POST /v1/chat/completions, POST /v1/completions and POST /v1/embeddings"
        return Refusal(error.status_code, f"{error.detail}. This server has {routes}.").response()

    @app.exception_handler(Exception)
    async def fail(_: HttpRequest, error: Exception) -> Response:
        return Refusal(500, f"The server failed with {type(error).__name__}. Its log has the details.").response()

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return JSONResponse(cards[named(name).name])

    @app.post("/v1/chat/completions")
    async def complete_chat(http: HttpRequest) -> Response:
        return await respond(http, ChatBody, chat_answer)

    @app.post("/v1/completions")
    async def complete_text(http: HttpRequest) -> Response:
        return await respond(http, TextBody, text_answer)

    @app.post("/v1/embeddings")
    async def embed(http: HttpRequest) -> Response:
        body = await asyncio.to_thread(read, EmbeddingsBody, await http.body())
        embedding = await asyncio.to_thread(Embedding, named(body.model), body)
        worker.submit_embedding(embedding)
        watch(http, embedding)
        outcome = await asyncio.wrap_future(embedding.outcome)
        return outcome.response() if isinstance(outcome, Refusal) else await asyncio.to_thread(JSONResponse, outcome)

    limit = _MAX_BODY_BYTES_WITH_IMAGES if any(model.network.tower for model in models.values()) else MAX_BODY_BYTES
    return Guard(app, host, limit, lambda status, message: Refusal(status, message).response())
