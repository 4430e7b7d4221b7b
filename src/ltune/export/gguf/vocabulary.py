"""A run's tokenizer as llama.cpp describes one, so that a prompt gets the tokens that it had in training."""

import json
import re
from functools import cached_property
from itertools import product, starmap
from typing import Any, NamedTuple

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation, Message
from ltune.export.tokenizer import answer_tokens, served_template
from ltune.loading.data import load_encoder
from ltune.run.run import Run

# llama.cpp has its pre-tokenizers built in, by name.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return "|".join([_SUFFIX, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _cased_words(digits: str, suffix: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_PATTERN_NAMES = {
    _words(r"\p{N}{1,3}"): "llama-bpe",
    _words(r"\p{N}"): "qwen2",
    _cased_words(r"\p{N}"): "tekken",
    _cased_words(r"\p{N}{1,3}", _SUFFIX + "?"): "gpt-4o",
}
USER_DEFINED = 4
"""The type of a token that llama.cpp looks for whole, as it does a control token, and also prints."""
_WITHOUT_TEMPLATE = "{% for message in messages %}{{ '\\n\\n' if not loop.first }}{{ message['content'] }}{% endfor %}"
"""The prompt of `chat_template: none`. Given no template, llama-server would write ChatML."""
_SENTENCEPIECE = "sentencepiece"
_NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Spacing(NamedTuple):
    """What llama.cpp can be told about spaces with a SentencePiece tokenizer."""

    prefix: bool = False
    """It adds one at the start, and after every special token. Many tokenizers add only the first."""
    lead: str = ""
    """That first one can be written into the template instead."""
    strips: bool = False
    """It drops white space after special tokens, as Phi-3's tokenizer does."""


def _tokenizer_kind(state: dict[str, Any]) -> str | None:
    """`sentencepiece`, llama.cpp's name for a byte-level pre-tokenizer, or None for anything else."""
    if (model := state["model"])["type"] != "BPE":
        return None
    if model.get("byte_fallback"):
        return _SENTENCEPIECE
    first = state["pre_tokenizer"] or {"type": None}
    steps = first.get("pretokenizers", [first])
    if any(step.get("add_prefix_space") for step in steps):
        return None
    match [step["type"] for step in steps]:
        case ["ByteLevel"] if steps[0]["use_regex"]:
            return "gpt-2"
        case ["Digits", "ByteLevel"] if steps[0]["individual_digits"]:
            return "smollm"
        case ["Split", "ByteLevel"]:
            name = _PATTERN_NAMES.get(steps[0]["pattern"].get("Regex"))
            # Llama 3 takes a word whole if it is a token. With the same pattern, Phi-4 always goes by its merges.
            return "dbrx" if name == "llama-bpe" and not model.get("ignore_merges") else name
    return None


def adds_bos(run: Run) -> bool:
    """llama.cpp puts BOS before a prompt if the file says so. It must do so only if training did."""
    opening = load_encoder(run).tokenizer.opening
    return bool(opening) and run.record.probe[:1] == opening


