"""`data.transform`, and sources mixed by weight."""

from collections import Counter
from pathlib import Path

import pytest

from ltune.errors import UserError
from ltune.types import Position
from tests.support.runs import sums, trained_text

TRANSFORM = """
def clean(row):
    if row["n"] == 1:
        return None
    good = {"prompt": f"Number {row['n']}", "response": "%s"}
    return [good, good | {"prompt": "Again"}] if row["n"] == 2 else good
"""


def test_a_transform_drops_keeps_and_multiplies_rows_and_an_edit_takes_effect(work):
    options = {"data.train": work.write("raw.jsonl", [{"n": n} for n in range(4)]), "data.transform": "mine.clean"}
    work.plug(TRANSFORM % "Yes")
    summary = work.inspect(options)
    assert (summary["kept"], summary["dropped"]) == (4, {"dropped by data.transform": 1})
    assert [example[0].line for example in work.data(options).train_set] == [1, 3, 3, 4]
    before = work.data(options | {"data.streaming": True}).fingerprint
    work.plug(TRANSFORM % "Nah")
    data = work.data(options)
    assert trained_text(data, data.train_set[0][0]).endswith("[Nah<|im_end|>]")
    stream = work.data(options | {"data.streaming": True})
    assert stream.fingerprint != before
    assert len(next(stream.stream.steps(Position(), 9)).examples) == 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "def clean(row):\n return row | {'n': 1 / ('3' not in row['prompt'])}",
            "train.jsonl:4: data.transform failed: ZeroDivisionError: division by zero (mine.py:3)",
        ),
        ("def clean(row): return row['prompt']", "mine.clean gave a str"),
        ("def clean(row): pass", "leaves no rows"),
        ("def clean(row, more): pass", "missing a required argument: 'more'"),
        ("clean = 3", "is not a function"),
    ],
)
def test_a_faulty_transform_is_named(work, source, message):
    work.plug(source)
    assert message in work.fit_error({"data.transform": "mine.clean"})


@pytest.mark.parametrize("streaming", [False, True])
def test_weights_set_each_sources_share_and_no_row_is_lost(work, streaming):
    sources = [
        {"path": work.write("big.jsonl", sums(12)), "weight": 2},
        {"path": work.write("small.jsonl", sums(4)), "weight": 1},
    ]
    data = work.data({"data.train": sources, "data.streaming": streaming})
    rows = [
        (Path(s.source).stem, s.line)
        for step in (data.stream.steps(Position(), 4) if streaming else data.epochs())
        for s in step.sequences
    ]
    assert Counter(name for name, _ in rows) == {"big": 12, "small": 6}
    assert len(set(rows)) == 16


def test_a_row_that_a_weight_repeats_is_not_also_held_out(work):
    other = work.write("other.jsonl", [{"prompt": f"Hello {n}", "response": "there"} for n in range(6)])
    sources = [{"path": "train.jsonl", "weight": 1}, {"path": other, "weight": 3}]
    assert work.inspect({"data.train": sources, "data.val_size": 5})["val_in_train"] == 0


@pytest.mark.parametrize(
    ("weights", "message"), [((1, None), "Give every source one"), ((1, 0), "above 0"), ((1, 1e6), "Lower that weight")]
)
def test_weights_that_cannot_work_are_refused(work, weights, message):
    with pytest.raises(UserError, match=message):
        work.data({"data.train": [{"path": "train.jsonl", "weight": weight} for weight in weights]}).prepare_data()
