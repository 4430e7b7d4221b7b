"""`data.val_size` holds out whole groups, and a run keeps the rows that it held out."""

import json

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

import ltune
from ltune.data.split import draw_groups, find_groups
from tests.support.runs import column, pairs, sums, trained_text


def sides(work, options):
    data = work.data(options)
    return [[trained_text(data, example[0]) for example in corpus] for corpus in (data.train_set, data.val_set)]


def asked(texts):
    return {text.partition("What is ")[2].split()[0] for text in texts}


@hypothesis.given(
    strategies.lists(strategies.tuples(*[strategies.integers(0, 15)] * 2), min_size=1), strategies.integers(1, 9)
)
def test_groups_are_the_chains_of_equal_keys_and_are_drawn_whole(rows, count):
    first, second = np.array(rows).T
    joined = (first[:, None] == first) | (second[:, None] == second)
    groups = find_groups(first, second)
    assert ((groups[:, None] == groups) == (np.linalg.matrix_power(joined, len(rows)))).all()
    held, sizes = draw_groups(groups, count, seed=0), np.bincount(groups)
    assert not set(groups[held]) & set(groups[~held])
    assert 0 < held.sum() <= max(count, sizes.min())
    assert (sizes[groups[~held]] > count - held.sum()).all()


@pytest.mark.parametrize("objective", ["next_token", "dpo"])
def test_equal_prompts_stay_on_one_side_across_sources_and_answers(work, objective):
    rows = pairs(50) if objective == "dpo" else sums(50)
    answer = "chosen" if objective == "dpo" else "response"
    sources = [work.write("a.jsonl", rows), work.write("b.jsonl", [row | {answer: "Hello"} for row in rows])]
    train, val = sides(work, {"data.train": sources, "data.val_size": 0.2, "objective": objective})
    assert (len(train), len(val), len(asked(val))) == (80, 20, 10)
    assert not asked(train) & asked(val)


def test_rows_that_are_made_from_one_stay_on_one_side(work):
    """The file has them all on one line."""
    work.plug("def thrice(row): return [row | {'prompt': word + row['prompt']} for word in ('A ', 'B ', 'C ')]")
    options = {"data.train": work.write("a.json", json.dumps(sums(20))), "data.transform": "mine.thrice"}
    train, val = sides(work, options | {"data.val_size": 10})
    assert (len(train), len(val)) == (51, 9)
    assert not asked(train) & asked(val)


def test_a_file_that_is_read_both_ways_is_split_once(work):
    both = [{"path": "train.jsonl"}, {"path": "train.jsonl", "columns": {"prompt": "response", "response": "prompt"}}]
    forth, back = work.data({"data.train": both, "data.val_size": 6}).held_out
    assert forth == back
    assert len(forth) == 3


def test_one_group_cannot_be_split(work):
    rows = work.write("a.jsonl", [row | {"prompt": "A poem"} for row in sums(8)])
    assert "Give validation data in data.val" in work.fit_error({"data.train": rows, "data.val_size": 2})


def test_a_run_keeps_its_rows_whatever_the_rule_would_draw(work, monkeypatch):
    options = {"data.val_size": 3, "trainer.max_steps": 1}
    run, held = work.fit(options), work.data(options).held_out
    monkeypatch.setattr("ltune.datamodule.choose_held_out", None)
    assert ltune.Run(run).record.held_out == held
    assert float(work.ltune("validate", run).split()[1]) == pytest.approx(column(run, "val/loss")[-1], abs=1e-5)
    checkpoint = (run / "checkpoints/last.ckpt").rename(work.path / "alone.ckpt")
    moved = work.fit(options | {"trainer.max_steps": 2}, "--ckpt_path", checkpoint, name="moved")
    assert ltune.Run(moved).record.held_out == held


def test_a_validation_file_loses_the_prompts_that_are_trained_on(work):
    options = {"data.val": work.write("val.jsonl", [row | {"response": "Hello"} for row in sums(13)[7:]])}
    assert asked(sides(work, options)[1]) == {"10", "11", "12"}
    assert work.inspect(options)["val_dropped"] == {"also in data.train": 3}
    assert len(work.data(options | {"data.train": "gone.jsonl"}).given_val_set) == 6
    assert len(work.data({"data.val": "train.jsonl"}).val_set) == 10
