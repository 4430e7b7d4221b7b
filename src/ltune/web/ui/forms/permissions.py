"""What a config from a browser may do: read files inside the served folder, and run no code unless that is allowed."""

import re
from collections.abc import Iterator
from typing import Any

from ltune.config import Config
from ltune.errors import UserError
from ltune.web.ui.forms.fields import Faults
from ltune.web.ui.workspace import Workspace

REMEDY = "To allow that, start `ltune ui` with --trust_code."
CARRIED_BYTES = 2 * 2**20
"""How much of the user's files a notebook takes along."""


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value


def code_in(config: Config, trainer: dict[str, Any]) -> dict[str, str]:
    """The keys that would run code from outside ltune, each with the reason.

    Under `trainer`, the parser takes text for a class's path, for a file or for YAML, so only plain words pass.
    """
    found = {key: f"{key}: {path} is imported, which runs code." for key, path in config.without_own_code()[1].items()}
    if "objective.rewards" in found:  # with the tools, which have no field of their own
        found["objective"] = found.pop("objective.rewards")
    if config.model.trust_remote_code:
        found["model.trust_remote_code"] = "model.trust_remote_code runs code from the model's repository."
    for name, value in trainer.items():
        if text := next((text for text in _strings(value) if not re.fullmatch(r"[\w/:,+-]*", text)), None):
            found[f"trainer.{name}"] = f"trainer.{name}: {text} could name a class or a file, which runs code."
    return found


def files_in(config: Config, workspace: Workspace) -> list[tuple[str, str]]:
    """The keys whose files end up on a page or in a download, with their values. Those may also be Hub ids."""
    template, notes = config.tokenizer.chat_template, config.export.readme
    found = [(f"data.{part}", source.path) for part in ("train", "val") for source in config.data.sources(part)]
    found += [("tokenizer.chat_template", template)] if template and template.endswith(".jinja") else []
    return found + ([("export.readme", notes)] if notes and workspace.has(notes) else [])


def check(config: Config, values: dict[str, Any], workspace: Workspace, trust_code: bool) -> None:
    """`values` are those that the config was made of."""
    trainer = values.get("trainer", {})
    faults = {} if trust_code else {key: f"{reason} {REMEDY}" for key, reason in code_in(config, trainer).items()}
    for key, name in files_in(config, workspace):
        try:
            workspace.locate(name, key)
        except UserError as error:
            faults[key] = str(error)
    if faults:
        raise Faults(faults)
