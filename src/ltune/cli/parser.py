"""The LightningCLI that `fit`, `validate` and `inspect` share: every key of the config, and short errors."""

import textwrap
import warnings
from dataclasses import MISSING, fields
from typing import Any, NoReturn

import yaml
from jsonargparse import set_dumper, set_loader, set_parsing_settings
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from ltune.cli.keys import KEYS
from ltune.cli.main import COMMANDS
from ltune.config import Config
from ltune.config.files import check_nulls, dump_yaml, load_yaml, short_error
from ltune.config.schema import describe
from ltune.errors import UserError, require

set_parsing_settings(docstring_parse_attribute_docstrings=True)
set_loader("ltune", load_yaml, exceptions=(yaml.YAMLError,))
set_dumper("ltune", dump_yaml)


def _nested_help() -> str:
    """jsonargparse lists the keys of a section that can be null only under that section's own --help."""
    lines = ["keys of the sections that can be null:"]
    for name, key in KEYS.items():
        if name.startswith(("model.quantization.", "model.lora.", "model.adapter.")):
            default = "required" if key.default is MISSING else f"default: {dump_yaml([key.default])[2:].strip()}"
            text = f"{key.help} ({describe(key.type)}; {default})"
            lines += [f"  --{name}", textwrap.fill(text, 100, initial_indent=" " * 24, subsequent_indent=" " * 24)]
    return "\n".join(lines)


class ConfigParser(LightningArgumentParser):
    def format_help(self, *args: Any) -> str:
        return f"{super().format_help(*args)}\n{_nested_help()}\n"

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """In place of the whole usage text."""
        raise short_error(ex if isinstance(ex, UserError) else ValueError(message))


class ConfigCLI(LightningCLI):
    """Parses the command line into a `Config` (`self.settings`) and the Trainer's options."""

    def __init__(self, command: str, arguments: list[str]) -> None:
        """`arguments` have been `checked`."""
        self._arguments = arguments
        options: dict[str, Any] = {"parser_mode": "ltune", "allow_abbrev": False, "dump_header": None}
        usage = {"usage": "%(prog)s --config FILE [--key VALUE ...]", "description": f"{COMMANDS[command]}."}
        super().__init__(
            trainer_defaults={"gradient_clip_val": 1.0},
            parser_class=ConfigParser,
            parser_kwargs={"prog": f"ltune {command}", **options, **usage},
            run=False,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Config)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in self.trainer_defaults.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        with warnings.catch_warnings():
            # Lightning calls what jsonargparse has deprecated.
            warnings.filterwarnings("ignore", module="lightning|jsonargparse")
            self.config = parser.parse_args(self._arguments)
        check_nulls(self.config)
        require(self.config.trainer.accumulate_grad_batches, "trainer.accumulate_grad_batches must be at least 1.")
        require(0 <= self.config.seed_everything < 2**32, "seed_everything must be from 0 to 4294967295.")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint's hyperparameters override the command line."""

    def instantiate_classes(self) -> None:
        try:
            built = self.parser.instantiate(self.config)
        except (ValueError, TypeError, ImportError) as error:
            raise short_error(error) from None
        self.settings = Config(**{option.name: built[option.name] for option in fields(Config)})
        self.trainer_options: dict[str, Any] = dict(vars(built.trainer))
