"""`ltune compare`."""

import json
import logging

from ltune.cli.arguments import Parser
from ltune.cli.console import importing
from ltune.display import aligned
from ltune.errors import UserError

log = logging.getLogger(__name__)


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="Run folders. The others are held against the first.")
    parser.add_argument("--data", metavar="FILE", help="Use the evaluations on this file. Default: the latest shared.")
    parser.add_argument(
        "--by", metavar="COLUMN", help="Also compare for each value of a column, or of a path like a.b."
    )
    parser.add_argument("--json", action="store_true", help="Print the comparison as one JSON object.")
    options = parser.parse_args(arguments)

    with importing():
        from ltune.reports.comparison import compare
        from ltune.reports.comparison_tables import comparison_tables
        from ltune.reports.page import write_comparison
        from ltune.reports.results import known_scores
        from ltune.run.run import Run

    runs = [Run(path) for path in options.runs]
    result = compare(runs, options.data, options.by)
    tables = comparison_tables(result, options.runs, known_scores(*runs))
    texts = [aligned(table) for table in tables]
    if not result["config"]:
        texts.append("The configs are the same.")
    if any(any(score["intervals"]) for score in result["scores"].values()):
        texts.append("In brackets: 95% intervals, from the same rows in pairs.")
    try:
        texts.append(f"Curves   {write_comparison(dict(zip(options.runs, runs, strict=True)), tables)}")
    except UserError as error:
        log.warning(f"The curves are not saved. {error}")
    print(json.dumps(result, indent=2, default=str) if options.json else "\n\n".join(texts))
