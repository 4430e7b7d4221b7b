"""Mixing, splitting, order, packing, streaming and the cache."""

import os
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ltune.data.packing import best_fit
from ltune.data.tokens.encode import Encoder
from ltune.errors import UserError
from ltune.types import Position, count_tokens
from tests.support.runs import jsonl, sums

STREAM = {"data.streaming": True, "data.shuffle_buffer": 16}


def places(examples):
    return [(Path(sequence.source).stem, sequence.line) for example in examples for sequence in example]


def order(steps):
    return [places(step.examples) for step in steps]


def everything(data, start=None, size=4):
    start = start or Position()
    return list(data.stream.steps(start, size) if data.config.data.streaming else data.epochs().steps(start))


@pytest.fixture
def encoded_rows(monkeypatch):
    seen, original = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, *job: seen.append(job[2].line) or original(self, *job))
    return seen


@pytest.mark.parametrize("mode", [{}, STREAM])
@pytest.mark.parametrize(
    ("fractions", "counts"), [((0.5, 0.3, 0.2), (50, 30, 20)), ((0.7, 0.4), (70, 40)), ((0.29, 2.5, 0), (29, 250, 0))]
)
def test_a_fraction_takes_the_first_rows_and_repeats_above_1(work, mode, fractions, counts):
    sources = [{"path": work.write(f"{n}.jsonl", sums(100)), "fraction": f} for n, f in enumerate(fractions)]
    found = Counter(place for step in order(everything(work.data({"data.train": sources, **mode}))) for place in step)
    assert found == Counter((str(n), row % 100 + 1) for n, count in enumerate(counts) for row in range(count))


@pytest.mark.parametrize("mode", [{}, STREAM])
def test_max_examples_is_a_seeded_sample_of_each_file(work, mode):
    for name in "ab":
        work.write(f"folder/{name}.jsonl", sums(50))

    def chosen(seed):
        data = work.data({"data.train": {"path": "folder", "max_examples": 5}, "data.seed": seed, **mode})
        return sorted(place for step in order(everything(data)) for place in step)

    assert Counter(name for name, _ in chosen(1)) == {"a": 5, "b": 5}
    assert chosen(1) == chosen(1) != chosen(2)


def test_held_out_rows_are_never_trained_on_even_when_repeated(work):
    options = {"data.train": {"path": work.write("a.jsonl", sums(20)), "fraction": 2}}
    for size, count in ((0.25, 5), (3, 3)):
        data = work.data(options | {"data.val_size": size})
        assert (len(data.val_set), len(data.train_set)) == (count, 2 * (20 - count))
        assert not set(places(data.val_set)) & set(places(data.train_set))
    with pytest.raises(UserError, match="leaves none"):
        work.data(options | {"data.val_size": 20}).prepare_data()


def test_caps(work):
    options = {
        "data.train": work.write("a.jsonl", sums(50)),
        "data.val": "a.jsonl",
        "data.max_train_examples": 6,
        "data.max_val_examples": 2,
    }
    sampled, first = work.data(options), work.data(options | {"data.shuffle": False})
    assert (len(sampled.train_set), len(sampled.val_set)) == (6, 2)
    assert places(first.train_set) == [("a", n) for n in range(1, 7)] != places(sampled.train_set)


@pytest.mark.parametrize(
    "mode",
    [{}, STREAM, {"data.packing": True, "data.cutoff_len": 90}, STREAM | {"data.packing": True, "data.cutoff_len": 90}],
)
def test_order_is_a_function_of_seed_epoch_and_step(work, mode):
    options = {"data.train": work.write("a.jsonl", sums(50)), **mode}
    steps = everything(work.data(options))
    assert sorted(line for step in order(steps) for _, line in step) == list(range(1, 51))
    assert steps[-1].end == Position(1)
    for number, step in enumerate(steps[:-1], 1):
        assert order(everything(work.data(options), step.end)) == order(steps[number:])
    assert order(everything(work.data(options), Position(1))) != order(steps)
    assert order(everything(work.data(options | {"data.seed": 1}))) != order(steps)


def test_a_stream_resumes_without_tokenizing_what_it_has_consumed(work, encoded_rows):
    data = work.data({"data.train": work.write("a.jsonl", sums(200)), **STREAM})
    next(data.stream.steps(Position(0, 40, 10, 3), 4))
    assert encoded_rows == list(range(161, 177))


