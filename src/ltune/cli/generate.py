"""`ltune generate`."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ltune.cli.arguments import Parser, source
from ltune.cli.console import importing
from ltune.cli.model_options import add_model_argument, add_schema_option
from ltune.config import Source
from ltune.data.shapes.records import Conversation
from ltune.display import printable
from ltune.errors import given_as, require

if TYPE_CHECKING:
    from ltune.engine.sampling import Sampling
    from ltune.run.run import Run

log = logging.getLogger(__name__)


def add_model_options(parser: Parser) -> None:
    add_model_argument(parser)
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
        "--min_p", type=float, default=0.0, help="Sample from tokens this likely, relative to the best."
    )
    parser.add_argument(
        "--repetition_penalty", type=float, default=1.0, help="Above 1, tokens already seen get less likely."
    )
    parser.add_argument("--seed", type=int, help="Makes sampling repeatable.")
    add_schema_option(parser)


def sampling_from(options: Namespace) -> "Sampling":
    from ltune.engine.sampling import Sampling

    require(options.max_new_tokens >= 1, "--max_new_tokens must be at least 1.")
    names = ("max_new_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed")
    return Sampling(**{name: getattr(options, name) for name in names})


def model_from(options: Namespace) -> "Run":
    from ltune.loading.pretrained import has_base, open_model

    run = open_model(options.model, options.quantization, options.trust_code)
    require(has_base(run) or not options.base, f"--base is for a run or an adapter, and {options.model} is a model.")
    return run


def report_cut(answers: str, options: Namespace) -> None:
    log.warning(
        f"{answers} cut short, at --max_new_tokens {options.max_new_tokens} or at the model's last position. "
        "Raise it for more."
    )


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", help="One prompt.")
    prompts.add_argument(
        "--input",
        type=source,
        help="A file of prompts: lines of text, or rows in the run's shape, with or without answers.",
    )
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="An image before --prompt, or alone. Repeatable."
    )
    parser.add_argument(
        "--output", type=Path, help="Where the answers to --input go, as JSON lines. Default: standard output."
    )
    parser.add_argument("--n", type=int, default=1, help="Samples for each prompt, as JSON lines. Default: 1.")
    add_model_options(parser)
    options = parser.parse_args(arguments)
    require(options.input or not options.output, "--output goes with --input.")
    require(options.input or options.image or options.prompt is not None, "Give --prompt, --image or --input.")
    require(not (options.input and options.image), "--image goes with --prompt. Rows of --input name their own.")
    require(options.input or options.image or options.prompt.strip(), "--prompt is empty.")
    require(options.n >= 1, "--n must be at least 1.")
    require(options.n == 1 or options.temperature, "Greedy answers are all the same. With --n, set --temperature too.")

    with importing():
        from ltune.atomic import json_line, write_text
        from ltune.data.shapes.images import asking, named_picture
        from ltune.engine.coroutines import Request
        from ltune.engine.generate import complete
        from ltune.evaluation.prompts import Constraint, EvalRow, prompt_ids, read_prompts, read_schema, read_tools
        from ltune.evaluation.responses import FURTHER_KEYS, KEYS, responses
        from ltune.loading.data import load_encoder
        from ltune.loading.networks import load_fast
        from ltune.run.ownership import check_rows_file

    sampling, tools, run = sampling_from(options), read_tools(options.tools), model_from(options)
    constraint = Constraint(run, read_schema(options.schema))
    if options.input:
        with given_as("--input"):
            rows = read_prompts(run, Source.parse(options.input, "--input"), options.system, tools)
    else:
        message = asking(options.prompt or "", list(map(named_picture, options.image)))
        chat = Conversation([message], tools)
        rows = [EvalRow("--prompt", 1, message["content"], prompt_ids(run, chat, options.system), [], None, chat)]
    if options.output:
        inputs = {row.source for row in rows}
        require(
            options.output.resolve() not in {Path(name).resolve() for name in inputs}, "--output would replace --input."
        )
        check_rows_file("--output", options.output, KEYS, inputs, FURTHER_KEYS)
    network = load_fast(run, tuned=not options.base).keep_dense()
    if not options.input and options.n == 1:
        answer = complete(network, Request(rows[0].prompt, sampling, grammar=constraint.grammar(chat)))
        print(printable(load_encoder(run).tokenizer.decode(answer.ids)))
        if not answer.stopped:
            report_cut("The answer was", options)
        return
    answered = responses(run, network, rows, sampling, constraint, options.n)
    lines = [json_line(row) for row in answered]
    if options.output:
        write_text(options.output, "\n".join(lines) + "\n")
    else:
        print(printable("\n".join(lines)))
    if cut := sum(not row["stopped"] for row in answered):
        report_cut(f'{cut:,} of {len(answered):,} answers, those with "stopped": false, were', options)
