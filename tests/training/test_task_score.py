"""`data.val_score`: a task score at each validation, which the best step and early stopping can follow."""

import json
import shutil

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ltune.evaluation.outcomes import solve
from tests.support.models import tiny
from tests.support.runs import PLAIN, SGD, assert_same_run, column, slow

ROWS = [{"prompt": f"What is {n}?" + " Hello" * (n % 2), "response": ("It is", "there")[n % 2]} for n in range(8)]
BASE = {"model.quantization": None, "data.val": "train.jsonl", "trainer.max_epochs": 3}
# Whatever the answers are, the second validation after the start is the best, while the loss keeps falling.
PEAKS = """
    import lightning
    step = 0
    class Clock(lightning.Callback):
        def on_validation_start(self, trainer, module):
            global step
            step = trainer.global_step
    def peak(prediction, reference, row):
        torch.rand(1)
        return -abs(step - 2)
"""


def stopper(monitor, **arguments):
    return {"class_path": "EarlyStopping", "init_args": {"monitor": monitor, **arguments}}


def test_it_is_the_score_of_plain_greedy_answers_and_changes_no_update(work):
    wrong = [row | {"response": "there"} for row in ROWS[:1]]
    work.write("train.jsonl", ROWS)
    work.write("val.jsonl", rows := wrong + ROWS[1:4])
    options = BASE | {"data.val": "val.jsonl", "trainer.max_epochs": 8, "model.lora": {"dropout": 0.1}}
    options |= {"trainer.check_val_every_n_epoch": 4, "data.val_score": "auto"}
    run = work.fit(options)
    assert "val/exact_match=" in work.stderr
    assert "Exact match" in work.stdout
    tokenizer = AutoTokenizer.from_pretrained(run / "adapter")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny()), run / "adapter")
    right = 0
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        right += tokenizer.decode(ids, skip_special_tokens=True).strip() == row["response"]
    assert 0 < column(run, "val/exact_match")[-1] == right / 4 < 1
    assert json.loads((run / "run.json").read_text())["baseline"]["val/exact_match"] == 0
    assert_same_run(run, work.fit(options | {"data.val_score": None}, name="without"))


@pytest.mark.parametrize(("mode", "best"), [("max", 2), ("min", 1)])
def test_checkpoint_mode_says_which_end_is_best(work, mode, best):
    work.plug(PEAKS)
    options = BASE | PLAIN | {"data.val_score": "mine.peak", "data.val_score_examples": 1, "data.val_score_tokens": 1}
    options |= {"trainer.callbacks": [{"class_path": "mine.Clock"}], "trainer.val_check_interval": 1}
    work.fit(options | {"trainer.max_steps": 2, "export.weights": "best", "checkpoint.mode": mode})
    assert f"adapter (step {best})" in work.stdout


def test_only_so_many_rows_are_answered_with_so_many_tokens(work, monkeypatch):
    def noting(*arguments):
        outcomes = list(solve(*arguments))
        lengths.append([len(outcome.ids) for _, outcome in outcomes])
        return outcomes

    lengths = []
    monkeypatch.setattr("ltune.training.callbacks.task_score.solve", noting)
    options = {"data.val_score": "auto", "data.val_score_examples": 3, "data.val_score_tokens": 2}
    work.fit(BASE | options | {"trainer.max_steps": 1})
    assert lengths[0] == [2, 2, 2]


