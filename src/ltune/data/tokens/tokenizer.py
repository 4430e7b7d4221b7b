"""The tokenizer with the config's template, pad token and added tokens."""

import json
import logging
import os
import re
from functools import cached_property
from importlib.resources import files
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig

from ltune.compat import sanitizes_control_tokens
from ltune.config import Config, ModelConfig
from ltune.data.tokens.preamble import without_preamble
from ltune.errors import UserError, did_you_mean, require
from ltune.hub import fetching, find_file, hub_options

log = logging.getLogger(__name__)

_BUILT_IN_TEMPLATES = {"plain": [], "chatml": ["<|im_start|>", "<|im_end|>"]}

_PART, _CONTEXT = 2**17, 2**10
_WORD_END = re.compile(r"(?<=\w) (?=\w)")

# Texts are tokenized one at a time, so the library's threads would only stand in the way of forking workers.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def _template_source(choice: str) -> str | None:
    if choice == "none":
        return None
    if choice in _BUILT_IN_TEMPLATES:
        return files("ltune.data.tokens").joinpath("templates", f"{choice}.jinja").read_text(encoding="utf-8")
    if "{{" in choice or "{%" in choice:
        return choice
    require(
        choice.endswith(".jinja"),
        f"tokenizer.chat_template: {choice} is not plain, chatml, none, processor, a .jinja file or Jinja text."
        + did_you_mean(choice, [*_BUILT_IN_TEMPLATES, "none", "processor"]),
        "tokenizer.chat_template",
    )
    try:
        return Path(choice).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"tokenizer.chat_template: cannot read {choice}: {error}", "tokenizer.chat_template") from None


def processor_template(model: ModelConfig) -> str | None:
    """Older models with a tower keep the template that shows images in a file of their processor's."""
    path = find_file(model.name_or_path, "chat_template.json", model.revision, model.cache_dir)
    with fetching("model.name_or_path", model.name_or_path):
        return json.loads(path.read_bytes()).get("chat_template") if path else None


def _locate(config: Config) -> tuple[str, str, dict[str, Any]]:
    """The config key that names the tokenizer, that name, and the arguments to load it with."""
    model, adapter = config.model, config.model.adapter
    if name := config.tokenizer.name_or_path:
        return "tokenizer.name_or_path", name, hub_options(model, name)
    if adapter and find_file(adapter.name_or_path, "tokenizer_config.json", adapter.revision, model.cache_dir):
        arguments = hub_options(model, adapter.name_or_path) | {"revision": adapter.revision}
        return "model.adapter.name_or_path", adapter.name_or_path, arguments
    return "model.name_or_path", model.name_or_path, hub_options(model)


