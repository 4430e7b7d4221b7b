"""LLaMA-Factory: the files that `llamafactory-cli train` takes."""

from ltune.convert import steps
from ltune.convert.draft import Draft
from ltune.convert.given import Given, as_flag, as_list, as_number, as_text
from ltune.convert.preference import check_objective, refuse_terms, set_objective
from ltune.convert.system import System
from ltune.convert.systems import arguments
from ltune.convert.systems.llamafactory_datasets import read_datasets
from ltune.convert.table import NO_COUNTERPART, Option, another_method, derived
from ltune.errors import require

OPTIONS = arguments.OPTIONS | {
    "model_revision": Option("model.revision", as_text),
    "cache_dir": Option("model.cache_dir", as_text),
    "train_from_scratch": Option("model.from_scratch", as_flag),
    "finetuning_type": Option("model.lora", None),
    "lora_rank": Option("model.lora.r", as_number),
    "lora_target": Option("model.lora.target_modules", lambda v: "all-linear" if as_list(v) == ["all"] else as_list(v)),
    "additional_target": Option("model.lora.modules_to_save", as_list),
    "use_rslora": Option("model.lora.use_rslora", as_flag),
    "use_dora": Option("model.lora.use_dora", as_flag),
    **derived("model.adapter", "adapter_name_or_path create_new_adapter"),
    **derived("model.quantization.type", "quantization_bit quantization_method"),
    "quantization_type": Option("model.quantization.type"),
    "double_quantization": Option("model.quantization.double_quant", as_flag),
    "use_fast_tokenizer": Option("tokenizer.use_fast", as_flag),
    "template": Option("tokenizer.chat_template", None),
    "enable_thinking": Option("tokenizer.chat_template_kwargs", None),
    **derived("tokenizer.add_tokens", "add_tokens add_special_tokens new_special_tokens"),
    **derived("data.train", "dataset dataset_dir max_samples mix_strategy interleave_probs"),
    "eval_dataset": Option("data.val", None),
    "val_size": Option("data.val_size", None),
    "default_system": Option("data.system_prompt", as_text),
    "cutoff_len": Option("data.cutoff_len", as_number),
    **derived("data.train_on", "train_on_prompt mask_history"),
    **derived("data.packing", "packing neat_packing"),
    "disable_shuffling": Option("data.shuffle", lambda off: not as_flag(off)),
    "streaming": Option("data.streaming", as_flag),
    "buffer_size": Option("data.shuffle_buffer", None),
    **derived("objective", "stage pref_loss pref_beta pref_ftx dpo_label_smoothing simpo_gamma"),
    **derived("objective", "kto_chosen_weight kto_rejected_weight ref_model"),
    "loraplus_lr_ratio": Option("optimizer.lora_plus_ratio", as_number),
    "pure_bf16": Option("trainer.precision", None),
    "ray_num_workers": Option("trainer.devices", None),
    "early_stopping_steps": Option("trainer.callbacks", None),
}
DEFAULTS = arguments.DEFAULTS | {
    "stage": "sft",
    "finetuning_type": "lora",
    "lora_rank": 8,
    "lora_target": "all",
    "double_quantization": True,
    "cutoff_len": 2048,
    "buffer_size": 16384,
    "pref_beta": 0.1,
    "simpo_gamma": 0.5,
}
UNMATCHED = arguments.UNMATCHED | {
    "galore_* apollo_* badam_* asft_alpha eaft_alpha pissa_* ref_model_*": "its method is off",
    "moe_aux_loss_coef": "ltune has no auxiliary loss for routers",
    "tool_format preserve_thinking": "the chat template decides that",
    "tokenized_path": "ltune tokenizes the datasets itself",
    "resize_vocab init_special_tokens new_special_tokens_config": "ltune adds and trains rows for new tokens itself",
    "image_* video_* audio_* crop_to_patches use_audio_in_video media_dir": "ltune converts text only",
    "freeze_vision_tower freeze_multi_modal_projector freeze_language_model": "ltune converts text only",
    "*_model_parallel_size context_parallel_size": arguments.UNMATCHED["parallelism_config"],
    "fp8*": "ltune computes in 16 or 32 bits",
    "export_*": "`ltune export` does that after the run",
    "split_special_tokens adapter_folder": NO_COUNTERPART,
    "loraplus_lr_embedding ignore_pad_token_for_loss freeze_* oft_* module_dropout ppo_* reward_model*": NO_COUNTERPART,
    "ms_hub_token om_hub_token kt_use_lora_experts kt_lora_*": NO_COUNTERPART,
}
METHODS = arguments.METHODS | {
    "use_galore": "GaLore",
    "use_apollo": "APOLLO",
    "use_badam": "BAdam",
    "use_adam_mini": "Adam-mini",
    "use_muon": "Muon",
    "use_dft_loss": "dynamic fine-tuning",
    "use_asft_loss": "anchored fine-tuning",
    "use_eaft_loss": "entropy-adaptive fine-tuning",
    "pref_bco_weight": "a BCO term",
    "ld_alpha": "LD-DPO",
    "ref_model_adapters": "a reference that is another model",
    "pissa_init": "PiSSA",
    "use_llama_pro": "LLaMA Pro",
    "mixture_of_depths": "a mixture of depths",
    "rope_scaling shift_attn": "a way to extend the context",
}
NEUTRAL = (
    arguments.NEUTRAL
    | {"ld_alpha": (1,)}
    | dict.fromkeys(("freeze_vision_tower", "freeze_multi_modal_projector", "ignore_pad_token_for_loss"), (True,))
)
SPEED = (
    f"{arguments.SPEED} flash_attn use_unsloth* enable_liger_kernel disable_gradient_checkpointing use_reentrant_gc "
    "upcast_* low_cpu_mem_usage offload_folder use_kv_cache use_v1_kernels quantization_device_map preprocessing_* "
    "overwrite_cache data_shared_file_system use_kt kt_* use_mca *hyper_parallel* ray_* resources_per_worker "
    "placement_strategy master_addr master_port sequence_parallel *_fusion use_distributed_optimizer overlap_* "
    "moe_grouped_gemm moe_token_dispatcher_type recompute_*"
)
RECORDS = (
    f"{arguments.RECORDS} plot_loss print_param_status compute_accuracy eval_on_each_dataset *swanlab* *profiler* "
    "profile_modules predict_with_generate generation_* eval_num_beams do_sample temperature top_p top_k num_beams "
    "max_length max_new_tokens *_penalty skip_special_tokens infer_* vllm_* sglang_*"
)
_ARGUMENTS = {
    "dpo": {"label_smoothing": "dpo_label_smoothing", "nll_weight": "pref_ftx"},
    "kto": {"desirable_weight": "kto_chosen_weight", "undesirable_weight": "kto_rejected_weight"},
    "simpo": {"gamma": "simpo_gamma"},
}
_TEMPLATES = {
    "chatml": ("chatml", "ltune's chatml also starts with BOS, if the tokenizer starts texts with it"),
    "empty": ("none", "ltune ends each answer in EOS, which empty does not"),
}


