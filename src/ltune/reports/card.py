"""The model card. It is made to be published, so of a local file or folder it gives the name alone."""

import re
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import ModelCardData

from ltune.config import Config
from ltune.config.schema import flatten
from ltune.data.reading.sources import is_hub_id
from ltune.errors import UserError
from ltune.reports.results import as_markdown, evaluation_tables, read_evaluation, validation_table
from ltune.reports.serving import obstacle_to_serving
from ltune.reports.snippet import adapter_name, public_name, usage_snippet
from ltune.run.loader import Run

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


def provenance(run: Run) -> str:
    return f"after {run.step:,} updates with ltune"


def _names(paths: list[str]) -> str:
    return ", ".join(f"`{public_name(path)}`" for path in paths)


def _results(run: Run) -> str:
    """Each table under the data that it was measured on."""
    evaluation, sources = read_evaluation(run), [source.path for source in run.written.data.sources("val")]
    parts = []
    if table := validation_table(run):
        parts += [f"On {_names(sources) or 'rows that were held out of the training data'}:", as_markdown(table)]
    if evaluation:
        held_out = "rows that were held out of " * bool(evaluation.get("held_out"))
        seen = evaluation.get("trained_on")
        caveat = f", of which {seen:,} examples were trained on" if seen else ""
        parts += [f"On {held_out}{_names(evaluation['data'])}{caveat}:", as_markdown(evaluation_tables(evaluation)[0])]
    return "\n\n".join(["## Results", *parts]) if parts else ""


def _serving(run: Run, folder: Path | None) -> str:
    obstacle = folder and obstacle_to_serving(run, folder)
    return (
        f"vLLM and llama.cpp cannot serve this adapter on top of its base, since {obstacle}. Merge it first, with "
        "`ltune export RUN --format merged` or `--format gguf`."
    ) * bool(obstacle)


def card_text(run: Run, whole_model: bool, folder: Path | None = None) -> str:
    """`folder` is the export that it is for."""
    config, model = run.written, run.written.model
    sources, base = [source.path for source in config.data.sources("train")], public_name(model.name_or_path)
    on_hub = run.commit and not model.from_scratch
    metadata = ModelCardData(
        base_model=model.name_or_path if on_hub else None,
        datasets=[path for path in sources if is_hub_id(path)] or None,
        library_name="transformers" if whole_model else "peft",
        pipeline_tag="feature-extraction" if config.objective == "llama2vec" else "text-generation",
        tags=["ltune", *["lora"] * (not whole_model)],
    )
    origin = f"`{base}`" + (f" at commit `{run.commit}`" if on_hub else "")
    what = (
        f"A model of the architecture of {origin}, trained from random weights"
        if model.from_scratch
        else f"{'A fine-tuned version of' if whole_model else 'A LoRA adapter for'} {origin}"
    )
    settings = [[key, str(value)] for key, value in flatten(asdict(config)).items() if key.startswith(_SETTINGS)]
    parent = f" Training started from the adapter `{adapter_name(run)}`." if model.adapter else ""
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {(config.export.repo_id or run.folder.path.name).rpartition('/')[2]}",
        f"{what}, {provenance(run)} {run.record.ltune_version}.{parent}",
        run.record.notes.strip(),
        f"## Use\n\n```python\n{usage_snippet(run, whole_model)}\n```",
        _serving(run, folder),
        f"## Data\n\n{_names(sources)}\n\n```\n" + "\n".join(run.record.data[1:]) + "\n```",
        "## Settings\n\n" + as_markdown([["Key", "Value"], *settings]),
        _results(run),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
