"""The other trainers. Their tables serve `ltune convert`, the hint after an unknown key, and the docs."""

from ltune.convert.systems import axolotl, llamafactory, pooled, trl
from ltune.convert.table import Option

TABLES = {"trl": trl.SYSTEM, "axolotl": axolotl.SYSTEM, "llamafactory": llamafactory.SYSTEM, **pooled.SYSTEMS}
SYSTEMS = {name: system.title for name, system in TABLES.items()}
OPTIONS = pooled.OPTIONS
EVERY_OPTION: dict[str, Option] = {name: o for system in TABLES.values() for name, o in system.options.items()}
"""Where trainers share a name, it leads to the same key."""


def hint_for(name: str) -> str:
    """A sentence, with a leading space, that points from another trainer's name to ltune's."""
    if name not in EVERY_OPTION:
        return ""
    if EVERY_OPTION[name].key == "HF_TOKEN":
        return " Configs get saved and shared, so the Hub token goes in the environment variable HF_TOKEN."
    return f" Did you mean {EVERY_OPTION[name].key}? `ltune convert` translates a whole recipe."
