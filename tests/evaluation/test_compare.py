"""Kept evaluations, and `ltune compare`."""

import json
import re
import shutil

import numpy as np
import pytest

from ltune.reports.comparison_tables import comparison_tables
from ltune.reports.differences import Column, difference
from ltune.scores.intervals import paired_interval
from tests.evaluation.test_scores import answer_with
from tests.support.runs import Workspace

ROWS = [{"prompt": f"<b>{n}</b>", "response": "yes"} for n in range(12)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("compared"))
    return [work.fit({"optimizer.lr": lr}, name=name) for name, lr in (("a", 0.01), ("b", 0.02))]


@pytest.fixture
def evaluate(work, trained, monkeypatch):
    for run in trained:
        shutil.copytree(run, run.name)

    def evaluate(run, rows, right):
        answer_with(monkeypatch, lambda text: "yes" if int(text[3:-4]) in right else "no")
        work.ltune("evaluate", run, "--no_base", "--data", work.write(f"{len(rows)}.jsonl", rows))

    return evaluate


def test_runs_are_compared_on_the_rows_that_they_share(work, evaluate):
    evaluate("a", ROWS, range(3))
    evaluate("b", ROWS, range(1, 12))
    evaluate("a", ROWS[:5], ())
    result = json.loads(work.ltune("compare", "a", "b", "--json"))
    assert result["config"] == {"optimizer.lr": [0.01, 0.02]}
    score = result["scores"]["exact_match"]
    assert score["values"] == [3 / 12, 11 / 12]
    assert score["differences"][1] == pytest.approx(8 / 12)
    assert score["intervals"][1] == pytest.approx((0.1900, 0.9528), abs=1e-3)
    assert [(row["line"], row["correct"]) for row in result["disagreements"][:2]] == [
        (1, [True, False]),
        (4, [False, True]),
    ]
    assert "+66.7% (+19.0% to +95.3%)" in work.ltune("compare", "a", "b")
    page = (work.path / "a/evaluations/comparison.html").read_text()
    assert "train/loss" in page
    assert "&lt;b&gt;0" in page


def test_other_rows_are_never_compared(work, evaluate):
    evaluate("a", ROWS[:5], ())
    assert json.loads(work.ltune("compare", "a", "b", "--json"))["scores"] == {}
    assert "b has not been evaluated" in work.stderr
    evaluate("b", ROWS[1:6], ())
    assert json.loads(work.ltune("compare", "a", "b", "--json"))["scores"] == {}
    assert "scored on different rows" in work.stderr
    assert "two or more different" in work.refused("compare", "a", "./a")


def test_rows_that_one_run_was_trained_on_count_for_none(work, evaluate):
    work.fit({"data.train": work.write("some.jsonl", ROWS[:4]), "trainer.max_steps": 1}, name="c")
    evaluate("a", ROWS, range(6))
    evaluate("c", ROWS, range(10))
    result = json.loads(work.ltune("compare", "a", "c", "--json"))
    assert (result["examples"], result["scores"]["exact_match"]["values"]) == (8, [2 / 8, 6 / 8])


def test_answers_that_were_cut_sooner_are_not_compared(work, evaluate):
    for run, limit in (("a", 1), ("b", 2)):
        work.ltune("evaluate", run, "--no_base", "--data", work.write("x.jsonl", ROWS[:2]), "--max_new_tokens", limit)
    assert json.loads(work.ltune("compare", "a", "b", "--json"))["scores"] == {}
    assert "Evaluate each with --max_new_tokens 2" in work.stderr


def test_long_values_are_shown_where_they_differ():
    templates = [f"{'a' * 90}{first}{'b' * 90}{second}{'c' * 90}" for first, second in ("xx", "yx", "yz")]
    result = {"config": {"tokenizer.chat_template": templates}, "scores": {}, "disagreements": []}
    ((_, *rows),) = comparison_tables(result, ["a", "b", "c"], {})
    assert [re.sub('[".abc]', "", cell) for _, cell in rows] == ["xx", "yx", "yz"]
    assert all("..." in cell and len(cell) < 160 for _, cell in rows)


