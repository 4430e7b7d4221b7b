"""`ltune convert`."""

import importlib.util
import json
import logging
import re
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

from ltune.cli.arguments import Parser
from ltune.config import Config, DataConfig, ModelConfig
from ltune.config.files import dump_yaml, parse_config, read_yaml
from ltune.config.recipes.conversion import Conversion, detect_system
from ltune.config.recipes.foreign import SYSTEMS
from ltune.errors import UserError, first_line, require

log = logging.getLogger(__name__)


def _model_file(name: str, revision: str, filename: str, doubt: str) -> str:
    """Its text, or nothing. `doubt` is what the user hears if only the Hub could tell."""
    from ltune.hub import find_file

    try:
        path = find_file(name, filename, revision, None)
    except UserError:
        log.warning(f"The Hub did not answer, so {name} is taken for {doubt}.")
        return ""
    return path.read_text(encoding="utf-8") if path else ""


def _base_of(name: str, revision: str) -> str | None:
    text = _model_file(name, revision, "adapter_config.json", "a model, not an adapter")
    return json.loads(text)["base_model_name_or_path"] if text else None


def _has_experts(name: str, revision: str) -> bool:
    text = _model_file(name, revision, "config.json", "a dense model, not a mixture of experts")
    return any(
        int(count) > 1 for count in re.findall(r'"(?:moe_)?(?:num|n)_(?:local_|routed_)?experts":\s*(\d+)', text)
    )


def _first_row(source: dict[str, Any]) -> dict[str, Any] | None:
    """Of a stream, so that a Hub dataset is not downloaded for it."""
    from ltune.data.reading.sources import open_tables
    from ltune.data.shapes.detect import SAMPLE_ROWS, known_columns

    data = DataConfig([source], streaming=True)
    try:
        names = known_columns(None, data.rules_version)
        table = open_tables(data.sources("train")[0], "train", names, Config(ModelConfig(""), data))[0]
        return next((row.value for row in islice(table.rows(), SAMPLE_ROWS) if isinstance(row.value, dict)), None)
    except UserError as error:
        log.warning(first_line(error))
        return None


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
        choices=["next_token", "dpo", "orpo", "simpo", "kto"],
        help="Which script of TRL's or the Handbook's ran it. Default: told from its names and its data.",
    )
    options = parser.parse_args(arguments)
    require(options.devices is None or options.devices >= 1, "--devices must be at least 1.")

    from transformers import TrainingArguments

    recipe = read_yaml(options.recipe)
    try:
        system = options.system or detect_system(recipe)
        names = [option.name for option in fields(TrainingArguments)]
        folder = Path(options.recipe).parent
        conversion = Conversion(
            recipe, system, options.devices, names, _base_of, options.objective, _first_row, _has_experts, folder
        )
        parse_config(conversion.config)
    except (UserError, TypeError, AttributeError) as error:
        reason = error if isinstance(error, UserError) else f"a value has the wrong type ({error})."
        raise UserError(f"{options.recipe}: {reason}") from None
    print(f"# Converted from a recipe for {SYSTEMS[system]}.\n{dump_yaml(conversion.config)}", end="")
    if "flash_attention_2" in str(conversion.config) and not importlib.util.find_spec("flash_attn"):
        log.warning("flash-attn is not installed here. `--model.attention auto` gives the same updates without it.")
    for line in conversion.report():
        log.info(line)
