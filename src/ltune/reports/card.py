"""The model card. It is made to be published, so of a local file or folder it gives the name alone."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ltune.config import Config
from ltune.config.schema import flatten
from ltune.data.reading.sources import is_hub_id
from ltune.errors import UserError
from ltune.objectives.registry import objective_class
from ltune.reports.results import (
    as_markdown,
    evaluation_tables,
    known_scores,
    legend_table,
    rows_name,
    validation_table,
)
from ltune.reports.serving import obstacle_to_serving
from ltune.reports.snippet import adapter_name, public_name, sentence_transformers_snippet, usage_snippet
from ltune.run.evaluations import evaluations_of
from ltune.run.merged import read_recipe
from ltune.run.run import Run
from ltune.run.stamp import is_card_edited, write_stamped

_SETTINGS = (
    *("objective", "model.quantization", "model.lora", "data.cutoff_len", "data.train_on", "data.packing"),
    *("data.global_batch_size", "optimizer.name", "optimizer.lr", "optimizer.schedule", "seed_everything"),
)


def read_notes(config: Config) -> str:
    """`export.readme`: a file's contents, or the text itself."""
    notes = config.export.readme or ""
    if not re.fullmatch(r"\S+\.(md|txt|rst)|/[^\n]*", notes):
        return notes
    try:
        return Path(notes).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise UserError(f"export.readme: cannot read the file {notes}.") from None


def _names(paths: list[str]) -> str:
    return ", ".join(f"`{public_name(path)}`" for path in paths)


def _results_by_data(run: Run) -> list[tuple[str, dict[str, Any]]]:
    """The latest evaluation on each source, with its public name. A sample stands beside the whole."""
    latest: dict[tuple[str, ...], tuple[str, dict[str, Any]]] = {}
    for results, _ in evaluations_of(run):
        if "export" not in results:
            name = rows_name(results, lambda path: _names([path]))
            latest.setdefault((name, *(str(Path(path).resolve()) for path in results["data"])), (name, results))
    return list(latest.values())


def _results(run: Run) -> str:
    """Each table under the data that it was measured on."""
    parts, sources = [], [source.path for source in run.written.data.sources("val")]
    if table := validation_table(run):
        parts += [f"On {_names(sources) or 'rows that were held out of the training data'}:", as_markdown(table)]
    for name, results in _results_by_data(run):
        caveat = f", of which {results['trained_on']:,} examples were trained on" if results["trained_on"] else ""
        parts += [f"On {name}{caveat}:", as_markdown(evaluation_tables(results, known_scores(run))[0])]
        parts += map(as_markdown, filter(None, [legend_table(results)]))
    return "\n\n".join(["## Results", *parts]) if parts else ""


def _serving(run: Run, folder: Path | None) -> str:
    if not (obstacle := folder and obstacle_to_serving(run, folder)):
        return ""
    return (
        f"vLLM and llama.cpp cannot serve this adapter on top of its base, since {obstacle}. Merge it first, with "
        "`ltune export RUN --format merged` or `--format gguf`."
    )


def _settings(config: Config) -> dict[str, Any]:
    """A teacher goes by its public name. A judge's model is left out, since it may be the address of a server."""
    values = {key: value for key, value in flatten(asdict(config)).items() if key.startswith(_SETTINGS)}
    if isinstance(teacher := values.get("objective.teacher"), str):
        values["objective.teacher"] = public_name(teacher)
    if isinstance(rewards := values.get("objective.rewards"), list):
        values["objective.rewards"] = [
            {key: value for key, value in reward.items() if key != "model"} if isinstance(reward, dict) else reward
            for reward in rewards
        ]
    return values


def card_text(run: Run, whole_model: bool, folder: Path | None = None) -> str:
    """`folder` is the export that it is for."""
    config, model = run.written, run.written.model
    sources, base = [source.path for source in config.data.sources("train")], public_name(model.name_or_path)
    on_hub = run.commit and not model.from_scratch
    has_modules = bool(folder and (folder / "modules.json").exists())
    snippet = sentence_transformers_snippet(run) if has_modules else usage_snippet(run, whole_model)
    metadata = ModelCardData(
        base_model=model.name_or_path if on_hub else None,
        datasets=[path for path in sources if is_hub_id(path)] or None,
        library_name="sentence-transformers" if has_modules else "transformers" if whole_model else "peft",
        pipeline_tag="image-text-to-text" if run.record.pictures else objective_class(run.config).pipeline_tag,
        tags=["ltune"] if whole_model else ["ltune", "lora"],
    )
    origin = f"`{base}`" + (f" at commit `{run.commit}`" if on_hub else "")
    what = f"A fine-tuned version of {origin}" if whole_model else f"A LoRA adapter for {origin}"
    if model.from_scratch:
        what = f"A model of the architecture of {origin}, trained from random weights"
    settings = [[key, str(value)] for key, value in _settings(config).items()]
    parent = f" Training started from the adapter `{adapter_name(run)}`." if model.adapter else ""
    history = f"after {run.step:,} updates"
    training = [
        f"## Data\n\n{_names(sources)}\n\n```\n" + "\n".join(run.record.data[1:]) + "\n```",
        "## Settings\n\n" + as_markdown([["Key", "Value"], *settings]),
    ]
    if recipe := read_recipe(run.folder):
        parts = [[f"`{Path(path).name}`", f"{w:g}"] for path, w in zip(recipe["runs"], recipe["weights"], strict=True)]
        history = f"merged from {len(parts)} adapters by PEFT's `{recipe['method']}`"
        training = ["## Merged from\n\n" + as_markdown([["Run", "Weight"], *parts])]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {(config.export.repo_id or run.folder.path.name).rpartition('/')[2]}",
        f"{what}, {history} with ltune {run.record.ltune_version}.{parent}",
        run.record.notes.strip(),
        f"## Use\n\n```python\n{snippet}\n```",
        _serving(run, folder),
        *training,
        _results(run),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def is_edited(run: Run, folder: Path) -> bool:
    return is_card_edited(folder, card_text(run, whole_model=not (folder / "adapter_config.json").exists()))


def write_card(run: Run, folder: Path, whole_model: bool) -> None:
    write_stamped(run, folder, card_text(run, whole_model, folder))