class Tokenizer:
    """A transformers tokenizer (`library`), set up as the config says."""

    def __init__(self, config: Config, own_tokens: tuple[str, ...] = ()) -> None:
        """`own_tokens` are those that the objective adds."""
        options = config.tokenizer
        key, name, arguments = _locate(config)
        revision, cache_dir = arguments.get("revision", "main"), config.model.cache_dir
        if key == "model.adapter.name_or_path" and not find_file(name, "config.json", revision, cache_dir):
            arguments["config"] = PreTrainedConfig()  # or transformers may ask the Hub for one, also when offline
        with fetching(key, name):
            library = AutoTokenizer.from_pretrained(
                name, use_fast=options.use_fast, padding_side=options.padding_side, **arguments
            )
        require(
            len(library) > len(library.added_tokens_decoder) + 1,
            f"{key}: {name} holds no tokenizer. Name one in tokenizer.name_or_path.",
            key,
        )
        require(library.eos_token, f"{key}: {name} has no EOS token, so the model could never learn to stop.", key)
        if library.is_fast and not options.use_fast:
            log.warning(f"tokenizer.use_fast is false, but transformers has no slow tokenizer for {name}.")
        self.library: Any = library

        own = library.chat_template = without_preamble(library.chat_template)
        if options.chat_template == "processor":
            own = library.chat_template = processor_template(config.model) or own
            require(own, f"tokenizer.chat_template: {name} has no template of its own. Use chatml.", key)
        if not own and not options.chat_template:
            missed = find_file(name, "chat_template.jinja", revision, cache_dir)
            require(not missed, f"{key}: the chat template of {name} did not load. Run the command again.", key)
        choice = None if options.chat_template == "processor" else options.chat_template or (None if own else "plain")
        if choice:
            library.chat_template = _template_source(choice)
        if choice in _BUILT_IN_TEMPLATES and self.opening:
            library.chat_template = "{{- bos_token }}" + library.chat_template  # as the base was pretrained
        self.has_own_template = library.chat_template == own
        self.template_name = "the tokenizer's" if not choice else "custom" if "{" in choice else choice

        wanted = [*options.add_tokens, *_BUILT_IN_TEMPLATES.get(choice or "", []), *own_tokens]
        pad = {"eos": library.eos_token, "unk": library.unk_token, None: library.pad_token or library.eos_token}
        pad_token = pad.get(options.pad_token, options.pad_token)
        require(pad_token, f"tokenizer.pad_token: {name} has no unk token. Use eos.", "tokenizer.pad_token")
        vocabulary = library.get_vocab()
        library.add_tokens([*wanted, *([] if pad_token in vocabulary else [pad_token])], special_tokens=True)
        library.pad_token = pad_token
        self.added_ids: list[int] = library.convert_tokens_to_ids(wanted)

    def encode(self, text: str) -> list[int]:
        """The text's own tokens, with nothing added."""
        ids: list[int] = []
        start = lead = 0
        # The library needs 150 bytes for each character, so a long text is taken in parts, each after its context.
        while len(text) - start > 2 * _PART and (stop := self._seam(text, start + _PART)):
            ids += self._encode(text[lead:stop])[len(self._encode(text[lead:start])) :]
            start, lead = stop, stop - _CONTEXT
        tail = self._encode(text[lead:])
        return ids + tail[len(self._encode(text[lead:start])) :] if start else tail

    def _encode(self, text: str) -> list[int]:
        return self.library(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _seam(self, text: str, after: int) -> int | None:
        """A place that no token reaches across: before a space, or in a script without them, any."""
        spaces = (match.start() for match in _WORD_END.finditer(text, after, after + _PART))
        for place in (*islice(spaces, 8), *range(after, after + 32)):
            before = self._encode(text[place - _CONTEXT : place])
            if self._encode(text[place - _CONTEXT : place + _CONTEXT])[: len(before)] == before:
                return place
        return None

    def terminated(self, ids: list[int]) -> list[int]:
        eos = self.library.eos_token_id
        return ids if ids[-1:] == [eos] else [*ids, eos]

    def decode(self, ids: Any) -> str:
        """An image's tokens are shown as their count."""
        if min(ids, default=0) >= 0:
            return self.library.decode(ids, clean_up_tokenization_spaces=False)
        runs = ((is_image, list(run)) for is_image, run in groupby(ids, lambda token: token < 0))
        return "".join(f"[{len(run):,} image tokens]" if is_image else self.decode(run) for is_image, run in runs)

    def encode_document(self, text: str) -> list[int]:
        """The text's tokens after one BOS, if this tokenizer starts texts with it."""
        ids = self.encode(text)
        return ids if ids[:1] == self.opening else self.opening + ids

    def encode_after(self, prompt: str, prompt_ids: list[int], text: str) -> list[int]:
        """The tokens that continue the prompt with `text`, leaving the prompt's own tokens as they are."""
        # No token reaches across a marker, so the prompt before its last one need not be tokenized again.
        marker = next((self.markers[token] for token in reversed(prompt_ids) if token in self.markers), None)
        tail = prompt[max(prompt.rfind(marker), 0) :] if marker else prompt
        # If the text merges with the prompt's last token, any neutral lead will do. Without one, some
        # tokenizers would take the text for the start of a document and put a space in front.
        for lead in (tail, self.library.eos_token, "\n", "0"):
            lead_ids, joined = self.encode(lead), self.encode(lead + text)
            ids = joined[len(lead_ids) :]
            if joined[: len(lead_ids)] == lead_ids and (
                lead is tail or self.decode(prompt_ids[-1:] + ids) == self.decode(prompt_ids[-1:]) + text
            ):
                return ids
        return self.encode(text)

    @cached_property
    def markers(self) -> dict[int, str]:
        """The tokens that are never split or merged, such as <|im_end|>, by id."""
        added = self.library.added_tokens_decoder
        return {token: entry.content for token, entry in added.items() if entry.content.strip()}

    @cached_property
    def opening(self) -> list[int]:
        """BOS, if this tokenizer starts texts with it."""
        first = self.library("a")["input_ids"][:1]
        return first if first == [self.library.bos_token_id] != self.encode("a")[:1] else []

    @property
    def identity(self) -> list[Any]:
        """Everything about the tokenizer that its tokens depend on."""
        library = self.library
        self.encode("")  # this resets the backend's padding and truncation, which are part of its state
        state = library.backend_tokenizer.to_str() if library.is_fast else sorted(library.get_vocab().items())
        settings = [sanitizes_control_tokens(library), library.split_special_tokens, self.opening]  # not in `state`
        return [type(library).__name__, state, library.special_tokens_map, library.chat_template, settings]
