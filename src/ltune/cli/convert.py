"""`ltune convert`."""

import importlib.util
import logging
from pathlib import Path

from ltune.cli.arguments import Parser
from ltune.config.files import dump_yaml, parse_config, read_yaml
from ltune.convert.conversion import convert, detect_system
from ltune.convert.foreign import SYSTEMS
from ltune.convert.lookups import read_row
from ltune.convert.sampling import SCRIPTS
from ltune.errors import UserError, require

log = logging.getLogger(__name__)


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    parser.add_argument("recipe", help="A YAML or JSON file. The config goes to standard output.")
    parser.add_argument("--system", choices=list(SYSTEMS), help="Whose recipe it is. Default: told from its names.")
    parser.add_argument(
        "--devices",
        type=int,
        help="How many devices it ran on, which sets its batch size. Default: what it says, or 1.",
    )
    parser.add_argument(
        "--objective",
        choices=["next_token", "dpo", "orpo", "simpo", "kto", "contrastive", *SCRIPTS],
        help="Which script of TRL's, the Handbook's or LLARA's ran it. Default: told from its names and its data.",
    )
    parser.add_argument(
        "--rows", metavar="FILE", help="A data file in the shape of the recipe's data, for when that cannot be read."
    )
    parser.add_argument("--teacher", help="For distillation: a run, a model or an adapter. Default: the recipe's.")
    options = parser.parse_args(arguments)
    require(options.devices is None or options.devices >= 1, "--devices must be at least 1.")

    recipe = read_yaml(options.recipe)
    stand_in = options.rows and read_row({"path": options.rows})
    try:
        system = options.system or detect_system(recipe)
        folder = Path(options.recipe).parent
        conversion = convert(recipe, system, options.devices, options.objective, folder, stand_in, options.teacher)
        parse_config(conversion.config)
    except (UserError, TypeError, AttributeError) as error:
        reason = error if isinstance(error, UserError) else f"a value has the wrong type ({error})."
        raise UserError(f"{options.recipe}: {reason}") from None
    print(f"# Converted from a recipe for {SYSTEMS[system]}.\n{dump_yaml(conversion.config)}", end="")
    if "flash_attention_2" in str(conversion.config) and not importlib.util.find_spec("flash_attn"):
        log.warning("flash-attn is not installed here. `--model.attention auto` gives the same updates without it.")
    for line in conversion.report():
        log.info(line)
