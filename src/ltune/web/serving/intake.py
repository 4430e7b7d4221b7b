"""From a body to the answer that it asks for. Tokenizing and compiling a grammar are slow, so this runs in a thread."""

import asyncio
from typing import Any

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.images import pictures_in
from ltune.data.shapes.keys import Keys
from ltune.data.shapes.messages import read_conversation
from ltune.data.shapes.records import Conversation
from ltune.engine.coroutines import Request
from ltune.engine.grammars import Grammar
from ltune.engine.sampling import Sampling
from ltune.engine.tool_calls import definitions
from ltune.errors import UserError, did_you_mean, require
from ltune.evaluation.prompts import prompt_ids
from ltune.types import images_in
from ltune.web.serving.answers import Answer, ChatWriter, TextWriter
from ltune.web.serving.choices import Choice
from ltune.web.serving.models import Model
from ltune.web.serving.protocol import Body, ChatBody, NamedTool, Refusal, TextBody

_MOST_CHOICES = 1024
_MOST_IMAGES = 32
_CLIENT_KEYS = ("parsed_arguments",)
"""The `openai` client adds this copy of the arguments to a call, and sends it back with the history."""


def _sampling(model: Model, body: Body, prompt: list[int], max_tokens: int | None) -> Sampling:
    """`max_tokens` is cut to what the prompt leaves room for."""
    if (room := model.max_length - len(prompt)) < 1:
        limit = f"{model.name} takes {model.max_length:,} with the answer"
        raise Refusal(400, f"The prompt has {len(prompt):,} tokens, and {limit}.", None, "context_length_exceeded")
    size = model.network.vocabulary.size
    for name, ids in (("prompt", () if images_in(prompt) else prompt), ("logit_bias", body.logit_bias)):
        if not all(0 <= token < size for token in ids):
            raise Refusal(400, f"{name}: token ids are below {size}.", name)
    names = {"temperature", "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "seed"}
    if body.temperature:  # narrowing always leaves the likeliest token
        names |= {"top_p", "top_k", "min_p"}
    return Sampling(room if max_tokens is None else min(max_tokens, room), **body.model_dump(include=names))


def _chat(model: Model, body: ChatBody) -> tuple[list[int], Conversation]:
    try:
        chat = read_conversation(
            body.messages, None if body.tool_choice == "none" else body.tools, keys=Keys(_CLIENT_KEYS)
        )
        chat = chat._replace(variables=body.chat_template_kwargs or None)
        require(
            model.run.record.is_chat or (len(chat.messages) == 1 and not chat.variables),
            "This model was trained on plain text, so it continues a single message. Use /v1/completions.",
        )
        require(len(list(pictures_in(chat))) <= _MOST_IMAGES, f"The most images in a request are {_MOST_IMAGES}.")
        prompt = prompt_ids(model.run, chat)
    except (BadRow, UserError) as fault:
        raise Refusal(400, f"{str(fault).rstrip('.')}.", "messages") from None
    if not all(isinstance(tool["function"].get("name"), str) for tool in chat.tools or ()):
        raise Refusal(400, 'Each tool must be {"type": "function", "function": {"name": ...}}.', "tools")
    if chat.tools and not model.replies.reads_calls:
        problem = "This model's template writes no tool calls that can be read. Remove the tools."
        raise Refusal(400, problem, "tools", "unsupported_parameter")
    return prompt, chat


def _grammar(model: Model, body: ChatBody, chat: Conversation) -> Grammar | None:
    functions, schema, is_parallel = definitions(chat.tools), body.response_format.content, body.parallel_tool_calls
    if isinstance(body.tool_choice, NamedTool):
        if (name := body.tool_choice.function.name) not in functions:
            raise Refusal(400, f"tool_choice: there is no tool {name}.{did_you_mean(name, functions)}", "tool_choice")
        functions, is_parallel = {name: functions[name]}, False
    if body.tool_choice not in ("auto", "none"):
        if not functions:
            raise Refusal(400, "tool_choice requires a call, but there are no tools.", "tool_choice")
        schema = None
    elif schema is None:
        return None
    try:
        return model.grammars.build(schema, list(functions.values()), is_parallel, chat.variables)
    except UserError as error:
        raise Refusal(400, str(error), "tools" if schema is None else "response_format") from None


def chat_answer(model: Model, body: ChatBody, loop: asyncio.AbstractEventLoop) -> Answer:
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    (prompt, chat), events = _chat(model, body), asyncio.Queue[Any]()
    most = min(filter(None, (body.max_completion_tokens, body.max_tokens)), default=None)
    sampling, grammar = _sampling(model, body, prompt, most), _grammar(model, body, chat)
    requests = (Request(prompt, sampling, number, grammar, body.top_logprobs) for number in range(body.n))
    return Answer(body, [ChatWriter(Choice(model, r, False, loop, events), body, chat.tools) for r in requests])


def text_answer(model: Model, body: TextBody, loop: asyncio.AbstractEventLoop) -> Answer:
    if not (body.max_tokens or body.echo):
        raise Refusal(400, "max_tokens must be at least 1, unless echo is true.", "max_tokens")
    if len(body.prompts) * body.n > _MOST_CHOICES:
        raise Refusal(400, f"The most choices are {_MOST_CHOICES:,}. Send fewer prompts, or lower n.", "prompt")
    writers, events, scores_prompt = [], asyncio.Queue[Any](), body.echo and body.logprobs is not None
    for given in body.prompts:
        if not (prompt := model.encode(given) if isinstance(given, str) else given):
            raise Refusal(400, "prompt is empty, and this model has no token to start from.", "prompt")
        sampling = _sampling(model, body, prompt, body.max_tokens)
        text = given if isinstance(given, str) else model.decode(given)
        for number in range(body.n):
            request = Request(prompt, sampling, number, top_log_probs=body.logprobs or 0)
            writers.append(TextWriter(Choice(model, request, scores_prompt, loop, events), body, text))
    return Answer(body, writers)
