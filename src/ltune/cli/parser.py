"""The LightningCLI that `fit`, `validate` and `inspect` share: every key of the config, and short errors."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NoReturn

from jsonargparse import set_dumper, set_parsing_settings
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger

from ltune.cli.flags import is_read_as_flag
from ltune.cli.help import entry
from ltune.cli.keys import KEYS, NULLABLE, SECTIONS
from ltune.cli.main import COMMANDS
from ltune.config import Config, OptimizerConfig
from ltune.config.files import add_config_arguments, check_nulls, dump_yaml, short_error
from ltune.config.parts import OBJECTIVE_ROWS, Part
from ltune.config.trainer import OWN_DEFAULTS
from ltune.errors import UserError, require
from ltune.plugins import allow_working_directory
from ltune.training.loggers import LoggerName, allow_file_store

set_parsing_settings(docstring_parse_attribute_docstrings=True)
set_dumper("ltune", dump_yaml)


def _nested_help() -> str:
    """jsonargparse lists the keys of a section that can be null only under that section's own --help."""
    entries = (entry(name) for name in KEYS if name.startswith(NULLABLE))
    return "\n".join(["keys of the sections that can be null:", *entries, "", "`--help KEY` shows one key or section."])


@contextmanager
def _only_variables_of_keys() -> Iterator[None]:
    """The parser would also take one such as LTUNE_DATA, for the file of a whole section."""
    names = (f"LTUNE_{key.replace('.', '__').upper()}" for key in (*SECTIONS, *filter(is_read_as_flag, KEYS), "config"))
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


class ConfigParser(LightningArgumentParser):
    def format_help(self, *args: Any) -> str:
        return f"{super().format_help(*args)}\n{_nested_help()}\n"

    def dump(self, cfg: Any, *args: Any, **kwargs: Any) -> str:
        """With the learning rate that the objective comes to."""
        if cfg.get("optimizer.lr", 0) is None:
            cfg, objective = cfg.clone(), Part.parse(cfg["objective"], "objective", OBJECTIVE_ROWS)
            cfg["optimizer.lr"] = OptimizerConfig().for_objective(objective.name).lr
        return super().dump(cfg, *args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """In place of the whole usage text."""
        raise short_error(ex if isinstance(ex, UserError) else ValueError(message))


class ConfigCLI(LightningCLI):
    """Parses the command line into a `Config` (`self.settings`) and the Trainer's options."""

    def __init__(self, command: str, arguments: list[str]) -> None:
        """`arguments` have been `checked`."""
        self._arguments = arguments
        allow_working_directory()
        allow_file_store()
        options: dict[str, Any] = {"parser_mode": "ltune", "allow_abbrev": False, "dump_header": None}
        options |= {"default_env": True, "env_prefix": "LTUNE"}
        usage = {"usage": "%(prog)s --config FILE [--key VALUE ...]", "description": f"{COMMANDS[command]}."}
        usage["usage"] += "\n       %(prog)s RUN [--trust_code] [--key VALUE ...]" * (command == "validate")
        super().__init__(
            trainer_defaults=OWN_DEFAULTS,
            parser_class=ConfigParser,
            parser_kwargs={"prog": f"ltune {command}", **options, **usage},
            run=False,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_config_arguments(parser)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(
            Trainer, "trainer", skip={"logger"}, fail_untyped=False, instantiate=False, sub_configs=True
        )
        parser.add_argument(
            "--trainer.logger",
            type=LoggerName | bool | Logger | list[LoggerName | Logger] | None,
            help="csv, tensorboard, wandb, mlflow, a {class_path, init_args}, a list of these, or false.",
        )
        parser.set_defaults({f"trainer.{name}": value for name, value in self.trainer_defaults.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        with warnings.catch_warnings(), _only_variables_of_keys():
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
