"""The routes."""

import asyncio
import secrets
from typing import Any

from fastapi import Depends, FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp

from ltune.errors import did_you_mean
from ltune.web.guards import Guard
from ltune.web.serving.answers import Answer, ChatAnswer, TextAnswer
from ltune.web.serving.models import Model
from ltune.web.serving.orders import Order
from ltune.web.serving.protocol import ChatRequest, Refusal, TextRequest, read
from ltune.web.serving.worker import Worker

MAX_BODY_BYTES = 2 * 2**20


def _card(model: Model) -> dict[str, Any]:
    created = int(model.run.folder.config.stat().st_mtime)
    return {"id": model.name, "object": "model", "created": created, "owned_by": "ltune"}


async def _cancel_when_gone(request: Request, order: Order) -> None:
    """The server also reports a disconnection once the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    order.cancel()


def create_app(models: dict[str, Model], worker: Worker, host: str, key: str | None) -> ASGIApp:
    cards = {name: _card(model) for name, model in models.items()}
    watchers: set[asyncio.Task[None]] = set()

    async def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if key and not secrets.compare_digest(given, f"Bearer {key}".encode()):
            raise Refusal(
                401, "The API key is wrong or missing. Send the server's LTUNE_API_KEY.", None, "invalid_api_key"
            )

    def named(name: str) -> Model:
        if name not in models:
            problem = f"There is no model {name[:100]}.{did_you_mean(name[:100], models)} These are served: "
            raise Refusal(404, f"{problem}{', '.join(models)}.", "model", "model_not_found")
        return models[name]

    async def respond(request: Request, order: Order, answer: Answer) -> Response:
        worker.submit(order)
        watchers.add(watcher := asyncio.create_task(_cancel_when_gone(request, order)))
        watcher.add_done_callback(watchers.discard)
        if order.request.stream:
            return StreamingResponse(answer.events(), media_type="text/event-stream")
        return JSONResponse(await answer.whole())

    app = FastAPI(dependencies=[Depends(authorize)], openapi_url=None)

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(_: Request, error: HTTPException) -> Response:
        routes = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        return Refusal(error.status_code, f"{error.detail}. This server has {routes}.").response()

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{name}")
    async def show_model(name: str) -> Response:
        return JSONResponse(cards[named(name).name])

    @app.post("/v1/chat/completions")
    async def complete_chat(request: Request) -> Response:
        asked = read(ChatRequest, await request.body())
        if asked.top_logprobs and not asked.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        model = named(asked.model)
        prompt, chat = model.chat_prompt(asked)
        most = min(filter(None, (asked.max_completion_tokens, asked.max_tokens)), default=None)
        order = Order(model, asked, prompt, most, asked.top_logprobs if asked.logprobs else None)
        return await respond(request, order, ChatAnswer(order, chat.tools))

    @app.post("/v1/completions")
    async def complete_text(request: Request) -> Response:
        asked = read(TextRequest, await request.body())
        model, text = named(asked.model), "".join(asked.prompt)
        if not (prompt := model.run.encoder.tokenizer.encode_document(text)):
            raise Refusal(400, "prompt is empty, and this model has no token to start from.", "prompt")
        order = Order(model, asked, prompt, asked.max_tokens, asked.logprobs)
        return await respond(request, order, TextAnswer(order, len(text)))

    return Guard(app, host, MAX_BODY_BYTES, lambda status, message: Refusal(status, message).response())
