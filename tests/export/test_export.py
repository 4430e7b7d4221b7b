"""Merged models and model cards."""

import json
import re
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ltune.data.shapes.messages import read_conversation
from ltune.evaluation.prompts import prompt_ids
from ltune.export import export
from ltune.export.rounding import Rounder
from ltune.loading.networks import load_network
from ltune.run.run import Run
from tests.support.hub import TOKEN
from tests.support.models import tiny
from tests.support.runs import FULL, PLAIN

pytestmark = pytest.mark.usefixtures("short_check")
NEW_TOKENS = {"tokenizer.chat_template": "chatml", "tokenizer.add_tokens": ["<yes>"]}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({}, {"model.quantization": "int8"}),
        ({}, {"model.quantization": None}),
        ({}, FULL),
        ({}, {"model.lora": {"use_dora": True}}),
        ({"architecture": "gpt2"}, {}),
        ({"architecture": "gpt2"}, {"model.lora": {"target_modules": ["c_attn"], "use_dora": True, "bias": "all"}}),
        ({"architecture": "gemma2"}, {"model.lora": {"modules_to_save": ["embed_tokens", "lm_head"]}}),
        ({"architecture": "mixtral"}, {}),
        ({"tie_word_embeddings": True}, {"model.lora": {"target_modules": ["q_proj", "lm_head"]}}),
        ({"chat": False}, NEW_TOKENS),
        ({"chat": False, "tie_word_embeddings": True}, NEW_TOKENS),
    ],
)
def test_the_merged_model_has_the_trained_models_logits(work, model, options):
    run = work.fit({"model.name_or_path": str(tiny(**model)), "data.val": "train.jsonl", **options})
    assert "Logits differ" in work.ltune("export", run, "--format", "merged")
    merged = AutoModelForCausalLM.from_pretrained(run / "merged", attn_implementation="eager")
    ids = torch.arange(merged.config.vocab_size)[None, -60:]
    with load_network(Run(run)).inference() as trained:
        torch.testing.assert_close(merged(ids).logits, trained(ids).logits, rtol=1e-4, atol=1e-4)
    assert "quantization_config" not in (run / "merged/config.json").read_text()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_gives_a_neighbour_and_the_right_mean(dtype):
    stored = torch.tensor([1, -1, 0.3, 1e-6]).to(dtype)[:, None]
    for side in (-torch.inf, torch.inf):
        neighbours = stored.nextafter(torch.full_like(stored, side))
        rounded = Rounder(dtype)((stored + (neighbours.float() - stored) / 8).expand(-1, 2**17))
        assert ((rounded == stored) | (rounded == neighbours)).all()
        assert (rounded == neighbours).float().mean(1).tolist() == pytest.approx([1 / 8] * 4, abs=0.005)
    assert Rounder(dtype)(stored.float()).equal(stored)


@pytest.mark.parametrize(
    ("architecture", "options", "name"),
    [
        ("llama", {}, "proj.weight"),
        ("llama", {"model.quantization": None}, "proj.weight"),
        ("llama", {"model.lora.target_modules": ["lm_head"]}, "lm_head.weight"),
        ("mixtral", {}, "experts.gate_up_proj"),
    ],
)
def test_merging_in_half_precision_keeps_an_update_below_its_steps(work, architecture, options, name):
    options = options | {"model.name_or_path": str(tiny(architecture)), "model.dtype": "bfloat16"}
    run = work.fit(options | PLAIN | {"optimizer.lr": 5e-5, "optimizer.warmup_steps": 0, "trainer.max_steps": 1})
    path = run / "adapter/adapter_model.safetensors"
    adapter = {key: tensor.clone() for key, tensor in load_file(path).items()}

    def merged(scale):
        save_file({key: tensor * scale if "lora_B" in key else tensor for key, tensor in adapter.items()}, path)
        work.ltune("export", run, "--format", "merged", "--output", f"times-{scale}")
        weights = AutoModelForCausalLM.from_pretrained(f"times-{scale}").named_parameters()
        return torch.cat([weight.detach().flatten().float() for key, weight in weights if key.endswith(name)])

    base, tuned, magnified = map(merged, (0, 1, 100))
    update = (magnified - base) / 100
    assert float((tuned - base) @ update / (update @ update)) == pytest.approx(1, abs=0.15)


