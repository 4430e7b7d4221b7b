"""Hub datasets, through the real client."""

import io
import uuid

import datasets
import pytest

from ltune.errors import UserError
from ltune.types import Position
from tests.support.rows import values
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
            "data.val": {"path": name, "subset": "large", "split": "test"},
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
        work.fit(options | {"data.val": {"path": name, "subset": "large", "split": "test"}, "trainer.max_steps": 2}),
        "step",
    ) == [1, 2]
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


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("newest", ["old", None])
def test_offline_each_revision_is_its_own_copy_or_is_refused(name, monkeypatch, newest, streaming):
    def rows(revision, streaming=streaming):
        return len(values({"path": name, "subset": "small", "revision": revision}, streaming=streaming))

    for revision in ("old", None)[:: 1 if newest is None else -1]:
        rows(revision, streaming=False)
    go_offline(monkeypatch)
    assert (rows("old"), rows(None), rows("main")) == (2, 3, 3)
    with pytest.raises(UserError, match="known to be of the revision v2") as caught:
        rows("v2")
    assert rows(str(caught.value).split('"')[1]) == (2 if newest else 3)


def test_offline_the_only_copy_does_not_stand_for_the_default(hub, name, monkeypatch):
    hub.add(
        f"{name}-one", {"README.md": CARD.replace(CARD.splitlines(True)[-3], b"#"), "small.jsonl": b'{"text": "a"}'}
    )
    assert len(values({"path": name, "subset": "small", "revision": "old"})) == 2
    hub.add(f"{name}-bare", {"train.jsonl": b'{"text": "a"}'})
    assert values(f"{name}-one") == values(f"{name}-bare") == [{"text": "a"}]
    go_offline(monkeypatch)
    with pytest.raises(UserError, match="known to be of the revision main"):
        values({"path": name, "subset": "small"})
    with pytest.raises(UserError, match="its default subset"):
        values({"path": name, "revision": "old"})
    assert values(f"{name}-one") == values(f"{name}-bare") == [{"text": "a"}]


def test_validation_never_falls_back_to_the_test_split(name):
    with pytest.raises(UserError, match="subset: large, split: test}"):
        values({"path": name, "subset": "large"}, "val")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_datasets_mixed_values_and_narrow_numbers_are_as_written(hub, name, streaming):
    rows = [{"answer": "brown", "score": 0.1}, {"answer": {"city": None, "n": 0.3}, "score": 2.7}]
    features = datasets.Features(answer=datasets.Json(), score=datasets.Value("float32"))
    datasets.Dataset.from_list(rows, features).to_parquet(file := io.BytesIO())
    hub.add(f"{name}-typed", {"train.parquet": file.getvalue()})
    assert values(f"{name}-typed", streaming=streaming) == rows


def test_a_stream_that_breaks_says_so(work, hub, name, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    data = work.data({"data.train": {"path": name, "subset": "small"}, "data.streaming": True})
    data.readers("train")
    hub.failing = ("small.jsonl",)
    with pytest.raises(UserError, match=r"Reading .* failed: .*HTTP 503"):
        data.prepare_data()
