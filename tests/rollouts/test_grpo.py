"""GRPO's losses against TRL's, and its promises."""

import json

import numpy as np
import pytest

from ltune.model.kernels.forest import build_forest
from ltune.objectives.grpo import advantages_of
from tests.support.callbacks import named
from tests.support.models import tiny
from tests.support.rollouts import answers, assert_equals_trl, grpo, rollouts, stopping
from tests.support.runs import FULL, PLAIN, assert_same_run, column, slow

LOSSES = {
    "dapo": {"updates": 2, "beta": 0.3, "temperature": 0.8, "train_cut": False},
    "grpo": {"loss": "grpo", "updates": 2, "scale_rewards": "batch"},
    "dr_grpo": {"loss": "dr_grpo", "beta": 0.1},
    "gspo": {"loss": "gspo", "updates": 3, "beta": 0.1},
    "rloo": {"loss": "rloo", "updates": 2, "beta": 0.2},
    "plain": {},
    "grpo-uncut": {"loss": "grpo", "train_cut": False, "beta": 0.1},
    "rloo-uncut": {"loss": "rloo", "train_cut": False, "temperature": 1.3},
}
QUICK = ("dapo", "gspo", "rloo")


@pytest.mark.parametrize("name", [*QUICK, *slow(*(name for name in LOSSES if name not in QUICK))])
def test_losses_and_updates_equal_trls_on_the_same_rollouts(work, name):
    run, logs = assert_equals_trl(work, grpo(**LOSSES[name]) | {"optimizer.lr": 0.3}, "GRPO")
    assert {answer["ended"] for answer in answers(run)} == {"stop", "length"}
    assert max(column(run, "train/sampler_gap")) < 1e-5
    if name in ("dapo", "grpo"):
        assert column(run, "train/clipped") == pytest.approx([log["clip_ratio/region_mean"] for log in logs], abs=1e-6)
    if "updates" in LOSSES[name]:
        assert max(column(run, "train/clipped")) > 0
    if name == "dr_grpo":
        for ours, theirs in (("kl", "kl"), ("reward", "reward"), ("length", "completions/mean_length")):
            assert column(run, f"train/{ours}") == pytest.approx([log[theirs] for log in logs], abs=1e-5)


def test_a_reward_of_none_leaves_the_statistics_and_equal_rewards_give_no_advantage():
    rewards = np.array([[1, np.nan, 0], [0.1, 0.1, 0.1], [np.nan, 5, np.nan], [np.nan] * 3])
    expected = np.array([[0.5, 0, -0.5], *[[0] * 3] * 3])
    assert advantages_of(rewards, "group", False) == pytest.approx(expected / (0.5**0.5 + 1e-4), abs=0)
    assert advantages_of(rewards, "none", True).tolist() == (2 * expected).tolist()


@pytest.mark.slow
def test_the_update_is_the_same_however_it_is_computed(work):
    options = grpo(beta=0.1, updates=2, loss="gspo") | {"data.val": "train.jsonl"}
    expected = work.fit(options, name="whole")
    changes = [
        {"data.micro_batch_tokens": 1, "model.gradient_checkpointing": True},
        PLAIN | {"data.global_batch_size": 2, "trainer.accumulate_grad_batches": 2},
    ]
    for number, change in enumerate(changes):
        run = work.fit(options | change, name=f"run{number}")
        assert [answer["text"] for answer in answers(run)] == [answer["text"] for answer in answers(expected)]
        assert column(run, "train/loss") == pytest.approx(column(expected, "train/loss"), abs=1e-5)
        assert column(run, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "more"),
    [
        ({"updates": 2, "beta": 0.1}, {"model.dtype": "bfloat16"}),
        *(pytest.param({}, more, marks=pytest.mark.slow) for more in (FULL, {"data.streaming": True})),
    ],
)
def test_a_resume_is_exact_also_between_two_updates_on_one_batch(work, arguments, more):
    options = grpo(**arguments) | more | {"trainer.max_steps": 5, "optimizer.name": "adamw", "optimizer.lr": 0.01}
    whole = work.fit(options, name="whole")
    with pytest.raises(SystemExit):
        work.fit(options | named("Signal", step=3), name="stopped")
    with (work.path / "stopped/rollouts.jsonl").open("a") as file:  # as a crash in later steps would leave it
        file.write('{"step": 4, "answers": []}\n{"step": 5, "ans')
    resumed = work.fit(options, "--ckpt_path", "last", name="stopped")
    assert_same_run(resumed, whole)
    assert column(resumed, "train/reward") == column(whole, "train/reward")
    for name in ("rollouts.jsonl", "watched.jsonl"):
        assert rollouts(resumed, name) == rollouts(whole, name)


