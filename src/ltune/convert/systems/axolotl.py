"""Axolotl: the files that `axolotl train` takes."""

import math
import re
from typing import Any

from ltune.convert import sampling, steps
from ltune.convert.draft import Draft
from ltune.convert.given import Given, as_flag, as_list, as_number, as_text
from ltune.convert.preference import check_objective, compare_with_trl, pair_loss, set_objective
from ltune.convert.system import System
from ltune.convert.systems import arguments
from ltune.convert.systems.axolotl_datasets import read_datasets
from ltune.convert.table import NO_COUNTERPART, Option, another_method, as_dtype, derived, is_among
from ltune.errors import UserError, require

_PARALLEL = ("context_parallel_size", "sequence_parallel_degree", "tensor_parallel_size")
_COPIES = ("dp_shard_size", "dp_replicate_size", "expert_parallel_size")
OPTIONS = arguments.EVERYWHERE | {
    "base_model": Option("model.name_or_path", as_text),
    **dict.fromkeys(("revision_of_model", "model_revision"), Option("model.revision", as_text)),
    "base_model_config": Option("model.config_name_or_path", None),
    "reinit_weights": Option("model.from_scratch", as_flag),
    "adapter": Option("model.lora", None),
    "lora_r": Option("model.lora.r", as_number),
    **derived("model.lora.target_modules", "lora_target_modules lora_target_linear"),
    "lora_modules_to_save": Option("model.lora.modules_to_save", as_list),
    "peft_use_rslora": Option("model.lora.use_rslora", as_flag),
    "peft_use_dora": Option("model.lora.use_dora", as_flag),
    "lora_model_dir": Option("model.adapter", None),
    **derived("model.quantization.type", "load_in_4bit load_in_8bit bnb_config_kwargs"),
    "quantize_moe_experts": Option("model.quantization.experts", None),
    "tokenizer_config": Option("tokenizer.name_or_path", as_text),
    "tokenizer_use_fast": Option("tokenizer.use_fast", as_flag),
    **derived("tokenizer.chat_template", "chat_template chat_template_jinja"),
    "chat_template_kwargs": Option("tokenizer.chat_template_kwargs"),
    **derived("tokenizer.add_tokens", "tokens special_tokens"),
    **derived("data.train", "datasets pretraining_dataset"),
    "test_datasets": Option("data.val", None),
    "val_set_size": Option("data.val_size", None),
    "sequence_len": Option("data.cutoff_len", as_number),
    "excess_length_strategy": Option("data.truncation", None),
    "train_on_inputs": Option("data.train_on", lambda everything: "all" if as_flag(everything) else "responses"),
    "sample_packing": Option("data.packing", as_flag),
    "curriculum_sampling": Option("data.shuffle", lambda in_order: not as_flag(in_order)),
    "streaming": Option("data.streaming", as_flag),
    **derived("data.global_batch_size", f"micro_batch_size batch_size {' '.join(_PARALLEL)}"),
    **derived("trainer.devices", f"ray_num_workers {' '.join(_COPIES)}"),
    **derived("objective", "rl rl_beta dpo_beta trl orpo_alpha simpo_gamma cpo_alpha rpo_alpha dpo_label_smoothing"),
    **derived("objective", "dpo_loss_type dpo_loss_weights kto_desirable_weight kto_undesirable_weight"),
    **derived("objective", "kd_alpha kd_ce_alpha kd_beta kd_temperature kd_online_server_model"),
    "optimizer": Option("optimizer.name", None),
    "lr_scheduler": Option("optimizer.schedule", as_text),
    "cosine_min_lr_ratio": Option("optimizer.schedule_kwargs", None),
    "loraplus_lr_ratio": Option("optimizer.lora_plus_ratio", as_number),
    "num_epochs": Option("trainer.max_epochs", None),
    **derived("trainer.precision", "bfloat16 float16 float32"),
    "evals_per_epoch": Option("trainer.val_check_interval", None),
    **derived("trainer.logger", "use_tensorboard use_wandb wandb_project wandb_name"),
    "early_stopping_patience": Option("trainer.callbacks", None),
    "saves_per_epoch": Option("checkpoint.every", None),
}
DEFAULTS = {
    "sequence_len": 512,
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_epochs": 1,
    "lr_scheduler": "cosine",
    "save_total_limit": 4,
    "simpo_gamma": 0.5,
}
UNMATCHED = arguments.UNMATCHED | {
    "eot_tokens": "ltune finds the stop token in the chat template",
    "default_system_message": "data.system_prompt gives one to every conversation that has none",
    "tokenizer_use_mistral_common": "ltune formats chats with the tokenizer's Jinja template",
    "dataset_exact_deduplication": "ltune keeps duplicates, and `ltune inspect` counts them",
    "kd_online_* kd_normalize_topk": "ltune runs the teacher itself, and compares the whole vocabulary",
    "kd_temperature_min": "ltune keeps one temperature",
    "min_sample_len": "ltune keeps short rows",
    "max_prompt_len eval_sequence_len": "ltune has one limit, data.cutoff_len",
    "pretrain_multipack_attn": "packed examples cannot see each other in ltune",
    "auto_resume_from_checkpoints": "`ltune fit` has its own way to resume",
    "loss_watchdog_*": "ltune does not stop at a high loss",
    "processor_* image_* freeze_mm_modules": "ltune converts text only",
    "fp8*": "ltune computes in 16 or 32 bits",
    "gptq* model_quantization_config*": "ltune quantizes with bitsandbytes, as model.quantization says",
    "quantization export merge_*": "`ltune export` merges and quantizes after the run",
    "sample_packing_sequentially": "ltune packs by best fit",
    "lora_target_parameters": arguments.EXPERT_TARGETS,
    "peft_* lora_*_pattern lora_fan_in_fan_out loraplus_lr_embedding eaft_* lisa_* nvfp4_merge_aware_*": NO_COUNTERPART,
    "relora_* jagged_restart_* lr_quadratic_warmup cosine_constant_lr_ratio lr_div_factor lr_groups": NO_COUNTERPART,
    "embedding_lr* adam_beta3 adam_epsilon2 dion_* qgalore_*": NO_COUNTERPART,
    "fix_untrained_tokens added_tokens_overrides moe_aux_* noisy_embedding_alpha": NO_COUNTERPART,
    "model_config model_kwargs overrides_of_* cls_model_config scaling_softmax_*": NO_COUNTERPART,
    "resize_token_embeddings_to_32x tokenizer_legacy dataset_shard_* pose_*": NO_COUNTERPART,
}
METHODS = arguments.METHODS | {
    "use_dft liger_use_token_scaling": "dynamic fine-tuning",
    "use_eaft": "entropy-adaptive fine-tuning",
    "dpo_use_weighting": "WPO",
    "dpo_ld_alpha": "LD-DPO",
    "dpo_norm_loss": "length-normalized DPO",
    "qat nvfp4_merge_aware": "quantization-aware training",
    "use_onebitllms": "BitNet training",
    "lisa_n_layers": "LISA",
    "relora relora_steps": "ReLoRA",
    "mora use_mora": "MoRA",
    "peft peft_init_lora_weights": "another start of the adapter, such as LoftQ's or PiSSA's",
    "peft_layer_replication": "added layers",
    "rope_scaling use_pose s2_attention scaling_softmax": "a way to extend the context",
    "trainer_cls": "a trainer of its own",
}
NEUTRAL = arguments.NEUTRAL | {
    **dict.fromkeys(("pretrain_multipack_attn", "peft_init_lora_weights", "peft_autocast_adapter_dtype"), (True,)),
    "dpo_ld_alpha": (1,),
    "kd_trainer": (False,),
    "shuffle_merged_datasets": (True, False),
    "shuffle_before_merging_datasets": (True, False),
}
SPEED = (
    f"{arguments.SPEED} *_attention attn_implementation flash_* flex_attn_* *_attn_impl sdpa_varlen *_kernel "
    "use_*kernels liger_* *cut_cross_entropy* chunked_cross_entropy* tiled_mlp* *_offloading *_offload use_*moe moe_* "
    "experts_implementation expert_* llama4_linearized_experts autotune_* nf4_backend selective_checkpointing "
    "sample_packing_* eval_sample_packing *multipack_buffer_size pad_to_* batch_flattening dpo_padding_free "
    "precompute_ref_log_probs eval_batch_size dataset_prepared_path dataset_processes dataset_num_proc "
    "dataset_keep_in_memory skip_prepare_dataset heads_k_stride ring_attn_func context_parallel ddp device* "
    "world_size use_ray ray_* *_memory* low_cpu_mem_usage lora_on_cpu qlora_sharded_model_loading gc_* deepcompile "
    "experimental_skip_move_to_device torchdistx_path total_*_tokens resources_per_worker "
    "dpo_use_logits_to_keep fa_varlen_kwargs_in_collator multipack_real_batches num_dataset_shards_to_save vllm"
)
RECORDS = (
    f"{arguments.RECORDS} wandb_* *mlflow* *comet* use_trackio *swanlab* *otel_* *profiler_* gradio_* strict "
    "save_first_step hf_use_auth_token push_dataset_to_hub eval_table_size eval_max_new_tokens *causal_lm_* "
    "*bench_* generate_samples generation_* num_generation_samples dpo_generate_during_eval dynamic_checkpoint"
)
_ARGUMENTS = {
    "dpo": {"label_smoothing": "dpo_label_smoothing", "nll_weight": "rpo_alpha"},
    "kto": {"desirable_weight": "kto_desirable_weight", "undesirable_weight": "kto_undesirable_weight"},
    "simpo": {"gamma": "simpo_gamma"},
}
_EXPERTS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
_OTHER_TASKS = ("reward_model", "process_reward_model", "diffusion", "diffusion_lm")
_FAST_PLUGINS = "*.liger.* *.cut_cross_entropy.* *.kernels.* *.expert_parallel.* *.context_parallel.*"
_LOGGING_PLUGINS = "*.swanlab.* *.lm_eval.*"


