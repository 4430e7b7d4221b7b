"""The keys of the `trainer` section, which are the arguments of Lightning's Trainer."""

import ast
import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

from docstring_parser import parse

OWN_DEFAULTS = {"gradient_clip_val": 1.0}


@cache
def _trainer_constructor() -> ast.FunctionDef:
    """Read from its source, since importing it imports torch."""
    package = importlib.util.find_spec("lightning")
    assert package
    assert package.origin
    source = Path(package.origin).with_name("pytorch").joinpath("trainer", "trainer.py").read_text(encoding="utf-8")
    return next(n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef) and n.name == "__init__")


def trainer_defaults() -> dict[str, Any]:
    arguments = _trainer_constructor().args
    pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return {f"trainer.{a.arg}": OWN_DEFAULTS.get(a.arg, default and ast.literal_eval(default)) for a, default in pairs}


@cache
def trainer_keys() -> dict[str, str]:
    """The arguments of Lightning's Trainer with their help."""
    constructor = _trainer_constructor()
    texts = {entry.arg_name: entry.description for entry in parse(ast.get_docstring(constructor) or "").params}
    return {f"trainer.{a.arg}": " ".join((texts.get(a.arg) or "").split()) for a in constructor.args.kwonlyargs}
