"""The LightningCLI that `fit`, `validate` and `inspect` share: every key of the config, and short errors."""

import inspect
import warnings
from typing import Any

from jsonargparse import ArgumentError, set_dumper, set_parsing_settings
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger

from ltune.cli.main import COMMANDS
from ltune.config import Config
from ltune.config.files import build_config, short_error
from ltune.config.trainer import trainer_defaults, trainer_keys
from ltune.config.values import load_yaml
from ltune.config.yaml_text import dump_yaml, in_jsonargparse
from ltune.errors import require
from ltune.plugins import allow_working_directory
from ltune.training.loggers import LoggerName, allow_file_store

set_parsing_settings(docstring_parse_attribute_docstrings=True)
set_dumper("ltune", dump_yaml)

_OWN_TYPES = {
    "logger": LoggerName | bool | Logger | list[LoggerName | Logger] | None,
    # Without timedelta, whose serializer would save a mapping as its repr.
    "max_time": str | dict[str, int] | None,
    "val_check_interval": int | float | str | dict[str, int] | None,
}


class ConfigParser(LightningArgumentParser):
    def dump(self, cfg: Any, *args: Any, **kwargs: Any) -> str:
        """With nulls, which need not be the default."""
        with in_jsonargparse():
            return super().dump(cfg, *args, **{"skip_unset": False} | kwargs)


class ConfigCLI(LightningCLI):
    """Parses the command line into a `Config` (`self.settings`) and the Trainer's options."""

    def __init__(self, command: str, arguments: list[str]) -> None:
        """`arguments` have been `checked`."""
        self._arguments = arguments
        allow_working_directory()
        allow_file_store()
        super().__init__(
            parser_class=ConfigParser,
            parser_kwargs={
                "prog": f"ltune {command}",
                "usage": "%(prog)s --config FILE [--key VALUE ...]",
                "description": f"{COMMANDS[command]}. `--help KEY` shows one key or section.",
                "parser_mode": "ltune",
                "allow_abbrev": False,
                "exit_on_error": False,
                "dump_header": None,
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @property
    def written_trainer(self) -> dict[str, Any]:
        """The `trainer` section as plain values."""
        return load_yaml(self.parser.dump(self.config))["trainer"]

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Config)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # An argument of a later Lightning would be saved in config.yaml, and then refused as an unknown key.
        unknown = {name for name in inspect.signature(Trainer).parameters if f"trainer.{name}" not in trainer_keys()}
        parser.add_class_arguments(
            Trainer, "trainer", skip={*_OWN_TYPES, *unknown}, fail_untyped=False, instantiate=False, sub_configs=True
        )
        for name, kind in _OWN_TYPES.items():
            parser.add_argument(f"--trainer.{name}", type=kind, help=trainer_keys()[f"trainer.{name}"])
        parser.set_defaults(trainer_defaults())

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        with warnings.catch_warnings(), in_jsonargparse():
            # Lightning calls what jsonargparse has deprecated.
            warnings.filterwarnings("ignore", module="lightning|jsonargparse")
            try:
                self.config = parser.parse_args(self._arguments)
            except ArgumentError as error:
                raise short_error(error) from None
        self.settings = build_config(self.config)
        key = "trainer.accumulate_grad_batches"
        require(self.config[key], f"{key} must be at least 1.", key)

    def instantiate_classes(self) -> None:
        try:
            with in_jsonargparse():
                built = self.parser.instantiate(self.config)
        except (ArgumentError, ValueError, TypeError, ImportError) as error:
            raise short_error(error) from None
        self.trainer_options: dict[str, Any] = dict(vars(built.trainer))
