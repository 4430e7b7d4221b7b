"""FlagEmbedding's LLARA: its pretraining, and the fine-tuning that makes the retriever."""

from ltune.convert.draft import Draft
from ltune.convert.given import as_count, as_flag
from ltune.convert.sources import Source, source
from ltune.convert.table import Option, another_method, as_attention, derived
from ltune.errors import require

TITLE = "FlagEmbedding's LLARA"
_UNREAD = (
    "query_instruction_for_retrieval passage_instruction_for_retrieval sentence_pooling_method shuffle_ratio "
    "fix_position_embedding cache_chunk_size peft_model_path"
)
"""The fine-tuning takes these, and does nothing with them."""
_OF_FINE_TUNING = {
    **derived("objective", f"train_group_size query_max_len negatives_cross_device normalized {_UNREAD}"),
    **derived("data.cutoff_len", "passage_max_len"),
    **derived("data.micro_batch_size", "sub_batch_size"),
    **derived("model.adapter.name_or_path", "from_peft"),
}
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
    **_OF_FINE_TUNING,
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


def is_fine_tuning(draft: Draft) -> bool:
    """A recipe does not name its script."""
    return draft.objective == "contrastive" or any(name in draft.recipe for name in ("temperature", *_OF_FINE_TUNING))


def read_fine_tuning(draft: Draft) -> None:
    recipe, keys = draft.recipe, draft.keys
    require(draft.objective in (None, "contrastive"), "The recipe has options of the fine-tuning. Remove --objective.")
    for name in ("cutoff_len", "mask", "remove_stop_words"):
        require(name not in recipe, f"{name} is for the pretraining, and the recipe is taken for the fine-tuning.")
    if not recipe.flag("normalized", True):
        raise another_method("normalized", "embeddings that are not of unit length")
    limits = recipe.take("query_max_len", 32, as_count), recipe.take("passage_max_len", 128, as_count)
    require(limits[0] <= limits[1], "query_max_len is above passage_max_len, and ltune cuts every text at the latter.")
    keys["objective"] = {
        "name": "contrastive",
        "temperature": recipe.number("temperature", 0.02),
        "negatives": recipe.take("train_group_size", 8, as_count) - 1,
        "pooling": "llama2vec",
        "query_cutoff_len": limits[0],
    }
    keys["data.cutoff_len"] = limits[1]
    del keys["data.micro_batch_size"]
    draft.put("data.micro_batch_size", max(recipe.number("sub_batch_size", 0), 0))
    if adapter := recipe.text("from_peft"):
        for key in [key for key in keys if key.startswith("model.lora.") and key != "model.lora.dropout"]:
            del keys[key]  # the adapter has its own shape
        keys["model.adapter.name_or_path"] = adapter
    draft.leave_out(_UNREAD, "the fine-tuning does nothing with it either")
    recipe.take("negatives_cross_device")
    draft.differences["negatives_cross_device"] = (
        "every passage of an update is a negative for every query, also across devices and accumulation steps, "
        "unless it is a positive of that query. The gradient is the whole one, and not one over the devices of it"
    )
