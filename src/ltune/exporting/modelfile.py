"""An Ollama Modelfile. Ollama's templates are Go, so one is derived from what the Jinja template renders."""

import json
import re

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation, Message
from ltune.run.loader import Run

_MARK, _FENCE = "ltunemark", '"""'


def _literals(run: Run, *roles: str) -> list[str]:
    """The template's own text around messages of these roles."""
    messages: list[Message] = [{"role": role, "content": _MARK} for role in roles]
    text, tokenizer = run.encoder.prompt(Conversation(messages))[0], run.encoder.tokenizer
    text = text.removeprefix(tokenizer.decode(tokenizer.opening))  # llama.cpp adds it
    escaped = (part.replace("{{", '{{ "{{" }}') for part in text.split(_MARK))
    return [part.replace(_FENCE, "{{ " + _go_string(_FENCE) + " }}") for part in escaped]


def _go_string(text: str) -> str:
    """With no quote inside, since a Modelfile's value ends at three of them and has no escapes."""
    return '"' + "\\x22".join(json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"')) + '"'


def _template(run: Run) -> str:
    """It covers a system message and turns of text, but not tools."""
    if not (run.record.is_chat and run.encoder.template):
        return "{{ if .System }}{{ .System }}\n\n{{ end }}{{ .Prompt }}"
    opening, after_user = _literals(run, "user")
    before_answer, after_answer = _literals(run, "user", "assistant", "user")[1:3]
    try:
        before_system, after_system, _ = _literals(run, "system", "user")
        opening = (
            f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        )
    except (BadRow, ValueError):  # the template takes no system message
        pass
    return (
        opening
        + '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        + f"{before_answer}{{{{ .Content }}}}{after_answer}{{{{ end }}}}{{{{ end }}}}{after_user}"
    )


def modelfile(run: Run, gguf_name: str) -> str:
    template, system = _template(run), (run.record.is_chat and run.config.data.system_prompt) or ""
    if _FENCE in system:  # it can only be the template's own default
        template = f"{{{{ $system := or .System {_go_string(system)} }}}}" + re.sub(
            r"\.System(?= }})", "$system", template
        )
    lines = [f"FROM ./{gguf_name}", f"TEMPLATE {_FENCE}{template}{_FENCE}"]
    if system and _FENCE not in system:
        lines.append(f"SYSTEM {_FENCE}{system}{_FENCE}")
    stops = (run.encoder.tokenizer.decode([token]) for token in run.record.vocabulary.stop_ids)
    return "\n".join([*lines, *(f"PARAMETER stop {json.dumps(stop, ensure_ascii=False)}" for stop in stops)]) + "\n"
