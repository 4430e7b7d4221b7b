"""Configs as YAML files, and the paths inside them."""

import dataclasses
import json
import os
import re
import textwrap
from functools import cache, reduce
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_loader, set_parsing_settings

from ltune.config.data import Sources
from ltune.config.earlier import BEFORE_THESE_KEYS
from ltune.config.root import Config
from ltune.config.schema import Key, describe, flatten, keys
from ltune.errors import UserError, causes, require

# Otherwise, reading a config would import and build any class_path that one of its free mappings names.
set_parsing_settings(instantiate_subclass_spec_in_any=False)

TEXT_KEYS = {"revision", "code_revision", "template_date", "subset", "split", "sheet", "encoding"}
_PLAIN_SECTIONS = {"trainer", "model", "model.speed", "data", "tokenizer", "optimizer", "checkpoint", "export"}
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """YAML as people mean it: 2e-4 is a number, a commit or a date is text, and no key comes twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
            if key.value in TEXT_KEYS and isinstance(value, yaml.ScalarNode) and value.tag != _TAG + "null":
                value.tag = _TAG + "str"
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Dumper.add_representer(tuple, yaml.SafeDumper.represent_list)
_Loader.add_constructor(_TAG + "timestamp", lambda _, node: node.value)


def expand_quantization(value: Any) -> Any:
    """Spell out the short forms of `model.quantization`."""
    if value is False or (isinstance(value, str) and value.lower() in ("none", "null")):
        return None
    return {"type": value} if isinstance(value, str) else value


def is_adapter_name(value: Any) -> bool:
    """The short form of `model.adapter`, rather than the section itself, inline or as a file."""
    return isinstance(value, str) and not re.fullmatch(r"(?s)null|\s*\{.*|.*\.(ya?ml|json)", value)


@cache
def _keys_with_defaults() -> set[str]:
    """Those for which nothing, as under a heading with only comments, cannot mean null."""
    return {"trainer", *(key.name for key in keys() if key.section or not describe(key.type).endswith("null"))}


def _drop_empty(node: yaml.Node, prefix: str = "") -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    names = [key.value for key, _ in node.value]
    for entry in [entry for entry in node.value if names.count(entry[0].value) == 1]:
        name, value = f"{prefix}{entry[0].value}", entry[1]
        _drop_empty(value, f"{name}.")
        is_blank = value.tag == _TAG + "null" and (not value.value or name in _PLAIN_SECTIONS)
        if name in _keys_with_defaults() and (is_blank or (name in _PLAIN_SECTIONS and value.value == [])):
            node.value.remove(entry)


class Verbatim(str):
    """A flag's value that is text, though YAML would read it as a mapping."""


def load_yaml(text: str) -> Any:
    if isinstance(text, Verbatim):
        return text
    if (node := yaml.compose(text, _Loader)) is None:
        return None
    _drop_empty(node)
    values = _Loader("").construct_document(node)
    model = values.get("model") if isinstance(values, dict) else None
    if isinstance(model, dict) and "quantization" in model:
        model["quantization"] = expand_quantization(model["quantization"])
    if isinstance(model, dict) and is_adapter_name(model.get("adapter")):
        model["adapter"] = {"name_or_path": model["adapter"]}
    return values


def _load_value(text: str) -> Any:
    """The parser reads each text as YAML once more, where a prompt such as `# Be brief` would be a comment."""
    value = load_yaml(text)
    return text if value is None and text.strip().lower() not in ("", "null", "~") else value


set_loader("ltune", _load_value, exceptions=(yaml.YAMLError,))


def dump_yaml(values: Any, inline: bool = False) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110, default_flow_style=inline)


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        values = load_yaml(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: this is not valid YAML: {error.problem}.") from None
    except (UnicodeDecodeError, yaml.YAMLError):
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold keys and values, such as `model: {{name_or_path: ...}}`.")
    return values or {}


def check_sections(values: dict[str, Any]) -> None:
    for name, value in flatten(values).items():
        require(name not in _PLAIN_SECTIONS or value == {}, f"{name} is a section, and holds keys, not {value}.")


def check_nulls(parsed: Namespace) -> None:
    """jsonargparse lets any key be null."""
    values = flatten(parsed.as_dict())
    for key in keys():
        if values.get(key.name, True) is None and not describe(key.type).endswith("null"):
            raise UserError(f"{key.name} must be {_kind(key)}, not null. Leave the key out for its default.")


def _kind(key: Key) -> str:
    return re.sub(r"^(?=number|list|pair|mapping)", "a ", re.sub(r"^integer", "an integer", describe(key.type)))


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_class_arguments(Config)
    parser.set_defaults({"optimizer.lr": None})  # the section's default has settled on one, which would count as given


@cache
def _parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False, parser_mode="ltune")
    add_config_arguments(parser)
    return parser


