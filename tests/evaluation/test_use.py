"""evaluate, generate and chat."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ltune.config import Source
from ltune.engine.coroutines import Request
from ltune.engine.generate import complete, generate, running
from ltune.engine.sampling import Sampling
from ltune.errors import Stopped
from ltune.evaluation.prompts import read_prompts
from ltune.loading.data import load_encoder
from ltune.loading.networks import load_fast
from ltune.run.run import Run
from ltune.scores.intervals import wilson_interval
from ltune.scores.text import label_scores
from tests.support.callbacks import named
from tests.support.models import tiny
from tests.support.runs import FULL, Workspace, column, jsonl, sums

SYSTEM = "Say which kind of character this is. " * 2
LABELLED = "char,kind\n" + "".join(
    f"{c * n},{kind}\n" for kind, chars in {"digit": "123", "letter": "QZX"}.items() for c in chars for n in (1, 2, 4)
)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A run that has learned its task, and has since been moved."""
    work = Workspace(tmp_path_factory.mktemp("classifier"))
    path = work.write("a.csv", LABELLED)
    options = {
        "data.train": path,
        "data.val": path,
        "data.columns": {"prompt": "Look: {char}", "response": "kind"},
        "data.system_prompt": SYSTEM,
    }
    options |= {
        "trainer.max_epochs": 50,
        "trainer.check_val_every_n_epoch": 50,
        "data.global_batch_size": 18,
        "checkpoint.every": "never",
    }
    return Path(shutil.move(work.fit(options | FULL | {"optimizer.lr": 0.005}), work.path / "moved"))


def test_evaluate_compares_base_and_tuned(work, classifier):
    results = json.loads(work.ltune("evaluate", classifier, "--json"))
    base, tuned = results["base"], results["tuned"]
    assert results["examples"] == 18
    assert tuned["loss"] == pytest.approx(column(classifier, "val/loss")[-1], rel=1e-3)
    assert base["loss"] == pytest.approx(Run(classifier).record.baseline["val/loss"], rel=1e-5)
    assert [tuned[key] for key in ("exact_match", "macro_f1", "stopped", "invalid_label", "rouge_l")] == [1, 1, 1, 0, 1]
    assert (base["exact_match"], base["invalid_label"]) == (0, 1)
    first = json.loads((classifier / "predictions.jsonl").read_text().splitlines()[0])
    assert (first["line"], first["prompt"], first["reference"], first["tuned"]) == (2, "Look: 1", "digit", "digit")
    assert "Exact match" in (classifier / "report.html").read_text()
    assert "Exact match" in (classifier / "model/README.md").read_text()
    text = work.ltune(
        "evaluate",
        classifier,
        "--data",
        work.write("b.csv", "char,kind\n1,letter\nQ,letter\nZ,letter\n"),
        "--max_examples",
        3,
    )
    assert "66.7% (20.8% to 93.9%)" in text
    assert text.startswith("3 examples, all trained on")
    assert "letter     digit" in text


def test_scores():
    assert wilson_interval(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    scores = label_scores(["a", "b", "b", "?"], ["a", "a", "b", "b"], {"a", "b", "c"})
    assert scores["invalid_label"] == 0.25
    assert scores["macro_f1"] == pytest.approx((2 / 3 + 1 / 2) / 2)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2", "falcon", "bloom"])
def test_batches_give_the_answers_of_one_by_one_generate(work, monkeypatch, architecture):
    monkeypatch.setattr("ltune.model.hardware.Cpu.cheap_tokens", 1)  # no drafts, whose wrong tokens would count
    run = Run(work.fit(FULL | {"model.name_or_path": str(tiny(architecture)), "optimizer.lr": 0.0001}))
    network, reference = load_fast(run), AutoModelForCausalLM.from_pretrained(run.result)
    prompts = [list(range(10, 40)) + list(range(50 + n, 50 + 3 * n)) for n in (3, 1, 5, 2, 0)]
    widths = []
    with running(network):  # its check, whose passes are not to be counted
        pass
    network.language_model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: widths.append(inputs[0].shape[1])
    )
    found = dict(generate(network, [Request(prompt, Sampling(8)) for prompt in prompts], batch_size=3))
    for index, prompt in enumerate(prompts):
        expected = reference.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :].tolist()
        assert found[index].ids + [4] * found[index].stopped == expected
    once = 29 + sum(len(prompt) - 29 + len(found[index].ids) for index, prompt in enumerate(prompts))
    assert architecture in ("falcon", "bloom") or sum(widths) <= once


