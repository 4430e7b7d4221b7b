"""What a transform makes can be traced to its source, and is never served stale."""

import json
import sys

import pytest

from tests.support.rows import reader
from tests.support.runs import sums, trained_text


def test_rows_that_are_made_from_one_share_their_origin(work):
    work.plug("def several(row): return [row] * row['copies']")
    path = work.write("a.json", json.dumps([{"text": "a", "copies": copies} for copies in (2, 0, 3)]))
    assert [selected.origin for selected in reader(path, transform="mine.several").select()] == [0, 0, 1, 2, 2, 2]
    assert [selected.origin for selected in reader(path).select()] == [0, 1, 2]


@pytest.mark.parametrize("edited", ["wording.py", "wording.txt"])
def test_the_cache_follows_what_a_transform_imports_and_opens(work, monkeypatch, edited):
    def run():
        monkeypatch.delitem(sys.modules, "wording", raising=False)
        work.plug("""
            from pathlib import Path
            def reword(row):
                from wording import WORD
                return row | {"response": WORD + Path("wording.txt").read_text()}
        """)
        options = {"data.train": work.write("a.jsonl", sums(2)), "data.transform": "mine.reword"}
        data, stream = work.data(options), work.data(options | {"data.streaming": True})
        return trained_text(data, data.train_set[0][0]), stream.fingerprint

    work.write("wording.py", "WORD = 'Hello'")
    work.write("wording.txt", " there")
    before = run()
    assert "[Hello there<" in before[0]
    assert run() == before
    work.write(edited, "WORD = 'It is'")
    after = run()
    assert "It is" in after[0]
    assert after[1] != before[1]
