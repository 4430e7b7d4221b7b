"""The other commands, on a run that learns from rewards or from a teacher."""

import json

from tests.support.rollouts import SCATTERED, distilling, grpo, rollouts, script, teacher


def inspected(work, options, *flags):
    return work.ltune("inspect", "--config", work.config(options), *flags)


def test_inspect_shows_the_rollouts_of_the_first_update(work):
    options = grpo(rewards=[SCATTERED, "stopped"]) | {"trainer.max_steps": 1}
    figures, groups = (
        json.loads(inspected(work, options, "--rollouts=4", "--json"))["rollouts"],
        rollouts(work.fit(options)),
    )
    assert [[a["text"] for a in g["answers"]] for g in figures["groups"]] == [
        [a["text"] for a in g["answers"]] for g in groups
    ]
    stops = [[answer["ended"] == "stop" for answer in group["answers"]] for group in groups]
    rate, some = sum(map(sum, stops)) / 16, sum(map(any, stops)) / 4
    assert figures["rewards"]["stopped"] == {"mean": rate, "pass_rate": rate, "any_passes": some}
    assert (figures["rewards"]["scattered"]["pass_rate"], figures["mixed"], figures["cut"]) == (None, 1, 1 - rate)


def test_inspect_says_when_nothing_can_be_learnt(work, monkeypatch):
    script(monkeypatch, lambda *_: "\x1b[2J?")
    text = inspected(work, grpo(rewards="final_number"), "--rollouts")
    assert "4 answers to each of 10 prompts" in text
    assert "4       0        \\u001b[2J?" in text
    assert "0.0%; 0% of prompts have an answer that passes" in text
    assert "Warning: Nothing can be learnt" in text
    assert "needs objective: grpo" in work.refused("inspect", "--config", work.config(), "--rollouts")


def test_the_estimate_counts_the_answers_and_the_teacher_and_loads_no_weights(work, monkeypatch):
    monkeypatch.setattr("ltune.training.first_rollouts.Network", None)

    def memory(options):
        return json.loads(inspected(work, options, "--json", "--gpu_memory", 24))["memory"]

    short, long = (memory(grpo(max_new_tokens=n)) for n in (8, 400))
    assert "sampling" in short
    assert long["activations"] - short["activations"] > 4 * 4 * 392 * 2 * 64 * 2 * 5
    small, large = (memory(distilling(teacher=teacher(num_hidden_layers=n)))["teacher"] for n in (2, 3))
    layer = 96 * (2 * 64 + 2 * 32 + 3 * 96)
    assert 2 * layer <= large - small < 2.2 * layer


def test_a_sweep_ranks_by_reward_and_only_trials_with_the_same_rewards(work):
    config = work.config(grpo() | {"data.val": "train.jsonl", "trainer.max_steps": 2})
    text = work.ltune("sweep", "--config", config, "--output_dir", "sweep", "--over", "objective.samples=2,3")
    assert "val/reward" in text
    other = ["--output_dir", "other", "--over", "objective.rewards=stopped,json_valid"]
    assert "cannot be ranked" in work.refused("sweep", "--config", config, *other)
