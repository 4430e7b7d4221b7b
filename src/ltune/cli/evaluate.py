"""`ltune evaluate`."""

import json
from pathlib import Path

from ltune.cli.arguments import Parser, source
from ltune.cli.console import importing
from ltune.display import aligned


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command)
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
    parser.add_argument(
        "--trust_code", action="store_true", help="Import the objective and data code that the run names."
    )
    options = parser.parse_args(arguments)

    with importing():
        from ltune.exporting.reopening import open_export
        from ltune.inference.evaluate import evaluate
        from ltune.reports.comparison import cost_table
        from ltune.reports.results import evaluation_tables, read_evaluation
        from ltune.run.evaluations import Evaluation, place_of
        from ltune.run.folder import RunFolder
        from ltune.run.loader import Run

    run = Run(options.run, trust_code=options.trust_code, step=options.checkpoint)
    sizes = options.max_examples, options.max_new_tokens, options.batch_size
    models = not options.no_base, options.rank_base
    export = options.export and open_export(run, options.export)
    results = evaluate(run, options.data, *sizes, options.metric, options.by, *models, options.train_rows, export)
    if options.json:
        print(json.dumps(results, indent=2))
        return
    places = [["Predictions", str(run.folder.predictions)], ["Report", str(run.folder.report)]]
    is_saved = read_evaluation(run) == results
    if options.checkpoint is not None or export:
        kept = RunFolder(place_of(run.folder, Evaluation(results, []))).predictions
        places, is_saved = [["Predictions", str(kept)]], kept.exists()
    cost = [cost_table(results)] if export else []
    scores, *others = map(aligned, [*evaluation_tables(results), *cost, *[places] * is_saved])
    print("\n\n".join([f"{scores}\nIn brackets: 95% intervals.", *others]))
