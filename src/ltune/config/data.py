"""The `data` and `tokenizer` sections."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import date
from pathlib import Path
from typing import Any, Literal

from ltune.config.parts import check, check_name
from ltune.errors import UserError, did_you_mean, require

Sources = list[str | dict] | dict | str
"""Sources stay plain values in the config, so that an override replaces them whole.

Given a type for their values, even Any, the parser would read quoted text in them as YAML.
"""

RETRIEVAL_ROLES = ("query", "positive", "negative")
ROLES = ("prompt", "response", "system", "text", "messages", "chosen", "rejected", "label", "image", *RETRIEVAL_ROLES)
_ROLE_SETS = (
    *({"prompt", "response"}, {"prompt"}, {"messages"}, {"text"}),
    *({"chosen", "rejected", *prompt} for prompt in ((), ("prompt",), ("messages",))),
    *({"label", *answer} for answer in ((), ("prompt", "response"), ("messages",))),
)


def _check_columns(columns: object, place: str) -> None:
    if columns is None:
        return
    key = place.partition(":")[0]
    if not isinstance(columns, dict) or not all(isinstance(name, str) for name in columns.values()):
        raise UserError(f"{place} maps roles to column names, as in {{prompt: question, response: answer}}.", key)
    for role in columns:
        require(role in ROLES, f"{place}.{role} is not one of {', '.join(ROLES)}.{did_you_mean(role, ROLES)}", key)
    if columns.keys() & RETRIEVAL_ROLES:
        message = f"{place} needs query and positive, and perhaps negative; it has {', '.join(columns)}."
        require(columns.keys() - {"negative"} == {"query", "positive"}, message, key)
        return
    message = f"{place} needs prompt and response, or messages, or text alone; it has {', '.join(columns)}."
    if columns.keys() & {"chosen", "rejected", "label"}:
        message += " Preferences need chosen and rejected in place of response, or a label beside it."
    roles = set(columns) - {"system", "image"}
    if "image" in columns:
        require("text" not in roles, f"{place}: plain text has no images. Name a caption as the response.", key)
        roles |= {"prompt"} if roles == {"response"} else set()  # the image is all that is asked
    require(roles in (set(), *_ROLE_SETS) and set(columns) != {"system", "text"}, message, key)


@dataclass(frozen=True)
class Source:
    """One entry of `data.train` or `data.val`."""

    path: str
    """A file, folder, glob, save_to_disk folder or Hub id."""
    subset: str | None = None
    """A Hub dataset's configuration."""
    split: str | None = None
    """null: train for data.train, validation for data.val. all: every file of a folder or a glob."""
    revision: str | None = None
    """A Hub dataset's branch, tag or commit."""
    fraction: float = 1.0
    """Use the first floor(fraction x N) rows. Above 1, rows repeat."""
    max_examples: int | None = None
    """Use a seeded random sample of this many rows from each file."""
    columns: dict[str, str] | None = None
    """Replaces data.columns for this source."""
    encoding: str | None = None
    """Of text files, as Python's open takes it. null: what a byte order mark says, or else UTF-8."""
    sheet: str | None = None
    """Of an .xlsx file. null: the one that holds anything."""
    weight: float | None = None
    """Its proportion of the examples, against the other sources' weights. Smaller sources repeat to reach theirs."""
    lists: Literal["json", "references"] | None = None
    """What a list in the answer's place is: one answer in JSON, or several right ones. null: by the training rows."""

    @property
    def options(self) -> dict[str, Any]:
        """All but its place. Checkpoints hold a digest of this, so a key that was added later counts only when set."""
        return {key: value for key, value in asdict(self).items() if value or key != "lists"} | {"path": None}

    @property
    def local_path(self) -> Path:
        """With the home folder for a leading ~, unless that is how the file's own name starts."""
        return Path(self.path if os.path.lexists(self.path) else os.path.expanduser(self.path))  # noqa: PTH111

    @classmethod
    def parse(cls, entry: str | dict[str, Any], key: str) -> "Source":
        values: dict[str, Any] = {"path": entry} if isinstance(entry, str) else dict(entry)
        for name in values.keys() & {"fraction", "weight", "max_examples"}:
            if isinstance(values[name], str):
                with suppress(ValueError):
                    values[name] = json.loads(values[name])
        names = [option.name for option in fields(cls)]
        for name in values:
            require(name in names, f"{key}: a source has no key {name}.{did_you_mean(name, names)}", key)
        require(values.get("path"), f"{key}: a source needs a path, as in {{path: data.jsonl}}.", key)
        source = cls(**values)
        for name in ("path", "subset", "split", "revision", "encoding", "sheet"):
            require(isinstance(values.get(name), str | None), f"{key}: {name} must be text. Quote it.", key)
        try:
            "".encode(source.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(
                f"{key}: there is no encoding {source.encoding}. Try gbk, shift_jis or cp1251.", key
            ) from None
        require(
            isinstance(source.fraction, int | float) and 0 <= source.fraction < float("inf"),
            f"{key}: the fraction of {source.path} must be a number from 0 up, not {source.fraction}.",
            key,
        )
        require(
            source.max_examples is None or (isinstance(source.max_examples, int) and source.max_examples > 0),
            f"{key}: max_examples of {source.path} must be a whole number above 0.",
            key,
        )
        require(
            source.weight is None or (isinstance(source.weight, int | float) and 0 < source.weight < float("inf")),
            f"{key}: the weight of {source.path} must be a number above 0, not {source.weight}.",
            key,
        )
        require(
            source.lists in (None, "json", "references"),
            f"{key}: lists must be json, for one answer, or references, for several right ones.",
            key,
        )
        _check_columns(source.columns, f"{key}: columns")
        return source


@dataclass(frozen=True)
class DataConfig:
    """The data and how it is batched."""

    train: Sources
    """A source or a list of them: a path, or a mapping such as {path, split, fraction, weight, columns}."""
    val: Sources | None = None
    """Validation sources, in the same form."""
    val_size: int | float = 0
    """Without val: hold out this fraction (below 1) or count of train."""
    columns: dict[str, str] | None = None
    """Maps roles, such as prompt, response, system, text, messages, chosen or query, to a column or pattern."""
    system_prompt: str | None = None
    """The system message of conversations that have none."""
    cutoff_len: int = 2048
    """The most tokens in a sequence."""
    truncation: Literal["right", "left", "drop"] = "right"
    """The side of a longer sequence that is cut, or drop for the whole row."""
    train_on: Literal["responses", "last_response", "all"] = "responses"
    """Which tokens of a conversation are trained."""
    packing: bool = False
    """Fill rows of cutoff_len tokens with examples, which stay isolated from each other."""
    global_batch_size: int = 16
    """Examples (packed: rows) in a batch, over all devices."""
    micro_batch_tokens: Literal["auto"] | int = "auto"
    """The most tokens in one forward pass. It changes time and memory, never the update."""
    micro_batch_size: int | None = None
    """The most examples in one forward pass."""
    shuffle: bool = True
    """Draw a new order for each epoch."""
    seed: int | None = None
    """The seed of order, samples and the held-out split. null: seed_everything."""
    max_train_examples: int | None = None
    """Train on this many examples: a seeded sample, or the first ones when not shuffling or when streaming."""
    max_val_examples: int | None = None
    """Validate on this many examples, chosen in the same way."""
    streaming: bool = False
    """Read and tokenize while training, in constant memory. Needs trainer.max_steps."""
    shuffle_buffer: int = 2048
    """Rows of a stream that are shuffled and packed together."""
    on_error: Literal["fail", "skip"] = "fail"
    """skip: drop and count bad rows."""
    remove_stop_words: bool = False
    """Leave stop words and punctuation out of Llama2Vec's targets."""
    preprocessing_workers: int | None = None
    """Processes that tokenize. null: this one."""
    cache_dir: str | None = None
    """Where tokenized data goes. null: the folder ltune in the Hugging Face cache."""
    ignore_keys: list[str] = field(default_factory=list)
    """Keys of rows and messages that are as good as absent."""
    transform: str | None = None
    """The dotted path of a function from a raw row to a row, a list of rows, or None to drop it."""
    val_score: str | None = None
    """Answer the rows at each validation, and log this score: auto, one such as macro_f1, or a function's path."""
    val_score_examples: int | None = None
    """Answer only this many of them, chosen as for max_val_examples."""
    val_score_tokens: int | None = None
    """The most tokens in such an answer. null: one and a half times the longest reference, and 8 more."""
    val_score_passages: int | None = None
    """A retriever's validation searches its queries' own passages, and so many others. null: 1,000."""
    image_options: dict[str, Any] = field(default_factory=dict)
    """For the model's image processor, such as do_image_splitting or size."""
    image_store_gib: float = 10.0
    """The most disk for a frozen tower's features, in cache_dir. 0: store none."""

    def __post_init__(self) -> None:
        for name in (
            "global_batch_size",
            "micro_batch_tokens",
            "micro_batch_size",
            "max_train_examples",
            "max_val_examples",
            "shuffle_buffer",
            "preprocessing_workers",
            "val_score_examples",
            "val_score_tokens",
        ):
            value = getattr(self, name)
            check(f"data.{name}", value in (None, "auto") or value >= 1, f"must be at least 1, not {value}.")
        check("data.cutoff_len", self.cutoff_len >= 2, f"must be at least 2, not {self.cutoff_len}.")
        check("data.image_store_gib", 0 <= self.image_store_gib < float("inf"), "must be 0 or more.")
        check("data.seed", self.seed is None or self.seed >= 0, f"must not be negative; it is {self.seed}.")
        check(
            "data.val_size",
            0 <= self.val_size < 1 or (self.val_size >= 1 and self.val_size % 1 == 0),
            f"is a fraction below 1 or a whole count, not {self.val_size}.",
        )
        if self.val_size:
            message = "data.val and data.val_size are both set. Set data.val to null or data.val_size to 0."
            require(not self.val, message, "data.val")
            check("data.val_size", not self.streaming, "cannot split a stream. Give validation data in data.val.")
        if self.val_score:
            check("data.val_score", self.val or self.val_size, "needs validation. Set data.val or data.val_size.")
        for name in ("val_score_examples", "val_score_tokens"):
            check(f"data.{name}", self.val_score or not getattr(self, name), "needs data.val_score. Set it to auto.")
        if self.val_score_passages is not None:
            check("data.val_score_passages", self.val_score_passages >= 0, "must be 0 or more.")
            check("data.val_score_passages", self.val or self.val_size, "needs data.val or data.val_size.")
        _check_columns(self.columns, "data.columns")
        check("data.train", self.sources("train"), "is empty. Name a file, a folder or a Hub dataset.")
        if self.transform is not None:
            check_name(self.transform, "data.transform")
        unweighted = [source.path for source in self.sources("train") if source.weight is None]
        require(
            len(unweighted) in (0, len(self.sources("train"))),
            f"data.train: {', '.join(unweighted)} has no weight. Give every source one, or none.",
            "data.train",
        )
        for source in self.sources("val"):
            whole = "but validation data is used whole."
            require(source.weight is None, f"data.val: {source.path} has a weight, {whole}", "data.val")
            remedy = "Use max_examples or data.max_val_examples."
            require(source.fraction == 1, f"data.val: {source.path} has a fraction, {whole} {remedy}", "data.val")

    def sources(self, part: Literal["train", "val"]) -> list[Source]:
        """The sources of one part, each with the columns that apply to it."""
        value = getattr(self, part) or []
        entries = value if isinstance(value, list) else [value]
        sources = [Source.parse(entry, f"data.{part}") for entry in entries]
        return [source if source.columns is not None else replace(source, columns=self.columns) for source in sources]


@dataclass(frozen=True)
class TokenizerConfig:
    """The tokenizer and the chat template."""

    name_or_path: str | None = None
    """Its Hub id or folder. null: that of model.adapter, if it has one, else the model's."""
    use_fast: bool = True
    """false asks for the Python implementation, where transformers has one."""
    chat_template: str | None = None
    """plain, chatml, none, processor, a .jinja file or Jinja text. null: the tokenizer's, else plain."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the template, such as enable_thinking."""
    template_date: str | None = None
    """The date (YYYY-MM-DD) for templates that print one. null: the day on which the run started."""
    pad_token: str | None = None
    """A token, or eos or unk. null: the tokenizer's, else eos."""
    padding_side: Literal["right", "left"] = "right"
    """The side that is padded when model.speed.flatten is off. It is saved with the tokenizer."""
    add_tokens: list[str] = field(default_factory=list)
    """Special tokens to add. Their embeddings are trained and saved."""

    def __post_init__(self) -> None:
        check("tokenizer.add_tokens", all(self.add_tokens), "holds an empty token. Remove it.")
        if self.template_date is not None:
            try:
                date.fromisoformat(self.template_date)
            except ValueError:
                raise UserError(
                    f"tokenizer.template_date must be YYYY-MM-DD, not {self.template_date}.", "tokenizer.template_date"
                ) from None
