"""Axolotl's recipes. The expected values are those of its source, in release 0.21."""

import pytest
from safetensors.torch import load_file

from tests.support.models import tiny
from tests.support.recipes import convert, inspect, objective, refusal, samples, turn
from tests.support.runs import chat, column, jsonl, slow

QUESTION, ANSWER = turn("user", "Sum?"), turn("assistant", "Seven", True)
ALPACA = {"instruction": "Sum?", "input": "", "output": "Seven"}
SIDES = {"chosen": "Seven", "rejected": "Six"}
WHOLE_CHATS = {side: chat("Sum?", text)["messages"] for side, text in SIDES.items()}


def recipe(work, row=ALPACA, entry=None, **names):
    work.write("rows.jsonl", [row] * 8)
    datasets = [{"path": "rows.jsonl"} | (entry or {"type": "alpaca"})]
    tuning = {"adapter": "qlora", "load_in_4bit": True, "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
    return {"base_model": str(tiny()), "datasets": datasets, "learning_rate": "2e-4"} | tuning | names


def test_its_defaults(work):
    assert convert(work, recipe(work)) == {
        "model.name_or_path": str(tiny()),
        **{"model.lora.r": 4, "model.lora.alpha": 8, "model.lora.target_modules": "all-linear"},
        **{"model.quantization.type": "nf4", "model.quantization.double_quant": True},
        "model.quantization.experts": False,
        "data.train": [{"path": "rows.jsonl"}],
        **{"data.cutoff_len": 512, "data.truncation": "drop", "data.global_batch_size": 1},
        **{"optimizer.lr": 2e-4, "optimizer.schedule": "cosine"},
        **{"optimizer.warmup_ratio": 0.03, "optimizer.warmup_from_zero": True},
        **{"trainer.max_epochs": 1, "checkpoint.every": "epoch", "checkpoint.keep": 4},
    }
    assert "Differs in the prompt format alpaca" in work.stderr


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            {"adapter": None, "load_in_4bit": False, "bf16": False, "lr_scheduler": "constant", "warmup_steps": 9},
            {"model.lora": None, "model.quantization": None, "model.dtype": "float32", "optimizer.warmup_ratio": 0},
        ),
        (
            {"adapter": "lora", "load_in_4bit": "false", "load_in_8bit": True, "optimizer": "adamw_bnb_8bit"},
            {"model.quantization.type": "int8", "optimizer.name": "adamw_8bit"},
        ),
        (
            {"micro_batch_size": 2, "gradient_accumulation_steps": 3, "dp_shard_size": 4, "context_parallel_size": 2},
            {"data.global_batch_size": 24, "trainer.devices": 8},
        ),
        (
            {"warmup_steps": 1, "cosine_min_lr_ratio": 0.1, "train_on_inputs": True, "sample_packing": True},
            {"optimizer.warmup_steps": 2, "optimizer.schedule_kwargs.min_lr_rate": 0.1, "data.train_on": "all"},
        ),
        (
            {"lora_model_dir": "first", "hub_model_id": "me/m", "tokens": ["<a>"], "max_steps": 5},
            {"model.adapter.name_or_path": "first", "export.repo_id": "me/m", "tokenizer.add_tokens": ["<a>"]},
        ),
    ],
)
def test_options(work, names, expected):
    assert convert(work, recipe(work, **names)).items() >= expected.items()


@pytest.mark.parametrize(
    ("entry", "row", "expected"),
    [
        ({"type": "alpaca"}, ALPACA, QUESTION + ANSWER),
        (
            {"type": "chat_template", "field_messages": "turns", "message_property_mappings": {"role": "from"}},
            {"turns": [{"from": "human", "value": "Sum?"}, {"from": "gpt", "value": "Seven"}]},
            QUESTION + ANSWER,
        ),
        ({"type": "completion", "field": "body"}, {"body": "Hello there"}, "[Hello there<|im_end|>]"),
        (
            {"type": {"field_instruction": "q", "field_output": "a", "format": "Q: {instruction} ({input})\nA: "}},
            {"q": "Sum?", "input": "3, 4", "a": "Seven", "system": "Add. "},
            "Add. Q: Sum? (3, 4)\nA: [Seven<|im_end|>]",
        ),
    ],
)
def test_supervised_types(work, entry, row, expected):
    convert(work, recipe(work, row, entry))
    assert samples(work) == [expected]