def _check(recipe: Given) -> None:
    require(
        "train_dataset" not in recipe,
        "train_dataset marks a recipe for LLaMA-Factory's v1 trainer, whose options ltune does not read.",
    )
    require(
        recipe.names("dataset"),
        "The recipe names no training data. Add dataset. One that only chats, predicts or exports needs no converting: "
        "`ltune chat`, `generate` and `export` take a run.",
    )


def _tuning(draft: Draft) -> None:
    recipe, keys = draft.recipe, draft.keys
    require(keys.get("model.name_or_path"), "The recipe names no model. Add model_name_or_path.")
    bits = recipe.choice("quantization_bit", "", {"": None, "none": None, "4": 4, "8": 8})
    if bits and (method := recipe.text("quantization_method", "bnb")) not in ("bnb", "bitsandbytes"):
        draft.differences["quantization_method"] = f"bitsandbytes takes the place of {method}"
    keys["model.lora.alpha"] = keys.get("model.lora.alpha") or 2 * keys["model.lora.r"]
    if adapters := recipe.names("adapter_name_or_path"):
        require(len(adapters) == 1, "adapter_name_or_path: ltune starts from one adapter. Merge the others first.")
        is_merged = bool(recipe.flag("create_new_adapter")) and not bits  # quantized, it goes on training
        keys["model.adapter"] = {"name_or_path": adapters[0], "merge": is_merged}
        if not is_merged:
            draft.drop("model.lora.", "the adapter goes on in its own shape")
    steps.tuning(draft, recipe.choice("finetuning_type", "", {"lora": True, "full": False}), bits)
    steps.plain_experts(draft)
    steps.spare_experts(draft)
    special = [*recipe.names("add_special_tokens"), *recipe.names("new_special_tokens")]
    steps.add_tokens(draft, recipe.names("add_tokens"), special)


