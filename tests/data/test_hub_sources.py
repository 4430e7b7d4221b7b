"""Hub datasets, through the real client."""

import uuid

import pytest

from ltune.errors import UserError
from ltune.types import Position
from tests.support.runs import column, jsonl, sums

CARD = b"""---
configs:
- config_name: small
  data_files: [{split: train, path: small.jsonl}]
- config_name: large
  data_files: [{split: train_sft, path: large.jsonl}, {split: test, path: small.jsonl}]
---
"""


@pytest.fixture
def name(hub):
    name = f"team/sums{uuid.uuid4().hex[:8]}"
    files = {"README.md": CARD, "small.jsonl": jsonl(sums(3)).encode(), "large.jsonl": jsonl(sums(20)).encode()}
    hub.add(name, files)
    hub.add(name, files | {"small.jsonl": jsonl(sums(2)).encode()}, revision="old")
    return name


def test_subset_split_and_revision(work, name):
    assert len(work.data({"data.train": {"path": name, "subset": "small"}}).train_set) == 3
    assert len(work.data({"data.train": {"path": name, "subset": "small", "revision": "old"}}).train_set) == 2
    data = work.data(
        {
            "data.train": {"path": name, "subset": "large", "split": "train_sft"},
            "data.val": {"path": name, "subset": "large"},
        }
    )
    assert len(data.val_set) == 3
    assert data.fingerprint == work.data({"data.train": work.write("a.jsonl", sums(20))}).fingerprint


def test_a_streamed_dataset_trains_beside_a_file(work, name):
    options = {
        "data.train": [{"path": name, "subset": "large", "split": "train_sft"}, "train.jsonl"],
        "data.streaming": True,
    }
    assert sum(len(step.examples) for step in work.data(options).stream.steps(Position(), 4)) == 30
    assert column(
        work.fit(options | {"data.val": {"path": name, "subset": "large"}, "trainer.max_steps": 2}), "step"
    ) == [1, 2]
    assert "Set checkpoint.every to a number" in work.stderr
    assert "needs trainer.max_steps" in work.fit_error(options, name="endless")


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"subset": "large"}, "has no split train. It has: train_sft, test"),
        ({"subset": "huge"}, "'small', 'large'"),
        ({}, "'small', 'large'"),
        ({"revision": "nope"}, "no such revision"),
        ({"path": "team/absent"}, "no such path or Hub repository"),
    ],
)
def test_a_wrong_source_says_what_there_is(work, name, source, message, streaming):
    with pytest.raises(UserError) as caught:
        work.data({"data.train": {"path": name, **source}, "data.streaming": streaming}).prepare_data()
    assert message in str(caught.value)


def test_a_gated_dataset_says_how_to_get_in(work, hub):
    hub.add("team/gated", {"README.md": CARD, "small.jsonl": b"{}"}, gated=True)
    with pytest.raises(UserError, match=r"gated.*HF_TOKEN"):
        work.data({"data.train": "team/gated"}).prepare_data()


def test_an_unreachable_hub_says_so(work, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(UserError, match="cannot be reached"):
        work.data({"data.train": "team/far"}).prepare_data()


def test_a_cached_copy_of_another_revision_is_pointed_out(work, hub, name, monkeypatch, caplog):
    def rows(revision):
        caplog.clear()
        return len(work.data({"data.train": {"path": name, "subset": "small", "revision": revision}}).train_set)

    assert (rows("old"), rows("main")) == (2, 3)
    assert "may not be" not in caplog.text
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert rows("main") == 3
    assert "may not be" not in caplog.text
    assert rows("old") == 3
    assert "may not be the revision old" in caplog.text


def test_a_stream_that_breaks_says_so(work, hub, name, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    data = work.data({"data.train": {"path": name, "subset": "small"}, "data.streaming": True})
    data.readers("train")
    hub.failing = ("small.jsonl",)
    with pytest.raises(UserError, match=r"Reading .* failed: .*HTTP 503"):
        data.prepare_data()
