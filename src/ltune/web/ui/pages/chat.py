"""Talking to a run's base and tuned models."""

from typing import Any, Literal

from fastapi import APIRouter
from fastapi.responses import RedirectResponse, Response
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel

from ltune.web.ui.site import Here, TheRun, url

router = APIRouter()


class Message(BaseModel):
    role: Literal["user", "assistant"]
    content: str | list[dict[str, Any]]
    """Text, or the parts of OpenAI's protocol. The server reads an image only from a data URL."""


class Turn(BaseModel):
    model: Literal["base", "tuned"]
    messages: list[Message]
    temperature: float = 0
    max_tokens: int = 256


@router.get("/run/chat")
def chat(site: Here, run: TheRun) -> Response:
    return RedirectResponse(url("/run/search", run)) if run.is_retriever else site.page("chat", run=run)


@router.post("/run/chat")
def answer(site: Here, run: TheRun, turn: Turn) -> Response:
    port = site.serve(run)
    messages = turn.messages if run.open().record.is_chat else turn.messages[-1:]  # plain text has no turns
    return EventSourceResponse(site.chat.answer(port, turn.model_copy(update={"messages": messages}).model_dump()))
