"""Models with a vision tower, mixtures of experts, and checkpoints that came quantized, against the plain libraries."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers
import yaml
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from ltune.run.run import Run
from tests.model.test_fast_path import build, measured, sequences
from tests.model.test_update import batch
from tests.support.families import shrunk
from tests.support.models import tiny
from tests.support.runs import FULL, SGD, assert_same_run, column, relative_error, saved_config, slow, weights

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
TOWER = re.compile("vision|visual|projector")
VALIDATED = {"data.val_size": 2, "checkpoint.every": 1, "optimizer.warmup_steps": 0}


def loss_of(model, work, options):
    with torch.no_grad():
        inputs = batch(work.data(options).val_set)
        logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:]).item()


def whole_life(work, options, auto=AutoModelForCausalLM):
    """Train, resume, evaluate and merge. Plain transformers must get the logged loss from the merged model."""
    options = VALIDATED | options
    run = work.fit(options)
    resumed = work.fit(options, "--ckpt_path", run / "checkpoints/step-000001.ckpt", name="resumed")
    torch.testing.assert_close(weights(resumed), weights(run), rtol=0, atol=0)
    logged = pytest.approx(column(run, "val/loss")[-1], rel=1e-4)
    scores = json.loads(work.ltune("evaluate", run, "--json", "--max_new_tokens", 2))
    assert scores["tuned"]["loss"] == logged
    assert scores["base"]["loss"] != logged
    work.ltune("export", run, "--format", "merged")
    merged, report = auto.from_pretrained(run / "merged", output_loading_info=True)
    assert not any(report.values())
    assert loss_of(merged, work, options) == logged
    return run


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr("ltune.export.merge._STOP_TOKENS", 2)
    monkeypatch.setattr("ltune.training.callbacks.preview._MAX_TOKENS", 2)


@pytest.mark.parametrize("model_type", ["gemma3", *slow("qwen3_5", "gemma4", "mistral3", "llama4")])
def test_a_tower_gets_no_adapter_and_is_kept(work, model_type):
    base = shutil.copytree(shrunk(model_type), work.path / "base")
    work.write("base/preprocessor_config.json", "{}")
    options = {"model.name_or_path": str(base), "model.quantization.experts": False}
    run = whole_life(work, options, AutoModelForImageTextToText)
    published, merged = (load_file(folder / "model.safetensors") for folder in (base, run / "merged"))
    assert merged.keys() == published.keys()
    tower = [name for name in published if TOWER.search(name)]
    assert tower
    assert all(torch.equal(merged[name], published[name]) for name in tower)
    assert (run / "merged/preprocessor_config.json").exists()

    whole = AutoModelForImageTextToText.from_pretrained(base, quantization_config=BitsAndBytesConfig(**NF4))
    adapted = {
        re.sub(r"^base_model.model.|lora_..", "", k) for k in load_file(run / "adapter/adapter_model.safetensors")
    }
    assert not any(map(TOWER.search, adapted))
    # transformers renames the layers of the other two as it loads them, and PEFT reads only the new names.
    assert adapted <= (published if model_type not in ("gemma3", "mistral3") else whole.state_dict()).keys()
    tuned = peft.PeftModel.from_pretrained(whole, run / "adapter")
    assert loss_of(tuned, work, VALIDATED | options) == pytest.approx(column(run, "val/loss")[-1], rel=1e-4)
    assert "AutoModelForImageTextToText.from_pretrained" in (run / "adapter/README.md").read_text()


@pytest.mark.parametrize(
    "options",
    [
        FULL | {"optimizer.weight_decay": 0.5},
        *slow(
            {"model.lora": {"target_modules": ["q_proj"], "bias": "all", "modules_to_save": ["norm"]}},
            {"tokenizer.add_tokens": ["<yes>"], "model.quantization.type": "int8"},
        ),
    ],
)
def test_whatever_trains_leaves_the_tower_alone(work, options):
    run = whole_life(work, {"model.name_or_path": str(shrunk("gemma3"))} | options, AutoModelForImageTextToText)
    assert not any(map(TOWER.search, weights(run)))
    published, merged = (load_file(folder / "model.safetensors") for folder in (shrunk("gemma3"), run / "merged"))
    assert all(torch.equal(merged[name], weight) for name, weight in published.items() if TOWER.search(name))


def test_an_adapter_of_the_language_model_alone_can_be_trained_on(work):
    options = {"model.name_or_path": str(shrunk("qwen3_5")), "data.val_size": 2, "trainer.max_steps": 1}
    first = work.fit(options | {"model.load_as": "causal_lm", "optimizer.warmup_steps": 0}, name="first")
    assert all(".model.layers." in name for name in weights(first))
    second = work.fit(options | {"model.adapter.name_or_path": "first/adapter"})
    assert saved_config(second)["model.load_as"] == "causal_lm"
    assert Run(second).record.baseline["val/loss"] == pytest.approx(column(first, "val/loss")[-1], rel=1e-5)


@pytest.mark.parametrize("model_type", ["qwen3_moe", *slow("gemma3", "qwen3_5")])
def test_a_run_from_before_these_keys_goes_on_as_it_began(work, model_type):
    options = VALIDATED | {"model.name_or_path": str(shrunk(model_type))}
    old = work.fit(options | {"model.load_as": "causal_lm", "model.quantization.experts": False}, name="old")
    run = shutil.copytree(old, work.path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    del config["model"]["load_as"], config["model"]["quantization"]["experts"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    record = json.loads((run / "run.json").read_text()) | {"format_version": 1, "output_dir": None}
    (run / "run.json").write_text(json.dumps(record))
    checkpoint = torch.load(run / "checkpoints/step-000001.ckpt")
    for keys in (checkpoint["ltune"]["run"]["settings"], checkpoint["ltune"]["run"]["identity"]["model"]):
        del keys["model.load_as"], keys["model.quantization.experts"]
    plan = checkpoint["ltune"]["plan"]
    first_plan = {"levers": plan["speed_ups"], "budget": plan["budget"], "checkpointing": False}
    checkpoint["ltune"] |= {"format_version": 1, "plan": first_plan}
    torch.save(checkpoint, "first.ckpt")
    scores = json.loads(work.ltune("evaluate", run, "--json", "--max_new_tokens", 2))
    assert scores["tuned"]["loss"] == pytest.approx(column(old, "val/loss")[-1], rel=1e-4)
    assert_same_run(work.fit(options, "--ckpt_path", "first.ckpt"), old)
    assert_same_run(work.fit(options, "--ckpt_path", "last"), old)
    assert "model.load_as" in work.fit_error(options | {"model.load_as": "published"}, "--ckpt_path", "last")


@pytest.mark.parametrize("model_type", ["qwen3_moe", *slow("gpt_oss", "qwen3_5_moe")])
def test_experts_in_4_bits(work, model_type):
    is_wrapper = model_type == "qwen3_5_moe"
    auto = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    options = {"model.name_or_path": str(shrunk(model_type)), "model.quantization.double_quant": is_wrapper}
    run = whole_life(work, options, auto)
    quantization = BitsAndBytesConfig(**NF4, bnb_4bit_use_double_quant=is_wrapper)
    theirs = auto.from_pretrained(shrunk(model_type), quantization_config=quantization)
    for name, stack in list(theirs.named_parameters()):
        if stack.ndim == 3 and "experts" in name:
            owner, _, leaf = name.rpartition(".")
            replace_parameter_4bit(theirs.get_submodule(owner), leaf, compress_statistics=is_wrapper)
    assert loss_of(theirs, work, VALIDATED | options) == pytest.approx(Run(run).record.baseline["val/loss"], rel=1e-4)


def test_a_pass_keeps_no_expert_at_full_size():
    built, kept = build("mixtral"), []
    stacks = [p for name, p in built.named_parameters() if name.endswith(("gate_up_proj", "down_proj"))]
    assert {p.dtype for p in stacks} == {torch.uint8}
    assert sum(p.numel() for p in stacks) == 147_456 // 2
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        built(sequences())
    assert not [t.shape for t in kept if t.ndim == 3 and sorted(t.shape[1:]) in ([64, 96], [64, 192])]


def test_a_stack_too_large_for_one_kernel_is_packed_in_parts(monkeypatch):
    at_once = measured(build("mixtral"))
    monkeypatch.setattr("ltune.model.loading.experts._MOST_AT_ONCE", 3 * 96 * 64)
    assert relative_error(measured(build("mixtral"))[1], at_once[1]) == 0


def test_the_estimate_follows_the_experts(work):
    shape = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}  # the rest is Qwen3-30B-A3B's too
    work.write("big/config.json", json.dumps(shape))
    options = {
        "model.name_or_path": "big",
        "tokenizer.name_or_path": str(tiny()),
        "model.lora.target_modules": "q_proj",
    }
    packed, plain = (
        json.loads(work.ltune("inspect", "--config", config, "--json", "--gpu_memory", 80))["memory"]["weights"]
        for config in (work.config(options), work.config(options | {"model.quantization.experts": False}, "plain"))
    )
    assert plain - packed == pytest.approx(48 * 128 * 3 * 2048 * 768 * (2 - 4.5 / 8))
    assert packed < 19e9


def quantized_copy(work, architecture="llama", **settings):
    quantization = BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(tiny(architecture), dtype="bfloat16", quantization_config=quantization)
    model.save_pretrained("base")
    return {"model.name_or_path": "base", "tokenizer.name_or_path": str(tiny())}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", NF4 | {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]}),
        ("llama", {"load_in_8bit": True}),
        ("gpt2", NF4 | {"bnb_4bit_quant_storage": "bfloat16"}),
    ],
)
def test_a_checkpoint_of_bitsandbytes_trains_as_it_is(work, architecture, settings):
    options = quantized_copy(work, architecture, **settings)
    assert ("quantized already, in int8" in str(work.inspect(options)["warnings"])) == ("load_in_8bit" in settings)
    run = whole_life(work, options)
    assert "quantization_config" not in (run / "merged/config.json").read_text()
    assert "no other weights" in work.refused(
        "export",
        run,
        "--format",
        "gguf" if architecture == "llama" else "merged",
        "--base",
        "original",
        "--output",
        "other",
    )
    dense = work.fit(VALIDATED | options | {"model.quantization": None}, name="dense")
    assert column(dense, "train/loss") == pytest.approx(column(run, "train/loss"), rel=1e-4)


def test_a_checkpoint_of_bitsandbytes_exports_as_gguf_and_trains_whole(work):
    options = quantized_copy(work, **NF4)
    work.ltune("export", work.fit(options), "--format", "gguf")
    assert (work.path / "run/gguf/model-f16.gguf").read_bytes()[:4] == b"GGUF"
    whole = work.fit(options | FULL, name="whole")
    assert column(whole, "train/loss")[0] == pytest.approx(column(work.path / "run", "train/loss")[0], rel=1e-4)
    assert AutoModelForCausalLM.from_pretrained(whole / "model").dtype == torch.float32


def relabelled(folder, name, tensors, quantization):
    shutil.copytree(folder, name)
    save_file(tensors, f"{name}/model.safetensors", {"format": "pt"})
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update({"quantization_config": quantization} if quantization else {})
    config.save_pretrained(name)
    return {"model.name_or_path": name}


def fp8():
    """The model, its weights as stored, the plain weights that those stand for, and the config's entry."""
    stored, plain = (load_file(tiny() / "model.safetensors") for _ in range(2))
    for name in [name for name in stored if name.endswith("proj.weight")]:
        stored[name] = (stored[name] * 4).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([size // 32 for size in stored[name].shape], 0.25)
        plain[name] = stored[name].float() / 4
    return tiny(), stored, plain, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


def mxfp4():
    stored, plain = (load_file(shrunk("gpt_oss") / "model.safetensors") for _ in range(2))
    values = torch.tensor([sign * v for sign in (1, -1) for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs), generator=torch.Generator().manual_seed(0))
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().unflatten(-1, (-1, 16))
        stored[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 5, dtype=torch.uint8)
        plain[name] = (values[codes] / 32).mT.contiguous()
    return shrunk("gpt_oss"), stored, plain, {"quant_method": "mxfp4"}


@pytest.mark.parametrize("make", [fp8, *slow(mxfp4)])
def test_fp8_and_mxfp4_train_as_the_weights_that_they_stand_for(work, make):
    folder, stored, plain, quantization = make()
    run = whole_life(work, SGD | relabelled(folder, "stored", stored, quantization))
    assert_same_run(run, work.fit(VALIDATED | SGD | relabelled(folder, "plain", plain, None), name="reference"))


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_other_formats_are_refused_with_the_model_to_use(work, method):
    options = relabelled(tiny(), "base", {}, {"quant_method": method, "bits": 4})
    assert f"quantized with {method}" in work.fit_error(options)
    work.write("base/README.md", "---\nbase_model:\n- team/plain\n---\n")
    assert "Use team/plain" in work.refused("inspect", "--config", work.config(options))
