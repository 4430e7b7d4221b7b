"""`ltune sweep`: its options, checked before torch is imported."""

import json

from ltune.cli.arguments import Parser
from ltune.cli.console import importing
from ltune.cli.flags import checked
from ltune.cli.keys import check_key
from ltune.errors import UserError, require
from ltune.sweep.grid import SEGMENT_FLAG, read_axes


def main(command: str, arguments: list[str]) -> None:
    if arguments[:1] == [SEGMENT_FLAG]:
        with importing():
            from ltune.cli.trials import train_segment
        train_segment(arguments[2:], int(arguments[1]))
        return

    parser = Parser(command, takes_run=False)
    parser.epilog = "Any other flag of `ltune fit`, such as --output_dir or --trainer.max_steps, applies to all trials."
    parser.add_argument("-c", "--config", action="append", default=[], metavar="FILE", help="As for `ltune fit`.")
    parser.add_argument(
        "--over",
        action="append",
        required=True,
        metavar="KEY=A,B,C",
        help="A config key and its values. Given several times, every combination is a trial.",
    )
    parser.add_argument(
        "--factor",
        type=int,
        default=2,
        help="One in this many trials goes on to the next round. 1 trains all to the end. Default: 2.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    options, flags = parser.parse_known_args(arguments)
    require(options.factor >= 1, "--factor must be at least 1.")
    require(
        not any(flag.partition("=")[0] == "--ckpt_path" for flag in flags),
        "A sweep resumes by itself when its command is run again. Remove --ckpt_path.",
    )
    axes, common = read_axes(options.over), [*(f"--config={path}" for path in options.config), *flags]
    for key in axes:
        check_key(key, "--over", set())
    checked("fit", common)

    with importing():
        from ltune.cli.trials import sweep
        from ltune.export.export import deliver
        from ltune.run.run import Run
        from ltune.sweep.result import as_json, as_text

    result = sweep(common, axes, options.factor)
    print(json.dumps(as_json(result), indent=2) if options.json else f"\n{as_text(result)}", flush=True)
    if not result.best:
        fault = next(trial.latest.fault for trial in result.trials if trial.latest.fault)
        raise UserError(f"No trial reached its end. The first: {fault.message}")
    deliver(Run(result.best.folder.path, trust_code=True))
