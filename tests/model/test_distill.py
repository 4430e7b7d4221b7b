"""Distillation against TRL's and against plain logits, and its teacher's store."""

import json
import shutil

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from ltune.model.kernels.cross_entropy import Fused, Head
from ltune.model.kernels.divergence import divergence
from ltune.objectives.teacher import Teacher
from tests.support.callbacks import named
from tests.support.models import tiny, tokenizer
from tests.support.rollouts import STEADY, assert_equals_trl, distilling, rollouts, stopping, teacher
from tests.support.runs import FULL, PLAIN, assert_same_run, assert_same_updates, column, slow, sums


def distill(**arguments):
    return distilling(**arguments) | {"data.cache_dir": "cache"}


@pytest.fixture
def read(monkeypatch):
    """How many sequences the teacher has read, each time."""
    counts, compute = [], Teacher._compute
    monkeypatch.setattr(Teacher, "_compute", lambda self, rows: counts.append(len(rows)) or compute(self, rows))
    return counts


CASES = {
    "forward": {},
    "mixed": {"beta": 0.3, "temperature": 2.0, "on_policy": 0.5, "max_new_tokens": 8},
    "reverse": {"beta": 1, "on_policy": 1, "max_new_tokens": 8},
}


@pytest.mark.parametrize("name", ["mixed", *slow("forward", "reverse")])
def test_losses_and_updates_equal_trls_on_the_same_answers(work, name):
    assert_equals_trl(work, distill(**CASES[name]), "Distill")
    words = transformers.AutoTokenizer.from_pretrained(tiny())
    texts = [words.decode(row["answer"]) for batch in rollouts(work.path, "answers.jsonl") for row in batch]
    fixed = sum(text.startswith("7") and text.strip("7") == "<|im_end|>" for text in texts)
    assert fixed in {"forward": [12], "mixed": range(2, 11), "reverse": [0]}[name]


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("head_trains", [False, True])
@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_the_chunks_give_the_formula_for_padded_and_capped_heads_without_full_logits(beta, head_trains):
    torch.manual_seed(0)
    hidden, weight = torch.randn(700, 8, requires_grad=True), torch.randn(310, 8, requires_grad=head_trains)
    head, states, other = Head(weight, 2**10, torch.randn(310), 0.7, 3.0), torch.randn(600, 8), torch.randn(320, 8)
    slots, leaves = torch.randint(700, (600,)), [hidden, weight][: 1 + head_trains]
    with Largest() as largest:
        ours = divergence(Fused(hidden, head, torch.float32), slots, lambda c: states[c] @ other.T, 300, beta, 2, 2**10)
        gradients = torch.autograd.grad(ours @ torch.arange(600.0), leaves)
    assert largest.elements <= 128 * 320
    s, t = ((logits[:, :300].double() / 2).softmax(1) for logits in (head(hidden[slots]), states @ other.T))

    def kl(p, q):
        return (p * (p / q).log()).sum(1)

    m = beta * t + (1 - beta) * s
    expected = {0: kl(t, s), 1: kl(s, t)}.get(beta, beta * kl(t, m) + (1 - beta) * kl(s, m)).float()
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(expected @ torch.arange(600.0), leaves), rtol=1e-3, atol=1e-3
    )


@pytest.mark.slow
def test_the_update_is_the_same_however_it_is_computed_and_cross_entropy_is_mixed_in(work):
    options = {"nll_weight": 0.5, "beta": 0.5, "teacher": teacher(vocab_size=384)}
    expected = work.fit(distill(**options) | {"data.val": "train.jsonl"}, name="whole")
    parts = zip(column(expected, "train/divergence"), column(expected, "train/next_token"), strict=True)
    assert column(expected, "train/loss") == pytest.approx([kl + 0.5 * nll for kl, nll in parts])
    plain = work.fit(STEADY | {"model.name_or_path": str(stopping()), "trainer.max_steps": 1}, name="plain")
    assert column(expected, "train/next_token")[0] == pytest.approx(column(plain, "train/loss")[0])
    for number, change in enumerate([{"data.micro_batch_tokens": 1}, PLAIN]):
        run = work.fit(distill(**options, store_gib=0) | change | {"data.val": "train.jsonl"}, name=f"run{number}")
        assert_same_updates(run, expected)


def test_the_teacher_reads_each_row_once_and_a_later_run_needs_only_its_head(work, read, monkeypatch):
    options = {"trainer.max_epochs": 2}
    first = work.fit(distill() | options, name="first")
    assert read == [4, 4, 2]
    monkeypatch.setattr("ltune.loading.teacher.load_fast", None)
    assert_same_run(work.fit(distill() | options, name="second"), first)
    work.fit(distill(beta=1, temperature=2) | {"model.lora": {"r": 2}, "seed_everything": 5}, name="third")
    assert read == [4, 4, 2]