@pytest.mark.parametrize(
    ("rl", "entry", "row"),
    [
        ("dpo", {"type": "chatml.intel"}, {"question": "Sum?"} | SIDES),
        ("ipo", {"type": "chatml.ultra"}, {"prompt": "Sum?"} | WHOLE_CHATS),
        (
            "simpo",
            {"type": "chat_template.default", "field_chosen": "good"},
            chat("Sum?") | {"good": {"role": "assistant", "content": "Seven"}, "rejected": "Six"},
        ),
        ("orpo", {"type": "chat_template.argilla"}, WHOLE_CHATS),
        ("kto", {"type": "llama3.ultra"}, {"prompt": "Sum?", "completion": "Seven", "label": True}),
    ],
)
def test_preference_types(work, rl, entry, row):
    names = {"rl": rl, "rl_beta": 0.3, "lora_dropout": 0.1, "sample_packing": True}
    config = convert(work, recipe(work, row, entry, **names, cpo_alpha=0 if rl == "simpo" else None))
    assert objective(config).items() >= {"name": rl, "beta": 0.3}.items()
    assert not config.keys() & {"model.lora.dropout", "data.packing"}
    assert samples(work)[0].endswith(QUESTION + ANSWER)


def test_a_preference_format_of_ones_own(work):
    kind = {"field_prompt": "q", "prompt_format": "{system}<|im_start|>{prompt} ", "chosen_format": "{chosen}!"}
    convert(work, recipe(work, {"q": "Sum?"} | SIDES, {"type": kind}, rl="dpo"))
    assert samples(work)[0] == "<|im_start|>Sum? [Seven!<|im_end|>]"


def test_splits_shards_and_test_datasets(work, hub):
    hub.add("team/sums", {f"{split}.jsonl": jsonl([ALPACA] * 20).encode() for split in ("train", "test")})
    entry = {"path": "team/sums", "type": "alpaca"}
    datasets = [entry | {"split": "train[:50%]", "shards": 2}, {"path": "rows.jsonl", "type": "alpaca"}]
    config = convert(work, recipe(work, datasets=datasets, test_datasets=[entry], val_set_size=0))
    assert config["data.val"] == [{"path": "team/sums", "split": "test"}]
    assert inspect(work)["kept"] == 5 + 8


def test_pretraining_streams(work):
    stream = [{"path": "rows.jsonl", "text_column": "body"}]
    names = recipe(work, {"body": "Hello there"}, datasets=None, pretraining_dataset=stream)
    assert "Add max_steps" in refusal(work, names)
    assert convert(work, names | {"max_steps": 3}).items() >= {"data.streaming": True, "data.packing": True}.items()
    assert inspect(work)["steps"] == 3


def test_a_converted_recipe_trains_and_validates(work):
    names = {"val_set_size": 0.25, "evals_per_epoch": 2, "micro_batch_size": 3, "warmup_steps": 0, "output_dir": "run"}
    convert(work, recipe(work, **names, early_stopping_patience=3, bf16="auto"))
    work.write("rows.jsonl", [ALPACA | {"instruction": f"Sum {n}?"} for n in range(8)])
    work.ltune("fit", "--config", "converted.yaml", "--trainer.accelerator", "cpu")
    assert column(work.path / "run", "lr")[-2:] == pytest.approx([2e-4, 1e-4])
    assert all(column(work.path / "run", "val/loss")[-2:])


@pytest.mark.parametrize("targets", [None, *slow(["q_proj", "w1", "w2", "w3"])])
def test_a_mixtures_experts_get_lora_only_by_name(work, targets):
    names = {"base_model": str(tiny("mixtral")), "lora_dropout": 0.1, "max_steps": 1, "warmup_steps": 0}
    convert(work, recipe(work, **names, lora_target_linear=not targets, lora_target_modules=targets))
    work.ltune("fit", "--config", "converted.yaml", "--output_dir", "run", "--trainer.accelerator", "cpu")
    trained = load_file("run/adapter/adapter_model.safetensors")
    assert any("q_proj" in name for name in trained)
    assert any("experts" in name for name in trained) == bool(targets)


@pytest.mark.parametrize(
    ("entry", "names", "message"),
    [
        (None, {"rl": "gdpo"}, "rl: gdpo has no counterpart"),
        (None, {"reward_model": True}, "reward_model has no counterpart"),
        (None, {"processor_type": "AutoProcessor", "skip_prepare_dataset": True}, "converts text only"),
        (None, {"micro_batch_size": "two"}, "micro_batch_size must be a number, not two"),
        ({"type": "alpacca"}, {}, "datasets[0].type: alpacca has no counterpart. Did you mean alpaca?"),
        ({"type": "chat_template", "roles": {"user": ["client"]}}, {}, "datasets[0].roles.user"),
        ({"type": "chat_template", "roles_to_train": ["user"]}, {}, "other tokens would be trained"),
        ({"type": {"format": "{question}"}}, {}, "{question} is not one of"),
        ({"type": {"format": "{instruction}"}, "path": "team/d"}, {}, "add --rows FILE"),
        ({"path": "team/d", "data_files": "a.jsonl"}, {}, "hf download --repo-type dataset --local-dir data team/d a"),
    ],
)
def test_refusals(work, entry, names, message):
    assert message in refusal(work, recipe(work, entry=entry, **names))
