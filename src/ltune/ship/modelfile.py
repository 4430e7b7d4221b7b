"""An Ollama Modelfile. Ollama's templates are Go, so one is derived from what the Jinja template renders."""

import json

from ltune.data.records import Message
from ltune.data.rows import BadRow
from ltune.ship.run import Run

_MARK = "ltunemark"


def _literals(run: Run, *roles: str) -> list[str]:
    """The template's own text around messages of these roles."""
    messages: list[Message] = [{"role": role, "content": _MARK} for role in roles]
    text, tokenizer = run.encoder.prompt(messages)[0], run.encoder.tokenizer
    text = text.removeprefix(tokenizer.decode(tokenizer.opening))  # llama.cpp adds it
    return [part.replace("{{", '{{ "{{" }}') for part in text.split(_MARK)]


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
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{_template(run)}"""']
    if run.record.is_chat and (system := run.config.data.system_prompt):
        lines.append(f'SYSTEM """{system}"""')
    stops = (run.encoder.tokenizer.decode([token]) for token in run.record.vocabulary.stop_ids)
    return "\n".join([*lines, *(f"PARAMETER stop {json.dumps(stop, ensure_ascii=False)}" for stop in stops)]) + "\n"
