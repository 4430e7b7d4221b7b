"""`ltune generate`."""

from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from ltune.cli.arguments import Parser, source
from ltune.cli.console import importing
from ltune.config import Source
from ltune.data.shapes.records import Conversation
from ltune.display import printable
from ltune.errors import require

if TYPE_CHECKING:
    from ltune.inference.generate import Sampling


def add_model_options(parser: Parser) -> None:
    parser.add_argument("--base", action="store_true", help="Use the model that training started from.")
    parser.add_argument("--system", help="A system prompt in place of the run's.")
    parser.add_argument("--tools", type=Path, metavar="FILE", help="A JSON file of the tools that the model may call.")
    parser.add_argument("--max_new_tokens", type=int, default=256, help="Default: 256.")
    parser.add_argument("--temperature", type=float, default=0.0, help="Default: 0, which is greedy.")
    parser.add_argument(
        "--top_p", type=float, default=1.0, help="Sample from the likeliest tokens that add up to this."
    )
    parser.add_argument("--top_k", type=int, default=0, help="Sample from this many likeliest tokens.")
    parser.add_argument(
        "--repetition_penalty", type=float, default=1.0, help="Above 1, tokens already seen get less likely."
    )
    parser.add_argument("--seed", type=int, help="Makes sampling repeatable.")


def sampling_from(options: Namespace) -> "Sampling":
    from ltune.inference.generate import Sampling

    return Sampling(**{option.name: getattr(options, option.name) for option in fields(Sampling)})


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command)
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompt", help="One prompt.")
    prompts.add_argument(
        "--input",
        type=source,
        help="A file of prompts: lines of text, or rows in the run's shape, with or without answers.",
    )
    parser.add_argument(
        "--output", type=Path, help="Where the answers to --input go, as JSON lines. Default: standard output."
    )
    add_model_options(parser)
    options = parser.parse_args(arguments)
    require(options.input or not options.output, "--output goes with --input.")
    require(options.input or options.prompt.strip(), "--prompt is empty.")

    with importing():
        from ltune.atomic import json_line, write_text
        from ltune.inference.generate import complete
        from ltune.inference.prompts import prompt_ids, read_prompts, read_tools
        from ltune.inference.responses import FURTHER_KEYS, KEYS, responses
        from ltune.run.loader import Run
        from ltune.run.ownership import check_rows_file

    run, sampling, tools = Run(options.run), sampling_from(options), read_tools(options.tools)
    if not options.input:
        prompt = prompt_ids(run, Conversation([{"role": "user", "content": options.prompt}], tools), options.system)
        answer = complete(run.load(tuned=not options.base).keep_dense(), prompt, sampling)
        print(printable(run.encoder.tokenizer.decode(answer.ids)))
        return
    rows = read_prompts(run, Source.parse(options.input, "--input"), options.system, tools)
    if options.output:
        inputs = {row.source for row in rows}
        require(
            options.output.resolve() not in {Path(name).resolve() for name in inputs}, "--output would replace --input."
        )
        check_rows_file("--output", options.output, KEYS, inputs, FURTHER_KEYS)
    answered = responses(run, run.load_fast(tuned=not options.base).keep_dense(), rows, sampling)
    lines = [json_line(row) for row in answered]
    if options.output:
        write_text(options.output, "\n".join(lines) + "\n")
    else:
        print(printable("\n".join(lines)))
