"""TRL: the files that its commands take as --config, and those of its ORPO, CPO and GKD scripts."""

import re
from typing import Any

from ltune.convert import sampling, steps
from ltune.convert.draft import Draft
from ltune.convert.given import as_flag, as_list, as_number, as_text
from ltune.convert.lookups import Row
from ltune.convert.preference import compare_with_trl, named_script, pair_loss, refuse_terms, set_objective
from ltune.convert.sources import Source, is_file, kept_columns, of_split, paths
from ltune.convert.system import System
from ltune.convert.systems import arguments
from ltune.convert.table import NO_COUNTERPART, Option, another_method, as_dtype, derived
from ltune.errors import UserError, require


def _targets(value: Any) -> Any:
    """One entry that is more than a name is a regular expression, or all-linear."""
    is_pattern = isinstance(value, str) and re.search(r"[^\w., ]", value)
    names = [value] if is_pattern else list(map(as_text, as_list(value)))
    return names[0] if len(names) == 1 and not re.fullmatch(r"[\w.]+", names[0]) else names


OPTIONS = arguments.OPTIONS | {
    "model_revision": Option("model.revision", as_text),
    **dict.fromkeys(("dtype", "torch_dtype"), Option("model.dtype", as_dtype)),
    "use_peft": Option("model.lora", None),
    "lora_r": Option("model.lora.r", as_number),
    "lora_target_modules": Option("model.lora.target_modules", _targets),
    "lora_modules_to_save": Option("model.lora.modules_to_save", as_list),
    "use_rslora": Option("model.lora.use_rslora", as_flag),
    "use_dora": Option("model.lora.use_dora", as_flag),
    "disable_dropout": Option("model.lora.dropout", None),
    **derived("model.quantization.type", "load_in_4bit load_in_8bit"),
    "bnb_4bit_quant_type": Option("model.quantization.type"),
    "use_bnb_nested_quant": Option("model.quantization.double_quant", as_flag),
    "chat_template_path": Option("tokenizer.chat_template", None),
    "pad_token": Option("tokenizer.pad_token", as_text),
    **derived("data.train", "dataset_name dataset_config dataset_train_split datasets"),
    "dataset_test_split": Option("data.val", None),
    "test_split_size": Option("data.val_size", None),
    "dataset_text_field": Option("data.columns", None),
    **derived("data.streaming", "dataset_streaming streaming"),
    **dict.fromkeys(("max_length", "max_seq_length"), Option("data.cutoff_len", as_number)),
    "truncation_mode": Option("data.truncation", None),
    **derived("data.train_on", "completion_only_loss assistant_only_loss"),
    "packing": Option("data.packing", as_flag),
    **derived("objective", "beta loss_type loss_weights label_smoothing rpo_alpha simpo_gamma cpo_alpha"),
    **derived("objective", "desirable_weight undesirable_weight"),
    "num_processes": Option("trainer.devices", None),
    **sampling.OPTIONS,
}
DEFAULTS = arguments.DEFAULTS | {
    "learning_rate": 2e-5,
    "max_length": 1024,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "logging_steps": 10,
    "beta": 0.1,
    "simpo_gamma": 0.5,
}
PREFERENCE_LR = 1e-6
UNMATCHED = arguments.UNMATCHED | {
    "eos_token": "an answer ends in its template's stop token, and a text in the tokenizer's EOS",
    "packing_strategy": "ltune packs whole examples by best fit, splits long texts, and isolates all of them",
    "max_prompt_length max_completion_length": "ltune limits the whole sequence, by data.cutoff_len and truncation",
    "ref_model_mixup_alpha ref_model_sync_steps": "ltune's reference is the model as it starts",
    "router_aux_loss_coef": "ltune has no auxiliary loss for routers",
    "lora_target_parameters": arguments.EXPERT_TARGETS,
    "env": "set these variables in the shell",
    "f_alpha_divergence_coef discopop_tau model_init_kwargs dataset_kwargs": NO_COUNTERPART,
}
METHODS = arguments.METHODS | {
    "sync_ref_model": "TR-DPO, whose reference follows the model",
    "ld_alpha": "LD-DPO",
    "f_divergence_type": "f-DPO",
    "use_weighting": "WPO",
    "alpha": "AlphaPO",
    "lora_task_type is_encoder_decoder": "another task than a causal language model's",
}
NEUTRAL = arguments.NEUTRAL | {
    "packing_strategy": ("bfd", "ffd"),
    "ld_alpha": (1,),
    "f_divergence_type": ("reverse_kl",),
    "lora_task_type": ("CAUSAL_LM",),
    "shuffle_dataset": (True, False),
}
SPEED = (
    f"{arguments.SPEED} attn_implementation dataset_num_proc padding_free padding_value pad_to_multiple_of "
    "eval_packing activation_offloading precompute_ref_* bnb_4bit_quant_storage ignore_bias_buffers "
    "accelerate_config num_machines machine_rank main_process_* mixed_precision dynamo_backend"
)
ARGUMENTS = {
    "dpo": {"label_smoothing": "label_smoothing", "nll_weight": "rpo_alpha"},
    "kto": {"desirable_weight": "desirable_weight", "undesirable_weight": "undesirable_weight"},
    "simpo": {"gamma": "simpo_gamma"},
}
_SIGNS = {
    "next_token": "packing completion_only_loss assistant_only_loss dataset_text_field",
    "kto": "desirable_weight undesirable_weight",
    "simpo": "simpo_gamma cpo_alpha",
}
_SCRIPT_OF_LOSS = {**dict.fromkeys(("nll", "chunked_nll", "dft"), "next_token"), "kto": "kto", "simpo": "simpo"}


