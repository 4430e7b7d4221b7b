"""Recipes for rewards and for a teacher, from TRL and from Axolotl."""

import pytest
import trl
from trl.experimental.gkd import GKDConfig

from benchmarks.trl_rollouts import as_trl
from tests.support.models import tiny
from tests.support.recipes import convert, objective, refusal, samples
from tests.support.rollouts import SCATTERED, answers, teacher
from tests.support.runs import chat, column

PROMPTS = [{"prompt": chat(f"What is {n}?")["messages"], "solution": str(n)} for n in range(4)]
FIT = ["fit", "--config", "converted.yaml", "--output_dir", "run", "--trainer.max_steps", 1]
FIT += ["--optimizer.warmup_from_zero", "false"]


def of_trl(work, rows=PROMPTS, **names):
    work.write("rows/train.jsonl", rows)
    return {"model_name_or_path": str(tiny()), "dataset_name": "rows", "bf16": False} | names


def of_axolotl(work, rows, entry, **names):
    datasets = [{"path": work.write("rows.jsonl", rows)} | entry]
    return {"base_model": str(tiny()), "datasets": datasets, "learning_rate": 1e-4, "micro_batch_size": 4} | names


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (trl.GRPOConfig, {}),
        (trl.GRPOConfig, {"loss_type": "dr_grpo", "beta": 0.1, "mask_truncated_completions": True}),
        (trl.GRPOConfig, {"scale_rewards": False, "num_iterations": 2, "num_generations": 4, "temperature": 0.7}),
        (trl.GRPOConfig, {"loss_type": "grpo", "importance_sampling_level": "sequence", "max_completion_length": 9}),
        (trl.RLOOConfig, {"output_dir": "Qwen-RLOO"}),
    ],
)
def test_grpo_gets_the_values_that_trls_config_has(work, kind, names):
    names = names | {"gradient_accumulation_steps": 4}
    config, theirs = convert(work, of_trl(work, **names, reward_funcs=[SCATTERED])), kind(**names, use_cpu=True)
    ours = objective(config)
    script, options = as_trl(ours)
    assert script == kind.__name__.removesuffix("Config").lower()
    assert all(getattr(theirs, name) == value for name, value in options.items() if "epsilon" not in name)
    assert config["data.global_batch_size"] * ours["samples"] == theirs.generation_batch_size
    assert config["optimizer.lr"] == theirs.learning_rate
    if theirs.num_iterations > 1:
        assert ours["clip_low"] == ours["clip_high"] == theirs.epsilon


def test_grpo_loses_its_dropout_and_that_is_said(work):
    assert "model.lora.dropout" not in convert(work, of_trl(work, reward_funcs=[SCATTERED], use_peft=True))
    assert "Differs in dropout" in work.stdout + work.stderr


@pytest.mark.slow
def test_a_grpo_recipe_of_trls_trains_with_trls_rewards(work):
    rewards = ["accuracy_reward", "get_soft_overlong_punishment", SCATTERED]
    names = {"reward_funcs": rewards, "reward_weights": [1, 1, 3], "max_completion_length": 4, "use_peft": True}
    convert(work, of_trl(work, **names, num_generations=4, use_vllm=True, top_p=0.9, top_k=0))
    for line in ("Left out top_p: ltune samples", "memory there: use_vllm", "one of 2 prompts", "optimizer.lr: auto"):
        assert line in work.stderr
    work.ltune(*FIT)
    for answer in answers(work.path / "run"):
        assert answer["reward"] == 3 * answer["rewards"]["scattered"]
        assert answer["rewards"]["accuracy_reward"] == 0


def test_prompts_that_are_text_get_no_template(work):
    convert(work, of_trl(work, [{"prompt": "One, two,"}], reward_funcs=[SCATTERED]))
    assert samples(work) == ["One, two,"]


