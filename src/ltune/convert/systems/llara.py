"""FlagEmbedding's LLARA pretraining."""

from ltune.convert.draft import Draft
from ltune.convert.given import as_flag
from ltune.convert.sources import Source, source
from ltune.convert.table import Option, as_attention, derived

TITLE = "FlagEmbedding's LLARA pretraining"
OPTIONS = {
    "config_name": Option("model.config_name_or_path"),
    "use_flash_attn": Option("model.attention", as_attention),
    "use_lora": Option("model.lora", None),
    "lora_rank": Option("model.lora.r"),
    "token": Option("HF_TOKEN", None),
    "tokenizer_name": Option("tokenizer.name_or_path"),
    "use_slow_tokenizer": Option("tokenizer.use_fast", lambda slow: not as_flag(slow)),
    **derived("data.train", "train_data max_example_num_per_dataset"),
    "cache_path": Option("data.cache_dir"),
    "cutoff_len": Option("data.cutoff_len"),
    "mask": Option("data.train_on", lambda mask: "responses" if as_flag(mask) else "all"),
    "remove_stop_words": Option("data.remove_stop_words"),
    "save_merged_lora_model": Option("export.merge"),
}
KEYS = {
    "objective": "llama2vec",
    "model.lora.r": 64,
    "model.lora.alpha": 16,
    "model.lora.dropout": 0.1,
    "model.lora.target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    "data.cutoff_len": 512,
}


def train_data(draft: Draft) -> tuple[list[Source], list[Source]]:
    cap = draft.recipe.take("max_example_num_per_dataset")
    return [source(draft.recipe.text("train_data"), max_examples=cap or None)], []
