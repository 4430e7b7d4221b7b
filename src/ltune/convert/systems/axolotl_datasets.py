"""Axolotl's `datasets`. An entry's `type` says which columns are read, and what is written around them."""

import re
from pathlib import Path
from string import Formatter
from typing import NamedTuple

from ltune.config.parts import is_path
from ltune.convert.draft import Draft
from ltune.convert.given import Given, as_list
from ltune.convert.lookups import Row
from ltune.convert.sources import Source, check_spelling, of_split, paths
from ltune.errors import UserError, did_you_mean, require

Columns = dict[str, str]
_INSTRUCTIONS: dict[str, Columns] = {
    **{name: {} for name in ("alpaca", "alpaca_instruct", "alpaca_chat", "alpaca_w_system", "gpteacher")},
    "alpaca_chat.load_qa": {"prompt": "question", "response": "answer"},
    "alpaca_chat.load_camel_ai": {"prompt": "message_1", "response": "message_2"},
    "alpaca_w_system.load_open_orca": {"prompt": "question", "response": "response", "system": "system_prompt"},
    "oasst": {"prompt": "INSTRUCTION", "response": "RESPONSE"},
    "summarizetldr": {"prompt": "article", "response": "summary"},
    "jeopardy": {"prompt": "{question}\n\n{category}", "response": "what is {answer}"},
}
"""Where no columns are named, ltune detects them."""
_PAIR = {"chosen": "chosen", "rejected": "rejected"}
_VERDICT = {"response": "completion", "label": "label"}
_PAIRS: dict[str, Columns] = {
    "default": {},
    "argilla_chat": _PAIR,
    **{name: {"prompt": column} | _PAIR for name, column in (("intel", "question"), ("icr", "input"))},
    **{name: {"prompt": "prompt"} | _PAIR for name in ("prompt_pairs", "ultra")},
}
_VERDICTS: dict[str, Columns] = {
    "argilla_chat": {"messages": "completion", "label": "label"},
    **{name: {"prompt": column} | _VERDICT for name, column in (("intel", "question"), ("argilla", "instruction"))},
    **{name: {"prompt": "prompt"} | _VERDICT for name in ("prompt_pairs", "ultra")},
}
_AS_IN_LTUNE = {
    "roles_to_train": (["assistant"], ["gpt"], ["assistant", "gpt"], ["gpt", "assistant"]),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "field_tools": ("tools",),
    "field_system": ("system",),
    "field_thinking": ("reasoning_content", "reasoning", "thinking"),
    "template_thinking_key": ("reasoning_content",),
    "message_field_training": ("weight", "loss", "train", "training", "trainable"),
}
"""At any other value, these are reported."""
_OWN = "tokenizer_default"


class Reading(NamedTuple):
    columns: Columns
    template: str | None
    """One of Axolotl's names or Jinja, none for a format that the columns spell out, or None for plain text."""
    bare: Columns | None = None
    """The columns without that format, for when the run has a template after all."""


def _template(given: Given, default: str) -> str:
    name = given.text("chat_template")
    return given.text("chat_template_jinja") or name or default


def _messages(entry: Given) -> None:
    """ltune reads the usual spellings of a message unasked, so these need only be among them."""
    mappings, roles = entry.section("message_property_mappings"), entry.section("roles")
    for meaning in ("role", "content"):
        for given, name in ((mappings, meaning), (entry, f"message_field_{meaning}")):
            if name in given:
                check_spelling(given.where(name), meaning, given.text(name))
    for role in roles.values:
        for spelling in roles.names(role):
            check_spelling(roles.where(role), role, spelling)
    for name, values in _AS_IN_LTUNE.items():
        if entry.values.get(name) in values:
            entry.take(name)
    for name in ("roles_to_train", "message_field_training", "message_field_training_detail"):
        require(
            name not in entry.unread(),
            f"{entry.where(name)} has no counterpart, and without it other tokens would be trained. ltune trains the "
            "answers that have no `weight: 0`, or with train_on_inputs all tokens. Mark the rows so, then remove it.",
        )


def _pattern(place: str, text: str, fields: Columns) -> str:
    """From a Python format to a pattern of `data.columns`, with a column in place of each field."""
    pattern = ""
    try:
        pieces = list(Formatter().parse(text))
    except ValueError as error:
        raise UserError(f"{place}: {text!r} is no format: {error}.") from None
    for literal, name, _, _ in pieces:
        require(name is None or name in fields, f"{place}: {{{name}}} is not one of {', '.join(fields)}.")
        pattern += re.sub(r"\\([nt])", r"\\\\\1", literal) + ("" if name is None else fields[name])
    require(
        not re.search(r"\{\{[\w .-]+\}\}", text),
        f"{place}: ltune would take the braces in {text!r} for a column. Write that format as a data.transform.",
    )
    return pattern


