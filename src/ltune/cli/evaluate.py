"""`ltune evaluate`."""

import json
from contextlib import nullcontext
from pathlib import Path

from ltune.cli.arguments import Parser, source
from ltune.cli.console import importing
from ltune.cli.model_options import add_model_argument, add_schema_option
from ltune.display import aligned
from ltune.errors import require


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    add_model_argument(parser)
    parser.add_argument(
        "--data", type=source, help="A file or other source in the run's shape. Default: the run's validation set."
    )
    parser.add_argument("--max_examples", type=int, help="Score a seeded sample of this many rows.")
    parser.add_argument("--max_new_tokens", type=int, help="Default: 1.5 times the longest reference, and 8 more.")
    parser.add_argument("--batch_size", type=int, default=128, help="The most rows at once. Default: 128.")
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        help="Your own score, such as mine.score: a function of (prediction, reference, row). It can be repeated.",
    )
    parser.add_argument("--by", metavar="COLUMN", help="Also give the scores for each value of this column.")
    parser.add_argument("--no_base", action="store_true", help="Score the tuned model alone.")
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
    parser.add_argument("--json", action="store_true", help="Print the scores as one JSON object.")
    add_schema_option(parser)
    options = parser.parse_args(arguments)

    with importing():
        from ltune.evaluation.evaluate import evaluate
        from ltune.evaluation.prompts import read_schema
        from ltune.export.reopening import open_export
        from ltune.loading.pretrained import Pretrained, open_model
        from ltune.reports.comparison import cost_table
        from ltune.reports.results import evaluation_tables, known_scores
        from ltune.run.evaluations import Evaluation, latest_evaluation, place_of
        from ltune.run.folder import RunFolder
        from ltune.run.status import tracking

    run = open_model(options.model, options.quantization, options.trust_code, options.checkpoint)
    if isinstance(run, Pretrained):
        require(options.data, f"{options.model} is no run, so it has no validation set. Give rows with --data.")
        require(not (options.export or options.train_rows), "--export and --train_rows are for a run. Remove them.")
    sizes = options.max_examples, options.max_new_tokens, options.batch_size
    models = not options.no_base, options.rank_base
    export = options.export and open_export(run, options.export)
    schema = read_schema(options.schema)
    with nullcontext() if isinstance(run, Pretrained) else tracking(run.folder, command):
        results = evaluate(
            run, options.data, *sizes, options.metric, options.by, *models, options.train_rows, export, schema
        )
    if options.json:
        print(json.dumps(results, indent=2))
        return
    places = [["Predictions", str(run.folder.predictions)], ["Report", str(run.folder.report)]]
    latest, known = latest_evaluation(run), known_scores(run)
    is_saved = bool(latest and latest.results == results)
    if options.checkpoint is not None or export or not is_saved:
        kept = RunFolder(place_of(run.folder, Evaluation(results, []))).predictions
        places, is_saved = [["Predictions", str(kept)]], kept.exists()
    tables = [*evaluation_tables(results, known)]
    if export:
        tables.append(cost_table(results, known))
    if is_saved:
        tables.append(places)
    scores, *rest = map(aligned, tables)
    print("\n\n".join([f"{scores}\nIn brackets: 95% intervals.", *rest]))