def _template(draft: Draft) -> None:
    name = draft.recipe.text("template")
    if name in _TEMPLATES:
        draft.keys["tokenizer.chat_template"], draft.differences["template"] = _TEMPLATES[name]
    elif name:
        draft.differences["template"] = (
            f"ltune uses the model's own chat template, or plain if it has none, not LLaMA-Factory's {name}. Its "
            "system prompt, tools and reasoning may differ: see `ltune inspect`, and tokenizer.chat_template"
        )
    if draft.recipe.flag("enable_thinking") is False:
        draft.keys["tokenizer.chat_template_kwargs"] = {"enable_thinking": False}
        draft.differences["enable_thinking"] = "LLaMA-Factory also removes the rows' reasoning, and ltune does not"


def _supervised(draft: Draft, stage: str) -> None:
    recipe, keys = draft.recipe, draft.keys
    is_neat = recipe.flag("neat_packing")
    if recipe.flag("packing", stage == "pt") or is_neat:
        keys["data.packing"] = True
        if not is_neat:
            draft.differences["packing"] = "packed examples cannot see each other in ltune, as with neat_packing"
    if stage == "sft":
        is_all, is_last = recipe.flag("train_on_prompt"), recipe.flag("mask_history")
        require(not (is_all and is_last), "train_on_prompt and mask_history are both set. Keep one.")
        keys["data.train_on"] = "all" if is_all else "last_response" if is_last else "responses"
        keys["data.truncation"] = "left" if is_last else "right"


def _preferences(draft: Draft, stage: str) -> None:
    recipe = draft.recipe
    losses = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
    name = recipe.choice("pref_loss", "sigmoid", losses) if stage == "dpo" else "kto"
    set_objective(draft, {"name": name, "beta": recipe.number("pref_beta")}, _ARGUMENTS)
    draft.keys["data.truncation"] = "left"
    if name != "dpo":
        refuse_terms(draft, name, pref_ftx="an NLL term")
    if recipe.text("ref_model") not in ("", draft.keys["model.name_or_path"]):
        raise another_method("ref_model", METHODS["ref_model_adapters"])
    if name == "orpo" or draft.keys["objective"].get("nll_weight"):
        draft.differences["the NLL term"] = "ltune averages it over the update's tokens, not over each answer first"
    if name in ("dpo", "ipo", "kto") and draft.keys.get("model.adapter", {}).get("merge") is False:
        draft.differences["the reference"] = "it includes the starting adapter in ltune, and is the bare base there"


def _read(draft: Draft) -> None:
    recipe, keys = draft.recipe, draft.keys
    stage = recipe.choice("stage", "", ("pt", "sft", "dpo", "kto"))
    _tuning(draft)
    read_datasets(draft, stage)
    if stage in ("pt", "sft"):
        _supervised(draft, stage)
    else:
        _preferences(draft, stage)
    check_objective(draft, "stage")
    if stage != "pt":
        _template(draft)
        side = "start" if keys["data.truncation"] == "left" else "end"
        draft.differences["long rows"] = f"ltune cuts a row's {side}. LLaMA-Factory cuts both prompt and answer"
    if keys.get("data.streaming"):
        keys["data.shuffle_buffer"] = recipe.count("buffer_size")
    steps.training_arguments(draft, devices=recipe.count("ray_num_workers", 1))
    steps.check_stream(draft)
    steps.early_stopping(draft, "early_stopping_steps")
    if is_pure := recipe.flag("pure_bf16"):
        draft.differences["pure_bf16"] = "ltune keeps the trained weights in float32"
    steps.precision(draft, recipe.flag("bf16") or is_pure, recipe.flag("fp16"))


SYSTEM = System("LLaMA-Factory", OPTIONS, DEFAULTS, _read, UNMATCHED, NEUTRAL, SPEED, RECORDS, _check, methods=METHODS)
