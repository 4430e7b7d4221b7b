"""`ltune chat`."""

import logging
import sys
from contextlib import suppress
from typing import Any

from ltune.cli.arguments import Parser
from ltune.cli.console import importing
from ltune.cli.generate import add_model_options, model_from, report_cut, sampling_from
from ltune.data.reading.rows import BadRow
from ltune.data.shapes.messages import read_conversation
from ltune.data.shapes.records import Conversation, Message
from ltune.display import printable
from ltune.errors import Stopped, UserError, require

log = logging.getLogger(__name__)

_HELP = (
    "/image FILE adds an image to your next message, which may then be empty. /clear forgets the conversation. "
    "/exit or Ctrl-D ends it. Ctrl-C cuts an answer short."
)


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    add_model_options(parser)
    options = parser.parse_args(arguments)

    with importing():
        from ltune.cli.streamer import Streamer
        from ltune.data.shapes.images import named_picture
        from ltune.engine.coroutines import Request
        from ltune.engine.generate import complete
        from ltune.engine.replies import Replies
        from ltune.evaluation.prompts import Constraint, prompt_ids, read_schema, read_tools
        from ltune.loading.data import load_encoder
        from ltune.loading.networks import load_fast

    sampling, tools, run = sampling_from(options), read_tools(options.tools), model_from(options)
    replies, constraint = Replies(load_encoder(run)), Constraint(run, read_schema(options.schema))
    prompt_ids(run, Conversation([{"role": "user", "content": "a"}], tools), options.system)  # before weights load
    if tools and not replies.reads_calls:
        log.warning("This template writes no calls that can be read, so they are shown, but cannot be answered.")
    network = load_fast(run, tuned=not options.base).keep_dense()
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):  # Windows has none, and edits lines by itself
            import readline  # noqa: F401 (importing it gives `input` line editing)
        log.info(_HELP)

    history: list[Message] = []
    calls: list[dict[str, Any]] = []
    images: list[dict[str, Any]] = []
    while True:
        try:
            text = input(f"{printable(calls[0]['function']['name']) if calls else ''}> " if interactive else "").strip()
        except EOFError:
            return
        if text == "/exit":
            return
        if text == "/clear" or not load_encoder(run).template:
            history, calls = [], []
        if text == "/help":
            log.info(_HELP)
        if text == "/clear":
            images = []
        if text.partition(" ")[0] == "/image":
            try:
                require(
                    name := text.removeprefix("/image").strip().strip("'\""), "Name a file, as in /image photo.jpg."
                )
                images.append({"type": "image", "bytes": named_picture(name).source})
            except UserError as error:
                log.warning(error)
            continue
        if text in ("/clear", "/help") or not (text or images):
            continue
        if len(calls) > 1:
            history, calls = [*history, {"role": "tool", "content": text}], calls[1:]
            continue
        content, images = [*images, {"type": "text", "text": text}] if images else text, []
        asked = [*history, {"role": "tool" if calls else "user", "content": content}]
        try:
            chat, streamer = read_conversation(asked, tools), Streamer(run)
            prompt = prompt_ids(run, chat, options.system)
            answer = complete(network, Request(prompt, sampling, grammar=constraint.grammar(chat), on_token=streamer))
            streamer.end()
        except (UserError, BadRow) as error:
            log.warning(f"{error} /clear starts afresh.")
        except Stopped as stop:
            if not interactive or stop.code != 130:
                raise
            print()
        else:
            if not answer.stopped:
                report_cut("The answer was", options)
            reply = replies.message(prompt, load_encoder(run).tokenizer.decode(answer.ids), tools)
            calls = reply.get("tool_calls", [])
            history = [
                *asked,
                reply if calls else {"role": "assistant", "content": load_encoder(run).plain_text(answer.ids)},
            ]
            if calls and interactive:
                log.info("Type each call's result, on one line.")
