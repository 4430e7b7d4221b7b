"""The Jinja that an export puts before a chat template, so that any server writes the trained prompt."""

import re
from typing import Any

_START, _END = "{#- ltune: the prompt's settings in training -#}", "{#- ltune: end #}\n"
_PREAMBLE = re.compile(f"^{re.escape(_START)}.*?{re.escape(_END)}", re.DOTALL)


def with_preamble(template: str, statements: list[str]) -> str:
    """Each statement must strip the white space before it."""
    return "\n".join([_START, *statements, _END]) + template if statements else template


def without_preamble(template: Any) -> Any:
    """A run that starts from an export has settings of its own. A tokenizer may have no template, or several."""
    if isinstance(template, dict):
        return {name: without_preamble(text) for name, text in template.items()}
    return template and _PREAMBLE.sub("", template)
