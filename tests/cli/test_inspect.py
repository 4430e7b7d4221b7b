"""`ltune inspect` tells what `fit` then does."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.models import tiny
from tests.support.runs import assert_same_run, chat, column, jsonl, sums


def test_the_figures_add_up_and_match_the_run(work):
    rows = jsonl([*sums(9), *sums(2), {"prompt": "Q" * 300, "response": "A"}]) + "oops\n"
    options = {
        "data.train": work.write("a.jsonl", rows),
        "data.val": work.write("b.jsonl", sums(12)[7:]),
        "data.on_error": "skip",
        "trainer.max_epochs": 2,
    }
    report, run = work.inspect(options), work.fit(options)
    assert (report["read"], report["kept"], report["dropped"]) == (
        13,
        11,
        {"the prompt fills cutoff_len": 1, "invalid JSON": 1},
    )
    assert (report["duplicates"], report["val_in_train"], report["truncated"]) == (2, 0, 0)
    assert (report["val_examples"], report["val_dropped"]) == (3, {"also in data.train": 2})
    assert (report["steps"], 2 * report["tokens"]) == (len(column(run, "step")), sum(column(run, "tokens")))
    assert "a.jsonl:13: invalid JSON" in work.stderr
    assert "3 examples; dropped: also in data.train: 2" in work.stderr
    (warning,) = (text for text in work.inspect({"data.val": "train.jsonl"})["warnings"] if "flatters" in text)
    assert warning.startswith("10 of 10 validation examples are also in the training set")


def test_the_dump_is_training_data_that_gives_the_same_run(work):
    options = {"data.system_prompt": "Be brief", "data.columns": {"prompt": "prompt", "response": "response"}}
    work.ltune("inspect", "--config", work.config(options), "--dump", "dump.jsonl")
    rows = [json.loads(line) for line in Path("dump.jsonl").read_text().splitlines()]
    assert [(row["source"], row["line"]) for row in rows] == [(str(work.path / "train.jsonl"), n) for n in range(1, 11)]
    assert sum(label != -100 for row in rows for label in row["labels"]) == work.inspect(options)["trained_tokens"]
    assert_same_run(work.fit(options | {"data.train": "dump.jsonl"}, name="dumped"), work.fit(options))


def test_trained_text_is_told_apart_with_and_without_colour_and_without_weights(work, monkeypatch):
    base = shutil.copytree(tiny(), work.path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    config = work.config(
        {"model.name_or_path": str(base), "data.train": work.write("a.jsonl", [chat("Q\033[2J", "A")])}
    )
    text = work.ltune("inspect", "--config", config)
    assert "assistant\n⟦A<|im_end|>⟧" in text
    assert "\033" not in text
    assert "####" in text
    assert "chat (messages" in text
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\033[32m⟦A<|im_end|>⟧\033[0m" in work.ltune("inspect", "--config", config)


def test_a_shared_system_prompt_shows_as_saved(work):
    assert work.inspect({"data.system_prompt": "Z" * 200, "data.global_batch_size": 10})["prefix_sharing_saves"] > 0.8


def test_a_stream_is_inspected_by_its_start(work):
    options = {"data.streaming": True, "trainer.max_steps": 50}
    assert (work.inspect(options)["steps"], work.inspect(options)["kept"]) == (50, 10)


def test_it_takes_what_fit_prints_but_no_checkpoint(work):
    with pytest.raises(SystemExit, match="0"):
        work.ltune("fit", "--config", work.config(), "--print_config")
    printed = work.write("printed.yaml", work.stdout)
    assert json.loads(work.ltune("inspect", "--config", printed, "--json"))["kept"] == 10
    assert "Remove --ckpt_path" in work.refused("inspect", "--config", printed, "--ckpt_path", "last")


@pytest.mark.parametrize(
    ("limits", "steps"),
    [({}, 3), ({"max_steps": 7}, 7), ({"max_steps": 7, "max_epochs": 2}, 6), ({"max_steps": 2, "max_epochs": -1}, 2)],
)
def test_steps_follow_the_trainers_limits(work, limits, steps):
    options = {f"trainer.{name}": value for name, value in limits.items()}
    assert work.inspect(options)["steps"] == len(column(work.fit(options), "step")) == steps


def test_a_run_without_an_end_is_refused(work):
    assert "needs an end" in work.refused("inspect", "--config", work.config({"trainer.max_epochs": -1}))


def test_ddp_needs_a_second_copy_of_the_gradients(work):
    one, two = (work.inspect({"trainer.devices": n})["memory"]["optimizer"] for n in (1, 2))
    assert two / one == pytest.approx(16 / 12)


def test_labels_are_counted_and_their_variants_pointed_out(work):
    labels = ["billing"] * 6 + ["tech"] * 4 + ["Billing", "billing "]
    options = {"data.train": work.write("a.jsonl", [{"prompt": f"Q{n}", "response": a} for n, a in enumerate(labels)])}
    warning = "different ones: 'billing' (6), 'Billing' (1), 'billing ' (1). Spell"
    text = work.ltune("inspect", "--config", work.config(options))
    assert warning in text
    assert "4 labels" in text
    assert "billing (6), tech (4)" in text
    work.fit(options)
    assert warning in work.stderr


def test_a_run_too_small_to_teach_or_to_tell_says_so(work):
    few_rows, few_steps = work.inspect({"data.val_size": 1})["warnings"]
    assert "1 validation example say little" in few_rows
    assert "only 3 updates" in few_steps
    assert work.inspect({"trainer.max_epochs": 4})["warnings"] == []


def test_json_has_the_samples_that_are_printed(work):
    samples = work.inspect()["samples"]
    printed = work.ltune("inspect", "--config", work.config())
    assert [(sample["line"], sample["side"]) for sample in samples] == [(1, None), (2, None)]
    for sample in samples:
        assert "".join(f"⟦{text}⟧" if trained else text for trained, text in sample["spans"]) in printed
