"""The code in a model card: it loads the export with plain transformers and PEFT, as it was trained."""

import re
from pathlib import Path

from ltune.data.reading.sources import is_hub_id
from ltune.hub import load_architecture
from ltune.loading.networks import auto_class_of
from ltune.model.loading.prequantized import stored_quantization
from ltune.run.run import Run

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
    revision = [f'revision="{run.commit}"'] if run.commit else []
    options = ["trust_remote_code=True"] if model.trust_remote_code else []
    base = f'"{model.name_or_path}"' if run.commit else "PeftConfig.from_pretrained(folder).base_model_name_or_path"
    grow = [f"if model.get_input_embeddings().num_embeddings < {size}:", f"    model.resize_token_embeddings({size})"]
    if not (run.record.vocabulary.new_ids or run.written.tokenizer.name_or_path):
        grow = []
    lines, auto = [], auto_class_of(run).__name__
    if model.adapter and model.adapter.merge:
        if not run.commit:
            base = f'"{public_name(model.name_or_path)}"'
        lines += [
            "# This adapter was trained on top of another one, which is folded into the base first.",
            f'model = {auto}.from_pretrained({", ".join([base, *revision, *options])}, dtype="{run.record.dtype}")',
            *grow,
            f'first = "{adapter_name(run)}"',
            'PeftModel.from_pretrained(model, first).merge_and_unload().save_pretrained("folded")',
        ]
        base, revision = '"folded"', []
    options.append(f'dtype="{run.record.dtype}"')
    if (quantization := model.quantization) and not stored_quantization(load_architecture(run.config.model)):
        arguments = "load_in_8bit=True"
        if quantization.type != "int8":
            arguments = (
                f'load_in_4bit=True, bnb_4bit_quant_type="{quantization.type}", '
                f'bnb_4bit_compute_dtype="{run.record.dtype}"'
            )
            if quantization.double_quant:
                arguments += ", bnb_4bit_use_double_quant=True"
        lines += ["quantization = BitsAndBytesConfig(", f"    {arguments}", ")"]
        options.append("quantization_config=quantization")
    lines += [f"model = {auto}.from_pretrained(", *(f"    {option}," for option in (base, *revision, *options)), ")"]
    return [*lines, *grow, "model = PeftModel.from_pretrained(model, folder)"]


def _prompt(run: Run, with_tools: bool) -> list[str]:
    options, system = run.written.tokenizer, run.written.data.system_prompt if run.record.is_chat else None
    if not run.record.is_chat or options.chat_template == "none":
        text = f"{system}\n\nHello" if system else "Hello"
        return [f'inputs = tokenizer({text!r}, return_tensors="pt")']
    messages = [{"role": "system", "content": system}] if system else []
    arguments = ["messages, tools" if with_tools else "messages", "add_generation_prompt=True", 'return_tensors="pt"']
    arguments += [f"{name}={value!r}" for name, value in options.chat_template_kwargs.items()]
    return [
        f"messages = {[*messages, {'role': 'user', 'content': 'Hello!'}]!r}",
        *(_TOOLS if with_tools else []),
        f"inputs = tokenizer.apply_chat_template({', '.join(arguments)})",
    ]


def _image_prompt(run: Run) -> list[str]:
    """The tokenizer has the template that the run was trained with."""
    options, system = run.written, run.written.data.system_prompt
    question = [{"type": "text", "text": "What is this?"}] if run.record.asks_in_words else []
    messages = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
    arguments = ["messages", "add_generation_prompt=True", "tokenize=False"]
    arguments += [f"{name}={value!r}" for name, value in options.tokenizer.chat_template_kwargs.items()]
    inputs = ["text=[text]", "images=[[image]]", "add_special_tokens=False", 'return_tensors="pt"']
    inputs += [f"{name}={value!r}" for name, value in options.data.image_options.items()]
    return [
        'image = load_image("photo.jpg")',
        f"messages = {[*messages, {'role': 'user', 'content': [{'type': 'image'}, *question]}]!r}",
        f"text = tokenizer.apply_chat_template({', '.join(arguments)})",
        f"inputs = AutoProcessor.from_pretrained(folder)({', '.join(inputs)})",
    ]


def _embedding(run: Run) -> list[str]:
    """The tokens around a text are given by their ids, since they were not tokenized together with it."""
    frames, passage = run.record.frames, run.record.frames["passage"]
    kept = "-room:" if passage["cuts_left"] else ":room"
    rooms = {kind: own["limit"] - len(own["opening"]) - len(own["ending"]) for kind, own in frames.items()}
    return [
        "# For each kind of text: an instruction, the tokens before and after the text, and the most tokens of it.",
        *(f"{k.upper()} = {f['instruction']!r}, {f['opening']}, {f['ending']}, {rooms[k]}" for k, f in frames.items()),
        *("", "", "@torch.no_grad()", "def embed(text, instruction, opening, ending, room):"),
        f"    ids = tokenizer(instruction + text, add_special_tokens=False).input_ids[{kept}]",
        "    inputs = torch.tensor([opening + ids + ending], device=model.device)",
        "    states = model(inputs, output_hidden_states=True).hidden_states[-1]",
        f"    return torch.nn.functional.normalize(states[0, -{passage['pooled']}:].float().mean(0), dim=0)",
        *("", "", 'print(embed("What causes tides?", *QUERY) @ embed("The Moon pulls the sea.", *PASSAGE))'),
    ]


def _generation(run: Run) -> list[str]:
    with_tools = run.written.tokenizer.chat_template != "none" and takes_tools(run) and not run.record.pictures
    skips = "not tools" if with_tools else "True"  # some templates mark a call with a special token
    stop_ids = list(run.record.vocabulary.stop_ids)
    return [
        *(_image_prompt(run) if run.record.pictures else _prompt(run, with_tools)),
        f"output = model.generate(**inputs.to(model.device), max_new_tokens=64, eos_token_id={stop_ids})",
        f'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens={skips}))',
    ]


def _folder(run: Run) -> str:
    return f'folder = "{run.written.export.repo_id or "."}"  # this repository, or a folder that holds it'


def sentence_transformers_snippet(run: Run) -> str:
    remote = ", trust_remote_code=True" if run.written.model.trust_remote_code else ""
    lines = [
        *("from sentence_transformers import SentenceTransformer", "", _folder(run)),
        f"model = SentenceTransformer(folder{remote})",
        'queries = model.encode_query(["What causes tides?"])',
        'passages = model.encode_document(["The Moon pulls the sea."])',
        "print(model.similarity(queries, passages))",
    ]
    return "\n".join(lines)


def usage_snippet(run: Run, whole_model: bool) -> str:
    auto, remote = (
        auto_class_of(run).__name__,
        ", trust_remote_code=True" if run.written.model.trust_remote_code else "",
    )
    lines = [
        _folder(run),
        f"tokenizer = AutoTokenizer.from_pretrained(folder{remote})",
        *([f"model = {auto}.from_pretrained(folder{remote})"] if whole_model else _load_adapter(run)),
        "",
        *(_embedding(run) if run.record.frames else _generation(run)),
    ]
    libraries = {
        "peft": ("PeftConfig", "PeftModel"),
        "transformers": (auto, "AutoProcessor", "AutoTokenizer", "BitsAndBytesConfig"),
        "transformers.image_utils": ("load_image",),
    }
    used = {library: [name for name in names if name in "\n".join(lines)] for library, names in libraries.items()}
    imports = [f"from {library} import {', '.join(names)}" for library, names in used.items() if names]
    return "\n".join([*["import torch"] * bool(run.record.frames), *imports, "", *lines])
