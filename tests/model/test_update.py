"""The update depends on the config alone, and every option of the model and the optimizer does what it says."""

import json
import math

import lightning
import peft
import pytest
import torch
import transformers
from lightning.pytorch.strategies import Strategy
from safetensors.torch import load_file

import ltune
from ltune.config.files import parse_config
from ltune.model.device import choose_dtype
from ltune.model.network import Network
from tests.support.callbacks import named
from tests.support.models import tiny
from tests.support.runs import FULL, PLAIN, SGD, column, relative_error, sums, weights


def spied(work, options, *flags):
    work.fit(options | named("Spy", path="spy"), *flags)
    return json.loads((work.path / "spy.0").read_text())


def batch(examples):
    rows = [sequence for example in examples for sequence in example]
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(s.ids).long() for s in rows], True, -1)
    return {
        "input_ids": ids.clamp(min=0),
        "attention_mask": (ids >= 0).long(),
        "labels": pad([torch.tensor(s.labels).long() for s in rows], True, -100),
    }


@pytest.mark.parametrize("clip", [0, 0.05])
def test_training_equals_a_plain_loop(work, clip):
    """Ten rows in batches of four: the short last update counts like the others."""
    options = (
        FULL | SGD | {"optimizer.schedule": "linear", "trainer.gradient_clip_val": clip, "data.micro_batch_size": 3}
    )
    run, model = work.fit(options), transformers.AutoModelForCausalLM.from_pretrained(tiny())
    before, losses, norms = {k: v.clone() for k, v in model.named_parameters()}, [], []
    for number, step in enumerate(work.data(options).epochs()):
        loss = model(**batch(step.examples)).loss
        model.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf).item())
        torch.optim.SGD(model.parameters(), lr=0.1 * (1 - number / 3)).step()
    assert column(run, "train/loss") == pytest.approx(losses, rel=1e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    changes = (
        {name: (after[name] - start).detach() for name, start in before.items()}
        for after in (weights(run), dict(model.named_parameters()))
    )
    assert relative_error(*changes) < 1e-4


@pytest.mark.parametrize(
    "change",
    [
        {"data.micro_batch_size": 1},
        {"data.micro_batch_tokens": 60},
        {"data.global_batch_size": 2, "trainer.accumulate_grad_batches": 2},
        {"model.gradient_checkpointing": True},
        PLAIN,
    ],
)
def test_the_update_is_the_same_however_it_is_computed(work, change):
    first, second = work.fit(SGD, name="first"), work.fit(SGD | change, name="second")
    ours, theirs = ({k: v for k, v in weights(run).items() if "lora_B" in k} for run in (first, second))
    assert relative_error(ours, theirs) < 1e-4
    assert column(first, "tokens") == column(second, "tokens")


def test_packed_rows_stay_isolated(work):
    whole = SGD | {"data.global_batch_size": 10}
    packed, unpacked = work.fit(whole | {"data.packing": True}, name="packed"), work.fit(whole | PLAIN, name="plain")
    assert column(packed, "train/loss") == pytest.approx(column(unpacked, "train/loss"), rel=1e-5)


@pytest.mark.parametrize("size", [1, 4, 16])
def test_validation_scores_are_means_over_tokens(work, size):
    options = FULL | {"data.val": "train.jsonl", "data.global_batch_size": size}
    inputs = batch(work.data(options).val_set)
    with torch.no_grad():
        output = transformers.AutoModelForCausalLM.from_pretrained(tiny())(**inputs)
    targets = inputs["labels"][:, 1:]
    accuracy = (output.logits[:, :-1].argmax(-1) == targets).sum() / (targets != -100).sum()
    scores = dict(line.split() for line in work.ltune("validate", "--config", work.config(options)).splitlines())
    expected = {"val/loss": output.loss, "val/perplexity": output.loss.exp(), "val/token_accuracy": accuracy}
    assert {k: float(v) for k, v in scores.items()} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-5, abs=1e-6
    )


@pytest.mark.parametrize(
    ("architecture", "options", "trained"),
    [
        ("llama", {}, "down_proj.lora_B"),
        ("llama", {"model.lora": {"r": 4, "alpha": 2, "use_rslora": True, "dropout": 0.1}}, "lora_A"),
        ("llama", {"model.lora": {"use_dora": True}}, "lora_magnitude_vector"),
        ("llama", {"model.lora": {"target_modules": ["q_proj", "lm_head"]}}, "lm_head.lora_B"),
        ("llama", {"model.lora": {"target_modules": None, "modules_to_save": ["lm_head", "norm"]}}, "lm_head.weight"),
        ("gemma", {"model.lora": {"modules_to_save": ["embed_tokens"]}}, "embed_tokens.weight"),
        ("phi", {"model.lora": {"bias": "all"}}, "lm_head.bias"),
        ("qwen2", {"model.lora": {"bias": "lora_only"}}, "q_proj.base_layer.bias"),
        ("gpt2", {"model.quantization": None}, "c_attn.lora_B"),
        ("mixtral", {"model.quantization.experts": False}, "experts.lora_B"),
    ],
)
def test_plain_peft_loads_the_adapter_and_gets_the_logged_loss(work, architecture, options, trained):
    options = {"model.name_or_path": str(tiny(architecture)), "data.val": "train.jsonl", **options}
    run = work.fit(options)
    assert any(trained in name for name in load_file(run / "adapter/adapter_model.safetensors"))
    nf4 = (
        transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        if "model.quantization" not in options
        else None
    )
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(tiny(architecture), quantization_config=nf4), run / "adapter"
    )
    with torch.no_grad():
        assert model(**batch(work.data(options).val_set)).loss.item() == pytest.approx(
            column(run, "val/loss")[-1], rel=1e-4
        )


