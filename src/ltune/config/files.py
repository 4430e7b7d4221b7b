"""Configs as YAML files, and the paths inside them."""

import dataclasses
import os
import re
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_loader, set_parsing_settings

from ltune.config.data import Sources
from ltune.config.root import Config
from ltune.config.schema import KEYS, SECTIONS, describe, dotted, flatten
from ltune.config.values import NULLABLE, is_existing_path, load_yaml, quote_existing_paths, verbatim
from ltune.config.yaml_text import MAX_CHARACTERS, dump_yaml, in_jsonargparse
from ltune.errors import UserError, causes, require

# Otherwise, reading a config would import and build any class_path that one of its free mappings names.
set_parsing_settings(instantiate_subclass_spec_in_any=False)

__all__ = ["dump_yaml", "is_existing_path", "load_yaml"]


def _load_for_parser(text: str) -> Any:
    """It reads each plain text as YAML once more, where a name such as `#3` would be a comment."""
    value = verbatim(load_yaml(text))
    return text if value is None and text.strip().lower() not in ("", "null", "~") else value


set_loader("ltune", _load_for_parser, exceptions=(yaml.YAMLError,))


def read_text(path: str | Path) -> str:
    """No more of it than tells that it is too long."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_yaml(path: str | Path) -> dict[str, Any]:
    text = quote_existing_paths(read_text(path))
    try:
        values = load_yaml(text)
    except UserError as error:
        raise UserError(f"{path}: {error}", error.key) from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Put text with a colon in quotes." if "mapping values" in str(error.problem) else ""
        raise UserError(f"{path}{line}: this is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold keys and values, such as `model: {{name_or_path: ...}}`.")
    return values or {}


def check_sections(values: dict[str, Any]) -> None:
    for name, value in flatten(values).items():
        is_section = value == {} or (value is None and name in NULLABLE)
        require(name not in SECTIONS or is_section, f"{name} is a section, and holds keys, not {value}.", name)


def _kind(name: str) -> str:
    words = describe(KEYS[name].type)
    return re.sub(r"^(?=number|list|pair|mapping)", "a ", re.sub(r"^integer", "an integer", words))


@cache
def _parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False, parser_mode="ltune")
    parser.add_class_arguments(Config)
    return parser


def _built(value: Any, name: str) -> Any:
    if value is None and name in KEYS and name not in NULLABLE:  # jsonargparse lets any key be null
        raise UserError(f"{name} must be {_kind(name)}, not null. Leave the key out for its default.", name)
    if isinstance(value, Namespace | dict):
        entries = (vars(value) if isinstance(value, Namespace) else value).items()
        value = {key: _built(item, f"{name}.{key}") for key, item in entries}
        section = KEYS[name].section if name in KEYS else None
        return section(**value) if section else value
    if isinstance(value, list | tuple):
        return type(value)(_built(item, name) for item in value)
    return str(value) if isinstance(value, str) else value


def build_config(parsed: Namespace) -> Config:
    """From plain values: no `Verbatim` reaches a checkpoint."""
    return Config(**{option.name: _built(parsed[option.name], option.name) for option in dataclasses.fields(Config)})


def parse_config(values: dict[str, Any]) -> Config:
    """The `Config` that nested values describe. The keys that belong to Lightning are left aside."""
    check_sections(values)
    own = {name: value for name, value in values.items() if name not in ("trainer", "ckpt_path")}
    try:
        with in_jsonargparse():
            return build_config(_parser().parse_object(verbatim(own)))
    except (ArgumentError, ValueError, TypeError) as error:
        raise short_error(error) from None


def short_error(error: BaseException) -> UserError:
    """jsonargparse's messages name every member of a union that did not fit, and bury ours."""
    for cause in causes(error):
        if isinstance(cause, UserError):
            return cause
    message = str(error)
    name = ".".join(dict.fromkeys(re.findall(r'Parser key "([\w.]+)"', message)))
    if required := re.search(r"([\w.]+)['\"]? is required|arguments are required: ([\w.]+)", message):
        name = dotted(name, required[1] or required[2])
        return UserError(f"{name} is required. Set it in a --config file or as a flag.", name)
    if name in KEYS:
        values = re.findall(r"(?:Got|Given) value: (.*)", message)
        return UserError(f"{name} must be {_kind(name)}" + (f", not {values[0]}." if values else "."), name)
    if name == "trainer.logger" and not re.search(r"class_path|init_args|Problem with", message):
        return UserError(f"{name} must be csv, tensorboard, wandb, mlflow, false or a {{class_path, init_args}}.", name)
    noise = ("Does not validate", "Subtypes", "Errors", "Given value type", "Expected a <class 'NoneType'>")
    lines = dict.fromkeys(line.strip(" -") for line in message.splitlines())
    gist = " ".join(line for line in lines if not line.startswith(noise))
    gist = re.sub(r"""Parser key "([\w.]+)"|a <class '([\w.]+)'>""", r"\1\2", gist)
    return UserError(textwrap.shorten(gist, 400), name or None)


def _absolute(path: str | None) -> str | None:
    """Links are not followed: a file's name tells its format, and its target's name may not."""
    return path and os.path.abspath(Path(path).expanduser())  # noqa: PTH100


def _absolute_if_local(name: str | None) -> str | None:
    """Hub ids and literal text pass unchanged."""
    try:
        return _absolute(name) if name and Path(name).expanduser().exists() else name
    except (OSError, ValueError, RuntimeError):  # text that no file system takes for a name
        return name


def _absolute_sources(sources: Any) -> Sources | None:
    if isinstance(sources, list):
        return [_absolute_sources(source) for source in sources]  # type: ignore[misc]
    if isinstance(sources, dict):
        return sources | {"path": _absolute_sources(sources["path"])}
    return _absolute(sources) if sources and re.search(r"[*?[]", sources) else _absolute_if_local(sources)


def _absolute_objective(objective: Any) -> Any:
    """Its teacher and its judges may be folders."""

    def with_local(values: Any, key: str) -> Any:
        is_named = isinstance(values, dict) and isinstance(values.get(key), str)
        return values | {key: _absolute_if_local(values[key])} if is_named else values

    if isinstance(objective, dict) and isinstance(rewards := objective.get("rewards"), list):
        judged = [with_local(r, "model") if isinstance(r, dict) and r.get("name") == "judge" else r for r in rewards]
        objective = objective | {"rewards": judged}
    return with_local(objective, "teacher")


def with_absolute_paths(config: Config) -> Config:
    """The same config, made independent of the working directory."""

    def convert(section: Any, **converters: Any) -> Any:
        return dataclasses.replace(section, **{k: f(getattr(section, k)) for k, f in converters.items()})

    local = _absolute_if_local
    return convert(
        config,
        output_dir=_absolute,
        objective=_absolute_objective,
        model=lambda model: convert(
            model,
            name_or_path=local,
            config_name_or_path=local,
            cache_dir=_absolute,
            adapter=lambda adapter: adapter and convert(adapter, name_or_path=local),
        ),
        tokenizer=lambda tokenizer: convert(
            tokenizer,
            name_or_path=local,
            chat_template=lambda name: local(name) if name and name.endswith(".jinja") else name,
        ),
        data=lambda data: convert(data, train=_absolute_sources, val=_absolute_sources, cache_dir=_absolute),
        export=lambda export: convert(export, readme=local),
    )