def _check(recipe: Given) -> None:
    plugins = [plugin.rpartition(".")[2] for plugin in recipe.names("plugins") if "Diffusion" in plugin]
    for name in [*filter(recipe.take, _OTHER_TASKS), *plugins]:
        raise UserError(f"{name} has no counterpart: ltune trains a model to predict its next token.")
    require(
        not ("processor_type" in recipe and recipe.values.get("skip_prepare_dataset")),
        "processor_type with skip_prepare_dataset marks a recipe for images or sound, and ltune converts text only. "
        "If the data is text, remove both.",
    )
    unfrozen = {re.sub(r"^\^|[.*]+$", "", name) for name in recipe.names("unfrozen_parameters")}
    if unfrozen and "model.language_model" not in unfrozen:  # with it, only the towers are frozen, as in ltune
        raise another_method("unfrozen_parameters", "training some of the layers")


def _plugins(draft: Draft) -> None:
    for plugin in draft.recipe.names("plugins"):
        name = plugin.rpartition(".")[2]
        if name == "KDPlugin":  # kd_trainer turns it on
            continue
        if is_among(plugin, _FAST_PLUGINS):
            draft.speed.append(name)
        elif is_among(plugin, _LOGGING_PLUGINS):
            draft.records.append(name)
        else:
            raise another_method("plugins", f"what {name} does")