def test_distillation_gets_the_values_that_trls_configs_have(work):
    theirs, names = trl.DistillationConfig, {"teacher_model_name_or_path": teacher()}
    expected = {"name": "distill", "teacher": teacher(), "beta": GKDConfig.beta, "on_policy": GKDConfig.lmbda}
    config = convert(work, of_trl(work, [chat("a", "b")], **names), "--objective", "gkd")
    assert objective(config) == expected | {"max_new_tokens": GKDConfig.max_new_tokens}
    expected |= {"beta": theirs.beta, "on_policy": 1, "temperature": theirs.temperature}
    config = convert(work, of_trl(work, **names))
    assert objective(config) == expected | {"max_new_tokens": theirs.max_completion_length}
    work.ltune(*FIT, "--objective.max_new_tokens", 4)
    assert column(work.path / "run", "train/loss")[0] > 0


def test_a_grpo_recipe_of_axolotls_trains_with_its_own_functions(work):
    work.plug("""
        def rows(cfg, *args, **kwargs):
            def transform(example, tokenizer=None):
                return {"prompt": [{"role": "user", "content": example["text"]}], "answer": example["label"] * 2}
            return transform, {"remove_columns": ["text", "label"]}

        def reward(completions, answer, level, **kwargs):
            return [float(a) + n + ("text" in kwargs) for a, n in zip(answer, level)]
    """)
    section = {"reward_funcs": ["mine.reward"], "num_generations": 2, "max_completion_length": 3, "beta": 0.01}
    section |= {"use_vllm": True, "log_completions": True, "top_k": 5, "sync_ref_model": False, "lerning": 1}
    rows = [{"text": f"Say {n}.", "label": "1", "level": 100} for n in range(2)]
    config = convert(work, of_axolotl(work, rows, {"type": "mine.rows"}, rl="grpo", trl=section, vllm={"port": 1}))
    assert (config["data.global_batch_size"], config["objective.beta"]) == (2, 0.01)
    for line in ("out trl.top_k: ltune", "trl.use_vllm, vllm.", "files: trl.log_completions", "out trl.lerning"):
        assert line in work.stderr
    work.ltune(*FIT)
    assert column(work.path / "run", "train/reward") == [111]


@pytest.mark.slow
def test_a_distillation_recipe_of_axolotls_trains_once_it_has_a_teacher(work):
    entry = {"type": "axolotl.integrations.kd.chat_template", "field_messages": "turns", "logprobs_field": "top"}
    rows = [{"turns": chat("a", "b")["messages"], "top": [[{"logprob": -1.0, "token": "token_id:5"}]]}]
    names = {"kd_trainer": True, "kd_alpha": 0.8, "kd_ce_alpha": 0.2, "kd_temperature": 2}
    recipe = of_axolotl(work, rows, entry, plugins=["axolotl.integrations.kd.KDPlugin"], **names)
    expected = {"name": "distill", "teacher": teacher(), "beta": 0, "temperature": 2, "nll_weight": 0.0625}
    assert objective(convert(work, recipe, "--teacher", teacher())) == expected
    work.ltune(*FIT)
    assert column(work.path / "run", "train/divergence")[0] > 0


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"num_generations": 4}, "leaves its rewards to its script"),
        ({"reward_funcs": ["format"]}, "format is known only to the recipe's script"),
        ({"reward_funcs": ["team/reward-1.5B"]}, "the reward model team/reward-1.5B"),
        ({"reward_funcs": ["a.b"], "reward_weights": [1, 2]}, "2 entries for 1 rewards"),
        ({"reward_funcs": ["a.b"], "loss_type": "cispo"}, "cispo has no counterpart"),
        ({"reward_funcs": ["a.b"], "multi_objective_aggregation": "normalize_then_sum"}, "GDPO"),
        ({"reward_funcs": ["a.b"], "sync_ref_model": True}, "follows the model"),
    ],
)
def test_both_refuse_what_would_be_another_method(work, names, message):
    assert message in refusal(work, of_trl(work, **names))
    assert message in refusal(work, of_axolotl(work, PROMPTS, {}, rl="grpo", trl=names))
