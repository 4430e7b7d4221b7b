"""An export, opened again to be scored beside the run that it came from."""

import logging
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ltune.atomic import writing
from ltune.config import LoraConfig
from ltune.errors import require
from ltune.evaluation.evaluated_model import Export
from ltune.export.gguf.families import layout_of
from ltune.export.gguf.reading import ModelFile
from ltune.export.gguf_header import WEIGHTS_KEY, header_text
from ltune.hub import identify, load_architecture
from ltune.loading.networks import load_instead
from ltune.model.network import Network
from ltune.run.run import Run
from ltune.run.stamp import is_current, is_export

log = logging.getLogger(__name__)


def _load(run: Run, folder: Path, lora: LoraConfig | None) -> Network:
    """It gets a new adapter, as the base model does. That changes nothing, and the start-up check needs gradients."""
    model = replace(run.config.model, name_or_path=str(folder), config_name_or_path=None, from_scratch=False)
    return load_instead(run, replace(model, adapter=None, quantization=None, lora=lora, dtype="auto"))


def _load_gguf(run: Run, file: ModelFile) -> Network:
    with tempfile.TemporaryDirectory(prefix="ltune-", ignore_cleanup_errors=True) as scratch:
        with writing(Path(scratch)):
            file.save(Path(scratch), getattr(torch, run.record.dtype))
        return _load(run, Path(scratch), LoraConfig())


def open_export(run: Run, path: Path) -> Export:
    """A GGUF file of the whole model, or a merged model's folder."""
    path = path.expanduser().resolve()
    require(path.exists(), f"--export: there is nothing at {path}. `ltune export` writes it.")
    stale = f"--export: {path} holds other weights than the run now has. Export it again, with --overwrite."
    if path.is_dir():
        files = "".join(f"\n  {file}" for file in sorted(path.glob("*.gguf")))
        require(
            is_export(path) and (path / "config.json").is_file(),
            f"--export: {path} is not a merged model of ltune's. Give one, or a GGUF file.{files}",
        )
        require(is_current(run, path), stale)
        load = partial(_load, run, path, run.config.model.lora)
    else:
        require(header_text(path, "general.architecture"), f"--export: {path} is not a GGUF file.")
        require(
            header_text(path, "general.type") != "adapter",
            f"--export: {path} is an adapter alone. Give a file that --format gguf wrote.",
        )
        weights = header_text(path, WEIGHTS_KEY)
        require(weights in (None, run.digest), stale)
        layout = layout_of(load_architecture(run.tuned_config.model), "Measure it with llama.cpp's llama-perplexity.")
        load = partial(_load_gguf, run, ModelFile(path, layout, run.record.vocabulary.size))
        if not weights:
            log.warning(f"{path} does not say which weights it was made from, so it may be of other ones.")
    return Export(path, identify(str(path), "main", None), load)
