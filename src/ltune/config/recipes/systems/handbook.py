"""The Alignment Handbook."""

from ltune.config.recipes.draft import Draft
from ltune.config.recipes.sources import Source, is_file, kept_columns, source
from ltune.config.recipes.table import Option, as_attention, as_dtype, as_modules, derived
from ltune.errors import did_you_mean, require

TITLE = "the Alignment Handbook"
OPTIONS = {
    "model_revision": Option("model.revision", str),
    "base_model_revision": Option("model.revision", None),
    "model_code_revision": Option("model.code_revision", str),
    "torch_dtype": Option("model.dtype", as_dtype),
    "use_flash_attention_2": Option("model.attention", as_attention),
    "use_peft": Option("model.lora", None),
    "lora_target_modules": Option("model.lora.target_modules", as_modules),
    "lora_modules_to_save": Option("model.lora.modules_to_save", as_modules),
    "use_bnb_nested_quant": Option("model.quantization.double_quant"),
    "tokenizer_name_or_path": Option("tokenizer.name_or_path"),
    "chat_template": Option("tokenizer.chat_template"),
    **derived("data.train", "dataset_mixer dataset_mixture dataset_splits"),
    "max_train_samples": Option("data.max_train_examples"),
    "max_eval_samples": Option("data.max_val_examples"),
    "truncation_side": Option("data.truncation"),
    "max_prompt_length": Option("data.truncation", None),
    **derived("objective", "beta loss_type label_smoothing rpo_alpha"),
}
KEYS = {
    "model.lora.r": 16,
    "model.lora.alpha": 32,
    "model.lora.dropout": 0.05,
    "model.lora.target_modules": None,
    "data.train_on": "all",
    "data.packing": True,
}
_MIXTURE_NAMES, _DATASET_NAMES = ("datasets", "seed", "test_split_size"), ("id", "config", "split", "columns", "weight")


def mixer(draft: Draft) -> tuple[list[Source], list[Source]]:
    train, val = [], []
    for split in draft.recipe.listed("dataset_splits", "train,test"):
        require("train" in split or "test" in split, f"dataset_splits: {split} has neither train nor test in its name.")
        for path, fraction in draft.recipe.take("dataset_mixer").items():
            if "train" in split:
                train.append(source(path, split=split, fraction=fraction))
            elif is_file(path):
                draft.left_out[f"the split {split} of {path}"] = "a file has no splits. Set data.val_size"
            else:
                val.append(source(path, split=split))
    return train, val


def mixture(draft: Draft) -> tuple[list[Source], list[Source]]:
    """With it, the Handbook trains through TRL's own defaults."""
    whole = draft.recipe.take("dataset_mixture")
    draft.keys |= {"data.packing": draft.recipe.flag("packing", False), "data.seed": whole.get("seed", 0)}
    draft.put("data.val_size", whole.get("test_split_size"))
    draft.keys.setdefault("data.cutoff_len", 1024)
    require(whole.get("datasets"), "dataset_mixture needs a list of datasets.")
    for entry in (whole, *whole["datasets"]):
        names = _MIXTURE_NAMES if entry is whole else _DATASET_NAMES
        for name in entry:
            require(name in names, f"dataset_mixture has no option {name}.{did_you_mean(name, names)}")
    sources = []
    for entry in whole["datasets"]:
        require(entry.get("id"), "dataset_mixture: each dataset needs an id.")
        columns = kept_columns(draft, entry["id"], entry.get("columns") or [])
        if entry.get("weight") not in (None, 1):
            draft.left_out[f"the shuffling of {entry['id']}"] = "a fraction takes a source's first rows"
        options = {"subset": entry.get("config"), "split": entry.get("split"), "fraction": entry.get("weight")}
        sources.append(source(entry["id"], **options, columns=columns))
    return sources, []