def test_generate_uses_the_runs_system_prompt_and_columns(work, classifier):
    assert work.ltune("generate", classifier, "--prompt", "Look: 22") == "digit\n"
    assert work.ltune("generate", classifier, "--prompt", "Look: 22", "--base", "--max_new_tokens", 4) != "digit\n"
    for name, content in {
        "a.csv": "char\nQ\n3\n",
        "a.txt": "Look: Q\nLook: 3\n",
        "a.jsonl": [{"prompt": "Look: Q"}, {"prompt": "Look: 3"}],
    }.items():
        work.ltune("generate", classifier, "--input", work.write(name, content), "--output", "out.jsonl")
        assert [json.loads(line)["response"] for line in Path("out.jsonl").read_text().splitlines()] == [
            "letter",
            "digit",
        ]


def test_generate_says_when_answers_were_cut(work, classifier):
    work.ltune("generate", classifier, "--prompt", "Look: 22")
    assert "cut" not in work.stderr
    work.ltune("generate", classifier, "--prompt", "Look: 22", "--max_new_tokens", 1)
    assert "The answer was cut short, at --max_new_tokens 1" in work.stderr
    work.ltune("generate", classifier, "--input", work.write("a.txt", "Look: Q\nLook: 3\n"), "--max_new_tokens", 1)
    assert "2 of 2 answers" in work.stderr


def test_sampling_options(work, classifier):
    def answer(*flags):
        return work.ltune("generate", classifier, "--base", "--prompt", "Hi", "--max_new_tokens", 12, *flags)

    hot = ("--temperature", 2, "--seed")
    assert answer(*hot, 1) == answer(*hot, 1) != answer(*hot, 2)
    assert answer() == answer(*hot, 1, "--top_k", 1) == answer(*hot, 1, "--top_p", 1e-6)
    assert answer() not in (answer("--repetition_penalty", 9), answer("--system", "Other"))
    assert "Did you mean --temperature?" in work.refused("generate", classifier, "--prompt", "Hi", "--temprature", 1)


def test_chat_keeps_the_conversation_until_it_is_cleared(work, classifier, monkeypatch):
    prompts = []
    monkeypatch.setattr(
        "ltune.engine.generate.complete",
        lambda network, request: prompts.append(request.prompt) or complete(network, request),
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("Look: 1\nLook: Q\n/clear\nLook: Z\n"))
    lines = work.ltune("chat", classifier, "--max_new_tokens", 9).splitlines()
    first, second, third = map(AutoTokenizer.from_pretrained(classifier / "model").decode, prompts)
    assert (lines[0], lines[-1]) == ("digit", "letter")
    assert SYSTEM in first
    assert second.startswith(first + "digit<|im_end|>")
    assert "Look: 1" not in third


def test_an_interrupted_run_can_be_used_and_exported(work):
    options = {
        "data.val": "train.jsonl",
        "trainer.max_epochs": 2,
        "tokenizer.chat_template": work.write("t.jinja", (tiny() / "chat_template.jinja").read_text()),
    }
    with pytest.raises(Stopped):
        work.fit(options | named("Signal", step=3))
    Path("t.jinja").unlink()
    results = json.loads(work.ltune("evaluate", "run", "--json", "--max_new_tokens", 2))
    assert results["step"] == 3
    assert results["tuned"]["loss"] == pytest.approx(column(work.path / "run", "val/loss")[2], rel=1e-5)
    work.ltune("export", "run", "--format", "adapter")
    assert Path("run/adapter/adapter_model.safetensors").exists()