def test_a_stream_mixes_its_sources_throughout_and_reads_little_ahead(work, encoded_rows):
    data = work.data({"data.train": [work.write("a.jsonl", sums(300)), work.write("b.jsonl", sums(100))], **STREAM})
    first = [name for step in order(islice(data.stream.steps(Position(), 4), 4)) for name, _ in step]
    assert Counter(first) == {"a": 12, "b": 4}
    assert len(encoded_rows) == 32


@given(st.lists(st.integers(1, 20), max_size=60))
def test_best_fit_places_everything_once_within_capacity(sizes):
    bins = best_fit(sizes, 20)
    assert sorted(index for members in bins for index in members) == list(range(len(sizes)))
    assert all(sum(sizes[index] for index in members) <= 20 for members in bins)


@pytest.mark.parametrize("mode", [{}, STREAM])
def test_packing_splits_long_text_and_trains_every_token_once(work, mode):
    rows = [{"text": " ".join(map(str, range(n * 30)))} for n in range(1, 6)]
    data = work.data({"data.train": work.write("a.jsonl", rows), "data.packing": True, "data.cutoff_len": 32, **mode})
    packed = [row for step in everything(data) for row in step.examples]
    assert max(map(count_tokens, packed)) == 32
    whole = [
        token for row in rows for token in [*data.encoder.tokenizer.encode(row["text"]), data.vocabulary.stop_ids[0]]
    ]
    assert Counter(np.concatenate([s.ids[s.trained] for row in packed for s in row]).tolist()) == Counter(whole)


def test_packed_gsm8k_is_97_percent_full(work, public_data, smollm2):
    options = {
        "model.name_or_path": smollm2,
        "data.train": str(public_data / "gsm8k_train.jsonl"),
        "data.packing": True,
        "data.cutoff_len": 2048,
    }
    report = work.inspect(options)
    assert report["truncated"] == 0
    assert report["tokens"] / (2048 * report["packed_rows"]) >= 0.97


def test_the_cache_is_keyed_on_content_and_options(work, encoded_rows):
    def rebuilt(options=None):
        encoded_rows.clear()
        work.data({"data.cache_dir": "cache", **(options or {})}).prepare_data()
        return bool(encoded_rows)

    assert rebuilt()
    assert not rebuilt()
    assert not rebuilt({"data.global_batch_size": 2})
    assert list(Path("cache").glob("*/ids"))
    path, before = Path("train.jsonl"), Path("train.jsonl").stat()
    path.write_text(path.read_text().replace("It is 7.", "It is 8."))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rebuilt()
    for change in (
        {"data.cutoff_len": 99},
        {"data.system_prompt": "S"},
        {"tokenizer.chat_template": "plain"},
        {"tokenizer.add_tokens": ["plus"]},
    ):
        assert rebuilt(change), change


def test_workers_give_the_same_examples(work, encoded_rows):
    options = {"data.train": work.write("a.jsonl", sums(700))}
    parallel = work.data(options | {"data.cache_dir": "two", "data.preprocessing_workers": 2})
    assert len(parallel.train_set) == 700
    assert not encoded_rows
    assert parallel.fingerprint == work.data(options).fingerprint


def test_rows_longer_than_the_models_positions_are_refused(work):
    options = {"data.train": work.write("a.jsonl", [{"text": "é" * 2000}]), "data.cutoff_len": 9999}
    assert "Set data.cutoff_len to 2048" in work.fit_error(options)


def test_a_stream_reports_what_it_drops_and_cuts(work):
    path = work.write("a.jsonl", jsonl([*sums(40), {"prompt": "Q", "response": "A" * 999}]) + "oops\n")
    work.fit({"data.train": path, "data.on_error": "skip", "trainer.max_steps": 25, **STREAM})
    assert "42 rows read, 1 truncated, 1 dropped (invalid JSON: 1).\n  " + path + ":42" in work.stderr


def test_tokenized_rows_must_hold_the_system_prompt(work):
    ids = work.data({"data.system_prompt": "Add."}).train_set[0][0].ids.tolist()
    options = {"data.train": work.write("ids.jsonl", [{"input_ids": ids}])}
    work.data(options | {"data.system_prompt": "Add."}).check()
    with pytest.raises(UserError, match="a prompt that it never saw"):
        work.data(options | {"data.system_prompt": "Subtract."}).check()
