"""Merging a shard at a time."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from ltune.export import merge
from ltune.export.offloaded import layers_of, offloaded
from tests.support.models import tiny
from tests.support.runs import slow

pytestmark = pytest.mark.usefixtures("short_check")


def stored(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.parametrize(
    ("architecture", "base"),
    [
        ("llama", "dequantized"),
        ("mixtral", "original"),
        *(pytest.param(n, "original", marks=pytest.mark.slow) for n in ("gpt2", "llama")),
    ],
)
def test_the_shards_hold_what_peft_merges(work, monkeypatch, architecture, base):
    monkeypatch.setattr("ltune.export.shards._SHARD_BYTES", 1)
    run = work.fit({"model.name_or_path": str(tiny(architecture)), "trainer.max_steps": 2})
    work.ltune("export", run, "--format", "merged", "--base", base)
    index = json.loads((run / "merged/model.safetensors.index.json").read_text())["weight_map"]
    assert len({*index.values()}) == 3
    assert index.keys() == stored(run / "merged").keys() == stored(tiny(architecture)).keys()
    plain = AutoModelForCausalLM.from_pretrained(tiny(architecture))
    if base == "dequantized":
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        quantized = AutoModelForCausalLM.from_pretrained(tiny(architecture), quantization_config=nf4)
        plain.load_state_dict(quantized.dequantize().state_dict())
    expected = PeftModel.from_pretrained(plain, run / "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(run / "merged").state_dict(), expected)


def test_the_original_weights_include_a_folded_adapter(work):
    first = work.fit({"trainer.max_steps": 2}, name="first")
    run = work.fit({"trainer.max_steps": 2, "model.adapter": {"name_or_path": "first/adapter", "merge": True}})
    work.ltune("export", run, "--format", "merged", "--base", "original")
    expected = AutoModelForCausalLM.from_pretrained(tiny())
    for folder in (first, run):
        expected = PeftModel.from_pretrained(expected, folder / "adapter").merge_and_unload()
    torch.testing.assert_close(stored(run / "merged"), expected.state_dict())


def test_a_layer_is_let_go_before_the_next_is_dense(work, monkeypatch):
    run, held, parts = work.fit({"model.name_or_path": str(tiny(num_hidden_layers=4))}), [], merge.merged_parts

    def counted(network, *others):
        layers = network.layers
        for part in parts(network, *others):
            weights = [layer.mlp.up_proj.weight for layer in layers]
            held.append([weight.is_floating_point() and not weight.is_meta for weight in weights].count(True))
            yield part

    monkeypatch.setattr(merge, "merged_parts", counted)
    work.ltune("export", run, "--format", "merged")
    assert held == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("architecture", ["mixtral", "lfm2", *slow("gpt2", "gemma2", "bloom", "falcon")])
def test_an_offloaded_model_holds_one_layer_and_has_the_same_logits(tmp_path, architecture):
    ids, held = torch.arange(20)[None], []
    with offloaded(AutoModelForCausalLM, tiny(architecture), tmp_path) as opened:
        layers = [*layers_of(opened.model).values()]
        for layer in layers:
            layer.register_forward_hook(lambda *_: held.append([not next(x.parameters()).is_meta for x in layers]))
        logits = opened.logits(ids)
    assert held == [[True, False], [False, True]]
    torch.testing.assert_close(logits, AutoModelForCausalLM.from_pretrained(tiny(architecture))(ids).logits)
    assert not any(tmp_path.glob(".offloaded*"))
