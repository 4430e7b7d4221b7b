"""An Ollama Modelfile. Ollama's templates are Go, so one is derived from what the Jinja template renders."""

import json
import logging
import re
from collections.abc import Callable
from functools import partial

from ltune.data.tokens.template import common_prefix
from ltune.export.gguf.families import short_context
from ltune.export.gguf.vocabulary import Vocabulary
from ltune.export.turns import ANSWER, CALL, END, RESULT, START, SYSTEM, TOOL_LIST, USER, Setting, Turns
from ltune.hub import load_architecture
from ltune.loading.data import load_encoder
from ltune.reports.snippet import takes_tools
from ltune.run.run import Run

log = logging.getLogger(__name__)

_FENCE = '"""'
"""A Modelfile's value ends at these, and has no escapes."""
_NAMES = {START: "start", USER: "user", ANSWER: "answer", CALL: "call", RESULT: "result"}
_CONDITIONS = {"has_tools": "$.Tools", "has_system": "$system", "is_late": "ge $i $question"}
_LAST_QUESTION = """{{- $question := 0 }}
{{- range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $question = $i }}{{ end }}{{ end }}"""

# Ollama writes JSON without white space, and training had some. This puts it back, outside of strings.
# The bytes are: 34 "   44 ,   58 :   91 [   92 \   93 ]   123 {   125 }
_JSON = """{{- define "NAME" }}{{ $from := 0 }}{{ $last := 0 }}{{ $quoted := false }}{{ $escaped := false }}
{{- $margin := "" }}
{{- range $i := len $ }}{{ $byte := index $ $i }}
{{- if not $quoted }}{{ $gap := "" }}GAP
{{- if $gap }}{{ slice $ $from $i }}{{ $gap }}{{ $from = $i }}{{ end }}{{ end }}
{{- if $escaped }}{{ $escaped = false }}{{ else if eq $byte 92 }}{{ $escaped = true }}
{{- else if eq $byte 34 }}{{ $quoted = not $quoted }}{{ end }}{{ $last = $byte }}
{{- end }}{{ slice $ $from }}{{ end }}"""
_SPACES = '{{ if eq $last 44 58 }}{{ $gap = " " }}{{ end }}'
_LINES = """{{ $opens := eq $last 91 123 }}{{ $closes := eq $byte 93 125 }}
{{- if ne $opens $closes }}{{ if $opens }}{{ $margin = print $margin "PAD" }}
{{- else }}{{ $margin = slice $margin (len "PAD") }}{{ end }}{{ end }}
{{- if or (ne $opens $closes) (eq $last 44) }}{{ $gap = print "\\n" $margin }}
{{- else if eq $last 58 }}{{ $gap = " " }}{{ end }}"""
# Ollama also puts `required` before `properties`, which is not where people write it.
_TOOL = """{{- define "tool" }}{{ $text := json . }}{{ $schema := .Function.Parameters }}
{{- if and $schema.Required (not $schema.Defs) }}
{{- $head := printf `"name":%s,"description":%s` (json .Function.Name) (json .Function.Description) }}
{{- $body := printf `"properties":%s,"required":%s` (json $schema.Properties) (json $schema.Required) }}
{{- $text = printf `{"type":"function","function":{%s,"parameters":{"type":"object",%s}}}` $head $body }}
{{- end }}{{ template "STYLE" $text }}{{ end }}"""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(write: Callable[[Setting], str], setting: Setting, open_fields: list[str]) -> str:
    """Go that branches on a part of the setting only where that changes the text."""
    if not open_fields:
        return write(setting)
    field, *rest = open_fields
    yes, no = (_either(write, setting._replace(**{field: value}), rest) for value in (True, False))
    return yes if yes == no else f"{{{{ if {_CONDITIONS[field]} }}}}{yes}\n{{{{- else }}}}{no}{{{{ end }}}}"


