"""An export's tokenizer: the run's, with all that shaped its prompts and answers written into the files.

A server knows nothing of the run's config.
"""

import json
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation
from ltune.data.tokens.encode import Encoder
from ltune.data.tokens.preamble import with_preamble
from ltune.data.tokens.template import stopped_clock
from ltune.loading.data import load_encoder
from ltune.objectives.registry import build_encoder
from ltune.run.folder import RunRecord
from ltune.run.run import Run

_LLAMA_CPP_VARIABLES = {"enable_thinking": True, "date_string": "1 May 1999", "datetime": "May 1 1999"}
"""It gives every template these variables unasked, and so does Ollama, which calls it. The dates are today's."""
_IS_LLAMA_CPP = "cycler is not defined"
"""Python's Jinja has this function."""
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
"""llama.cpp's Jinja lacks some of JSON's."""


def _literal(value: Any) -> str:
    match value:
        case None:
            return "none"
        case bool() | int() | float():
            return json.dumps(value)
        case list() | tuple():
            return f"[{', '.join(map(_literal, value))}]"
        case dict():
            return f"{{ {', '.join(f'{_literal(key)}: {_literal(item)}' for key, item in value.items())} }}"
    return f'"{str(value).translate(_ESCAPES)}"'


def _set(name: str, value: str, condition: str) -> str:
    return f"{{%- if {condition} %}}{{%- set {name} = {value} %}}{{%- endif %}}"


def _changes_the_prompt(encoder: Encoder, name: str, value: Any) -> bool:
    chat = Conversation([{"role": "user", "content": "a"}])
    try:
        return encoder.prompt(chat._replace(variables={name: value})) != encoder.prompt(chat)
    except BadRow:
        return True


def served_template(source: str, encoder: Encoder, record: RunRecord) -> str:
    """It writes the trained prompt from the messages alone. A client may still give its own settings."""
    variables, system = encoder.config.tokenizer.chat_template_kwargs, encoder.config.data.system_prompt
    mentioned = {name: value for name, value in _LLAMA_CPP_VARIABLES.items() if name in source}
    imposed = [name for name, value in mentioned.items() if _changes_the_prompt(encoder, name, value)]
    statements = []
    for name in filter(str.isidentifier, variables):
        condition = f"{name} is not defined or {_IS_LLAMA_CPP}" if name in imposed else f"{name} is not defined"
        statements.append(_set(name, _literal(variables[name]), condition))
    statements += [_set(name, "nothing_in_training", _IS_LLAMA_CPP) for name in imposed if name not in variables]
    if encoder.date and "strftime_now" in source:
        statements.append("{{- '' }}" + stopped_clock(datetime.fromisoformat(encoder.date)))
    if system and record.is_chat:
        messages = _literal([{"role": "system", "content": system}]) + " + messages"
        statements.append(_set("messages", messages, "messages and messages[0]['role'] != 'system'"))
    return with_preamble(source, statements)


def answer_tokens(encoder: Encoder, record: RunRecord) -> set[int]:
    """The special tokens that an answer may hold, as `[SQL]`. Servers leave a special token out of their text."""
    library = encoder.tokenizer.library
    special = {token for token, entry in library.added_tokens_decoder.items() if entry.special}
    roles = {*record.vocabulary.stop_ids, library.bos_token_id, library.pad_token_id, library.unk_token_id}
    return {token for token in special - roles if encoder.plain_text([token]).strip()}


def _make_ordinary(folder: Path, tokens: set[str]) -> None:
    for path in (*folder.glob("tokenizer.json"), folder / "tokenizer_config.json"):
        values = json.loads(path.read_bytes())
        for entry in (*values.get("added_tokens", ()), *values.get("added_tokens_decoder", {}).values()):
            if entry["content"] in tokens:
                entry["special"] = False
        for key in ("extra_special_tokens", "additional_special_tokens"):
            if isinstance(values.get(key), list):
                values[key] = [token for token in values[key] if str(token) not in tokens]
        path.write_text(json.dumps(values, indent=2, ensure_ascii=False), encoding="utf-8")


def write_tokenizer(run: Run, folder: Path) -> None:
    has_result = (run.result / "config.json").exists()
    encoder = load_encoder(run) if has_result else build_encoder(run.config)
    for source in filter(Path.is_file, run.folder.tokenizer.rglob("*")):
        path = folder / source.relative_to(run.folder.tokenizer)
        path.parent.mkdir(exist_ok=True)
        if source.suffix == ".jinja":
            template = served_template(source.read_text(encoding="utf-8"), encoder, run.record)
            path.write_text(template, encoding="utf-8", newline="")
        else:
            shutil.copyfile(source, path)
    held = encoder.tokenizer.library.convert_ids_to_tokens([*answer_tokens(encoder, run.record)])
    if added := {*held} & {*run.config.tokenizer.add_tokens}:
        _make_ordinary(folder, added)