def _lora(draft: Draft) -> None:
    recipe, keys = draft.recipe, draft.keys
    if adapter := recipe.text("lora_model_dir"):
        keys["model.adapter"] = {"name_or_path": adapter}
        draft.drop("model.lora.", "the adapter goes on in its own shape")
        return
    keys["model.lora.target_modules"] = recipe.take("lora_target_modules") or None
    if recipe.flag("lora_target_linear"):
        keys["model.lora.target_modules"] = "all-linear"
        if others := [name for name in recipe.names("lora_target_modules") if is_among(name, "*embed* *lm_head* wte")]:
            draft.left_out[f"LoRA on {', '.join(others)}"] = "list all layers in model.lora.target_modules to add it"
    elif (
        keys.get("model.lora.dropout") and _EXPERTS & {*recipe.names("lora_target_modules")} and steps.is_mixture(draft)
    ):
        draft.drop("model.lora.dropout", "PEFT has none for experts, and Axolotl applies it to the other layers only")
    for name in ("lora_r", "lora_alpha"):
        if name not in recipe:
            draft.remarks.append(f"It has no {name}, which Axolotl needs, so ltune's default holds.")


def _model(draft: Draft) -> None:
    recipe, keys = draft.recipe, draft.keys
    require(keys.get("model.name_or_path"), "The recipe names no model. Add base_model.")
    for name in recipe.values:
        if is_among(name, "model_type type_of_model tokenizer_type is_*_derived_model"):
            recipe.take(name)  # ltune tells these from the model's config
    if (config := recipe.text("base_model_config")) not in ("", keys["model.name_or_path"]):
        keys["model.config_name_or_path"] = config
        keys.setdefault("tokenizer.name_or_path", config)
    adapter = recipe.choice("adapter", "", {"": None, "lora": "lora", "qlora": "qlora"})
    bits = steps.bits_of_flags(draft) or (4 if adapter == "qlora" else None)
    if adapter:
        _lora(draft)
    elif bits:
        draft.leave_out("load_in_4bit load_in_8bit", "all weights train, so none is quantized")
        bits = None
    if bits and (adapter, bits) not in (("qlora", 4), ("lora", 8)):
        draft.differences[f"load_in_{bits}bit"] = f"ltune honours it, which Axolotl does not with adapter: {adapter}"
    if bits == 4:
        given = recipe.section("bnb_config_kwargs")
        keys["model.quantization.type"] = given.text("bnb_4bit_quant_type", "nf4")
        keys["model.quantization.double_quant"] = given.flag("bnb_4bit_use_double_quant", True)
        draft.put("model.quantization.compute_dtype", given.take("bnb_4bit_compute_dtype", read=as_dtype))
        keys["model.quantization.experts"] = recipe.flag("quantize_moe_experts", False)
    steps.tuning(draft, bool(adapter), bits)
    steps.spare_experts(draft)
    special = recipe.section("special_tokens")
    draft.put("tokenizer.pad_token", special.text("pad_token"))
    steps.add_tokens(draft, recipe.names("tokens"), special.names("additional_special_tokens"))
    for name in filter(special.text, ("bos_token", "eos_token", "unk_token")):
        draft.left_out[special.where(name)] = "ltune keeps the tokenizer's own"


