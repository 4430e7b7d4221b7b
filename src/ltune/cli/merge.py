"""`ltune merge`."""

import shlex
from pathlib import Path

from ltune.cli.arguments import Parser
from ltune.cli.console import importing
from ltune.display import aligned
from ltune.run.merged import DENSITY, METHODS, Recipe


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="Runs on one base. The result has the first's settings.")
    parser.add_argument("--weights", type=float, nargs="+", metavar="W", help="One for each run. Default: their mean.")
    parser.add_argument("--method", choices=METHODS, default="cat", help="Default: cat, the exact weighted sum.")
    parser.add_argument("--density", type=float, help=f"The fraction that a pruning method keeps. Default: {DENSITY}.")
    parser.add_argument("--rank", type=int, help="Of the result, for the svd methods. Default: the runs' highest.")
    parser.add_argument("--output", type=Path, help="The new run folder. Default: A+B, beside the first run.")
    parser.add_argument("--trust_code", action="store_true", help="Run the base model's own code, if it has any.")
    options = parser.parse_args(arguments)
    paths = [Path(path).expanduser().resolve() for path in options.runs]
    weights = options.weights or [1 / len(paths)] * len(paths)
    recipe = Recipe(list(map(str, paths)), weights, options.method, options.density, options.rank)

    with importing():
        from ltune.merge.merge import merge

    run = merge(recipe, options.output or paths[0].with_name("+".join(path.name for path in paths)), options.trust_code)
    assert run.written.model.lora
    has_rows = run.written.data.val or run.written.data.val_size
    following = shlex.join(["ltune", "evaluate" if has_rows else "chat", str(run.folder.path)])
    print(aligned([["Adapter", f"{run.result} (rank {run.written.model.lora.r})"], ["Next", following]]))
