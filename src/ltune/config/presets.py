"""The presets: the files of the repository's `configs/` folder, which a wheel carries inside the package.

A preset's first comment line describes it. A model family lists its versions in `# version:` lines, and a
second stage names its first in `# after:`.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from ltune.config.files import load_yaml
from ltune.errors import did_you_mean, require

_PACKAGED = Path(__file__).parents[1] / "presets"
FOLDER = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3] / "configs"
BUNDLED = re.compile(r"(?<=[ '\"])configs/(data/[\w.-]+)")
"""A file that a preset names, with its place in `FOLDER`."""


class Preset(NamedTuple):
    name: str
    group: str
    """`models`, `datasets`, or `jobs` for the files at the top."""
    text: str

    @property
    def summary(self) -> str:
        return self.text.partition("\n")[0].removeprefix("# ")

    @property
    def versions(self) -> list[str]:
        return re.findall(r"^# version: (\S+)", self.text, re.MULTILINE)

    @property
    def after(self) -> list[str]:
        return re.findall(r"^# after: (\S+)", self.text, re.MULTILINE)

    @property
    def values(self) -> dict[str, Any]:
        return load_yaml(self.text)


def presets() -> dict[str, Preset]:
    paths = [*sorted(FOLDER.glob("*.yaml")), *sorted(FOLDER.glob("*/*.yaml"), reverse=True)]
    found = [
        Preset(p.stem, "jobs" if p.parent == FOLDER else p.parent.name, p.read_text(encoding="utf-8")) for p in paths
    ]
    return {
        preset.name: preset
        for preset in sorted(found, key=lambda p: (("jobs", "models", "datasets").index(p.group), p.name))
    }


def find_preset(name: str) -> Preset:
    known = presets()
    require(name in known, f"There is no preset {name}.{did_you_mean(name, known)} `ltune init --list` shows them.")
    return known[name]


def dataset_sources(name: str) -> tuple[list[Any], list[Any]]:
    """The training and validation sources of a dataset, given by its preset's name or its Hub id."""
    for preset in presets().values():
        data = preset.values["data"]
        if preset.group == "datasets" and name in (preset.name, data["train"]["path"]):
            return [data["train"]], [data["val"]] if "val" in data else []
    return [name], []
