"""The code in a model card: it loads the export with plain transformers and PEFT, as it was trained."""

import re
from pathlib import Path

from ltune.data.reading.sources import is_hub_id
from ltune.hub import load_architecture
from ltune.model.loading.prequantized import stored_quantization
from ltune.run.loader import Run

_TOOLS = [
    "# The functions that the model may call: their JSON schemas, or Python functions with type hints and docstrings.",
    "tools = None",
]


def public_name(name: str) -> str:
    """A Hub id as it is, and a local path without its folders."""
    return name if is_hub_id(name) else Path(name).name


def adapter_name(run: Run) -> str:
    """Of the one that the run started from. Every run's is called adapter, so that keeps its run's name."""
    assert run.written.model.adapter
    path = Path(name := run.written.model.adapter.name_or_path)
    return f"{path.parent.name}/adapter" if path.name == "adapter" and not is_hub_id(name) else public_name(name)


def takes_tools(run: Run) -> bool:
    """Whether the run's chat template reads `tools`."""
    files = run.folder.tokenizer.rglob("*.jinja")
    return run.record.is_chat and any(re.search(rb"\{[{%][^}]*\btools\b", path.read_bytes()) for path in files)


def _load_adapter(run: Run) -> list[str]:
    model, size = run.written.model, run.record.vocabulary.size
    options = [f'revision="{run.commit}"'] * bool(run.commit) + ["trust_remote_code=True"] * model.trust_remote_code
    base = f'"{model.name_or_path}"' if run.commit else "PeftConfig.from_pretrained(folder).base_model_name_or_path"
    grow = [f"if model.get_input_embeddings().num_embeddings < {size}:", f"    model.resize_token_embeddings({size})"]
    grow *= bool(run.record.vocabulary.new_ids or run.written.tokenizer.name_or_path)
    lines, auto = [], run.auto_class.__name__
    if model.adapter and model.adapter.merge:
        if not run.commit:
            base = f'"{public_name(model.name_or_path)}"'
        lines += [
            "# This adapter was trained on top of another one, which is folded into the base first.",
            f'model = {auto}.from_pretrained({", ".join([base, *options])}, dtype="{run.record.dtype}")',
            *grow,
            f'first = "{adapter_name(run)}"',
            'PeftModel.from_pretrained(model, first).merge_and_unload().save_pretrained("folded")',
        ]
        base, options = '"folded"', options[bool(run.commit) :]
    options.append(f'dtype="{run.record.dtype}"')
    if (quantization := model.quantization) and not stored_quantization(load_architecture(run.config.model)):
        arguments = "load_in_8bit=True"
        if quantization.type != "int8":
            arguments = (
                f'load_in_4bit=True, bnb_4bit_quant_type="{quantization.type}", '
                f'bnb_4bit_compute_dtype="{run.record.dtype}"'
            )
            arguments += ", bnb_4bit_use_double_quant=True" * quantization.double_quant
        lines += ["quantization = BitsAndBytesConfig(", f"    {arguments}", ")"]
        options.append("quantization_config=quantization")
    lines += [f"model = {auto}.from_pretrained(", *(f"    {option}," for option in (base, *options)), ")"]
    return [*lines, *grow, "model = PeftModel.from_pretrained(model, folder)"]


def usage_snippet(run: Run, whole_model: bool) -> str:
    config, remote = run.written, ", trust_remote_code=True" * run.written.model.trust_remote_code
    auto = run.auto_class.__name__
    load = [f"model = {auto}.from_pretrained(folder{remote})"] if whole_model else _load_adapter(run)
    # Without a stamp, a card of the first release is known by its lines.
    with_tools = config.tokenizer.chat_template != "none" and run.record.format_version > 1 and takes_tools(run)
    if run.record.is_chat and config.tokenizer.chat_template != "none":
        messages = [{"role": "system", "content": config.data.system_prompt}] * bool(config.data.system_prompt)
        variables = "".join(f", {name}={value!r}" for name, value in config.tokenizer.chat_template_kwargs.items())
        ask = [
            f"messages = {[*messages, {'role': 'user', 'content': 'Hello!'}]!r}",
            *_TOOLS * with_tools,
            f"inputs = tokenizer.apply_chat_template(messages, {'tools, ' * with_tools}add_generation_prompt=True, "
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
            # Some templates mark a call with a special token.
            'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], '
            f"skip_special_tokens={'not tools' if with_tools else True}))",
        ]
    )
    libraries = {
        "peft": ("PeftConfig", "PeftModel"),
        "transformers": (auto, "AutoTokenizer", "BitsAndBytesConfig"),
    }
    used = {library: [name for name in names if name in body] for library, names in libraries.items()}
    return (
        "".join(f"from {library} import {', '.join(names)}\n" for library, names in used.items() if names) + "\n" + body
    )