def parse_config(values: dict[str, Any]) -> Config:
    """The `Config` that nested values describe. The keys that belong to Lightning are left aside."""
    parser = _parser()
    check_sections(values)
    try:
        parsed = parser.parse_object({k: v for k, v in values.items() if k not in ("trainer", "ckpt_path")})
        check_nulls(parsed)
        return Config(**vars(parser.instantiate(parsed)))
    except (ArgumentError, ValueError, TypeError) as error:
        raise short_error(error) from None


def _is_new_name(output_dir: str, checkpoint: Path) -> bool:
    """The first release has its folder's name in checkpoints alone. Unpickling one would import torch."""
    try:
        with ZipFile(checkpoint) as archive:
            settings = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    except (OSError, BadZipFile, StopIteration):
        return False
    return output_dir.encode() not in settings and not Path(output_dir, "run.json").exists()


def run_folder_keys(path: str | Path, values: dict[str, Any]) -> dict[str, Any]:
    """What a run's own config.yaml means without saying it: the folder that holds it, and the keys that it predates."""
    folder = Path(path).resolve().parent
    marks = sum((folder / name).exists() for name in ("run.json", "tokenizer", "metrics.csv", "checkpoints/last.ckpt"))
    try:
        record = json.loads((folder / "run.json").read_bytes())
        is_run, written = "data_fingerprint" in record, record.get("output_dir")
    except (OSError, ValueError, AttributeError, TypeError):
        is_run, written = marks >= 3, None
    if not is_run or Path(path).resolve().name != "config.yaml":
        return {}
    flat = flatten(values)
    implied = {
        k: v for k, v in BEFORE_THESE_KEYS.items() if not written and flat.keys().isdisjoint({k, k.rpartition(".")[0]})
    }
    named = values.get("output_dir")
    is_edited = named and (named != written if written else _is_new_name(str(named), folder / "checkpoints/last.ckpt"))
    return implied | ({} if is_edited else {"output_dir": str(folder)})


def read_config(path: str | Path) -> Config:
    """The `Config` in a YAML file, without its `trainer` section."""
    values = read_yaml(path)
    for name, value in run_folder_keys(path, values).items():
        *sections, leaf = name.split(".")
        reduce(lambda section, part: section.setdefault(part, {}), sections, values)[leaf] = value
    try:
        return parse_config(values)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def short_error(error: BaseException) -> UserError:
    """jsonargparse's messages name every member of a union that did not fit, and bury ours."""
    for cause in causes(error):
        if isinstance(cause, UserError):
            return cause
    message = re.sub(r"\b(?:fit|validate)\.", "", str(error))
    if required := re.search(r"(?:Option|Key) ['\"]([\w.]+)['\"] is required|arguments are required: (.+)", message):
        return UserError(f"{required[1] or required[2]} is required. Set it in a --config file or as a flag.")
    name = ".".join(dict.fromkeys(re.findall(r'Parser key "([\w.]+)"', message)))
    if key := next((key for key in keys() if key.name == name), None):
        values = re.findall(r"(?:Got|Given) value: (.*)", message)
        return UserError(f"{name} must be {_kind(key)}" + (f", not {values[0]}." if values else "."))
    if name == "trainer.logger" and not re.search(r"class_path|init_args|Problem with", message):
        return UserError(f"{name} must be csv, tensorboard, wandb, mlflow, false or a {{class_path, init_args}}.")
    noise = ("Does not validate", "Subtypes", "Errors", "Given value type", "Expected a <class 'NoneType'>")
    lines = dict.fromkeys(line.strip(" -") for line in message.splitlines())
    return UserError(textwrap.shorten(" ".join(line for line in lines if not line.startswith(noise)), 400))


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


def with_absolute_paths(config: Config) -> Config:
    """The same config, made independent of the working directory."""

    def convert(section: Any, **converters: Any) -> Any:
        return dataclasses.replace(section, **{k: f(getattr(section, k)) for k, f in converters.items()})

    local = _absolute_if_local
    return convert(
        config,
        output_dir=_absolute,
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
