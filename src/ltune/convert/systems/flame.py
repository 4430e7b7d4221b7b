"""flame, the flash-linear-attention trainer."""

from ltune.convert.draft import Draft
from ltune.convert.sources import Source, source
from ltune.convert.table import Option, derived
from ltune.errors import require

TITLE = "flame, the flash-linear-attention trainer"
OPTIONS = {
    "from_config": Option("model.from_scratch"),
    "hf_hub_token": Option("HF_TOKEN", None),
    "tokenizer": Option("tokenizer.name_or_path"),
    "use_fast_tokenizer": Option("tokenizer.use_fast"),
    **derived("data.train", "dataset dataset_name split"),
    "context_length": Option("data.cutoff_len"),
    "streaming": Option("data.streaming"),
    "buffer_size": Option("data.shuffle_buffer"),
}
KEYS = {"model.from_scratch": True, "tokenizer.name_or_path": "mistralai/Mistral-7B-v0.1", "data.packing": True}


def tokenized(draft: Draft) -> tuple[list[str], list[str]]:
    draft.leave_out("dataset dataset_name split", "cache_dir holds the data")
    return [draft.recipe.text("cache_dir")], []


def datasets(draft: Draft) -> tuple[list[Source], list[Source]]:
    sources = [{"path": path} for path in draft.recipe.listed("dataset")]
    for option, key in (("dataset_name", "subset"), ("split", "split")):
        values = draft.recipe.listed(option)
        require(len(values) in (0, 1, len(sources)), f"{option} has {len(values)} entries for {len(sources)} datasets.")
        for entry, value in zip(sources, values * len(sources), strict=False):
            entry |= source(entry["path"], **{key: value or None})
    return sources, []
