"""Which weights an export holds, and whether its card or its Modelfile has been edited since ltune wrote it."""

import json
from pathlib import Path

import xxhash

from ltune.atomic import write_text
from ltune.run import migrations
from ltune.run.run import Run

STAMP, CARD, MODELFILE = "ltune.json", "README.md", "Modelfile"
_AS_WRITTEN = "# As ltune wrote it: "


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def _read(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads(_text(folder / STAMP)))
    except (ValueError, TypeError):
        return {}


def is_export(folder: Path) -> bool:
    return bool(_read(folder)) or migrations.unstamped_step(_text(folder / CARD)) is not None


def is_current(run: Run, folder: Path) -> bool:
    """Whether an export holds the run's present weights."""
    if folder == run.result and not run.checkpoint:
        return True
    if stamp := _read(folder):
        return stamp.get("weights") == run.digest
    return migrations.unstamped_step(_text(folder / CARD), run.record.format_version) == run.step


def is_card_edited(folder: Path, todays: str) -> bool:
    """`todays` is the card that ltune would write now."""
    text = _text(folder / CARD)
    if stamp := _read(folder):
        return bool(text) and _digest(text) not in (stamp.get("card"), stamp.get("next_card"))
    return migrations.is_unstamped_card_edited(text, todays)


def write_stamped(run: Run, folder: Path, card: str) -> None:
    if stamp := _read(folder):  # so that after a kill, either card is known as ltune's
        stamp |= {"card": _digest(_text(folder / CARD)), "next_card": _digest(card)}
        write_text(folder / STAMP, json.dumps(stamp) + "\n")
    write_text(folder / CARD, card)
    write_text(folder / STAMP, json.dumps({"weights": run.digest, "card": _digest(_text(folder / CARD))}) + "\n")


def stamped_modelfile(text: str) -> str:
    """It has no ltune.json beside it, so its last line has the digest of those above."""
    return f"{text}{_AS_WRITTEN}{_digest(text)}\n"


def is_modelfile_edited(path: Path) -> bool:
    text = _text(path)
    return text != stamped_modelfile(text.rpartition(_AS_WRITTEN)[0])
