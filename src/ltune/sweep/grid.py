"""`--over KEY=A,B,C`: the settings of each trial. Values stay the text that a flag would have."""

import math
import re
from itertools import product

import yaml

from ltune.config.yaml_text import compose
from ltune.errors import UserError, require

MAX_TRIALS = 256
SEGMENT_FLAG = "--segment_until"
"""Makes `ltune sweep` the process that trains one trial up to a step."""
_NOT_SETTINGS = ("output_dir", "checkpoint.monitor", "checkpoint.mode")

Settings = dict[str, str]


def _values(option: str, text: str) -> list[str]:
    """A comma inside brackets or quotes belongs to its value."""
    listing = f"[{text}]"
    try:
        parsed = compose(listing)
    except yaml.YAMLError:
        parsed = None
    if not (isinstance(parsed, yaml.SequenceNode) and parsed.value):
        raise UserError(
            f"--over {option}: write it as KEY=A,B,C, such as optimizer.lr=1e-4,3e-4. "
            "A value with commas goes in brackets or quotes."
        )
    return [
        node.value if isinstance(node, yaml.ScalarNode) else listing[node.start_mark.index : node.end_mark.index]
        for node in parsed.value
    ]


def read_axes(options: list[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for option in options:
        key, _, text = option.partition("=")
        require(key not in axes, f"--over names {key} twice. Put all its values in one.")
        require(key not in _NOT_SETTINGS, f"--over: {key} must be the same for all trials. Give it as --{key}.")
        axes[key] = _values(option, text)
    count = math.prod(map(len, axes.values()))
    require(count <= MAX_TRIALS, f"--over makes {count:,} trials, and {MAX_TRIALS} is the most. Try fewer values.")
    return axes


def combinations(axes: dict[str, list[str]]) -> dict[str, Settings]:
    """By the name of each trial's folder, such as 2-lr=3e-4,r=8."""
    rows = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]

    def name(number: int, settings: Settings) -> str:
        words = ",".join(f"{key.rpartition('.')[2]}={value.rpartition('/')[2][:24]}" for key, value in settings.items())
        return f"{number:0{len(str(len(rows)))}}-" + re.sub(r"[^A-Za-z0-9=,.-]+", "_", words)[:80].rstrip(".")

    return {name(number, settings): settings for number, settings in enumerate(rows, 1)}


def spelled(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())