def _own_instructions(draft: Draft, given: Given, row: Row) -> Reading:
    """Axolotl picks a format for each row, by whether it has an input. A pattern serves all rows."""
    columns = {name: given.text(f"field_{name}", name) for name in ("instruction", "input", "output", "system")}
    fields = {name: f"{{{column}}}" for name, column in columns.items()}
    with_input = given.text("format", "{instruction} {input} ")
    without = given.text("no_input_format", "{instruction} ")
    has_input, has_system = columns["input"] in row, columns["system"] in row
    if has_input and with_input != without:
        draft.differences[given.where("no_input_format")] = "rows with an empty input get format too"
    elif not has_input and "format" in given and with_input != without:
        draft.left_out[given.where("format")] = "the rows have no input, so no_input_format holds"
    system, system_format = given.text("system_prompt"), given.text("system_format", "{system}")
    fields["system"] = fields["system"] if has_system else system
    text = with_input if has_input else without
    prompt = _pattern(given.place, system_format + text if fields["system"] else text, fields)
    question = f"{fields['instruction']}\n\n{fields['input']}" if has_input else fields["instruction"]
    bare = {"prompt": question, "response": columns["output"]}
    return Reading(bare | {"prompt": prompt}, "none", bare | ({"system": columns["system"]} if has_system else {}))


def _own_preferences(given: Given, rl: str, row: Row) -> Reading:
    roles = {"prompt": "prompt"} | (_VERDICT if rl == "kto" else _PAIR)
    bare = {role: given.text(f"field_{name}", name) for role, name in roles.items()}
    fields = {roles[role]: f"{{{column}}}" for role, column in bare.items()}
    system = given.text("field_system", "system")
    fields["system"] = f"{{{system}}}" if system in row else ""
    formats = {role: given.text(f"{name}_format") for role, name in roles.items() if role != "label"}
    patterns = {role: _pattern(given.place, text, fields) for role, text in formats.items() if text}
    return Reading(bare | patterns, "none", bare)


def _unknown(entry: Given, kind: str, known: list[str]) -> UserError:
    return UserError(
        f"{entry.where('type')}: {kind} has no counterpart.{did_you_mean(kind, known)} If it is only a format, "
        "write it as a data.transform, and then remove the type."
    )


def _supervised(draft: Draft, entry: Given, kind: str, template: str) -> Reading:
    if kind in ("completion", "pretrain"):
        return Reading({"text": entry.text("field", entry.text("text_column", "text"))}, None)
    if kind in ("chat_template", "sharegpt"):
        _messages(entry)
        field = entry.text("field_messages", "messages" if kind == "chat_template" else "conversations")
        return Reading({"messages": field}, entry.text("conversation") or template)
    name, _, style = kind.partition(":")
    name = re.sub(r"\.load(_no_prompt|_concise|_instruct|_chat)?$|_chatml$", "", name)
    if name not in _INSTRUCTIONS:
        raise _unknown(entry, kind, [*_INSTRUCTIONS, "chat_template", "completion"])
    draft.differences[f"the prompt format {kind}"] = (
        "ltune puts these rows in the chat template, with their system and history columns if they have any. "
        "Axolotl's fixed preamble and headings are not written, so ask the trained model through that template"
    )
    return Reading(_INSTRUCTIONS[name], "chatml" if style == "chatml" or kind.endswith("_chatml") else template)


def _preferences(entry: Given, kind: str, rl: str, template: str) -> Reading:
    family, _, name = kind.partition(".")
    if family == "chat_template" and rl != "kto":
        _messages(entry)
        sides = {side: entry.text(f"field_{side}", side) for side in _PAIR}
        is_whole = name.startswith("argilla") or rl == "orpo"
        return Reading(sides if is_whole else {"prompt": entry.text("field_messages", "messages")} | sides, template)
    known = _VERDICTS if rl == "kto" else _PAIRS
    if family not in ("chatml", "llama3") or (name or "default") not in known:
        raise _unknown(entry, kind, [f"{family}.{name}" for family in ("chatml", "llama3") for name in known])
    return Reading(known[name or "default"], family)


def _prompts(draft: Draft, entry: Given, source: Source, template: str) -> Reading:
    """Its type is a function of the user's, which makes a row transform."""
    kind = entry.text("type")
    require(
        draft.keys.setdefault("data.transform", kind) == kind,
        f"{entry.where('type')} differs from the other datasets', and ltune has one data.transform for all.",
    )
    if not kind:
        return Reading({}, "none" if isinstance(draft.first_row(source).get("prompt"), str) else template)
    if not is_path(kind) or kind.partition(".")[0] in ("chat_template", "chatml", "llama3"):
        raise _unknown(entry, kind, [])
    draft.remarks.append(f"The prompts from {kind} are taken for chats. For text, set tokenizer.chat_template: none.")
    return Reading({}, template)