def test_it_names_its_rows_and_takes_another_shared_file(work, evaluate):
    for run in "ab":
        evaluate(run, ROWS, range(5))
        evaluate(run, ROWS[:5], range(5))
    shown = work.ltune("compare", "a", "b")
    assert re.search(r"Scores on +\S*5.jsonl\nAlso shared, with --data +\S*12.jsonl\n", shown)
    chosen = json.loads(work.ltune("compare", "a", "b", "--data", "12.jsonl", "--json"))
    assert (chosen["data"], chosen["scores"]["exact_match"]["values"]) == ([str(work.path / "12.jsonl")], [5 / 12] * 2)
    assert "They share: " in work.refused("compare", "a", "b", "--data", "train.jsonl")


def test_a_gain_in_one_field_shows_with_its_direction_and_by_a_path(work, evaluate, monkeypatch):
    def answer(n, area):
        return {"name": "x" * 80, "area": area, "food": "y" * 80, "price": n}

    rows = [
        {"prompt": str(n), "response": answer(n, "river"), "attributes": {"type": ("pub", "inn")[n % 4 > 0]}}
        for n in range(20)
    ]
    scripts = {"a": lambda n: answer(n if n else -1, "centre" if n else "river"), "b": lambda n: answer(n % 2, "river")}
    for run, script in scripts.items():
        answer_with(monkeypatch, lambda text, script=script: json.dumps(script(int(text))))
        work.ltune("evaluate", run, "--no_base", "--data", work.write("rows.jsonl", rows), "--by", "attributes.type")
        assert re.search(r"attributes.type +Examples .*\ninn +15 .*\npub +5 ", work.stdout)
    result = json.loads(work.ltune("compare", "a", "b", "--by", "attributes.type", "--json"))
    assert result["fields"]["area"]["recall"] == [1 / 20, 1]
    assert [(group["value"], group["values"]) for group in result["by"]["groups"]] == [
        ("inn", [0, 1 / 15]),
        ("pub", [0, 1 / 5]),
    ]
    assert (result["scores"]["json_equal"]["better"], result["scores"]["loss"]["better"]) == ("higher", "lower")
    shown = work.ltune("compare", "a", "b")
    assert re.search(r"\narea +5.0% / 5.0% +100.0% / 100.0% +\+95.0% \(.*\), better\nprice .*, worse\n", shown)
    assert re.search(r"Equal as JSON +\+10.0% \(.*\), may be noise +higher\n", shown)
    assert re.search(r'Wrong in a +.*"area": "centre"', shown)
    assert "Did you mean attributes.type" in work.refused("compare", "a", "b", "--by", "attribute.type")


def test_an_evaluation_of_the_first_release_is_kept_and_compared(work, evaluate):
    evaluate("a", ROWS, range(3))
    shutil.rmtree("a/evaluations")
    results, lines = work.path / "a/evaluation.json", work.path / "a/predictions.jsonl"
    results.write_text(json.dumps({k: v for k, v in json.loads(results.read_text()).items() if k != "rows"}))
    keys = ("source", "line", "prompt", "reference", "tuned")
    work.write(lines, [{key: json.loads(line)[key] for key in keys} for line in lines.read_text().splitlines()])
    evaluate("a", ROWS[:5], ())
    evaluate("b", ROWS, range(4))
    assert len(json.loads(work.ltune("compare", "a", "b", "--json"))["disagreements"]) == 1


@pytest.mark.parametrize("is_binary", [True, False])
def test_paired_intervals_cover_the_true_difference(is_binary):
    random, hits = np.random.default_rng(0), 0
    for _ in range(400):
        skill = random.random(80)
        first, second = (skill + 0.1 * random.standard_normal(80) + gain for gain in (0, 0.05))
        low, high = paired_interval(*((part > 0.5 if is_binary else part).tolist() for part in (first, second)))
        hits += low <= 0.05 <= high
    assert 0.92 <= hits / 400 <= 0.99


@pytest.mark.parametrize("name", ["rouge_l", "own"])
def test_three_rows_seldom_make_equal_models_better_or_worse(name):
    random, verdicts = np.random.default_rng(0), 0
    for _ in range(200):
        pair = ([{"tuned_scores": {name: value}} for value in random.random(3).tolist()] for _ in "ab")
        interval = difference(name, *(Column({name: 0}, rows) for rows in pair)).interval
        verdicts += bool(interval and interval[0] * interval[1] > 0)
    assert verdicts <= 20
