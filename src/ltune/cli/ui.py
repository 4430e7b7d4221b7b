"""`ltune ui`."""

import logging
import os
import secrets
from pathlib import Path
from typing import Any

from ltune.cli.arguments import Parser
from ltune.config import Config
from ltune.errors import UserError, require
from ltune.web import require_extra

log = logging.getLogger(__name__)

_PORT = 8642


def parse_config_file(path: Path) -> tuple[Config, dict[str, Any]]:
    """With its `trainer` section, as `ltune fit` reads both. The pages call this in a process that may have torch."""
    from ltune.cli.fit import TrainerCLI
    from ltune.cli.flags import checked

    cli = TrainerCLI("fit", checked("fit", ["--config", str(path)]))
    return cli.settings, cli.trainer_options


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    parser.add_argument(
        "folder",
        metavar="DIR",
        nargs="?",
        type=Path,
        default=Path(),
        help="Holds the runs and the data. Default: here.",
    )
    parser.add_argument("--port", type=int, help=f"0 is any free one. Default: {_PORT}, or any if that is taken.")
    parser.add_argument("--host", default="127.0.0.1", help="The address to listen on. Default: this machine alone.")
    parser.add_argument(
        "--trust_code", action="store_true", help="Allow dotted paths and model.trust_remote_code, which run code."
    )
    options = parser.parse_args(arguments)
    folder = options.folder.expanduser().resolve()
    require(folder.is_dir(), f"There is no folder {options.folder}. Create it, or name the one that holds your runs.")
    require(os.name == "posix", "`ltune ui` stops runs with signals, which Windows lacks. Start it in WSL.")
    require_extra(command)

    from ltune.web.guards import address_of, is_loopback, listen, serve
    from ltune.web.ui.app import build_app

    try:
        listener = listen(options.host, _PORT if options.port is None else options.port)
    except UserError:
        if options.port is not None:
            raise
        listener = listen(options.host, 0)  # on a shared machine, someone else may have been first
    token = secrets.token_hex(24)
    if not is_loopback(options.host):
        log.warning("Other machines can connect, and the token and your data travel unencrypted. Prefer an SSH tunnel.")
    app = build_app(folder, token, parse_config_file, options.host, options.trust_code)
    log.info(f"Serving {folder}. Ctrl-C stops the server, and runs go on without it. Open:")
    print(f"{address_of(listener)}/?token={token}", flush=True)
    serve(app, listener)
