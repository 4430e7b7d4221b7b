"""YAML as people mean it, and within limits. Every YAML that ltune reads goes through this loader."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from jsonargparse import _loaders_dumpers

from ltune.errors import require

MAX_CHARACTERS = 1_000_000
"""With its aliases written out."""
MAX_ALIASED_VALUES = 2_000
MAX_DEPTH = 32
TAG = "tag:yaml.org,2002:"

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBERS = {
    "int": rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F]+)",
    "float": rf"[-+]?(?:(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?|\.(?i:inf|nan))",
}
"""In place of YAML 1.1's, where 016 is 14, 1:30 is 90, and 2e-4 is text."""


class Verbatim(str):
    """Text that jsonargparse leaves alone. It reads a plain `str` as YAML once more, even one that was quoted."""

    __slots__ = ()


class _Loader(yaml.SafeLoader):
    """It counts as it goes, so nothing large is ever built."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own class attribute)
        first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(TAG) in ("null", "bool", "merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        require(len(text) <= MAX_CHARACTERS, f"YAML may have at most {MAX_CHARACTERS:,} characters.")
        super().__init__(text)
        self._depth = 0
        self._aliased = Counter(characters=len(text))
        self._finished: set[yaml.Node] = set()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_alias, line = self.check_event(yaml.AliasEvent), self.peek_event().start_mark.line + 1
        self._depth += 1
        self._check_depth(self._depth)
        node = super().compose_node(parent, index)
        if is_alias:
            require(node in self._finished, f"The YAML alias on line {line} lies inside the value that it names.")
            self._count(node, self._depth)
        self._depth -= 1
        self._finished.add(node)
        return node

    def _check_depth(self, depth: int) -> None:
        require(depth <= MAX_DEPTH, f"YAML may nest at most {MAX_DEPTH} levels deep.")

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._check_depth(depth)
        self._aliased.update(values=1, characters=len(node.value))
        require(
            self._aliased["values"] <= MAX_ALIASED_VALUES and self._aliased["characters"] <= MAX_CHARACTERS,
            f"YAML aliases may repeat at most {MAX_ALIASED_VALUES:,} values, "
            f"to {MAX_CHARACTERS:,} characters in all. Use fewer of them.",
        )
        if isinstance(node, yaml.CollectionNode):
            for entry in node.value:
                for child in entry if isinstance(entry, tuple) else [entry]:
                    self._count(child, depth + 1)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):  # such as `!!int many`, or a number of 5,000 digits
            problem = f"{str(node.value)[:40]} is no {node.tag.removeprefix(TAG)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader`, or a reader of YAML 1.1, would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Unescaped, these three line breaks would be read back as spaces."""
        return self.represent_scalar(TAG + "str", str(text), '"' if re.search("[\x85\u2028\u2029]", text) else None)


for _class in (_Loader, _Dumper):
    for _kind, _pattern in _NUMBERS.items():
        _class.add_implicit_resolver(TAG + _kind, re.compile(rf"(?:{_pattern})\Z"), "-+.0123456789")
_Loader.add_constructor(TAG + "int", lambda _, node: int(node.value, 16 if "x" in node.value else 10))
_Loader.add_constructor(TAG + "timestamp", lambda _, node: node.value)
_Dumper.add_representer(tuple, _Dumper.represent_list)
for _text in (str, Verbatim):
    _Dumper.add_representer(_text, _Dumper.represent_text)


def compose(text: str) -> yaml.Node | None:
    """Raises `yaml.YAMLError` for bad syntax, and `UserError` past a limit."""
    return yaml.compose(text, _Loader)


def construct(node: yaml.Node) -> Any:
    return _Loader("").construct_document(node)


def dump_yaml(values: Any, inline: bool = False) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110, default_flow_style=inline)


@contextmanager
def in_jsonargparse() -> Iterator[None]:
    """Where a number may stand, it reads text with a YAML 1.1 loader of its own, which no public setting replaces."""
    before = _loaders_dumpers.yaml_default_loader
    _loaders_dumpers.yaml_default_loader = _Loader  # type: ignore[assignment]
    try:
        yield
    finally:
        _loaders_dumpers.yaml_default_loader = before