class _GoTemplate:
    """It walks the messages, and before each part writes what follows the part before, which `$last` names."""

    def __init__(self, turns: Turns, lead: str) -> None:
        self._turns, self._tools, self._lead = turns, turns.tools, lead
        self._takes_system = SYSTEM in (turns.between(START + USER, Setting(has_system=True, is_late=True)) or "")
        self._opener = self._find_opener() if self._tools else ""

    def _find_opener(self) -> str:
        """The start of a call, up to its name. Ollama looks for it in the template, to find calls in an answer."""
        answer, call = (self._turns.between(USER + part, Setting(has_tools=True)) or "" for part in (ANSWER, CALL))
        return call.removeprefix(common_prefix(answer, call)).lstrip()

    def _text(self, pair: str, setting: Setting) -> str:
        before, after = pair[0], pair[1]
        if before == START and after != USER:  # Ollama drops the first messages of a chat that is too long
            return self._text(START + USER, setting) + self._text(USER + after, setting)
        text = self._turns.between(pair, setting._replace(has_system=setting.has_system and self._takes_system))
        text = "\n" if text is None else text  # training could not have had this order
        if before == START:
            text = self._lead + text
            if setting.has_system and not self._takes_system:
                text += f"{SYSTEM}\n\n"
        return text.removesuffix(self._opener) if after == CALL else text

    def _actions(self, pair: str, setting: Setting) -> str:
        separator = _quoted(self._tools.separator if self._tools else "")
        own = {
            SYSTEM: "{{ $system }}",
            TOOL_LIST: "{{ range $n, $_ := $.Tools }}{{ if $n }}{{ " + separator + " }}{{ end }}"
            '{{ template "tool" . }}{{ end }}',
        }
        pieces = filter(None, re.split(f"({SYSTEM}|{TOOL_LIST})", self._text(pair, setting)))
        return "".join(own.get(piece, f"{{{{ {_quoted(piece)} }}}}") for piece in pieces)

    def _before(self, part: str, earlier: str) -> str:
        """Go for the text between any of the `earlier` parts and this one."""
        fields = ["has_tools", "has_system"] if self._tools else ["has_system"]
        if part != END:
            fields.append("is_late")
        return "\n".join(
            f'{{{{- if eq $last "{_NAMES[before]}" }}}}'
            + _either(partial(self._actions, before + part), Setting(), fields)
            + "{{ end }}"
            for before in earlier
            if self._tools or before not in (CALL, RESULT)
        )

    def _part(self, part: str, earlier: str, content: str) -> str:
        return f'{self._before(part, earlier)}\n{content}{{{{ $last = "{_NAMES[part]}" }}}}'

    def _tool_parts(self) -> list[str]:
        assert self._tools
        # Ollama takes the first text after `if .ToolCalls` for the start of a call.
        call = (
            "{{- with $message }}{{ if .ToolCalls }}" + self._opener + "{{ end }}{{ end }}"
            "{{ .Function.Name }}{{ " + _quoted(self._tools.link) + " }}"
            '{{ template "spaced" (json .Function.Arguments) }}'
        )
        result = "{{- json .Content }}" if self._tools.quotes_results else "{{- .Content }}"
        return [
            "{{- range .ToolCalls }}",
            self._part(CALL, START + USER + ANSWER + CALL + RESULT, call),
            '{{- end }}{{ if eq .Role "tool" }}',
            self._part(RESULT, START + CALL + RESULT, result),
            "{{- end }}",
        ]

    def _definitions(self) -> list[str]:
        assert self._tools
        spaced = _JSON.replace("NAME", "spaced").replace("GAP", _SPACES)
        if not self._tools.indent:
            return [spaced, _TOOL.replace("STYLE", "spaced")]
        indented = _JSON.replace("NAME", "indented").replace("GAP", _LINES.replace("PAD", " " * self._tools.indent))
        return [spaced, indented, _TOOL.replace("STYLE", "indented")]

    def text(self, default_system: str) -> str:
        is_answer = 'eq .Role "assistant"'
        if self._tools:
            shows_both = self._turns.between(ANSWER + CALL, Setting(has_tools=True)) is not None
            is_answer = f"and ({is_answer}) ({'or .Content (not .ToolCalls)' if shows_both else 'not .ToolCalls'})"
        loop = [
            '{{- range $i, $message := .Messages }}{{ if eq .Role "user" }}',
            self._part(USER, START + ANSWER + CALL + RESULT, "{{- .Content }}"),
            f"{{{{- else if {is_answer} }}}}",
            self._part(ANSWER, START + USER + RESULT, "{{- .Content }}"),
            "{{- end }}",
            *(self._tool_parts() if self._tools else []),
            "{{- end }}",
            self._before(END, USER + RESULT),
        ]
        lines = [f'{{{{- $system := {_system(default_system)} }}}}{{{{ $last := "{_NAMES[START]}" }}}}']
        if any("$question" in line for line in loop):
            lines.append(_LAST_QUESTION)
        return "\n".join([*lines, *loop, *(self._definitions() if self._tools else [])])


def _system(default: str) -> str:
    return f"or .System {_quoted(default)}" if default else ".System"


def modelfile(run: Run, gguf_name: str) -> str:
    encoder = load_encoder(run)
    system = (run.record.is_chat and run.config.data.system_prompt) or ""
    in_template = system if _FENCE in system else ""
    if run.record.is_chat and encoder.template:
        turns, spacing = Turns(encoder), Vocabulary(run).spacing
        template = _GoTemplate(turns, spacing.lead if spacing else "").text(in_template)
        if takes_tools(run) and not turns.tools:
            log.info(
                "Ollama before 0.30 will refuse requests with tools, since it could not write or read them as this "
                "chat template does. llama-server uses the template itself."
            )
    else:
        template = f"{{{{ with {_system(in_template)} }}}}{{{{ . }}}}\n\n{{{{ end }}}}{{{{ .Prompt }}}}"
    lines = [f"FROM ./{gguf_name}", f"TEMPLATE {_FENCE}{template}{_FENCE}"]
    if system and not in_template:
        lines.append(f"SYSTEM {_FENCE}{system}{_FENCE}")
    lines += [f"PARAMETER stop {_quoted(encoder.tokenizer.decode([n]))}" for n in run.record.vocabulary.stop_ids]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's default would change greedy answers
    short = short_context(load_architecture(run.tuned_config.model))
    if short and run.config.data.cutoff_len <= short:
        lines.append(f"PARAMETER num_ctx {short}")
    return "\n".join(lines) + "\n"