@pytest.mark.slow
def test_the_store_keeps_to_its_limit(work, read):
    work.write("train.jsonl", sums(40))
    limit, options = 220_000, {"trainer.max_epochs": 2, "data.shuffle": False}
    limited = work.fit(distill(store_gib=limit / 2**30) | options, name="limited")
    assert 0 < sum(read[10:]) < 40
    assert "has reached objective.store_gib" in work.stderr
    assert sum(path.stat().st_size for path in (work.path / "cache").rglob("teacher-*")) <= limit
    assert_same_updates(limited, work.fit(distill(store_gib=0) | options))


@pytest.mark.slow
def test_a_teacher_is_a_run_as_it_trained_an_adapter_or_a_model(work):
    """A student that starts as its teacher has nothing to learn, unless one of them is quantized."""
    run = work.fit({"trainer.max_steps": 2}, name="large")
    start = {"model.name_or_path": str(tiny()), "model.adapter": str(run), "trainer.max_steps": 1}

    def loss(name, **arguments):
        return column(work.fit(distill(**arguments) | start, name=name), "train/loss")[0]

    assert loss("run", teacher="large") < 1e-6
    assert loss("adapter", teacher="large/adapter") > 1e-3
    assert loss("quantized", teacher="large/adapter", teacher_quantization="nf4") < 1e-6
    work.fit({"trainer.max_steps": 3}, "--ckpt_path", "last", name="large")
    start["model.adapter"] = str(work.path / "run")
    assert loss("moved", teacher="large") > 1e-4  # and not what is stored of its earlier weights


@pytest.mark.slow
@pytest.mark.parametrize("more", [{"model.dtype": "bfloat16"}, FULL])
def test_a_resume_is_exact(work, more):
    options = distill(**CASES["mixed"]) | more | {"trainer.max_epochs": 2}
    whole = work.fit(options | {"data.cache_dir": "other"}, name="whole")
    with pytest.raises(SystemExit):
        work.fit(options | named("Signal", step=2), name="stopped")
    assert_same_run(work.fit(options, "--ckpt_path", "last", name="stopped"), whole)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [sums(8), [{"text": "Hello there! " * n} for n in range(1, 9)]])
def test_packed_rows_get_what_they_get_alone(work, rows):
    work.write("train.jsonl", rows)
    options = distill() | {"data.global_batch_size": 8, "trainer.max_epochs": 2}
    assert_same_updates(work.fit(options | {"data.packing": True}, name="packed"), work.fit(options))


@pytest.mark.slow
def test_a_student_with_a_padded_head_answers_prompts_without_references(work):
    work.write("train.jsonl", [{"prompt": row["prompt"]} for row in sums(4)])
    options = distill(**CASES["reverse"]) | {"model.name_or_path": str(tiny(vocab_size=640)), "data.val": "train.jsonl"}
    run = work.fit(options | {"trainer.max_epochs": 6, "optimizer.lr": 1})
    assert column(run, "val/loss")[-1] < json.loads((run / "run.json").read_text())["baseline"]["val/loss"]


@pytest.mark.slow
def test_a_teachers_system_prompt_is_missed_and_no_export_replaces_a_teacher(work):
    large = work.fit({"data.system_prompt": "Be brief.", "trainer.max_steps": 1}, name="large")
    work.fit(distill(teacher="large") | {"trainer.max_steps": 1}, name="first")
    assert "trained with a data.system_prompt that they lack" in work.stderr
    work.ltune("export", large, "--format", "merged", "--output", "whole")
    run = work.fit(distill(teacher="whole") | {"trainer.max_steps": 1})
    assert "is objective.teacher" in work.refused(
        "export", run, "--format", "merged", "--output", "whole", "--overwrite"
    )


def test_another_vocabulary_or_stop_token_is_refused_before_any_weights_load(work, monkeypatch):
    monkeypatch.setattr("ltune.model.network.load_base", None)
    assert "has another vocabulary than the student" in work.fit_error(distill(teacher=str(tiny(sentencepiece=True))))
    words = tokenizer()
    words.chat_template, words.eos_token = words.chat_template.replace("<|im_end|>", "</s>"), "</s>"
    words.save_pretrained(shutil.copytree(teacher(eos_token_id=2), "other"))
    assert "ends an answer with </s>, and the student with <|im_end|>" in work.fit_error(distill(teacher="other"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (distill(teacher=None), "objective.teacher must name a run"),
        (distill(teacher="runs/absent"), "objective.teacher: runs/absent is not a run folder"),
        (distill(beta=2), "objective.beta must be from 0 to 1"),
        (distill(max_new_tokens=9), "Set objective.on_policy too"),
        (distill(on_policy=1, nll_weight=1), "needs the rows' own answers"),
        (distill(on_policy=0.5) | {"data.packing": True}, "needs a prompt in each row"),
        (distill(on_policy=0.5) | {"trainer.strategy": "fsdp"}, "fsdp has sharded cannot generate"),
        (distill(teacher=teacher(max_position_embeddings=16)), "objective.teacher has 16 positions"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(work, monkeypatch, change, message):
    monkeypatch.setattr("ltune.model.network.load_base", None)
    assert message in work.fit_error(change)
