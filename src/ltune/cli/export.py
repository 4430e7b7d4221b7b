"""`ltune export`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from ltune.cli.arguments import Parser
from ltune.cli.console import importing
from ltune.errors import require
from ltune.exporting.formats import GGUF_TYPES, Format


def main(command: str, arguments: list[str]) -> None:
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
        "--push", action="store_true", help="Push to export.repo_id. Without --format: what is already exported."
    )
    parser.add_argument("--repo_id", help="Push to this Hub repository instead.")
    options = parser.parse_args(arguments)

    with importing():
        from ltune.exporting.export import export
        from ltune.exporting.push import check_access, push
        from ltune.reports.stamp import is_current
        from ltune.run.loader import Run

    run, pushing = Run(options.run), options.push or options.repo_id
    require(options.format or pushing, "Say what to do: --format merged, --format gguf, --format adapter or --push.")
    shaping = ("overwrite", "base", "gguf_type", "llama_cpp")
    given = [f"--{name}" for name in shaping if getattr(options, name) != parser.get_default(name)]
    require(options.format or not given, f"{' and '.join(given)} would do nothing without --format. Add it.")
    target = replace(run.written.export, repo_id=options.repo_id or run.written.export.repo_id)
    if pushing:
        require(target.repo_id, "The run has no export.repo_id. Give --repo_id.")
        run.written = replace(run.written, export=target)
        check_access(run.written)
    path = options.output or (run.folder.merged if target.merge else run.result)
    if options.format or not (options.output or (path.exists() and not run.checkpoint)):
        kind: Any = options.format or ("merged" if target.merge else "adapter")
        path, check = export(
            run, kind, options.output, options.overwrite, options.base, options.gguf_type, options.llama_cpp
        )
        if check:
            print(f"Before rounding to {options.gguf_type}: " * (kind == "gguf") + str(check))
        print(f"Wrote {path}" + (", and a Modelfile for Ollama beside it" if kind == "gguf" else ""))
    elif not options.output:
        require(
            is_current(run, path), f"{path} holds other weights than the run now has. Add --format merged --overwrite."
        )
    if pushing:
        require(path.exists(), f"There is nothing at {path} to push. Add --format.")
        retry = shlex.join(["ltune", "export", options.run, "--repo_id", str(target.repo_id), "--output", str(path)])
        print(f"Pushed to {push(path, run.written, retry)}")
