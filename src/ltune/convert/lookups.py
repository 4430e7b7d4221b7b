"""What a recipe leaves to its model and its data. Nothing large is downloaded for it."""

import json
import re
from itertools import islice
from typing import Any

from ltune.config import Config, DataConfig, ModelConfig
from ltune.errors import UserError

Row = dict[str, Any]


def _model_file(name: str, revision: str, filename: str) -> str:
    """Its text, or nothing."""
    from ltune.hub import find_file

    try:
        path = find_file(name, filename, revision, None)
    except UserError:
        return ""
    return path.read_text(encoding="utf-8") if path else ""


def base_of(name: str, revision: str) -> str | None:
    """None for a model. If an adapter is out of reach and so passes for one, `fit` refuses it."""
    text = _model_file(name, revision, "adapter_config.json")
    return json.loads(text)["base_model_name_or_path"] if text else None


def has_experts(name: str, revision: str) -> bool | None:
    """None if the model's config cannot be read."""
    text = _model_file(name, revision, "config.json")
    counts = re.findall(r'"(?:moe_)?(?:num|n)_(?:local_|routed_)?experts":\s*(\d+)', text)
    return any(int(count) > 1 for count in counts) if text else None


def read_row(source: dict[str, Any]) -> Row:
    """Its first."""
    from ltune.data.reading.sources import open_tables
    from ltune.data.shapes.detect import SAMPLE_ROWS, known_columns

    data = DataConfig([source], streaming=True)
    names = known_columns(None)
    table = open_tables(data.sources("train")[0], "train", names, Config(ModelConfig(""), data))[0]
    for row in islice(table.rows(), SAMPLE_ROWS):
        if isinstance(row.value, dict):
            return row.value
    raise UserError(f"{table.name} has no rows that can be read.")
