"""`ltune doctor`."""

import json
import logging
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from ltune.cli.arguments import Parser
from ltune.cli.console import importing
from ltune.config import Config
from ltune.config.files import parse_config, with_absolute_paths
from ltune.display import aligned
from ltune.doctor.shapes import NAMED
from ltune.errors import UserError, require
from ltune.run.config_file import read_values

if TYPE_CHECKING:
    from ltune.doctor.benchmark import Figures

log = logging.getLogger(__name__)


def _read(path: str | None) -> tuple[Config | None, dict[str, Any]]:
    """The config and its `trainer` section. Its data is never read, so it need not name any."""
    if not path:
        return None, {}
    values = read_values(path)
    try:
        config = parse_config(values | {"data": {"train": "unread"} | (values.get("data") or {})})
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return with_absolute_paths(config), values.get("trainer") or {}


def _rows(title: str, figures: dict[str, "Figures"]) -> list[list[str]]:
    forms = {
        "Tokens a second": lambda f: f"{f.tokens_per_second:,.0f}",
        "Peak memory": lambda f: f"{f.peak_memory_bytes / 2**30:.2f} GiB",
        "Estimate's error": lambda f: f"{f.estimate_error:+.0%}",
        "Share of the matrix rate": lambda f: f"{f.share_of_matrix_rate:.0%} of {f.matrix_rate / 1e9:,.0f} GFLOP/s",
    }
    header = [title, "Fast path", "Plain transformers + PEFT"][: 1 + len(figures)]
    return [header, *([name, *map(form, figures.values())] for name, form in forms.items())]


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    parser.add_argument("--config", help="Check the device, dtype and model of this config.")
    parser.add_argument("--json", action="store_true", help="Print the findings as one JSON object.")
    parser.add_argument(
        "--benchmark",
        nargs="?",
        const=True,
        type=str.upper,
        choices=NAMED,
        help="Also measure speed and memory, on random weights of this size. Default: the config's model, else 0.6B.",
    )
    parser.add_argument("--only", nargs="+", metavar="WORD", help="Run the checks whose names hold one of these.")
    options = parser.parse_args(arguments)
    config, trainer = _read(options.config)

    with importing():
        from ltune.doctor.doctor import open_doctor
        from ltune.doctor.machine import unused_gpu

    show = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    with open_doctor(config, trainer) as doctor:
        known = [*doctor.checks, "benchmark"] if options.benchmark else list(doctor.checks)
        for word in options.only or ():
            require(
                any(word in name for name in known), f"--only: no check has {word} in its name: {'; '.join(known)}."
            )
        site = doctor.site
        show(f"Versions   {', '.join(map(' '.join, doctor.versions.items()))}\nDevices    {'; '.join(doctor.devices)}")
        if reason := unused_gpu():
            log.warning(reason)
        show(f"Checking {site.device.type}, where runs compute in {site.dtype}, against float32 on the CPU.\n")
        findings = []
        for name in doctor.checks:
            if any(word in name for word in options.only or [""]):
                findings.append(doctor.check(name))
                show(findings[-1])
        shape = options.benchmark if options.benchmark in NAMED else None if config else "0.6B"
        model = shape or (config and config.model.name_or_path)
        if options.benchmark:
            findings.append(doctor.benchmark(shape))
            show(findings[-1])
        if doctor.figures:
            show(f"\n{aligned(_rows(str(model), doctor.figures))}")

    statuses = [finding.status for finding in findings]
    show("\n" + ", ".join(f"{statuses.count(status)} {status}" for status in ("right", "left off", "failed")) + ".")
    if options.json:
        report = {"ok": "failed" not in statuses, "versions": doctor.versions, "devices": doctor.devices}
        report |= {"device": site.device.type, "dtype": site.dtype, "checks": [f._asdict() for f in findings]}
        if doctor.figures:
            report["benchmark"] = {"model": model} | {path: f._asdict() for path, f in doctor.figures.items()}
        print(json.dumps(report, indent=2))
    if "failed" in statuses:
        sys.exit(1)