def _mixture(draft: Draft) -> list[Source]:
    sources = []
    for entry in draft.recipe.sections("datasets"):
        require("data_dir" not in entry, f"{entry.where('data_dir')} has no counterpart. Name a subset or a folder.")
        split, fraction = entry.text("split", "train"), entry.number("fraction")
        for path in paths(entry, split) if fraction != 0 else ():
            options = {"subset": entry.take("name"), "columns": kept_columns(draft, path, entry.names("columns"))}
            sources += of_split(draft, entry.place, path, split, "train", **options, weight=fraction)
        if fraction and len(draft.recipe.take("datasets")) > 1:
            draft.differences["the mixture"] = "ltune reaches its fractions by repeating rows, and TRL by dropping rows"
    draft.put("data.val_size", draft.recipe.number("test_split_size"))
    draft.put("data.streaming", draft.recipe.flag("streaming"))
    return sources


def read_data(draft: Draft) -> None:
    recipe, keys = draft.recipe, draft.keys
    if "datasets" in recipe:
        keys["data.train"] = _mixture(draft)
    elif path := recipe.text("dataset_name"):
        subset, split = recipe.take("dataset_config"), recipe.text("dataset_train_split", "train")
        keys["data.train"] = of_split(draft, "dataset_name", path, split, "train", subset=subset)
        draft.put("data.streaming", recipe.flag("dataset_streaming"))
        if steps.strategy(draft, "eval_strategy", "evaluation_strategy") not in (None, "no"):
            require(not is_file(path), f"{path} has no split to validate on. Use datasets with test_split_size.")
            split = recipe.text("dataset_test_split", "test")
            keys["data.val"] = of_split(draft, "dataset_name", path, split, "val", subset=subset)
    require(keys.get("data.train"), "The recipe names no training data. Add dataset_name or datasets.")
    if recipe.choice("truncation_mode", "keep_start", ("keep_start", "keep_end")) == "keep_end":
        keys["data.truncation"] = "left"
    if recipe.blank & {"max_length", "max_seq_length"}:
        keys["data.cutoff_len"] = 2048
        draft.differences["max_length"] = "null sets no limit there, and ltune needs one. Raise data.cutoff_len to fit"
    if (template := recipe.text("chat_template_path")).endswith(".jinja"):
        keys["tokenizer.chat_template"] = template
    elif template:
        draft.left_out["chat_template_path"] = "save that template as a .jinja file, for tokenizer.chat_template"