class Vocabulary:
    def __init__(self, run: Run) -> None:
        self._run, self._encoder = run, load_encoder(run)
        self._tokenizer = self._encoder.tokenizer
        self._library = self._tokenizer.library
        self._state = json.loads(self._library.backend_tokenizer.to_str()) if self._library.is_fast else {}
        self.kind = _tokenizer_kind(self._state) if self._state else None
        self.is_sentencepiece = self.kind == _SENTENCEPIECE
        self.answer_tokens = answer_tokens(self._encoder, run.record)

    @cached_property
    def spacing(self) -> Spacing | None:
        """The setting under which a prompt has the spaces that training gave it, if there is one."""
        if not self.kind:
            return Spacing()
        text, ids = self._sample()
        if not self.is_sentencepiece:  # llama.cpp keeps the white space that a special token may strip
            return Spacing() if self._tokenizer.decode(ids).endswith(text) else None
        if has_bos := adds_bos(self._run):
            text, ids = text.removeprefix(self._library.bos_token), ids[1:]
        trained = _BYTE.sub(lambda byte: chr(int(byte[1], 16)), "".join(self._library.convert_ids_to_tokens(ids)))
        # llama.cpp fails to load a file that strips, and lacks one of these tokens.
        can_strip = {*_NEVER_STRIPPING, "</s>"} <= self._library.get_vocab().keys()
        leads = ("",) if has_bos else ("", " ")  # it would come before the template's BOS
        options = product((True, False), leads, (False, True) if can_strip else (False,))
        spacings = sorted(starmap(Spacing, options), key=lambda spacing: spacing.strips)
        return next((s for s in spacings if self._spelling(text, s) == trained.replace("▁", " ")), None)

    def _sample(self) -> tuple[str, list[int]]:
        """A prompt with as many kinds of turn as the run can take."""
        if not self._run.record.is_chat:
            return "a", self._tokenizer.encode_document("a")
        turns: list[Message] = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
        for messages in (turns, turns[1:]):
            try:
                return self._encoder.prompt(Conversation(messages))
            except BadRow:
                continue
        return self._encoder.prompt(Conversation(turns[1:2]))

    def _spelling(self, text: str, spacing: Spacing) -> str:
        """What llama.cpp's tokens for the text would spell."""
        markers = sorted(self._markers.values(), key=len, reverse=True)
        first, *rest = re.split(f"({'|'.join(map(re.escape, markers))})", spacing.lead + text)
        spelling = ""
        for marker, words in zip(["", *rest[::2]], [first, *rest[1::2]], strict=True):
            if spacing.strips and marker not in ("", *_NEVER_STRIPPING):
                words = words.lstrip()
            spelling += f"{marker} {words}" if spacing.prefix and words else marker + words
        return spelling

    @cached_property
    def _markers(self) -> dict[int, str]:
        """The tokens that llama.cpp looks for before it splits a text, and prints as they are.

        Gemma lists its runs of spaces, spelled ▁▁, among the added tokens. They are ordinary ones.
        """
        added = self._library.added_tokens_decoder
        return {token: entry.content for token, entry in added.items() if entry.special or "▁" not in entry.content}

    def model_name(self) -> str:
        """The run's. llama.cpp strips after special tokens if, and only if, it finds Phi-3 in this name."""
        name = re.sub(r"(?i)(phi)-?3", r"\1 3", self._run.folder.path.name)
        return f"{name} (Phi-3)" if self.spacing and self.spacing.strips else name

    def templates(self) -> dict[str, str]:
        """By name. A few tokenizers have another for chats with tools."""
        own = self._library.chat_template or (_WITHOUT_TEMPLATE if self._run.record.is_chat else "")
        lead = "{{ ' ' }}" if self.spacing and self.spacing.lead else ""
        named = own if isinstance(own, dict) else {"default": own}
        encoder, record = self._encoder, self._run.record
        return {name: served_template(lead + source, encoder, record) for name, source in named.items() if source}

    @cached_property
    def _merges(self) -> list[list[str]]:
        return [pair.split(" ") if isinstance(pair, str) else pair for pair in self._state["model"]["merges"]]

    def scores(self) -> dict[int, float]:
        """With a SentencePiece tokenizer, llama.cpp merges the pair whose result scores highest."""
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._merges)))}
        return {token: -float(ranks.get(text, len(self._merges))) for text, token in self._library.get_vocab().items()}

    def write(self, writer: Any, size: int) -> None:
        """`size` is the model's number of embeddings, which may exceed the tokenizer's."""
        from gguf import TokenType

        library, spacing, vocabulary = self._library, self.spacing or Spacing(), self._run.record.vocabulary
        names = {token: text for text, token in library.get_vocab().items()}
        special = {token for token, entry in library.added_tokens_decoder.items() if entry.special}
        control = special - self.answer_tokens

        def token_type(token: int) -> int:
            if token in self._markers:
                return TokenType.CONTROL if token in control else TokenType.USER_DEFINED
            if token not in names:
                return TokenType.UNUSED
            return TokenType.BYTE if self.is_sentencepiece and _BYTE.fullmatch(names[token]) else TokenType.NORMAL

        tokens = [names.get(token, f"[unused{token}]") for token in range(size)]
        writer.add_token_list(tokens)
        writer.add_token_types([token_type(token) for token in range(size)])
        if self.is_sentencepiece:
            scores = self.scores()
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([scores.get(token, -float(len(self._merges))) for token in range(size)])
            writer.add_add_space_prefix(spacing.prefix)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.kind)
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        stops = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, known in (
            *zip(stops, vocabulary.stop_ids, strict=False),
            (writer.add_bos_token_id, library.bos_token_id),
            (writer.add_unk_token_id, library.unk_token_id),
            (writer.add_pad_token_id, vocabulary.pad_id),
        ):
            if known is not None:
                add(known)
        writer.add_add_bos_token(adds_bos(self._run))
        writer.add_chat_template([{"name": name, "template": text} for name, text in self.templates().items()])