def test_the_best_step_and_early_stopping_follow_it_also_over_a_resume(work):
    work.plug(PEAKS)
    early = stopper("val/peak", mode="max", patience=2, check_on_train_epoch_end=False)
    callbacks = [{"class_path": "mine.Clock"}, early]
    options = BASE | PLAIN | {"data.val_score": "mine.peak", "data.val_score_examples": 1, "data.val_score_tokens": 1}
    options |= {"trainer.callbacks": callbacks, "trainer.val_check_interval": 1, "export.weights": "best"}
    options |= {"checkpoint.every": 1, "checkpoint.keep": 9, "model.lora": {"dropout": 0.1}, "optimizer.lr": 1e-3}
    run = work.fit(options)
    assert "the one with the max of val/peak" in work.stderr
    assert column(run, "val/peak") == [-1, 0, -1, -2]
    assert column(run, "val/loss") == sorted(column(run, "val/loss"), reverse=True)
    assert "adapter (step 2)" in work.stdout

    resumed = shutil.copytree(run, work.path / "resumed")
    work.fit(options, "--ckpt_path", resumed / "checkpoints/step-000003.ckpt", name="resumed")
    assert "adapter (step 2)" in work.stdout
    assert_same_run(resumed, run)
    for change in ({"checkpoint.monitor": "val/loss"}, {"data.val_score_examples": 2}):
        work.fit(options | change, "--ckpt_path", resumed / "checkpoints/step-000003.ckpt", name="resumed")
        assert "starts again" in work.stderr
        assert "adapter (step 4)" in work.stdout

    assert "val/peak" not in work.ltune("validate", run)  # a folder's code runs only when it is trusted
    assert "val/peak" in work.ltune("validate", run, "--trust_code")


@pytest.mark.parametrize("score", ["likeliest_label", *slow("macro_f1")])
def test_a_score_of_labels_is_the_one_that_evaluate_gives(work, score):
    work.write("train.jsonl", ROWS * 3)
    run = work.fit(BASE | {"data.val_score": score, "trainer.max_epochs": 1, "trainer.num_sanity_val_steps": 0})
    evaluated = json.loads(work.ltune("evaluate", run, "--no_base", "--train_rows", 0, "--json"))["tuned"]
    assert 0 < column(run, f"val/{score}")[-1] == pytest.approx(evaluated[score])


@pytest.mark.slow
def test_two_ranks_share_the_rows_and_log_the_score_of_one(work):
    """The score changes with any answer, and with the row that it is given for."""
    work.plug("import zlib\ndef digest(answer, reference, row): return zlib.crc32(f'{answer}{row}'.encode()) % 999")
    options = BASE | SGD | {"data.val_score": "mine.digest", "data.val_score_examples": 5, "trainer.max_epochs": 1}
    process = work.start(*work.arguments(options | {"trainer.devices": 2}, name="two"))
    _, printed = process.communicate()
    assert process.returncode == 0, printed
    assert 0 < column(work.path / "two", "val/digest")[-1] == column(work.fit(options), "val/digest")[-1]


@pytest.mark.parametrize(("response", "name"), [('{"n": 1}', "json_equal"), ("So it is 12.", "final_number")])
def test_auto_goes_by_the_references(work, response, name):
    work.write("train.jsonl", [row | {"response": response} for row in ROWS])
    message = work.fit_error(BASE | {"data.val_score": "auto", "checkpoint.monitor": "val/exact_match"})
    assert message.endswith(f"val/token_accuracy, val/{name}.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data.val": None}, "data.val_score needs validation"),
        ({"data.val_score": None, "data.val_score_tokens": 4}, "needs data.val_score"),
        ({"data.val_score": "macro_f1"}, "no score macro_f1. They have: exact_match"),
        ({"data.val_score": "mine.wordy"}, "data.val_score: mine.wordy, on "),
        ({"data.val": "text.jsonl"}, "no prompts to answer"),
        ({"data.val_score": None, "checkpoint.monitor": "val/exact_match"}, "A score of answers needs data.val_score"),
        ({"trainer.strategy": "fsdp"}, "fsdp has sharded cannot generate"),
        ({"trainer.callbacks": [stopper("val/rouge_l")]}, "Give it mode: max"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_training(work, options, message):
    work.plug("def wordy(prediction, reference, row): return 'good'")
    work.write("text.jsonl", [{"text": "Hello there!"}])
    assert message in work.fit_error(BASE | {"data.val_score": "rouge_l"} | options)
    assert not (work.path / "run").exists()
