"""`ltune export`."""

import shlex
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from ltune.cli.arguments import Parser
from ltune.cli.console import importing
from ltune.cli.trust import add_trust_option
from ltune.errors import require
from ltune.export.formats import GGUF_TYPES, Format

_SHAPING = ("overwrite", "base", "gguf_type", "llama_cpp", "allow_mismatch")


def _parse(command: str, arguments: list[str]) -> Namespace:
    parser = Parser(command)
    parser.add_argument(
        "--format",
        choices=get_args(Format),
        help="gguf_adapter: the adapter alone, for llama-server --lora. adapter: what fit writes when it finishes.",
    )
    parser.add_argument("--output", type=Path, help="A folder, or a .gguf file. Default: inside RUN.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an earlier export.")
    parser.add_argument(
        "--base",
        choices=["dequantized", "original"],
        default="dequantized",
        help="The weights to merge into. Default: the dequantized ones, which the adapter was trained against.",
    )
    parser.add_argument(
        "--gguf_type",
        type=str.lower,
        choices=GGUF_TYPES,
        default="f16",
        help="Default: f16. Types below q8_0 need llama-quantize on the PATH.",
    )
    parser.add_argument("--llama_cpp", type=Path, help="A llama.cpp checkout whose converter writes the GGUF file.")
    parser.add_argument(
        "--allow_mismatch",
        action="store_true",
        help="Write a GGUF file although llama.cpp would space its prompts, or rotate their positions, otherwise.",
    )
    parser.add_argument(
        "--push", action="store_true", help="Push to export.repo_id. Without --format: what is already exported."
    )
    parser.add_argument("--repo_id", help="Push to this Hub repository instead.")
    add_trust_option(parser)
    options = parser.parse_args(arguments)
    require(
        options.format or options.push or options.repo_id,
        "Say what to do: --format merged, --format gguf, --format adapter or --push.",
    )
    given = [f"--{name}" for name in _SHAPING if getattr(options, name) != parser.get_default(name)]
    require(options.format or not given, f"{' and '.join(given)} would do nothing without --format. Add it.")
    return options


def main(command: str, arguments: list[str]) -> None:
    options = _parse(command, arguments)
    with importing():
        from ltune.export.export import export
        from ltune.export.push import check_access, push
        from ltune.run.locks import turn
        from ltune.run.run import Run
        from ltune.run.status import tracking

    folder, pushing = Run(options.run).folder, options.push or options.repo_id
    with turn(folder), tracking(folder, command):
        run = Run(folder.path, trust_code=options.trust_code)  # as the last turn has left it
        target = replace(run.written.export, repo_id=options.repo_id or run.written.export.repo_id)
        if pushing:
            require(target.repo_id, "The run has no export.repo_id. Give --repo_id.")
            run = run.replaced(written=replace(run.written, export=target))
        path = options.output or (folder.merged if target.merge else run.result)
        if options.format or not (options.output or (path.exists() and not run.checkpoint)):
            if pushing:
                check_access(run.written)
            kind: Any = options.format or ("merged" if target.merge else "adapter")
            path, check = export(run, kind, options.output, **{name: getattr(options, name) for name in _SHAPING})
            if check:
                print(f"Before rounding to {options.gguf_type}: {check}" if kind == "gguf" else check)
            print(f"Wrote {path}" + (", and a Modelfile for Ollama beside it" if kind == "gguf" else ""))
        if pushing:
            retry = shlex.join(
                ["ltune", "export", options.run, "--repo_id", str(target.repo_id), "--output", str(path)]
            )
            print(f"Pushed to {push(run, path, retry)}")
