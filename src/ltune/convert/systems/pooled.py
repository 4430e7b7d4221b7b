"""The Handbook, LLARA, flame and the form. Their names do not clash, so a recipe for one may use any of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ltune.convert import steps
from ltune.convert.draft import Draft
from ltune.convert.system import System
from ltune.convert.systems import arguments, flame, form, handbook, llara, trl
from ltune.convert.table import NO_COUNTERPART, Option, as_dtype, as_modules, derived
from ltune.errors import require

_TABLES = {"handbook": handbook, "llara": llara, "flame": flame, "form": form}
OPTIONS = {
    **{name: option for name, option in arguments.OPTIONS.items() if name != "data_seed"},
    "attn_implementation": Option("model.attention"),
    "gradient_checkpointing": Option("model.gradient_checkpointing"),
    "cache_dir": Option("model.cache_dir", None),
    "lora_r": Option("model.lora.r"),
    "target_modules": Option("model.lora.target_modules", as_modules),
    **derived("model.quantization.type", "load_in_4bit load_in_8bit"),
    "bnb_4bit_quant_type": Option("model.quantization.type"),
    "bnb_4bit_use_double_quant": Option("model.quantization.double_quant"),
    "bnb_4bit_compute_dtype": Option("model.quantization.compute_dtype", as_dtype),
    **dict.fromkeys(("max_seq_length", "max_length"), Option("data.cutoff_len")),
    "packing": Option("data.packing"),
    **derived("objective", "temperature"),
    **dict.fromkeys(("preprocessing_num_workers", "dataset_num_proc"), Option("data.preprocessing_workers")),
    **{name: o._replace(system=system) for system, table in _TABLES.items() for name, o in table.OPTIONS.items()},
}
_OLDER_NAMES = (
    "overwrite_output_dir logging_dir group_by_length save_safetensors no_cuda dispatch_batches varlen "
    "auto_insert_empty_system_msg dataset_kwargs hub_model_revision push_to_hub_revision"
)
_DATA: dict[str, Callable[[Draft], tuple[list[Any], list[Any]]]] = {
    "dataset_mixer": handbook.mixer,
    "dataset_mixture": handbook.mixture,
    "dataset": flame.datasets,
    "dataset_name": handbook.dataset,
    "dataset_selection": form.selection,
    "train_data": llara.train_data,
}
DATA_NAMES = {*_DATA, "cache_dir"} - {"dataset_name"}


def _model(system: str, draft: Draft) -> None:
    if "model_selection" in draft.recipe:
        draft.keys["model.name_or_path"] = form.model(draft)
    name = draft.keys.get("model.name_or_path")
    require(name, "The recipe names no model. Add model_name_or_path.")
    if not (system == "handbook" and steps.start_from_adapter(draft)):
        draft.leave_out("base_model_revision", f"{name} was not found to be an adapter")
    if system != "flame":
        draft.put("model.cache_dir", draft.recipe.text("cache_dir"))


def _data(system: str, draft: Draft) -> None:
    readers = ({"cache_dir": flame.tokenized} if system == "flame" else {}) | _DATA
    train, val = next((read(draft) for name, read in readers.items() if name in draft.recipe), ([], []))
    require(train, f"The recipe names no training data. Add one of {', '.join(_DATA)}.")
    draft.keys["data.train"] = train
    draft.put("data.val", val)


def _read(system: str, draft: Draft) -> None:
    recipe = draft.recipe
    draft.keys = _TABLES[system].KEYS | draft.keys
    _model(system, draft)
    has_lora = recipe.flag("use_peft", recipe.flag("use_lora", system in ("llara", "form")))
    steps.tuning(draft, has_lora, steps.bits_of_flags(draft))
    _data(system, draft)
    is_retriever = system == "llara" and llara.is_fine_tuning(draft)
    if not is_retriever:
        handbook.read_objective(draft)
    steps.training_arguments(draft, recipe.number("max_steps", recipe.number("max_steps_id", -1)))
    draft.keys["data.micro_batch_size"] = recipe.count("per_device_train_batch_size")
    if is_retriever:
        llara.read_fine_tuning(draft)
    steps.precision(draft, recipe.flag("bf16"), recipe.flag("fp16"))


SYSTEMS = {
    name: System(
        table.TITLE,
        OPTIONS,
        arguments.DEFAULTS,
        partial(_read, name),
        unmatched=trl.UNMATCHED | dict.fromkeys(_OLDER_NAMES.split(), NO_COUNTERPART),
        neutral=trl.NEUTRAL,
        methods=trl.METHODS,
        speed=f"{arguments.SPEED} padding_free precompute_ref_log_probs",
    )
    for name, table in _TABLES.items()
}
