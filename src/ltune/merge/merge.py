"""A run folder for the joined adapter. In all but its weights and the prompts behind them, it is like the first run."""

import logging
import shutil
import uuid
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path

import numpy as np
import peft

from ltune.atomic import replacing, write_text, writing
from ltune.config import Config, ExportConfig, LoraConfig
from ltune.config.files import dump_yaml
from ltune.errors import require
from ltune.export.export import finish
from ltune.export.places import check_place
from ltune.hub import identify_adapter
from ltune.loading.data import load_encoder, unchanged_data
from ltune.loading.lineage import trained_prompts
from ltune.loading.migrations import with_explicit_sources
from ltune.loading.networks import load_network
from ltune.merge.adapters import PREFIX, Adapter, joined_factors, joined_rank, joined_whole
from ltune.model.loading.adapter import adapter_folder, load_adapter_weights
from ltune.model.weights import gather_weights
from ltune.run.config_file import read_values
from ltune.run.folder import RECORD_VERSION, RunFolder, RunRecord
from ltune.run.merged import Recipe, write_recipe
from ltune.run.parent import NO_PROMPTS, write_prompts
from ltune.run.run import Run
from ltune.version import __version__

log = logging.getLogger(__name__)


def _folded(run: Run) -> str | None:
    """The adapter that is part of its base."""
    return identify_adapter(run.config) if run.config.model.adapter and run.config.model.adapter.merge else None


def _check_alike(runs: list[Run], adapters: list[Adapter]) -> None:
    def essentials(run: Run, adapter: Adapter) -> dict[str, object]:
        whole = {key: tensor.shape for key, tensor in adapter.whole.items()}
        return {
            "base model": (run.record.base, _folded(run)),
            "vocabulary": load_encoder(run).tokenizer.library.get_vocab(),
            "modules_to_save, biases or new tokens": (whole, adapter.config.trainable_token_indices),
        }

    def habits(run: Run) -> dict[str, object]:
        return {
            "chat template": load_encoder(run).tokenizer.library.chat_template,
            "system prompt": run.written.data.system_prompt,
            "instruction or suffix": [(own["instruction"], own["ending"]) for own in run.record.frames.values()],
            "quantization": run.written.model.quantization,
        }

    first = runs[0].folder.path
    for run, adapter in zip(runs[1:], adapters[1:], strict=True):
        ours, theirs = essentials(runs[0], adapters[0]), essentials(run, adapter)
        for what in ours:
            require(
                ours[what] == theirs[what],
                f"{first} and {run.folder.path} differ in their {what}, so they cannot be merged.",
            )
        if differing := [what for what, value in habits(run).items() if value != habits(runs[0])[what]]:
            log.warning(f"{run.folder.path} has another {' and '.join(differing)}. The merged run has that of {first}.")


def _targets(runs: list[Run], adapters: list[Adapter]) -> list[str] | str | None:
    """As a run's config names them, if they are all that run's."""
    layers = {layer for adapter in adapters for layer in adapter.layers}
    for run, adapter in zip(runs, adapters, strict=True):
        model = run.written.model
        if model.lora and set(adapter.layers) == layers and (not model.adapter or model.adapter.merge):
            return model.lora.target_modules
    return sorted(layer.path.removeprefix(PREFIX) for layer in layers)


def _config(runs: list[Run], adapters: list[Adapter], rank: int, output: Path) -> Config:
    first, saved = runs[0], adapters[0].config
    lora = LoraConfig(rank, rank, 0.0, _targets(runs, adapters), list(saved.modules_to_save or ()), saved.bias)
    model = replace(first.written.model, lora=lora, adapter=first.written.model.adapter if _folded(first) else None)
    return replace(
        with_explicit_sources(first, first.written), model=model, export=ExportConfig(), output_dir=str(output)
    )


def _record(runs: list[Run], output: Path) -> RunRecord:
    """Without what was measured on the first run's weights."""
    record, labels = runs[0].record, [run.record.labels for run in runs]
    if runs[0].written.data.val_size and not record.held_out and (data := unchanged_data(runs[0])):
        record = replace(record, held_out=data.held_out)
    return replace(
        record,
        id=uuid.uuid4().hex,
        labels=sorted({label for each in labels for label in each}) if labels[0] else [],
        output_dir=str(output),
        tokenizer=runs[0].folder.tokenizer_digests(),
        format_version=RECORD_VERSION,
        ltune_version=__version__,
        notes="",
        baseline={},
        preview={},
        early_end=None,
        exported_step=None,
        validated_from=0,
    )


def _describe(folder: RunFolder, runs: list[Run], config: Config, record: RunRecord) -> None:
    first, known = runs[0], [prompts for prompts in map(trained_prompts, runs) if prompts is not None]
    trainer = read_values(first.folder.config).get("trainer", {})
    write_text(folder.config, dump_yaml(asdict(config) | {"trainer": trainer}))
    folder.write_record(record)
    shutil.copytree(first.folder.tokenizer, folder.tokenizer)
    if config.model.adapter:
        shutil.copytree(adapter_folder(first.config.model), folder.parent)
    if known:
        write_prompts(folder.prompts, reduce(np.union1d, known, NO_PROMPTS))


def _write_adapter(run: Run, adapters: list[Adapter], recipe: Recipe) -> None:
    """Through the base model, which shows that every later command can load it."""
    network = load_network(run, tuned=False)
    untrained = peft.get_peft_model_state_dict(network.model, save_embedding_layers=False)
    unfit = sorted(adapters[0].whole.keys() - untrained.keys())
    if not unfit:
        tensors = joined_factors(adapters, recipe) | joined_whole(adapters, recipe.weights, untrained)
        unfit = load_adapter_weights(network.model, tensors)
    require(not unfit, f"These adapters have weights that a new one on their base has not, such as {unfit[:1]}.")
    finish(run, network, gather_weights(network), step=0)


def merge(recipe: Recipe, output: Path, trust_code: bool = False) -> Run:
    """The folder appears whole or not at all."""
    runs, output = [Run(path, trust_code) for path in recipe.runs], output.expanduser().resolve()
    adapters = list(map(Adapter.of, runs))
    _check_alike(runs, adapters)
    config = _config(runs, adapters, joined_rank(adapters, recipe), output)
    check_place(runs[0], output, is_result=False)
    with replacing(output) as partial, writing(output):
        is_free = not output.exists() or (output.is_dir() and not any(output.iterdir()))
        require(is_free, f"{output} exists. Choose another --output, or delete it.")
        folder = RunFolder(partial / output.name)  # the card and the report have the folder's name
        folder.path.mkdir(parents=True)
        _describe(folder, runs, config, _record(runs, output))
        write_recipe(folder, recipe)
        _write_adapter(Run(folder.path, trust_code), adapters, recipe)
        named = folder.path.rename(partial / ".named")
        for path in named.iterdir():
            path.rename(partial / path.name)
        named.rmdir()
    return Run(output, trust_code)
