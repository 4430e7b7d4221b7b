"""`ltune evaluate --export`."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from ltune.export.reopening import open_export
from ltune.loading.networks import load_network
from ltune.run.run import Run
from tests.export.bases import FAMILIES, SHORT, base
from tests.support.runs import FULL, pairs, slow

pytestmark = pytest.mark.usefixtures("short_check")
FEW = ["--max_new_tokens", 4, "--train_rows", 0, "--no_base"]


def test_an_export_is_scored_beside_the_tuned_model(work):
    """transformers reads GGUF files of this family with code of its own."""
    options = {"model.name_or_path": str(base("nemo", head_dim=16)), "data.val_size": 3}
    run = work.fit(SHORT | options)
    work.ltune("export", run, "--format", "gguf", "--gguf_type", "q8_0")
    file, card = run / "gguf/model-q8_0.gguf", (run / "adapter/README.md").read_text()
    results = json.loads(work.ltune("evaluate", run, "--export", file, *FEW, "--json"))
    theirs = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name)
    total = tokens = 0
    for (sequence,) in work.data(options).val_set:
        ids, trained = torch.tensor(sequence.ids).long()[None], torch.tensor(sequence.trained)
        total += theirs(ids, labels=ids.where(trained, -100)).loss.item() * int(trained.sum())
        tokens += int(trained.sum())
    change = results["export"]["loss"] - results["tuned"]["loss"]
    assert results["export"]["loss"] == pytest.approx(total / tokens, abs=abs(change) / 10)
    low, high = results["exported"]["intervals"]["loss"]
    assert low < results["exported"]["differences"]["loss"] == change < high
    assert not (run / "evaluation.json").exists()
    assert (run / "adapter/README.md").read_text() == card

    table = work.ltune("evaluate", run, "--export", file, *FEW)
    answers = [json.loads(line) for line in Path(table.split()[-1]).read_text().splitlines()]
    assert f"{sum(row['export'] != row['tuned'] for row in answers)} of 3" in table.split("Answers that changed")[1]


@pytest.mark.parametrize("family", slow(*FAMILIES))
def test_each_family_is_read_back(work, family):
    run = work.fit(
        SHORT | {"model.name_or_path": str(base(family)), "tokenizer.add_tokens": ["<a>", "<b>", "<c>", "<d>"]}
    )
    work.ltune("export", run, "--format", "gguf")
    opened = Run(run)
    logits = []
    for network in (load_network(opened), open_export(opened, run / "gguf/model-f16.gguf").load()):
        with network.inference() as model:
            logits.append(model(torch.tensor([opened.record.probe])).logits)
    torch.testing.assert_close(*logits, atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", slow("quantized", "full", "dpo"))
def test_a_merged_model_loses_nothing(work, kind):
    options = {
        "quantized": {},
        "full": FULL,
        "dpo": {"objective": "dpo", "data.train": work.write("p.jsonl", pairs(8))},
    }
    run = work.fit({"trainer.max_steps": 2, "data.val_size": 3} | options[kind])
    work.ltune("export", run, "--format", "merged")
    cost = json.loads(work.ltune("evaluate", run, "--export", run / "merged", *FEW, "--json"))["exported"]
    assert cost["changed_answers"] == 0
    assert cost["differences"]["loss"] == pytest.approx(0, abs=1e-4)


def test_what_is_not_this_runs_export_is_refused_before_weights_load(work, monkeypatch):
    run = work.fit(SHORT | {"export.merge": True})
    other = work.fit(SHORT | {"trainer.max_steps": 1}, name="other")
    for kind in ("gguf", "gguf_adapter"):
        work.ltune("export", run, "--format", kind)
    file = run / "gguf/model-f16.gguf"
    work.write("cut.gguf", file.read_bytes()[:-999])
    work.write("foreign.gguf", file.read_bytes().replace(b"blk.0.attn_v", b"blk.9.attn_v"))
    monkeypatch.setattr("ltune.model.network.load_base", None)
    for folder, path, reason in [
        (run, "nothing", "there is nothing"),
        (run, "train.jsonl", "not a GGUF file"),
        (run, "cut.gguf", "is damaged"),
        (run, "foreign.gguf", "as blk.0.attn_v.weight shows"),
        (run, run / "gguf", str(file)),
        (run, run / "adapter", "not a merged model"),
        (run, run / "gguf/adapter-f16.gguf", "adapter alone"),
        (other, file, "other weights"),
        (other, run / "merged", "other weights"),
    ]:
        assert reason in work.refused("evaluate", folder, "--export", path)