@pytest.mark.slow
def test_samples_differ_by_step_row_sample_and_seed_whatever_the_models_generation_config(work):
    """Nothing is learnt here, and both rows are the same."""
    work.write("train.jsonl", [{"prompt": "Hello"}] * 2)
    settings = stopping() / "generation_config.json"
    before = settings.read_text()
    settings.write_text(json.dumps(json.loads(before) | {"do_sample": True, "top_k": 1, "temperature": 0.01}))
    try:
        options = grpo(rewards="json_valid") | {"trainer.max_epochs": 2}
        runs = [work.fit(options | {"seed_everything": seed}, name=f"run{seed}") for seed in (1, 2)]
    finally:
        settings.write_text(before)
    texts = [answer["text"] for run in runs for answer in answers(run) if answer["tokens"] > 3]
    assert len(set(texts)) == len(texts) > 12


FIRST_ROW = """
    def first(completion_ids, prompts, **_):
        return [sum(ids) % 97 * ("is 0 plus" in prompt) for ids, prompt in zip(completion_ids, prompts)]
"""


def test_only_mixed_groups_get_a_pass_in_which_their_prompt_is_computed_once(work, passes):
    work.plug(FIRST_ROW)
    run = work.fit(grpo(rewards=["mine.first"]) | {"data.shuffle": False})
    assert column(run, "train/mixed") == [0.25, 0, 0]
    assert column(run, "grad_norm")[0] > 0 == sum(column(run, "grad_norm")[1:])
    (batch,) = passes
    assert [sequence.line for sequence in batch] == [1] * 4
    prompt, answered = int(batch[0].trained.argmax()), sum(sequence.trained.sum() for sequence in batch)
    assert len(build_forest([sequence.ids for sequence in batch], True).ids) <= prompt + answered


@pytest.mark.slow
def test_resampling_replaces_equal_groups_and_leaves_the_logged_reward_fair(work):
    work.plug("def rare(completion_ids, **_): return [sum(ids) % 8 == 0 for ids in completion_ids]")
    options = {"data.global_batch_size": 10}
    plain, again = (work.fit(grpo(rewards="mine.rare", resample=n) | options, name=f"run{n}") for n in (0, 9))
    assert column(plain, "train/mixed")[0] < 0.8 < column(again, "train/mixed")[0]
    assert column(plain, "train/reward") == column(again, "train/reward")
    for first, second in zip(rollouts(plain), rollouts(again), strict=True):
        assert (first == second) == any(answer["advantage"] for answer in first["answers"])


@pytest.mark.slow
def test_it_says_early_that_nothing_can_be_learnt_and_that_answers_are_cut(work):
    work.fit(grpo(rewards="json_valid", max_new_tokens=1) | {"trainer.max_epochs": 3})
    assert work.stderr.count("At step 5: Nothing can be learnt: all answers to a prompt get the same reward") == 1
    assert "of the answers are cut off. Raise objective.max_new_tokens, which is 1" in work.stderr


