"""`ltune chat`."""

import logging
import sys
from contextlib import suppress

from ltune.cli.arguments import Parser
from ltune.cli.console import importing
from ltune.cli.generate import add_model_options, sampling_from
from ltune.data.shapes.records import Conversation, Message
from ltune.errors import Stopped, UserError

log = logging.getLogger(__name__)

_HELP = "/clear forgets the conversation. /exit or Ctrl-D ends it. Ctrl-C cuts an answer short."


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command)
    add_model_options(parser)
    options = parser.parse_args(arguments)

    with importing():
        from ltune.cli.streamer import Streamer
        from ltune.inference.generate import complete
        from ltune.inference.prompts import prompt_ids
        from ltune.run.loader import Run

    run, sampling = Run(options.run), sampling_from(options)
    network = run.load(tuned=not options.base)
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):  # Windows has none, and edits lines by itself
            import readline  # noqa: F401 (importing it gives `input` line editing)
        log.info(_HELP)

    history: list[Message] = []
    while True:
        try:
            text = input("> " if interactive else "").strip()
        except EOFError:
            return
        if text == "/exit":
            return
        if text == "/clear" or not run.encoder.template:
            history = []
        if text == "/help":
            log.info(_HELP)
        if text in ("", "/clear", "/help"):
            continue
        question: Message = {"role": "user", "content": text}
        try:
            prompt = prompt_ids(run, Conversation([*history, question]), options.system)
            answer = complete(network, prompt, sampling, Streamer(run))
        except UserError as error:
            log.warning(f"{error} /clear starts afresh.")
        except Stopped as stop:
            if not interactive or stop.code != 130:
                raise
            print()
        else:
            history += [question, {"role": "assistant", "content": run.encoder.plain_text(answer.ids)}]
