"""The other commands, on a run that learns from rewards or from a teacher."""

import json
import shutil

import pytest

from tests.rollouts.test_tools import calculating, with_tools
from tests.support.rollouts import SCATTERED, distilling, grpo, rollouts, script, teacher
from tests.support.runs import column, sums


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


@pytest.mark.slow
def test_a_sweep_ranks_by_reward_and_only_trials_with_the_same_rewards(work):
    config = work.config(grpo() | {"data.val": "train.jsonl", "trainer.max_steps": 2})
    text = work.ltune("sweep", "--config", config, "--output_dir", "sweep", "--over", "objective.samples=2,3")
    assert "val/reward" in text
    other = ["--output_dir", "other", "--over", "objective.rewards=stopped,json_valid"]
    assert "cannot be ranked" in work.refused("sweep", "--config", config, *other)


def held_out(work):
    return {"data.val": work.write("val.jsonl", sums(14)[10:]), "trainer.max_steps": 2}


def test_reward_comes_first_in_the_bar_the_scores_the_card_and_the_report(work):
    work.plug("def short(prediction, reference, row): return -len(prediction)")
    run = work.fit(grpo(rewards=["mine.short", "final_number"]) | held_out(work))
    assert "reward=" in work.stderr
    assert "loss=" not in work.stderr
    assert "--trust_code" in work.refused("evaluate", run)
    results = json.loads(work.ltune("evaluate", run, "--trust_code", "--json"))
    assert results["tuned"]["reward"] == pytest.approx(column(run, "val/reward")[-1])
    assert results["base"]["reward"] == json.loads((run / "run.json").read_text())["baseline"]["val/reward"]
    assert (results["answered"], results["max_new_tokens"]) == (4, 8)
    assert results["differences"]["base"]["final_number"]
    report, card = ((run / name).read_text() for name in ("report.html", "adapter/README.md"))
    assert "--- |\n| Reward |" in card
    assert "| Loss |" not in card
    assert report.index("Reward") < report.index("entropy") < report.index("Loss")
    assert [group["step"] for group in rollouts(run, "watched.jsonl")] == [0, 1, 2]
    assert "What is 10 plus 7?" in report.partition("answers changed")[2].partition("</table>")[0]
    (work.path / "mine.py").unlink()
    work.ltune("export", run, "--format", "merged")
    assert work.ltune("generate", run / "merged", "--prompt", "Hello") == work.ltune(
        "generate", run, "--prompt", "Hello"
    )


@pytest.mark.slow
def test_evaluate_calls_the_tools(work, monkeypatch):
    script(monkeypatch, calculating)
    monkeypatch.setattr("ltune.engine.sampling.Sampling.is_greedy", False)  # so that the script writes these too
    run = work.fit(with_tools(rewards=["final_number", "exact_match"]) | held_out(work))
    scores = json.loads(work.ltune("evaluate", run, "--trust_code", "--json", "--no_base"))["tuned"]
    assert scores["final_number"] == pytest.approx(column(run, "val/final_number")[-1])
    assert (scores["calls"], scores["exact_match"]) == (1, 0)
    assert scores["final_number_interval"][0] <= scores["final_number"] <= scores["final_number_interval"][1]


@pytest.mark.slow
def test_a_student_is_scored_against_its_teacher_and_also_once_that_is_gone(work):
    shutil.copytree(teacher(), "models/large")
    run = work.fit(distilling(teacher="./models/large") | held_out(work))
    scores = json.loads(work.ltune("evaluate", run, "--json", "--shots", 0))["tuned"]
    assert scores["loss"] == pytest.approx(column(run, "val/loss")[-1], rel=1e-4)
    card = (run / "adapter/README.md").read_text()
    assert "| objective.teacher | large |" in card
    assert str(work.path) not in card
    shutil.rmtree("models")
    alone = json.loads(work.ltune("evaluate", run, "--json", "--shots", 0))["tuned"]
    assert "The loss here is next_token. objective.teacher" in work.stderr
    assert "loss" not in alone
    assert alone["perplexity"] == pytest.approx(scores["perplexity"], rel=1e-4)


def test_a_metric_may_have_a_rewards_name_only_if_it_is_that_reward(work):
    work.plug("def brief(prediction, reference, row): return len(prediction)")
    work.write("other.py", "def brief(prediction, reference, row): return 0")
    run = work.fit(grpo(rewards=["mine.brief", "stopped"]) | {"trainer.max_steps": 1, "data.val_size": 2})
    assert "Rename the function" in work.refused("evaluate", run, "--metric", "other.brief", "--trust_code")
    results = json.loads(work.ltune("evaluate", run, "--metric", "mine.brief", "--no_base", "--json", "--trust_code"))
    assert results["tuned"]["brief"] > 0
