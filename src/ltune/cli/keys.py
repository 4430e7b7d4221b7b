"""An unknown key is refused before torch is imported, which takes seconds."""

from collections.abc import Collection
from difflib import get_close_matches

from ltune.config.schema import KEYS, SECTIONS
from ltune.config.trainer import trainer_keys
from ltune.convert.foreign import hint_for
from ltune.errors import UserError


def check_key(name: str, place: str, extra: Collection[str] = ()) -> None:
    """Below a key that holds a mapping or a class, anything may follow; its own checks take it from there."""
    known = [*KEYS, *trainer_keys()]
    name = name.removesuffix("+").removesuffix(".help")
    if name in {*known, *SECTIONS, *extra} or any(name.startswith(f"{key}.") for key in known if key not in SECTIONS):
        return
    leaf = name.rpartition(".")[2]
    # It may be misspelt, in the wrong section, or both.
    by_leaf = {key.rpartition(".")[2]: key for key in reversed(known)}
    near = get_close_matches(name, [*known, *SECTIONS, *extra], 1, 0.85) or [
        by_leaf[match] for match in get_close_matches(leaf, by_leaf, 1)
    ]
    hint = (leaf not in by_leaf and hint_for(leaf)) or "".join(f" Did you mean {key}?" for key in near)
    raise UserError(f"{place}: unknown key {name}.{hint or ' `ltune fit --help` lists them all.'}")
