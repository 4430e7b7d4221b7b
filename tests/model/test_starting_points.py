"""Starting from an adapter, and from random weights."""

import json
import math

import datasets
import pytest
from transformers import AutoModelForCausalLM

from tests.support.models import tiny
from tests.support.runs import FULL, column, weights

VAL = {"data.val": "train.jsonl"}


def baseline(run):
    return json.loads((run / "run.json").read_text())["baseline"]["val/loss"]


@pytest.mark.parametrize(
    ("merge", "quantization", "on_hub"),
    [
        (False, "nf4", False),
        pytest.param(True, "int8", True, marks=pytest.mark.slow),
        pytest.param(False, "nf4", True, marks=pytest.mark.slow),
        pytest.param(True, None, False, marks=pytest.mark.slow),
    ],
)
def test_a_run_starts_where_the_adapter_ended_and_still_resumes_and_ships(work, hub, merge, quantization, on_hub):
    common = VAL | {"model.name_or_path": str(tiny(chat=False)), "model.quantization": quantization}
    first = work.fit(common | {"model.lora": {"r": 4}, "tokenizer.chat_template": "chatml"}, name="first")
    hub.add_folder(f"team/adapter{merge}", first / "adapter")
    options = common | {
        "model.adapter": {"name_or_path": f"team/adapter{merge}" if on_hub else str(first / "adapter"), "merge": merge}
    }
    second = work.fit(options, name="second")
    assert baseline(second) == pytest.approx(
        column(first, "val/loss")[-1], rel=0.02 if quantization == "int8" else 1e-5
    )
    assert {tensor.shape[0] for name, tensor in weights(second).items() if "lora_A" in name} == {16 if merge else 4}
    work.fit(options | {"trainer.max_epochs": 2}, "--ckpt_path", "last", name="second")
    scores = json.loads(work.ltune("evaluate", second, "--json", "--max_new_tokens", 2))
    assert scores["tuned"]["loss"] == pytest.approx(column(second, "val/loss")[5], rel=1e-4)
    assert "Wrote" in work.ltune("export", second, "--format", "merged")


def test_mistakes_with_adapters_show_the_right_keys(work):
    adapter = str(work.fit({"model.lora": {"r": 4}}, name="first") / "adapter")
    assert f"model.adapter: {{name_or_path: {adapter}}}" in work.fit_error({"model.name_or_path": adapter})
    assert "model.lora.r is 8, but model.adapter has 4" in work.fit_error(
        {"model.adapter": {"name_or_path": adapter}, "model.lora": {"r": 8}}
    )
    wider = {"model.adapter": {"name_or_path": adapter}, "model.name_or_path": str(tiny(hidden_size=128))}
    assert "does not fit" in work.fit_error(wider)


@pytest.mark.parametrize("as_file", [False, True])
def test_pretraining_follows_the_tokenizer_and_reads_a_tokenized_folder(work, as_file):
    config = json.loads((tiny() / "config.json").read_text()) | {"vocab_size": 9, "initializer_range": 0.01}
    path = work.write("shape/config.json", json.dumps(config))
    datasets.Dataset.from_list([{"input_ids": list(range(5, 105))}] * 4).save_to_disk("tokens")
    options = FULL | {
        "model.from_scratch": True,
        "model.name_or_path": path if as_file else "shape",
        "tokenizer.name_or_path": str(tiny(chat=False)),
    }
    run = work.fit(
        options | {"data.train": "tokens", "data.packing": True, "data.cutoff_len": 32, "trainer.max_epochs": 6}
    )
    size, losses = AutoModelForCausalLM.from_pretrained(run / "model").config.vocab_size, column(run, "train/loss")
    assert size == work.data(options).vocabulary.size
    assert losses[0] == pytest.approx(math.log(size), rel=0.02)
    assert losses[-1] < 0.7 * losses[0]
    assert work.ltune("generate", run, "--prompt", "Hello", "--max_new_tokens", 3).strip()
