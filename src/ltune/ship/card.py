"""The model card. It is made to be published, so of a local file or folder it gives the name alone."""

import re
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import ModelCardData

from ltune.config import Config
from ltune.config.schema import flatten
from ltune.data.sources import is_hub_id
from ltune.errors import UserError
from ltune.run.atomic import write_text
from ltune.ship.results import as_markdown, evaluation_tables, read_evaluation, validation_table
from ltune.ship.run import Run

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


def _public_name(name: str) -> str:
    return name if is_hub_id(name) else Path(name).name


def _load_adapter(run: Run) -> list[str]:
    model, size = run.written.model, run.record.vocabulary.size
    options = [f'revision="{run.commit}"'] * bool(run.commit) + ["trust_remote_code=True"] * model.trust_remote_code
    base = f'"{model.name_or_path}"' if run.commit else "PeftConfig.from_pretrained(folder).base_model_name_or_path"
    grow = [
        f"if model.get_input_embeddings().num_embeddings < {size}:",
        f"    model.resize_token_embeddings({size})",
    ]
    grow *= bool(run.record.vocabulary.new_ids or run.written.tokenizer.name_or_path)
    lines = []
    if model.adapter and model.adapter.merge:
        if not run.commit:
            base = f'"{_public_name(model.name_or_path)}"'
        lines += [
            "# This adapter was trained on top of another one, which is folded into the base first.",
            f'model = AutoModelForCausalLM.from_pretrained({", ".join([base, *options])}, dtype="{run.record.dtype}")',
            *grow,
            f'first = "{_public_name(model.adapter.name_or_path)}"',
            'PeftModel.from_pretrained(model, first).merge_and_unload().save_pretrained("folded")',
        ]
        base, options = '"folded"', options[bool(run.commit) :]
    options.append(f'dtype="{run.record.dtype}"')
    if quantization := model.quantization:
        arguments = "load_in_8bit=True"
        if quantization.type != "int8":
            arguments = (
                f'load_in_4bit=True, bnb_4bit_quant_type="{quantization.type}", '
                f'bnb_4bit_compute_dtype="{run.record.dtype}"'
            )
            arguments += ", bnb_4bit_use_double_quant=True" * quantization.double_quant
        lines += ["quantization = BitsAndBytesConfig(", f"    {arguments}", ")"]
        options.append("quantization_config=quantization")
    lines += [
        "model = AutoModelForCausalLM.from_pretrained(",
        *(f"    {option}," for option in (base, *options)),
        ")",
    ]
    return [*lines, *grow, "model = PeftModel.from_pretrained(model, folder)"]


def _snippet(run: Run, whole_model: bool) -> str:
    config, remote = run.written, ", trust_remote_code=True" * run.written.model.trust_remote_code
    load = [f"model = AutoModelForCausalLM.from_pretrained(folder{remote})"] if whole_model else _load_adapter(run)
    if run.record.is_chat and config.tokenizer.chat_template != "none":
        messages = [{"role": "system", "content": config.data.system_prompt}] * bool(config.data.system_prompt)
        variables = "".join(f", {name}={value!r}" for name, value in config.tokenizer.chat_template_kwargs.items())
        ask = [
            f"messages = {[*messages, {'role': 'user', 'content': 'Hello!'}]!r}",
            "inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, "
            f'return_tensors="pt"{variables})',
        ]
    else:
        opening = f"{config.data.system_prompt}\n\n" if run.record.is_chat and config.data.system_prompt else ""
        ask = [f'inputs = tokenizer({opening + "Hello"!r}, return_tensors="pt")']
    body = "\n".join(
        [
            f'folder = "{config.export.repo_id or "."}"  # this repository, or a folder that holds it',
            f"tokenizer = AutoTokenizer.from_pretrained(folder{remote})",
            *load,
            "",
            *ask,
            "output = model.generate(**inputs.to(model.device), max_new_tokens=64, "
            f"eos_token_id={list(run.record.vocabulary.stop_ids)})",
            'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
        ]
    )
    libraries = {
        "peft": ("PeftConfig", "PeftModel"),
        "transformers": ("AutoModelForCausalLM", "AutoTokenizer", "BitsAndBytesConfig"),
    }
    used = {library: [name for name in names if name in body] for library, names in libraries.items()}
    return (
        "".join(f"from {library} import {', '.join(names)}\n" for library, names in used.items() if names) + "\n" + body
    )


def _provenance(run: Run) -> str:
    return f"after {run.step:,} updates with ltune"


def is_current(run: Run, folder: Path) -> bool:
    """Whether an export holds the run's present weights, going by its card."""
    card = folder / "README.md"
    return card.exists() and _provenance(run) in card.read_text(encoding="utf-8")


def write_card(run: Run, folder: Path, whole_model: bool) -> None:
    config, model = run.written, run.written.model
    sources, base = [source.path for source in config.data.sources("train")], _public_name(model.name_or_path)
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
    evaluation = read_evaluation(run)
    tables = [validation_table(run), *(evaluation_tables(evaluation)[:1] if evaluation else [])]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {(config.export.repo_id or run.folder.path.name).rpartition('/')[2]}",
        f"{what}, {_provenance(run)} {run.record.ltune_version}.",
        run.record.notes.strip(),
        f"## Use\n\n```python\n{_snippet(run, whole_model)}\n```",
        f"## Data\n\n{', '.join(f'`{_public_name(path)}`' for path in sources)}\n\n```\n"
        + "\n".join(run.record.data[1:])
        + "\n```",
        "## Settings\n\n" + as_markdown([["Key", "Value"], *settings]),
        "## Results\n\n" + "\n\n".join(as_markdown(table) for table in tables if table) if any(tables) else "",
    ]
    write_text(folder / "README.md", "\n\n".join(filter(None, sections)) + "\n")