def _preferences(draft: Draft, name: str) -> None:
    recipe = draft.recipe
    betas = [recipe.section("trl").number("beta"), *map(recipe.number, ("rl_beta", "dpo_beta", "orpo_alpha")), 0.1]
    objective: dict[str, Any] = {"name": name, "beta": next(beta for beta in betas if beta is not None)}
    if name == "dpo":
        objective |= pair_loss(draft, "dpo_loss_type", "dpo_loss_weights")
    set_objective(draft, objective, _ARGUMENTS)
    compare_with_trl(draft)


def _grpo(draft: Draft, given: Given) -> None:
    objective = sampling.grpo(draft, given)
    objective["beta"] = given.number("beta", draft.recipe.number("rl_beta", 0.0))
    set_objective(draft, objective, {}, keeps_dropout=True)
    draft.put("tokenizer.chat_template_kwargs", given.take("chat_template_kwargs"))


def _distill(draft: Draft) -> None:
    """Its loss is kd_alpha times the squared temperature times the divergence, and kd_ce_alpha times cross-entropy."""
    recipe, teacher = draft.recipe, sampling.teacher_of(draft, "kd_online_server_model")
    temperature = recipe.number("kd_temperature", 1.0)
    scale = recipe.number("kd_alpha", 1.0) * temperature**2
    require(scale > 0, "kd_alpha and kd_temperature must be above 0.")
    draft.keys["objective"] = {
        **{"name": "distill", "teacher": teacher, "beta": recipe.number("kd_beta", 0.0), "temperature": temperature},
        "nll_weight": float(f"{recipe.number('kd_ce_alpha', 0.0) / scale:.6g}"),
    }
    draft.differences["the divergence"] = "ltune takes it over the whole vocabulary, not the teacher's likeliest tokens"
    if scale != 1:
        draft.differences["the loss's scale"] = f"it is divided by {scale:g}, which matters to SGD and to clipping"


