"""`ltune serve`."""

import logging
import os

from ltune.cli.arguments import Parser
from ltune.cli.console import importing
from ltune.cli.model_options import add_model_argument
from ltune.errors import require
from ltune.web import require_extra

log = logging.getLogger(__name__)

_KEY = "LTUNE_API_KEY"


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    add_model_argument(parser, nargs="+")
    parser.add_argument("--port", type=int, default=8000, help="Default: 8000. With 0, any free one.")
    parser.add_argument("--host", default="127.0.0.1", help=f"Default: 127.0.0.1. Beyond loopback, set {_KEY}.")
    parser.add_argument("--batch_size", type=int, default=32, help="A model's answers at once. Default: 32.")
    parser.add_argument("--max_waiting", type=int, default=128, help="More requests that may wait. Default: 128.")
    parser.add_argument(
        "--max_length", type=int, default=8192, help="The most tokens of a prompt and its answer. Default: 8192."
    )
    parser.add_argument("--cache_gib", type=float, help="For keys and values. Default: half of the free memory.")
    options = parser.parse_args(arguments)
    require(options.batch_size >= 1, "--batch_size must be at least 1.")
    require(options.max_waiting >= 0, "--max_waiting must not be negative.")
    require(options.max_length >= 2, "--max_length must be at least 2.")
    require(options.cache_gib is None or 0 < options.cache_gib < 2**20, "--cache_gib must be above 0.")
    require_extra(command)

    from ltune.web.guards import address_of, is_loopback, listen

    key = os.environ.get(_KEY, "").strip() or None
    require(key or is_loopback(options.host), f"--host {options.host} is open to others. Set {_KEY} to a secret first.")
    with listen(options.host, options.port) as listener:
        with importing():
            from ltune.web.serving.app import create_server
            from ltune.web.serving.models import load_models, open_runs
            from ltune.web.serving.worker import Worker

        models = load_models(open_runs(options.model, options.trust_code, options.quantization), options.max_length)
        memory = options.cache_gib and int(options.cache_gib * 2**30)
        worker = Worker(models, options.batch_size, options.max_waiting, memory)
        with worker.working():
            log.info(f"Serving {', '.join(models)}. Ctrl-C ends it.")
            print(f"{address_of(listener)}/v1", flush=True)
            create_server(models, worker, options.host, key).run([listener])
