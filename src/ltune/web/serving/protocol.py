"""What a request may say, and how it is refused. A parameter is either honoured or refused, never ignored."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.responses import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ONLY = {"best_of": 1, "modalities": ["text"], "suffix": ""}
"""Clients send these defaults unasked. No other value is supported."""
_CHANGE_NO_ANSWER = (
    *("user", "safety_identifier", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction"),
)
"""They are for OpenAI's own records, billing and speed."""
_FORMS = {
    "prompt": "a text, a list of token ids, or a list of either",
    "input": "a text or a list of up to 2,048, none of them empty. Token ids are not taken",
    "tool_choice": 'auto, none, required, or {"type": "function", "function": {"name": ...}}',
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        """In ASCII, since the message may quote half of a surrogate pair."""
        return Response(json.dumps(self.body), self.status, media_type="application/json")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False
    """OpenAI's padding of chunks. It changes no answer."""


_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class AnyBody(_Strict):
    model: str

    @model_validator(mode="before")
    @classmethod
    def _in_one_form(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {key: value for key, value in body.items() if value is not None and value != _ONLY.get(key)}
        given = {key: value for key, value in given.items() if key not in _CHANGE_NO_ANSWER}
        return given | ({"stop": [given["stop"]]} if isinstance(given.get("stop"), str) else {})


class Body(AnyBody):
    n: int = Field(1, ge=1, le=128)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: list[_Stop] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class _Name(_Strict):
    name: str


class NamedTool(_Strict):
    type: Literal["function"]
    function: _Name


class _JsonSchema(_Strict):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """Every schema is enforced."""


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("json_schema goes with the type json_schema, and with no other")
        return self

    @property
    def content(self) -> dict[str, Any] | None:
        """The schema that the content must fit."""
        return None if self.type == "text" else (self.json_schema or _JsonSchema.model_validate({})).schema_


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)


class TextBody(Body):
    prompt: str | Annotated[list[str] | list[int] | list[list[int]], Field(min_length=1)]
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        """Each a text, or token ids."""
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


_Text = Annotated[str, Field(min_length=1)]


class EmbeddingsBody(AnyBody):
    input: _Text | Annotated[list[_Text], Field(min_length=1, max_length=2048)]
    input_type: Literal["passage", "document", "query"] = "passage"
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    @property
    def texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input


Kind = TypeVar("Kind", bound=AnyBody)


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
    if name in _FORMS and fault["type"] != "missing":
        raise Refusal(400, f"{name} must be {_FORMS[name]}.", name)
    raise Refusal(400, f"{place or 'The body'}: {fault['msg']}.", name)