def _updates(draft: Draft) -> None:
    recipe, keys = draft.recipe, draft.keys
    size = recipe.count("micro_batch_size") * recipe.count("gradient_accumulation_steps")
    if "gradient_accumulation_steps" not in recipe:
        size = recipe.count("batch_size", size)
    sharing = math.prod(recipe.count(name, 1) for name in _PARALLEL)  # such devices see the same rows
    copies = math.prod(recipe.count(name, 1) for name in _COPIES)
    steps.batch(draft, size, max(sharing * copies, recipe.count("ray_num_workers", 1)), sharing)
    if keys["data.global_batch_size"] > size and "objective" not in keys:
        draft.differences["the loss"] = "ltune averages over the tokens of all devices, and Axolotl over each one's"
    if "learning_rate" not in recipe:
        draft.remarks.append("It has no learning_rate, which Axolotl needs, so ltune's default holds.")
    steps.optimizer(draft, "optimizer")
    if "warmup_steps" in recipe:
        keys["optimizer.warmup_ratio"] = 0.0
        draft.leave_out("warmup_ratio", "warmup_steps wins")
    elif "warmup_ratio" not in recipe and keys["optimizer.schedule"] != "constant":
        keys["optimizer.warmup_ratio"] = 0.03
        draft.differences["warm-up"] = "it takes 3% of the steps, of which Axolotl takes 100 at most"
    steps.schedule(draft)
    if keys.get("optimizer.warmup_steps") == 1:
        keys["optimizer.warmup_steps"] = 2  # as Axolotl does
    if keys["optimizer.schedule"] == "cosine" and (floor := recipe.number("cosine_min_lr_ratio")):
        keys |= {"optimizer.schedule": "cosine_with_min_lr", "optimizer.schedule_kwargs": {"min_lr_rate": floor}}
    steps.length(draft, recipe.number("max_steps", -1), "num_epochs")
    steps.check_stream(draft)


def _precision(draft: Draft) -> None:
    """`bf16: auto` asks for what the GPU is good at, as ltune does by itself."""
    recipe = draft.recipe
    bf16 = recipe.take("bf16", "auto", lambda value: None if value == "auto" else value == "full" or as_flag(value))
    bf16, fp16 = recipe.flag("bfloat16") or bf16, any([recipe.flag("fp16"), recipe.flag("float16")])
    steps.precision(draft, bf16, fp16 and not bf16)
    if not (bf16 or fp16) and (recipe.flag("float32") or bf16 is False):
        draft.keys["model.dtype"] = "float32"
    elif not recipe.text("adapter"):
        draft.differences["precision"] = "ltune keeps the trained weights in float32, and Axolotl in 16 bits"


def _outputs(draft: Draft) -> None:
    recipe, keys = draft.recipe, draft.keys
    saving = "steps" if recipe.values.get("save_steps") else steps.strategy(draft, "save_strategy")
    validating = steps.strategy(draft, "eval_strategy", "evaluation_strategy")
    has_val = bool(keys.keys() & {"data.val", "data.val_size"})
    if "eval_steps" in recipe and validating != "no":
        validating = "steps"
    steps.intervals(draft, saving, validating if has_val else None)
    if recipe.number("saves_per_epoch", 1) > 1:
        draft.left_out["saves_per_epoch"] = "ltune saves once an epoch. checkpoint.every also takes a number of steps"
    if (times := recipe.number("evals_per_epoch", 1)) > 1 and has_val and not keys.get("data.streaming"):
        keys["trainer.val_check_interval"] = 1 / times
    elif times > 1:
        draft.records.append("evals_per_epoch")
    steps.early_stopping(draft, "early_stopping_patience")
    draft.put("export.repo_id", recipe.text("hub_model_id"))
    wandb = {name: value for name in ("project", "name") if (value := recipe.text(f"wandb_{name}"))}
    uses = {"tensorboard": recipe.flag("use_tensorboard"), "wandb": recipe.flag("use_wandb") or "project" in wandb}
    if wandb and not uses["wandb"]:
        draft.records.append("wandb_name")
    if any(uses.values()):
        steps.loggers(draft, [name for name, is_used in uses.items() if is_used], **wandb)


def _read(draft: Draft) -> None:
    _plugins(draft)
    rl = draft.recipe.choice("rl", "", ("", "dpo", "ipo", "orpo", "simpo", "kto", "grpo"))
    _model(draft)
    of_grpo = draft.recipe.section("trl") if rl == "grpo" else None
    if of_grpo:
        _grpo(draft, of_grpo)
    elif rl:
        _preferences(draft, rl)
    elif draft.recipe.flag("kd_trainer"):
        _distill(draft)
    check_objective(draft, "rl")
    read_datasets(draft, rl)
    _updates(draft)
    if of_grpo:
        sampling.count_prompts(draft, of_grpo)
        sampling.account_for_section(draft, of_grpo)
    _precision(draft)
    _outputs(draft)


SYSTEM = System(
    "Axolotl", OPTIONS, DEFAULTS, _read, UNMATCHED, NEUTRAL, SPEED, RECORDS, _check, is_open=True, methods=METHODS
)
