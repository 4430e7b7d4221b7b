"""What a request may say, and how it is refused. A parameter is either honoured or refused, never ignored."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.responses import JSONResponse

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_ONLY = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "store": False,
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
}
"""Clients send these defaults unasked. No other value is supported."""


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error")
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False


_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Request(_Strict):
    model: str
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: list[_Stop] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    """For OpenAI's own records. It never changes an answer."""

    @model_validator(mode="before")
    @classmethod
    def _in_one_form(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {key: value for key, value in body.items() if value is not None and value != _ONLY.get(key)}
        return given | ({"stop": [given["stop"]]} if isinstance(given.get("stop"), str) else {})


class ChatRequest(Request):
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)


class TextRequest(Request):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]
    max_tokens: int = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=20)


Kind = TypeVar("Kind", bound=Request)


def read(kind: type[Kind], body: bytes) -> Kind:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"]))[:100]
    name = place.partition(".")[0] or None
    if fault["type"] == "extra_forbidden":
        but = f", other than as {json.dumps(_ONLY[place])}" if place in _ONLY else ""
        raise Refusal(400, f"{place} is not supported{but}. Remove it.", name, "unsupported_parameter")
    if name == "prompt" and fault["type"] != "missing":
        raise Refusal(400, "prompt must be one text. Send a request for each.", name)
    raise Refusal(400, f"{place or 'The body'}: {fault['msg']}.", name)