def test_every_stop_token_ends_an_answer_and_is_trained_although_it_is_the_pad_token(work, passes):
    settings = stopping() / "generation_config.json"
    before = settings.read_text()
    settings.write_text(json.dumps(json.loads(before) | {"eos_token_id": [4, *range(200, 260)]}))
    try:
        run = work.fit(grpo(max_new_tokens=60) | {"trainer.max_steps": 1})
    finally:
        settings.write_text(before)
    ends = {int(sequence.ids[-1]) for batch in passes for sequence in batch if sequence.trained[-1]}
    assert {4} < ends <= {4, *range(200, 260)}
    assert column(run, "train/cut") == [0]


@pytest.mark.slow
def test_each_token_is_corrected_for_the_samplers_gap_up_to_a_cap(work, monkeypatch):
    from ltune.engine import reads

    def fit(gap, choose=reads.choose):
        monkeypatch.setattr(reads, "choose", lambda *given: (lambda ids, own: (ids, own - gap))(*choose(*given)))
        run = work.fit(grpo() | {"trainer.max_steps": 1}, name=f"run{gap}")
        return [column(run, name)[0] for name in ("grad_norm", "train/sampler_gap", "train/capped")]

    monkeypatch.setattr("ltune.rollouts.sampler.Sampler.check", lambda _: 0)
    (norm, _, capped), *others = map(fit, (0, 0.5, 1))
    assert capped == 0
    assert others == [pytest.approx(each, rel=1e-4) for each in ([norm * np.exp(0.5), 0.5, 0], [norm * 2, 1, 1])]


def test_training_has_no_dropout_since_sampling_has_none(work):
    options = grpo() | {
        "model.name_or_path": str(tiny("gpt2", resid_pdrop=0.1, attn_pdrop=0.1)),
        "trainer.max_steps": 1,
    }
    assert column(work.fit(options), "train/sampler_gap")[0] < 1e-5
    assert "model.lora.dropout would" in work.fit_error(options | {"model.lora": {"dropout": 0.1}}, name="other")


def test_a_sampler_that_disagrees_with_training_is_refused_at_the_start(work, monkeypatch):
    from ltune.engine import reads

    choose = reads.choose
    monkeypatch.setattr(reads, "choose", lambda logits, draws: choose(logits * 1.1, draws))
    assert "sampling and training differ by" in work.fit_error(grpo())


@pytest.mark.slow
def test_the_reward_rises(work):
    work.plug("def short(prediction, reference, row): return -len(prediction)")
    options = {"optimizer.name": "adamw", "optimizer.lr": 0.02, "trainer.max_epochs": 5, "data.val": "train.jsonl"}
    run = work.fit(grpo(rewards=["mine.short", {"name": "stopped", "weight": 2}]) | options)
    rewards, shorts, stops = (column(run, f"train/{name}") for name in ("reward", "short", "stopped"))
    assert rewards == pytest.approx([short + 2 * stop for short, stop in zip(shorts, stops, strict=True)], abs=1e-5)
    assert rewards[0] < 0 < 1.5 < rewards[-1]
    assert column(run, "train/entropy")[0] > 2 * column(run, "train/entropy")[-1]
    assert column(run, "train/kl")[0] < 1e-6 < 0.1 < column(run, "train/kl")[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (grpo(rewards=None), "objective.rewards must say what a good answer is"),
        (grpo(rewards=["final_numbr"]), "Did you mean final_number?"),
        (grpo(rewards=["json_equal"]), "json_equal finds no JSON in the references"),
        (grpo(samples=1), "objective.samples must be at least 2"),
        (grpo(temperature=0), "objective.temperature must be above 0"),
        (grpo(clip_high=0.3), "objective.clip_high has no effect on a batch's first update"),
        (grpo(loss="ppo"), "dr_grpo"),
        (grpo(num_generations=4), "samples"),
        ({"data.packing": True}, "data.packing has no effect"),
        (grpo(updates=2) | {"data.streaming": True, "trainer.max_steps": 2}, "a stream does not repeat a batch"),
        ({"trainer.strategy": "fsdp"}, "a model that fsdp has sharded cannot generate"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(work, monkeypatch, change, message):
    monkeypatch.setattr("ltune.training.module.build_learner", None)
    assert message in work.fit_error(grpo() | change)