def test_a_fresh_process_generates_the_new_token_and_stops(work):
    options = {
        "model.name_or_path": str(tiny(chat=False, tie_word_embeddings=True)),
        "export.merge": True,
        "trainer.max_steps": 60,
        "optimizer.warmup_steps": 6,
        "checkpoint.every": "never",
    }
    run = work.fit(
        options
        | NEW_TOKENS
        | {"optimizer.lr": 0.02, "data.train": work.write("a.jsonl", [{"prompt": "Hi", "response": "<yes>"}])}
    )
    assert "stopped by itself after 2 tokens" in work.stderr
    code = (
        "import sys, transformers as t\n"
        "tokenizer, model = (c.from_pretrained(sys.argv[1]) for c in (t.AutoTokenizer, t.AutoModelForCausalLM))\n"
        "inputs = tokenizer.apply_chat_template([{'role': 'user', 'content': 'Hi'}], add_generation_prompt=True, "
        "return_tensors='pt')\n"
        "print(tokenizer.decode(model.generate(**inputs)[0]))"
    )
    output = subprocess.run(
        [sys.executable, "-c", code, run / "merged"], capture_output=True, text=True, check=True
    ).stdout
    assert output.endswith("assistant\n<yes><|im_end|>\n")


def test_merging_into_the_original_weights_reports_its_difference(work):
    run = work.fit()
    outputs = [
        work.ltune("export", run, "--format", "merged", "--base", base, "--output", base)
        for base in ("dequantized", "original")
    ]
    exact, original = (float(re.search(r"at most (\S+)", output)[1]) for output in outputs)
    assert exact < 1e-4 < 1e-2 < original


def test_an_export_is_not_replaced_unasked_and_a_failed_one_leaves_nothing(work, monkeypatch):
    run = work.fit({"export.merge": True})
    assert "Add --overwrite" in work.refused("export", run, "--format", "merged")
    work.ltune("export", run, "--format", "merged", "--overwrite")
    before = sorted(run.rglob("*"))
    monkeypatch.setattr("ltune.export.folding._with_adapter", lambda weight, _: weight * 0)
    for flags in (["--overwrite"], ["--output", run / "other"]):
        with pytest.raises(RuntimeError, match="not the trained one"):
            work.ltune("export", run, "--format", "merged", *flags)
    assert sorted(run.rglob("*")) == before


@pytest.mark.parametrize("folder", ["adapter", "merged"])
@pytest.mark.parametrize("on_hub", [False, True])
def test_the_card_is_valid_names_no_local_path_and_its_snippet_runs(work, hub, monkeypatch, capsys, folder, on_hub):
    commit = hub.add_folder("team/base", tiny(chat=False)).commit
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    options = {
        "model.name_or_path": "team/base" if on_hub else str(tiny(chat=False)),
        "data.val_size": 2,
        "data.system_prompt": 'Say "hi"',
    }
    run = work.fit(
        options | NEW_TOKENS | {"export.merge": True, "export.readme": work.write("notes.md", "My own notes.")}
    )
    card = ModelCard.load(run / folder / "README.md")
    assert (card.data.base_model, card.data.pipeline_tag) == ("team/base" if on_hub else None, "text-generation")
    assert all(
        text in card.text
        for text in ("My own notes.", "`train.jsonl`", "| optimizer.lr | 0.01 |", "| Loss |", commit * on_hub)
    )
    assert not any(secret in card.content for secret in (str(work.path), str(tiny().parent), TOKEN))
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
    expected = work.ltune("generate", run, "--prompt", "Hello!", "--max_new_tokens", 64)
    monkeypatch.chdir(run / folder)
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    assert capsys.readouterr().out == re.sub(r"<\|im_start\|>|<s>|<unk>", "", expected)


def test_the_snippet_takes_tools(work, monkeypatch):
    run = work.fit({"tokenizer.chat_template": "chatml", "trainer.max_steps": 1})
    tools = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}]
    snippet = re.search(r"```python\n(.*?)```", (run / "adapter/README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(run / "adapter")
    exec(snippet.replace("tools = None", f"tools = {tools}").replace("=64", "=1"), names := {})
    trained = prompt_ids(Run(run), read_conversation([{"role": "user", "content": "Hello!"}], tools))
    assert names["inputs"]["input_ids"][0].tolist() == trained
    assert "clock" in names["tokenizer"].decode(trained)


@pytest.mark.parametrize("kind", ["adapter", "merged", "gguf"])
def test_a_full_disk_gives_a_short_error_and_loses_nothing(work, monkeypatch, kind):
    resource = pytest.importorskip("resource")
    run = work.fit({"trainer.max_steps": 1, "data.system_prompt": "Be brief"})
    work.ltune(*(command := ["export", run, "--format", kind, "--overwrite"]))

    def contents():
        paths = (path for path in run.rglob("*") if path.name not in ("status.json", "job.log"))
        return {path: path.is_file() and path.read_bytes() for path in paths}

    before = contents()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    write = export.write_gguf if kind == "gguf" else export.write_tokenizer

    def cramped(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(export, write.__name__, cramped)
    assert re.fullmatch(r"Cannot write \S+: .{5,50}\. Free some space.*", work.refused(*command))
    assert contents() == before
    assert json.loads((run / "status.json").read_text())["error"].startswith("Cannot write")