def test_lora_options_reach_the_adapter(work):
    run = work.fit(
        {"model.lora": {"r": 4, "alpha": 2, "use_rslora": True, "dropout": 0.1, "target_modules": "q_proj,v_proj"}}
    )
    saved = peft.PeftConfig.from_pretrained(run / "adapter")
    assert (saved.r, saved.lora_alpha, saved.use_rslora, saved.lora_dropout, saved.target_modules) == (
        4,
        2,
        True,
        0.1,
        {"q_proj", "v_proj"},
    )


@pytest.mark.parametrize("tied", [False, True])
def test_new_chat_tokens_are_trained_in_both_embeddings(work, tied):
    base = tiny(chat=False, tie_word_embeddings=tied)
    options = {
        "model.name_or_path": str(base),
        "tokenizer.chat_template": "chatml",
        "checkpoint.every": 1,
        "checkpoint.keep": 3,
    }
    run = work.fit(options)
    first, last = (
        {k: v for k, v in weights(run, name).items() if "trainable_tokens" in k}
        for name in ("step-000001.ckpt", "last.ckpt")
    )
    assert len(last) == (1 if tied else 2)
    assert all(rows.shape == (2, 64) and (rows != first[k]).any(1).all() for k, rows in last.items())


def test_a_marker_that_pretraining_never_moved_is_trained(work):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    model.get_input_embeddings().weight.data[3] = 1e-9
    model.save_pretrained("base")
    run = work.fit({"model.name_or_path": "base", "tokenizer.name_or_path": str(tiny())})
    assert peft.PeftConfig.from_pretrained(run / "adapter").trainable_token_indices == {
        "model.embed_tokens": [3],
        "lm_head": [3],
    }


@pytest.mark.parametrize(
    "name", ["adamw", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "lion_8bit", "adafactor", "sgd"]
)
def test_every_optimizer_learns(work, name):
    options = {"optimizer.name": name, "optimizer.lr": 0.3 if name == "sgd" else 0.003, "data.global_batch_size": 10}
    run = work.fit(FULL | options | {"trainer.max_epochs": 5})
    assert column(run, "train/loss")[-1] < 0.9 * column(run, "train/loss")[0]
    state = torch.load(run / "checkpoints/last.ckpt", weights_only=True)["optimizer_states"][0]["state"]
    assert ("uint8" in str(state)) == ("8bit" in name)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(
            (name, {})
            for name in ("linear", "cosine", "polynomial", "inverse_sqrt", "constant_with_warmup", "constant")
        ),
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("cosine_with_min_lr", {"min_lr": 0.002}),
        ("warmup_stable_decay", {"num_decay_steps": 2}),
    ],
)
def test_schedules_are_those_of_transformers(work, name, arguments):
    options = {
        "optimizer.schedule": name,
        "optimizer.schedule_kwargs": arguments,
        "optimizer.warmup_ratio": 0.3,
        "optimizer.warmup_from_zero": True,
        "trainer.max_epochs": 2,
    }
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=0.01), []
    scheduler = transformers.get_scheduler(
        {"constant": "constant_with_warmup"}.get(name, name), optimizer, 2, 6, arguments
    )
    for _ in range(6):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert column(work.fit(options | PLAIN), "lr") == pytest.approx(expected)


def test_optimizer_settings_reach_their_groups(work):
    options = {
        "optimizer.betas": [0.8, 0.9],
        "optimizer.eps": 1e-6,
        "optimizer.weight_decay": 0.1,
        "optimizer.lora_plus_ratio": 4,
    }
    run = work.fit(options | {"model.lora": {"modules_to_save": ["norm"]}, "optimizer.schedule": "constant"})
    groups = torch.load(run / "checkpoints/last.ckpt", weights_only=True)["optimizer_states"][0]["param_groups"]
    assert {g["name"]: (g["lr"], g["weight_decay"]) for g in groups} == {
        "matrices": (0.01, 0.1),
        "lora_b": (0.04, 0.1),
        "vectors": (0.01, 0),
    }
    assert {(g["betas"], g["eps"]) for g in groups} == {((0.8, 0.9), 1e-6)}


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        ({"trainer.precision": "bf16-true"}, "bfloat16"),
        ({"trainer.precision": "bf16-mixed"}, "bfloat16"),
        ({"model.dtype": "bfloat16"}, "bfloat16"),
        ({"trainer.precision": "16-mixed"}, "float16"),
        ({}, "float32"),
    ],
)
def test_only_frozen_weights_take_the_compute_dtype(work, options, frozen):
    facts = spied(work, options | {"model.name_or_path": str(tiny("qwen2")), "model.lora": {"bias": "lora_only"}})
    assert facts["dtypes"] == [f"frozen torch.{frozen}", "frozen torch.uint8", "trained torch.float32"]
    assert facts["frequencies"] == ["torch.float32"]
    assert set(facts["speed_ups"]) >= {"flatten", "share_prefixes", "fused_loss", "fused_lora"}


