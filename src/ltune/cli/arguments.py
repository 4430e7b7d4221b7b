"""The options of the commands that take no config."""

import argparse
from typing import Any, NoReturn

from yaml import YAMLError

from ltune.cli.main import COMMANDS
from ltune.config.values import is_existing_path, load_yaml
from ltune.errors import UserError, did_you_mean


def source(text: str) -> Any:
    """A path, or a source as a config has it: {path: a.csv, encoding: gbk}."""
    try:
        return load_yaml(text, "data.train") if text.startswith("{") and not is_existing_path(text) else text
    except YAMLError:
        raise UserError(f"{text} is not valid YAML.") from None


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, takes_run: bool = True) -> None:
        super().__init__(f"ltune {command}", description=f"{COMMANDS[command]}.", allow_abbrev=False)
        if takes_run:
            self.add_argument("run", metavar="RUN", help="The output_dir of a fit.")

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: ")[2].split()
        hint = did_you_mean(unknown[0], self._option_string_actions) if unknown else ""
        raise UserError(f"{message}.{hint} See `{self.prog} --help`.")