def test_a_wrong_folder_or_a_changed_base_is_refused(work):
    assert "not a run folder" in work.refused("evaluate", ".")
    run = work.fit({"model.name_or_path": str(shutil.copytree(tiny(), work.path / "base"))})
    assert "Give some with --data" in work.refused("evaluate", run)
    shutil.copy(tiny(initializer_range=0.2) / "model.safetensors", "base")
    assert "no longer the model" in work.refused("generate", run, "--prompt", "Hi")


def test_the_report_is_offline_and_users_text_stays_text(work):
    attack = '</pre><script>alert(1)</script><img src="x">'
    run = work.fit(
        {
            "data.train": work.write("a.jsonl", [{"prompt": attack, "response": attack}]),
            "data.val": "a.jsonl",
            "data.system_prompt": attack,
        }
    )
    page = (run / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert page.count("<svg") == 3
    assert not any(text in page for text in ("<script", "<img", "<link", "http://", "https://"))


def test_held_out_rows_are_not_drawn_again_from_changed_data(work):
    run = work.fit({"data.val_size": 3, "export.readme": work.write("notes.md", "My notes.")})
    Path("notes.md").unlink()
    scores = json.loads(work.ltune("evaluate", run, "--json", "--max_new_tokens", 1))
    assert scores["tuned"]["loss"] == pytest.approx(column(run, "val/loss")[-1], rel=1e-5)
    assert "My notes." in (run / "adapter/README.md").read_text()
    work.write("train.jsonl", sums(11))
    assert "has changed since the run" in work.refused("evaluate", run)


def test_a_file_of_prompts_keeps_the_runs_system_column(work):
    path = work.write("a.jsonl", [{"persona": "Pirate", "question": "Q", "answer": "A"}])
    run = Run(work.fit({"data.train": path, "data.columns": {"system": "persona"}}))
    assert "system\nPirate" in load_encoder(run).tokenizer.decode(read_prompts(run, Source(path), None)[0].prompt)


def test_scores_are_of_unseen_rows_and_each_file_keeps_its_own(work):
    run = work.fit({"data.val_size": 2, "data.on_error": "skip", "data.truncation": "drop"})
    brief = ("--no_base", "--train_rows", 0, "--max_new_tokens", 1)
    held_out = json.loads(work.ltune("evaluate", run, "--json", *brief))
    assert (held_out["trained_on"], held_out["left_out"]) == (0, {})
    (work.path / "train.jsonl").unlink()
    work.write("all.jsonl", jsonl([*sums(10), {"prompt": "Long", "response": "a b " * 300}]) + "{broken\n")
    results = json.loads(work.ltune("evaluate", run, "--data", "all.jsonl", "--json", *brief))
    assert (results["examples"], results["trained_on"]) == (2, 0)
    assert results["left_out"] == {"trained on": 8, "longer than cutoff_len": 1, "invalid JSON": 1}
    assert results["tuned"]["loss"] == pytest.approx(held_out["tuned"]["loss"])
    assert "Left out: trained on" in (run / "report.html").read_text()

    work.write("new.jsonl", sums(14)[10:])
    work.ltune("evaluate", run, "--data", "new.jsonl", *brief)
    assert "Left out: not in the sample" in work.ltune(
        "evaluate", run, "--data", "new.jsonl", "--max_examples", 1, *brief
    )
    card = (run / "adapter/README.md").read_text()
    names = [line for line in card.splitlines() if line.startswith("On ") and "`" in line]
    assert names[0] == "On a sample of `new.jsonl`:"
    assert sorted(names[1:]) == ["On `all.jsonl`:", "On `new.jsonl`:"]