def _guess_script(draft: Draft, row: Row) -> str:
    """A recipe does not name its script, so its names tell, and then its rows."""
    recipe = draft.recipe
    loss = recipe.values.get("loss_type")
    if draft.teacher or "teacher_model_name_or_path" in recipe:
        return "gkd" if recipe.values.keys() & {"lmbda", "seq_kd", "max_new_tokens", "max_length"} else "distill"
    if recipe.values.keys() & {"reward_funcs", "num_generations"}:
        names = " ".join(str(recipe.values.get(name)) for name in ("hub_model_id", "output_dir", "run_name"))
        return "rloo" if "rloo" in names.lower() or "normalize_advantages" in recipe else "grpo"
    if isinstance(loss, str) and loss in _SCRIPT_OF_LOSS:
        return _SCRIPT_OF_LOSS[loss]
    for script, names in _SIGNS.items():
        if any(name in recipe for name in names.split()):
            return script
    if {"completion", "label"} <= row.keys():
        return "kto"
    is_paired = {"chosen", "rejected"} <= row.keys() and not row.keys() & {"messages", "text"}
    if is_paired or any(name in recipe for name in ("beta", "loss_type", "rpo_alpha", "max_prompt_length")):
        return "dpo" if loss else named_script(recipe)
    return "next_token"


def as_text_alone(draft: Draft) -> None:
    """TRL puts no template around prompts and answers that are text."""
    draft.keys["tokenizer.chat_template"] = "none"
    draft.leave_out("chat_template chat_template_path", "the rows are text, which gets no template")


def first_row(draft: Draft) -> Row:
    """With the columns that are kept. If it is out of reach, a shape that the recipe implies becomes `data.columns`,
    so that `fit` refuses rows of another.
    """
    recipe, first = draft.recipe, draft.keys["data.train"][0]
    kept = first.get("columns", {})
    try:
        row = draft.first_row(first)
    except UserError:
        if recipe.values.keys() & {"reward_funcs", "teacher_model_name_or_path"} and not kept:
            draft.remarks.append(f"{first['path']} could not be read, so its prompts are taken for chats.")
            return {"prompt": None}
        if kept.keys() in ({"messages"}, {"text"}):
            return dict.fromkeys(kept)
        if not kept and "dataset_text_field" in recipe:
            return {recipe.text("dataset_text_field"): None}
        if kept or not (recipe.flag("assistant_only_loss") or "chat_template" in recipe):
            raise
        draft.keys["data.columns"] = {"messages": "messages"}
        draft.remarks.append(f"{first['path']} could not be read, so its rows are taken for chats in messages.")
        return {"messages": None}
    return {name: value for name, value in row.items() if not kept or name in kept.values()}


def supervised(draft: Draft, row: Row) -> None:
    """TRL trains the completion of a prompt, and all of anything else."""
    recipe, keys = draft.recipe, draft.keys
    if recipe.choice("loss_type", "nll", ("nll", "chunked_nll", "dft")) == "dft":
        raise another_method("loss_type", "dynamic fine-tuning")
    has_completion, field = {"prompt", "completion"} <= row.keys(), recipe.text("dataset_text_field", "text")
    is_masked = recipe.flag("completion_only_loss", has_completion), recipe.flag("assistant_only_loss")
    keys["data.train_on"] = "responses" if any(is_masked) else "all"
    if has_completion:
        keys["data.columns"] = {"prompt": "prompt", "response": "completion"}
    elif not row.keys() & {"messages", "conversations"} and field in row:
        keys["data.columns"] = {"text": field}
    elif "dataset_text_field" in recipe:
        draft.left_out["dataset_text_field"] = "the rows' shape is detected"
    if has_completion and isinstance(row["completion"], str):
        as_text_alone(draft)
    if keys["data.train_on"] == "all" and row.keys() & {"messages", "conversations"}:
        draft.differences["a chat's end"] = "TRL also trains what follows the last stop token, such as a newline"
    if keys.get("data.packing") and "text" in keys.get("data.columns", {}):
        draft.differences["long texts"] = "packing splits them in ltune, where TRL's bfd cuts them"


def _preferences(draft: Draft, script: str, row: Row) -> None:
    recipe = draft.recipe
    objective: dict[str, Any] = {"name": script, "beta": recipe.number("beta")}
    if script == "dpo":
        objective |= pair_loss(draft, "loss_type", "loss_weights")
    elif script != "orpo":
        is_cpo = script == "simpo" and not draft.objective  # whose own default is another loss
        recipe.choice("loss_type", "sigmoid" if is_cpo else script, [script])
    if script == "simpo":
        refuse_terms(draft, "SimPO", label_smoothing="label smoothing")
    require(
        script != "kto" or "chosen" not in row or "label" in row,
        "TRL's KTO splits each pair into a good and a bad row, which ltune does not. Save the rows as prompt, "
        "completion and label, or add --objective dpo.",
    )
    set_objective(draft, objective, ARGUMENTS, keeps_dropout=not recipe.flag("disable_dropout", True))
    compare_with_trl(draft)
    if isinstance(row.get("completion" if script == "kto" else "chosen"), str):
        as_text_alone(draft)
    if "learning_rate" not in recipe:
        draft.keys["optimizer.lr"] = PREFERENCE_LR


