"""`ltune generate`."""

import json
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
        from ltune.atomic import write_text
        from ltune.display import progress_bar
        from ltune.inference.generate import complete, generate
        from ltune.inference.prompts import prompt_ids, read_prompts
        from ltune.run.loader import Run
        from ltune.run.ownership import check_rows_file

    run, sampling = Run(options.run), sampling_from(options)
    decode = run.encoder.tokenizer.decode
    if not options.input:
        prompt = prompt_ids(run, Conversation([{"role": "user", "content": options.prompt}]), options.system)
        print(printable(decode(complete(run.load(tuned=not options.base), prompt, sampling).ids)))
        return
    rows = read_prompts(run, Source.parse(options.input, "--input"), options.system)
    if options.output:
        inputs = {row.source for row in rows}
        require(
            options.output.resolve() not in {Path(name).resolve() for name in inputs}, "--output would replace --input."
        )
        check_rows_file("--output", options.output, ("line", "prompt", "response", "stopped"), inputs)
    stream = generate(run.load_fast(tuned=not options.base), [row.prompt for row in rows], sampling)
    answers = dict(iter(progress_bar("Answering", len(rows), "row", iterable=stream, leave=False)))
    lines = [
        json.dumps(
            {"line": row.line, "prompt": row.text, "response": decode(answers[n].ids), "stopped": answers[n].stopped},
            ensure_ascii=False,
        )
        for n, row in enumerate(rows)
    ]
    if options.output:
        write_text(options.output, "\n".join(lines) + "\n")
    else:
        print(printable("\n".join(lines)))
