"""An export's image processor: the base's, with the run's options as its defaults. Servers need it to load a tower."""

import json
import shutil
from pathlib import Path
from typing import Any

from ltune.export.contents import PROCESSOR_FILES
from ltune.hub import find_file
from ltune.images.processor import OPTIONS_FILE, TILE_TOKENS
from ltune.run.run import Run

_SIZES = ("min_pixels", "max_pixels")
"""In a file, these overrule `size`."""


def _with_options(settings: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key not in _SIZES or "size" not in options}
    return kept | {key: value for key, value in options.items() if key != TILE_TOKENS}


def write_processor(run: Run, folder: Path) -> None:
    base, options = run.config.model, run.config.data.image_options
    if options:
        (folder / OPTIONS_FILE).write_text(json.dumps(options, indent=2) + "\n", encoding="utf-8")
    for name in PROCESSOR_FILES:
        if not (found := find_file(base.name_or_path, name, base.revision, base.cache_dir)):
            continue
        shutil.copyfile(found, folder / name)
        if options and not name.startswith("video"):
            settings = json.loads(found.read_bytes())
            if name == "preprocessor_config.json":
                settings = _with_options(settings, options)
            elif "image_processor" in settings:
                settings["image_processor"] = _with_options(settings["image_processor"], options)
            if name == "processor_config.json" and TILE_TOKENS in options:
                settings[TILE_TOKENS] = options[TILE_TOKENS]
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
