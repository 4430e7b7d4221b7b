"""The LightningCLI that `fit`, `validate` and `inspect` share: every key of the config, and short errors."""

import inspect
import re
import textwrap
import warnings
from dataclasses import MISSING, fields
from difflib import get_close_matches
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace, set_dumper, set_loader, set_parsing_settings
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from ltune.config import Config
from ltune.config.files import dump_yaml, expand_quantization, load_yaml, read_yaml, short_error
from ltune.config.foreign import hint_for
from ltune.config.schema import describe, flatten, keys
from ltune.errors import UserError, require

set_parsing_settings(docstring_parse_attribute_docstrings=True)
set_loader("ltune", load_yaml, exceptions=(yaml.YAMLError,))
set_dumper("ltune", dump_yaml)

KEYS = {key.name: key for key in keys()}
_TRAINER_KEYS = [f"trainer.{name}" for name in inspect.signature(Trainer).parameters]
_SECTIONS = {"trainer", *(name for name, key in KEYS.items() if key.section)}


def _check_key(name: str, place: str, extra: set[str]) -> None:
    """Below a key that holds a mapping or a class, anything may follow; its own checks take it from there."""
    known = [*KEYS, *_TRAINER_KEYS]
    name = name.removesuffix("+").removesuffix(".help")
    if name in {*known, *_SECTIONS, *extra} or any(name.startswith(f"{key}.") for key in known if key not in _SECTIONS):
        return
    leaf = name.rpartition(".")[2]
    # It may be misspelt, in the wrong section, or both.
    by_leaf = {key.rpartition(".")[2]: key for key in reversed(known)}
    near = get_close_matches(name, [*known, *_SECTIONS, *extra], 1, 0.85) or [
        by_leaf[match] for match in get_close_matches(leaf, by_leaf, 1)
    ]
    hint = (leaf not in by_leaf and hint_for(leaf)) or "".join(f" Did you mean {key}?" for key in near)
    raise UserError(f"{place}: unknown key {name}.{hint or ' `ltune fit --help` lists them all.'}")


def _inline(flag: str, text: str) -> Any:
    try:
        return load_yaml(text)
    except yaml.YAMLError:
        raise UserError(f"{flag}: {text} is not valid YAML.") from None


def _checked(arguments: list[str], extra: set[str]) -> list[str]:
    """Refuse unknown keys, in flags and in files, and spell out `--model.quantization TYPE`."""
    result, waiting = [], list(reversed(arguments))
    while waiting:
        argument = waiting.pop()
        flag, has_value, value = argument.partition("=")
        if flag in ("-c", "--config", "--model.quantization") and (has_value or waiting):
            value = value if has_value else waiting.pop()
            if flag != "--model.quantization":
                values = _inline(flag, value) if value.startswith("{") else read_yaml(value)
                for name in flatten(values):
                    _check_key(name, value, extra)
                result += [f"--config={value}"] if values else []
            else:
                options = expand_quantization(_inline(flag, value))
                require(isinstance(options, dict | None), f"{flag} must be nf4, fp4, int8 or none, not {value}.")
                result += [f"{flag}.{k}={v}" for k, v in options.items()] if options else [f"{flag}=null"]
            continue
        if re.fullmatch(r"--[A-Za-z][\w.+-]*", flag):
            _check_key(flag[2:], "Command line", extra | {"config", "help", "print_config"})
        result.append(argument)
    return result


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

    flags: frozenset[str] = frozenset({"ckpt_path"})
    """Keys beside the config's."""

    def __init__(self, arguments: list[str], run: bool, prog: str) -> None:
        self._arguments = arguments
        options: dict[str, Any] = {"parser_mode": "ltune", "allow_abbrev": False, "dump_header": None}
        usage = {"usage": "%(prog)s --config FILE [--key VALUE ...]"}
        super().__init__(
            trainer_defaults={"gradient_clip_val": 1.0},
            parser_class=ConfigParser,
            parser_kwargs={
                "prog": prog,
                **options,
                **(dict.fromkeys(self.subcommands(), options | usage) if run else usage),
            },
            run=run,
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
            self.config = parser.parse_args(_checked(self._arguments, set(self.flags)))
        self.command_parser = self._parser(self.config.get("subcommand"))
        self.values: Namespace = self.config.get(str(self.config.get("subcommand")), self.config)
        require(0 <= self.values.seed_everything < 2**32, "seed_everything must be from 0 to 4294967295.")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint's hyperparameters override the command line."""

    def instantiate_classes(self) -> None:
        try:
            built = self.command_parser.instantiate(self.values)
        except (ValueError, TypeError, ImportError) as error:
            raise short_error(error) from None
        self.settings = Config(**{option.name: built[option.name] for option in fields(Config)})
        self.trainer_options: dict[str, Any] = dict(vars(built.trainer))
