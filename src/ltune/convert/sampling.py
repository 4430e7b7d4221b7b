"""Recipes for rewards and for a teacher. `given` is TRL's recipe, or Axolotl's section `trl` with the same names."""

from typing import Any

from ltune.config.parts import is_path
from ltune.convert.draft import Draft
from ltune.convert.given import Given, as_numbers
from ltune.convert.table import NO_COUNTERPART, Option, another_method, derived, is_among
from ltune.errors import require

SCRIPTS = ("grpo", "rloo", "distill", "gkd")
OPTIONS = {
    **derived("objective", "reward_funcs reward_weights num_generations num_iterations temperature epsilon"),
    **derived("objective", "epsilon_high scale_rewards importance_sampling_level mask_truncated_completions"),
    **derived("objective", "teacher_model_name_or_path lmbda max_new_tokens"),
    **derived("data.global_batch_size", "generation_batch_size steps_per_generation"),
    "chat_template_kwargs": Option("tokenizer.chat_template_kwargs"),
}
UNMATCHED = {
    "top_p top_k min_p repetition_penalty generation_kwargs vllm_structured_* vllm_guided_*": (
        "ltune samples from the very distribution that it trains"
    ),
    "num_generations_eval": "ltune validates with one greedy answer to each prompt",
    "max_tool_calling_iterations": "name the tools in objective.tools, and their limit in objective.max_turns",
    "use_bias_correction_kl": "ltune's KL term always has that correction",
    "teacher_model_revision teacher_model_init_kwargs": "download that teacher, and name its folder",
    "sapo_* vespo_* entropy_coef_* entropy_target cast_lm_head_to_fp32": NO_COUNTERPART,
}
METHODS = {
    "reward_model_name_or_path": "a reward model",
    "delta": "two-sided clipping",
    "top_entropy_quantile": "training on the tokens of the highest entropy",
    "entropy_coef use_adaptive_entropy": "an entropy bonus",
    "off_policy_mask_threshold": "masking of off-policy answers",
    "multi_objective_aggregation": "GDPO",
    "normalize_advantages reward_clip_range": "RLOO with rescaled or clipped rewards",
    "seq_kd": "training on the teacher's samples",
    "rollout_func": "rollouts of its own",
    "replay_buffer_size": "a replay buffer",
}
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("top_p", "repetition_penalty", "top_entropy_quantile"), (1,)),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "use_bias_correction_kl": (True,),
}
SPEED = (
    "use_vllm vllm* ds3_gather_for_generation cache_implementation use_transformers_* transformers_continuous_* "
    "use_liger_loss use_data_producer async_prefetch prefetch_depth streaming_partial_batch streaming_min_groups "
    "reward_num_workers skip_zero_advantage_batches"
)
RECORDS = "log_completions* log_unique_prompts log_multimodal num_completions_to_print"
_TRLS_REWARDS: dict[str, dict[str, int]] = {
    **{name: {} for name in ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")},
    "get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256},
}
_SCALES = {"group": "group", "batch": "batch", "none": "none", "True": "group", "False": "none"}


def _own(given: Given, name: str, default: float) -> Any:
    """The table's default is that of another script."""
    return given.number(name) if name in given else default


def _rewards(draft: Draft, given: Given) -> list[Any]:
    names, rewards = given.names("reward_funcs"), list[Any]()
    require(
        names,
        f"The recipe leaves its rewards to its script. Name them in {given.where('reward_funcs')}, as dotted paths.",
    )
    weights = given.one_each("reward_weights", len(names), "rewards", 1, as_numbers)
    for name, weight in zip(names, weights, strict=True):
        if "/" in name:
            raise another_method(given.where("reward_funcs"), f"the reward model {name}")
        require(
            is_path(name) or name in _TRLS_REWARDS,
            f"{given.where('reward_funcs')}: {name} is known only to the recipe's script. Give its dotted path.",
        )
        if name in _TRLS_REWARDS:
            draft.remarks.append("Rewards from trl.rewards need that package: pip install trl.")
        arguments = _TRLS_REWARDS.get(name, {}) | ({} if weight == 1 else {"weight": weight})
        path = name if is_path(name) else f"trl.rewards.{name}"
        rewards.append({"name": path} | arguments if arguments else path)
    return rewards


def _loss(draft: Draft, given: Given, updates: int) -> dict[str, Any]:
    loss = given.choice("loss_type", "dapo", ("dapo", "grpo", "dr_grpo", "bnpo"))
    if loss == "bnpo":
        loss, draft.differences["bnpo"] = "dapo", "ltune averages over an update's tokens, not a micro-batch's"
    if given.choice("importance_sampling_level", "token", ("token", "sequence")) == "sequence":
        if loss != "grpo" and updates > 1:  # on a batch's first update, both levels give one gradient
            raise another_method(given.where("importance_sampling_level"), f"GSPO's ratios under {loss}'s mean")
        loss = "gspo" if loss == "grpo" else loss
    return {"loss": loss, "scale_rewards": given.choice("scale_rewards", "group", _SCALES)}


def grpo(draft: Draft, given: Given, script: str = "grpo") -> dict[str, Any]:
    is_rloo, updates = script == "rloo", given.count("num_iterations", 1)
    objective = {
        "name": "grpo",
        "rewards": _rewards(draft, given),
        "samples": given.count("num_generations", 2 if is_rloo else 8),
        "max_new_tokens": given.count("max_completion_length", 512),
        "temperature": given.number("temperature", 1.0),
        "beta": _own(given, "beta", 0.05 if is_rloo else 0.0),
        **({"loss": "rloo"} if is_rloo else _loss(draft, given, updates)),
    }
    if updates > 1:
        low = given.number("epsilon", 0.2)
        objective |= {"updates": updates, "clip_low": low, "clip_high": given.number("epsilon_high", low)}
    return objective | ({"train_cut": False} if given.flag("mask_truncated_completions") else {})


def count_prompts(draft: Draft, given: Given) -> None:
    """Their batch sizes count answers."""
    answers, samples = draft.keys["data.global_batch_size"], draft.keys["objective"]["samples"]
    prompts = draft.keys["data.global_batch_size"] = max(round(answers / samples), 1)
    draft.remarks.append(f"Its batch of {answers} answers is one of {prompts} prompts with {samples} samples each.")
    passes = draft.recipe.count("gradient_accumulation_steps")
    for name, usual in (("generation_batch_size", answers), ("steps_per_generation", passes)):
        if given.count(name, usual) > usual:
            draft.differences[given.where(name)] = "ltune samples for one batch at a time, with the newest weights"


def teacher_of(draft: Draft, option: str) -> str:
    named = draft.recipe.take(option)
    if isinstance(named, dict):
        raise another_method(option, "a teacher for each row")
    require(draft.teacher or named, "ltune runs the teacher itself, and the recipe names none. Add --teacher.")
    return str(draft.teacher or named)


def distill(draft: Draft, script: str) -> dict[str, Any]:
    recipe = draft.recipe
    objective: dict[str, Any] = {"name": "distill", "teacher": teacher_of(draft, "teacher_model_name_or_path")}
    if script == "distill":
        sampling = {"on_policy": 1, "max_new_tokens": recipe.count("max_completion_length", 512)}
        return (
            objective | {"beta": _own(recipe, "beta", 1.0), "temperature": recipe.number("temperature", 1.0)} | sampling
        )
    share, temperature = recipe.number("lmbda", 0.5), recipe.number("temperature", 0.9)
    if 0 < share < 1:
        draft.differences["lmbda"] = "ltune draws for each row whether the student answers it, and GKD for each batch"
    if share and temperature != 1:
        draft.differences["temperature"] = f"ltune samples at the loss's, which is 1, and not at {temperature}"
    limit = {"max_new_tokens": recipe.count("max_new_tokens", 128)} if share else {}
    return objective | {"beta": _own(recipe, "beta", 0.5), "on_policy": share} | limit


def account_for_section(draft: Draft, given: Given) -> None:
    """For what is left of Axolotl's, by the tables that serve TRL's recipes."""
    for name, value in given.unread().items():
        place, is_neutral = given.where(name), value in NEUTRAL.get(name, (False,))
        method = next((what for names, what in METHODS.items() if is_among(name, names)), None)
        if not is_neutral and (method or name == "sync_ref_model"):
            raise another_method(place, method or "a reference that follows the model")
        reason = next((why for names, why in UNMATCHED.items() if is_among(name, names)), None)
        if is_neutral or reason or is_among(name, f"{SPEED} {RECORDS}"):
            given.take(name)
        if is_neutral:
            continue
        if reason:
            draft.left_out[place] = reason
        elif is_among(name, f"{SPEED} {RECORDS}"):
            (draft.speed if is_among(name, SPEED) else draft.records).append(place)
