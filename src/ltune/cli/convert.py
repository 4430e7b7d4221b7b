"""`ltune convert`."""

import importlib.util
import json
import logging
from dataclasses import fields

from ltune.cli.arguments import Parser
from ltune.config.files import dump_yaml, parse_config, read_yaml
from ltune.config.recipes.conversion import Conversion, detect_system
from ltune.config.recipes.foreign import SYSTEMS
from ltune.errors import UserError, require

log = logging.getLogger(__name__)


def _base_of(name: str, revision: str) -> str | None:
    from ltune.hub import find_file

    try:
        path = find_file(name, "adapter_config.json", revision, None)
    except UserError:
        log.warning(f"The Hub did not answer, so {name} is taken for a model, not an adapter.")
        return None
    return json.loads(path.read_text(encoding="utf-8"))["base_model_name_or_path"] if path else None


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    parser.add_argument("recipe", help="A flat YAML or JSON file. The config goes to standard output.")
    parser.add_argument("--system", choices=list(SYSTEMS), help="Whose recipe it is. Default: told from its names.")
    parser.add_argument("--devices", type=int, default=1, help="How many devices it ran on, which sets its batch size.")
    parser.add_argument(
        "--objective", choices=["next_token", "dpo", "orpo"], help="Which script ran it. Default: told from its names."
    )
    options = parser.parse_args(arguments)
    require(options.devices >= 1, "--devices must be at least 1.")

    from transformers import TrainingArguments

    recipe = read_yaml(options.recipe)
    try:
        system = options.system or detect_system(recipe)
        names = [option.name for option in fields(TrainingArguments)]
        conversion = Conversion(recipe, system, options.devices, names, _base_of, options.objective)
        parse_config(conversion.config)
    except (UserError, TypeError, AttributeError) as error:
        reason = error if isinstance(error, UserError) else f"a value has the wrong type ({error})."
        raise UserError(f"{options.recipe}: {reason}") from None
    print(f"# Converted from a recipe for {SYSTEMS[system]}.\n{dump_yaml(conversion.config)}", end="")
    if isinstance(objective := conversion.config.get("objective"), dict) and not options.objective:
        log.info(f"It is taken for a recipe of {objective['name']}. --objective says otherwise.")
    if "flash_attention_2" in str(conversion.config) and not importlib.util.find_spec("flash_attn"):
        log.warning("flash-attn is not installed here. `--model.attention auto` gives the same updates without it.")
    for name, reason in conversion.left_out.items():
        log.info(f"Left out {name}: {reason}.")