def _sampled(draft: Draft, script: str, row: Row) -> None:
    recipe, keys, is_gkd = draft.recipe, draft.keys, script == "gkd"
    objective = sampling.grpo(draft, recipe, script) if script in ("grpo", "rloo") else sampling.distill(draft, script)
    set_objective(draft, objective, {}, keeps_dropout=not recipe.flag("disable_dropout", is_gkd))
    if is_gkd:
        draft.differences["chats"] = "ltune trains all the answers of a row's chat, and GKD the last"
        return
    require("prompt" in row, f"TRL's {script} reads the column prompt, and the rows have {', '.join(row)}.")
    if isinstance(row["prompt"], str):
        as_text_alone(draft)
    keys["data.cutoff_len"] = recipe.count("max_prompt_length", 2048)
    draft.differences["long prompts"] = "ltune drops and counts those over data.cutoff_len"
    if not recipe.flag("shuffle_dataset", True):
        keys["data.shuffle"] = False
    if "learning_rate" not in recipe:
        keys["optimizer.lr"] = PREFERENCE_LR
        if keys.get("model.lora", True):
            draft.remarks.append("An adapter learns little at TRL's default rate. Try optimizer.lr: auto.")


def _objective(draft: Draft) -> None:
    row = first_row(draft)
    script = draft.objective or _guess_script(draft, row)
    for other in {"kto", "simpo"} - {script}:
        for name in (name for name in _SIGNS[other].split() if name in draft.recipe):
            raise UserError(f"{name} is for {other}, and the recipe is taken for {script}. Add --objective {other}.")
    if script == "next_token":
        supervised(draft, row)
    elif script in sampling.SCRIPTS:
        _sampled(draft, script, row)
    else:
        _preferences(draft, script, row)
    if not draft.objective:
        draft.remarks.append(f"It is taken for a recipe of {script}. --objective says otherwise.")
    if draft.recipe.values.get("train_sampling_strategy", "sequential" if script == "kto" else None) == "sequential":
        draft.recipe.take("train_sampling_strategy")
        draft.keys["data.shuffle"] = False


def _read(draft: Draft) -> None:
    recipe, keys = draft.recipe, draft.keys
    require(keys.get("model.name_or_path"), "The recipe names no model. Add model_name_or_path.")
    keys.setdefault("model.lora.target_modules", None)
    has_lora = recipe.flag("use_peft", False)
    if steps.start_from_adapter(draft) and not has_lora:
        keys["model.adapter"]["merge"], has_lora = False, True
        draft.drop("model.lora.", "the adapter goes on in its own shape")
    steps.tuning(draft, has_lora, steps.bits_of_flags(draft))
    steps.plain_experts(draft)
    if "router_aux_loss_coef" not in recipe and steps.is_mixture(draft):
        draft.differences["the loss"] = "TRL adds the routers' auxiliary loss, if the model has one, and ltune does not"
    read_data(draft)
    _objective(draft)
    steps.training_arguments(draft, devices=recipe.count("num_processes", 1))
    if "samples" in keys.get("objective", ()):
        sampling.count_prompts(draft, recipe)
    steps.check_stream(draft)
    fp16 = recipe.flag("fp16")
    steps.precision(draft, recipe.flag("bf16", not fp16), fp16)
    if "trainer.precision" not in keys:
        keys.setdefault("model.dtype", "float32")
    elif has_lora and not keys.keys() & {"model.dtype", "model.quantization.type"}:
        draft.differences["dtype"] = "ltune keeps the frozen weights in 16 bits, and TRL in float32"
    elif not has_lora and keys.get("model.dtype", "float32") != "float32":
        draft.differences["dtype"] = "ltune keeps the trained weights in float32"


SYSTEM = System(
    "TRL",
    OPTIONS,
    DEFAULTS,
    _read,
    UNMATCHED | sampling.UNMATCHED,
    NEUTRAL | sampling.NEUTRAL,
    f"{SPEED} {sampling.SPEED}",
    records=f"{arguments.RECORDS} {sampling.RECORDS} generate_during_eval",
    methods=METHODS | sampling.METHODS,
)
