"""`ltune evaluate`."""

import json
from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path

from ltune.cli.arguments import Parser, source
from ltune.cli.console import importing
from ltune.cli.model_options import add_model_argument, add_schema_option
from ltune.display import aligned
from ltune.errors import require


def _add_comparison_options(parser: Parser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="The instruction for models that were not tuned on the task.")
    parser.add_argument("--shots", type=int, metavar="N", help="How many training rows they are shown. Default: 3.")
    parser.add_argument(
        "--against",
        type=source,
        action="append",
        default=[],
        metavar="OTHER",
        help="Also score a run, a model, an endpoint as URL#MODEL, or a file of answers. It can be repeated.",
    )
    parser.add_argument("--judge", type=source, metavar="MODEL", help="A model or an endpoint that grades the answers.")
    parser.add_argument("--rubric", metavar="TEXT", help="What the judge looks for, as text or a .txt or .md file.")
    parser.add_argument(
        "--pairwise", action="store_true", help="The judge compares the tuned answer with each other, in both orders."
    )
    parser.add_argument("--judge_tokens", type=int, metavar="N", help="The most tokens in its reply. Default: 256.")


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    add_model_argument(parser)
    parser.add_argument("--data", type=source, help="A file or other source. Default: the run's validation set.")
    parser.add_argument("--max_examples", type=int, help="Score a seeded sample of this many prompts.")
    parser.add_argument("--max_new_tokens", type=int, help="Default: 1.5 times the longest reference, and 8 more.")
    parser.add_argument("--batch_size", type=int, default=128, help="The most rows at once. Default: 128.")
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        help="Your own score, such as mine.score: a function of (prediction, reference, row). It can be repeated.",
    )
    parser.add_argument("--by", metavar="COLUMN", help="Also score each value of a column, or of a path like a.b.")
    parser.add_argument("--no_base", action="store_true", help="Leave out the base model, bare and prompted.")
    _add_comparison_options(parser)
    parser.add_argument("--rank_base", action="store_true", help="Rank the labels for the base model too. It is slow.")
    parser.add_argument(
        "--checkpoint", type=int, metavar="STEP", help="Score this step's checkpoint as the tuned model."
    )
    parser.add_argument(
        "--export", type=Path, metavar="PATH", help="Also score this GGUF file or merged model, to see what it lost."
    )
    parser.add_argument(
        "--train_rows",
        type=int,
        metavar="N",
        help="Look for the highest losses among this many training rows. Default: 256, or none with --data.",
    )
    parser.add_argument("--dimensions", type=int, metavar="N", help="A retriever searches with so many first ones.")
    parser.add_argument("--json", action="store_true", help="Print the scores as one JSON object.")
    add_schema_option(parser)
    options = parser.parse_args(arguments)

    with importing():
        from ltune.evaluation.evaluate import evaluate
        from ltune.evaluation.options import Options
        from ltune.evaluation.prompts import read_schema
        from ltune.export.reopening import open_export
        from ltune.loading.pretrained import Pretrained, open_model
        from ltune.reports.results import evaluation_tables, known_scores, rows_name
        from ltune.run.evaluations import Evaluation, latest_evaluation, place_of
        from ltune.run.folder import RunFolder
        from ltune.run.status import tracking

    run = open_model(options.model, options.quantization, options.trust_code, options.checkpoint)
    if isinstance(run, Pretrained):
        require(options.data, f"{options.model} is no run, so it has no validation set. Give rows with --data.")
        require(not (options.export or options.train_rows), "--export and --train_rows are for a run. Remove them.")
    export = options.export and open_export(run, options.export)
    flags = {field.name: getattr(options, field.name) for field in fields(Options)}
    chosen = replace(Options(**flags), export=export, schema=read_schema(options.schema))
    with nullcontext() if isinstance(run, Pretrained) else tracking(run.folder, command):
        results = evaluate(run, chosen)
    if options.json:
        print(json.dumps(results, indent=2))
        return
    places = [["Predictions", str(run.folder.predictions)], ["Report", str(run.folder.report)]]
    latest, known = latest_evaluation(run), known_scores(run)
    is_saved = bool(latest and latest.results == results)
    if options.checkpoint is not None or export or not is_saved:
        kept = RunFolder(place_of(run.folder, Evaluation(results, []))).predictions
        places, is_saved = [["Predictions", str(kept)]], kept.exists()
    tables = [*evaluation_tables(results, known), [["Scores on", rows_name(results)], *(places if is_saved else [])]]
    scores, *rest = map(aligned, tables)
    print("\n\n".join([f"{scores}\nIn brackets: 95% intervals.", *rest]))