@pytest.mark.parametrize("change", [{"model.dtype": "float16"}, {"model.quantization": {"compute_dtype": "float16"}}])
def test_float16_is_unscaled_before_it_is_clipped(work, change):
    options = SGD | {"trainer.gradient_clip_val": 0.05, "trainer.max_steps": 2}
    exact, half = work.fit(options, name="exact"), work.fit(options | change, name="half")
    ours, theirs = ({k: v for k, v in weights(run).items() if "lora_B" in k} for run in (half, exact))
    assert 0 < relative_error(ours, theirs) < 0.05
    assert column(half, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.05)


def test_auto_dtype_looks_at_the_hardware():
    assert choose_dtype("auto", None, torch.device("cpu")) == torch.float32


def test_layers_are_in_train_mode_in_every_step(work):
    facts = spied(work, {"data.val_size": 2, "trainer.val_check_interval": 1, "model.gradient_checkpointing": True})
    assert facts["training"] == [True, True]
    assert facts["checkpointing"]


def test_revisions_and_the_download_cache(work, hub):
    hub.add_folder("team/model", tiny("gpt2"))
    commit = hub.add_folder("team/model", tiny(), revision="0123456").commit
    config = work.config({"model.name_or_path": "team/model", "model.cache_dir": "downloads", "output_dir": "run"})
    work.ltune("fit", "--config", config, "--config", work.write("b.yaml", "model: {revision: 0123456}"))
    assert any("q_proj" in name for name in weights(work.path / "run"))
    assert (work.path / "downloads/models--team--model/snapshots" / commit / "model.safetensors").exists()
    assert commit in (work.path / "run/adapter/README.md").read_text()


def test_remote_code_runs_only_when_trusted_and_at_its_revision(work, hub):
    config = json.loads((tiny() / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    code = (
        "import transformers\nclass OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    files = hub.add_folder("team/own", tiny()).files
    files |= {"config.json": json.dumps(config).encode(), "own.py": b"raise RuntimeError('the wrong revision')"}
    hub.add("team/own", files | {"own.py": code.encode()}, revision="fixed")
    assert "set model.trust_remote_code to true" in work.fit_error({"model.name_or_path": "team/own"})
    run = work.fit({"model.name_or_path": "team/own", "model.trust_remote_code": True, "model.code_revision": "fixed"})
    assert column(run, "step") == [1, 2, 3]


def test_a_config_that_does_not_fit_the_weights_is_refused(work):
    assert "would stay random" in work.fit_error({"model.config_name_or_path": str(tiny(num_hidden_layers=3))})


def test_running_out_of_memory_retries_with_the_same_result(work, monkeypatch):
    expected, forward, passes = weights(work.fit(SGD, name="roomy")), Network.forward, []

    def cramped(self, sequences, *read):
        passes.append(len(sequences))
        if self.training and len(sequences) > limit:
            raise torch.OutOfMemoryError
        return forward(self, sequences, *read)

    monkeypatch.setattr(Network, "forward", cramped)
    limit = 1
    assert relative_error(weights(work.fit(SGD, name="cramped")), expected) < 1e-5
    assert "Out of memory in step 1" in work.stderr
    limit = 0
    assert "alone" in (message := work.fit_error(SGD))
    assert "data.cutoff_len" in message


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_the_modules_work_with_lightnings_own_trainer(work, precision):
    work.write("train.jsonl", sums(16))
    config = parse_config(work.values(SGD))
    module = ltune.Module(config, accumulate_grad_batches=2, gradient_clip_val=0.5)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", precision=precision, logger=False)
    trainer.fit(module, datamodule=ltune.DataModule(config))
    run = work.fit(
        SGD | {"trainer.accumulate_grad_batches": 2, "trainer.gradient_clip_val": 0.5, "trainer.precision": precision}
    )
    assert trainer.global_step == 2
    torch.testing.assert_close(module.state_dict(), weights(run), rtol=0, atol=0)


def test_weights_load_outside_lightnings_default_device(work, monkeypatch):
    """Under a GPU as torch's default device, every weight would be made there before it is quantized."""
    monkeypatch.setattr(Strategy, "tensor_init_context", lambda *_, **__: torch.device("meta"))
    assert column(work.fit(), "step") == [1, 2, 3]