def _reading(draft: Draft, entry: Given, source: Source, rl: str, usual_type: str) -> Reading:
    template = _template(entry, _template(draft.recipe, _OWN))
    if rl == "grpo":
        return _prompts(draft, entry, source, template)
    if isinstance(entry.take("type"), dict):
        given, first = entry.section("type"), draft.first_row(source)
        return _own_preferences(given, rl, first) if rl else _own_instructions(draft, given, first)
    kind = re.sub(r"^axolotl\.integrations\.kd\.(online_)?", "", entry.text("type", usual_type))
    if kind and not kind.startswith("passthrough"):
        return _preferences(entry, kind, rl, template) if rl else _supervised(draft, entry, kind, template)
    row = draft.first_row(source) if rl else {}  # it goes to TRL as it is, which puts no template around text
    return Reading({}, "none" if isinstance(row.get("chosen", row.get("completion")), str) else template)


def _sources(draft: Draft, entry: Given, part: str) -> list[Source]:
    split = entry.text("split")
    entry.take("ds_type")  # ltune tells a file's format by its name
    sources = [
        source
        for path in paths(entry, split or "train")
        for subset in as_list(entry.take("name", [None]))
        for source in of_split(
            draft,
            entry.place,
            path,
            split or ("test" if part == "val" and not Path(path).exists() else "train"),
            part,
            subset=subset,
            revision=None if Path(path).exists() else entry.text("revision") or None,
        )
    ]
    if part == "train" and (fraction := min(entry.number("weight", 1), 1) / entry.count("shards", 1)) != 1:
        draft.differences[f"the fraction of {entry.place}"] = "ltune takes the first rows, and Axolotl a random sample"
        for source in sources:
            source["fraction"] = source.get("fraction", 1) * fraction
    return sources


def _choose_template(draft: Draft, wanted: list[str]) -> str | None:
    """A run has one template, where each of Axolotl's datasets may have its own."""
    name = next((name for name in wanted if name != "none"), wanted[0] if wanted else _template(draft.recipe, _OWN))
    if len(set(wanted)) > 1:
        draft.differences["the datasets' formats"] = "they differ, and ltune puts all rows in the first chat template"
    if name == "chatml":
        draft.differences["chatml"] = "ltune's also starts with BOS, if the tokenizer starts texts with it"
    if name in ("chatml", "none") or "{" in name or name.endswith(".jinja"):
        return name
    if name != _OWN:
        draft.differences["the chat template"] = (
            f"ltune uses the model's own, or plain if it has none, not Axolotl's {name}. See `ltune inspect`, and "
            "tokenizer.chat_template"
        )
    return None


def _entries(recipe: Given, option: str) -> list[Given]:
    if isinstance(path := recipe.take(option), str):
        return [recipe.open({"path": path}, option)]
    return recipe.sections(option)


def read_datasets(draft: Draft, rl: str) -> None:
    recipe, keys = draft.recipe, draft.keys
    is_pretraining = "pretraining_dataset" in recipe
    read: list[tuple[str, Source, Reading]] = []
    for part, option in (("train", "pretraining_dataset" if is_pretraining else "datasets"), ("val", "test_datasets")):
        for entry in _entries(recipe, option):
            sources = _sources(draft, entry, part)
            reading = _reading(draft, entry, sources[0], rl, "pretrain" if is_pretraining else "")
            read += [(part, source, reading) for source in sources]
    require(read and read[0][0] == "train", "The recipe names no training data. Add datasets.")
    draft.put("data.transform", keys.pop("data.transform", None))
    template = _choose_template(draft, [reading.template for _, _, reading in read if reading.template])
    draft.put("tokenizer.chat_template", template)
    for part, source, reading in read:
        columns = reading.columns if template == "none" else reading.bare or reading.columns
        keys.setdefault(f"data.{part}", []).append(source | ({"columns": dict(columns)} if columns else {}))
    if "data.val" not in keys:
        draft.put("data.val_size", recipe.number("val_set_size"))
    if is_pretraining and len(keys["data.train"]) > 1:
        draft.differences["pretraining_dataset"] = "ltune reads all its entries, and Axolotl only the first"
    if is_pretraining:
        keys |= {"data.streaming": True, "data.packing": True}
    strategies = {"drop": "drop", "truncate": "right", "raise": "drop"}
    keys["data.truncation"] = recipe.choice("excess_length_strategy", "drop", strategies)
    if recipe.text("excess_length_strategy") == "raise":
        draft.differences["long rows"] = "ltune drops and counts them, where Axolotl stops"
    if not keys.get("data.packing") and any(reading.template is None for _, _, reading in read):
        draft.differences["long texts"] = "Axolotl splits them, which ltune does only with data.packing"
        if all(reading.template is None for _, _, reading in read):
            keys["data.truncation"] = "right"
