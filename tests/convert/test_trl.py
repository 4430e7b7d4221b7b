"""TRL's recipes, against the installed TRL: its names, its defaults, its tokens and its updates."""

import json
from dataclasses import fields

import pytest
import trl
from trl.experimental.cpo import CPOConfig
from trl.experimental.gkd import GKDConfig
from trl.experimental.orpo import ORPOConfig
from trl.scripts import sft
from trl.scripts.grpo import GRPOScriptArguments

from ltune.convert.foreign import TABLES
from ltune.convert.systems.trl import PREFERENCE_LR
from tests.support.models import TEMPLATE, tiny
from tests.support.recipes import convert, inspect, objective, refusal, samples, turn
from tests.support.runs import chat, column, jsonl, pairs, slow, sums

COMPLETIONS = [{"prompt": row["prompt"], "completion": " " + row["response"]} for row in sums(4)]
ROWS = {
    "completions": COMPLETIONS,
    "chats": [chat(row["prompt"], row["response"]) for row in sums(4)],
    "texts": [{"text": row["prompt"], "label": n % 2} for n, row in enumerate(sums(4))],
    "pairs": pairs(4),
    "verdicts": [row | {"label": n % 2 > 0} for n, row in enumerate(COMPLETIONS)],
}


def recipe(work, rows="completions", **names):
    work.write("rows/train.jsonl", ROWS[rows])
    return {"model_name_or_path": str(tiny()), "dataset_name": "rows"} | names


def test_every_name_of_trls_is_known():
    classes = (trl.SFTConfig, trl.DPOConfig, trl.KTOConfig, ORPOConfig, CPOConfig)
    classes += (trl.GRPOConfig, trl.RLOOConfig, trl.DistillationConfig, GKDConfig, GRPOScriptArguments)
    own = {
        f.name for c in (*classes, trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig) for f in fields(c)
    }
    unknown = {name for name in own if not TABLES["trl"].knows(name) and not name.startswith("_")}
    assert unknown <= {"ignore_data_skip", "label_names", "restore_callback_states_from_checkpoint"}


def test_the_defaults_are_trls():
    theirs = {f.name: f.default for c in (CPOConfig, trl.DPOConfig, trl.SFTConfig, trl.ModelConfig) for f in fields(c)}
    ours = dict(TABLES["trl"].defaults)
    assert ours.pop("warmup_ratio") == theirs["warmup_steps"]
    assert ours == {name: theirs[name] for name in ours}
    assert {c.learning_rate for c in (trl.DPOConfig, trl.KTOConfig, ORPOConfig, CPOConfig)} == {PREFERENCE_LR}


@pytest.mark.parametrize("rows", ["completions", *slow("chats", "texts")])
def test_a_recipe_makes_the_updates_that_trls_script_makes_of_it(work, rows):
    """An update holds all rows, since the two shuffle differently. A chat ends on its stop token, as in ltune."""
    template = work.write("own.jinja", TEMPLATE.replace("<|im_end|>\n", "<|im_end|>"))
    names = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 4}
    names |= {"learning_rate": 1e-3, "warmup_steps": 1, "lr_scheduler_type": "cosine", "weight_decay": 0.1}
    names |= {"use_cpu": True, "bf16": False, "logging_steps": 1, "output_dir": "theirs", "report_to": "none"}
    convert(work, recipe(work, rows, **names, chat_template_path=template))
    work.ltune("fit", "--config", "converted.yaml", "--output_dir", "ours", "--trainer.accelerator", "cpu")
    sft.main(*sft.make_parser().parse_args_and_config(["--config", "recipe.yaml"]))
    logs = json.loads((work.path / "theirs/checkpoint-4/trainer_state.json").read_text())["log_history"]
    for ours, theirs in (("train/loss", "loss"), ("lr", "learning_rate"), ("grad_norm", "grad_norm")):
        assert column(work.path / "ours", ours) == pytest.approx([log[theirs] for log in logs], rel=1e-4), ours


def test_a_chats_last_newline_is_named_as_a_difference(work):
    assert convert(work, recipe(work, "chats"))["data.train_on"] == "all"
    assert "Differs in a chat's end" in work.stderr


def test_qlora(work):
    names = {"use_peft": True, "load_in_4bit": True, "lora_target_modules": "all-linear", "use_rslora": True}
    config = convert(work, recipe(work, **names, num_processes=2, gradient_accumulation_steps=3))
    expected = {"model.lora.r": 16, "model.lora.dropout": 0.05, "model.lora.target_modules": "all-linear"}
    expected |= {"model.quantization.type": "nf4", "data.global_batch_size": 48, "trainer.precision": "bf16-mixed"}
    assert config.items() >= (expected | {"model.lora.use_rslora": True, "data.cutoff_len": 1024}).items()
    assert convert(work, recipe(work, num_processes=2), "--devices", 1)["data.global_batch_size"] == 8


def test_only_the_answers_of_chats_if_it_says_so(work):
    convert(work, recipe(work, "chats", assistant_only_loss=True))
    assert samples(work) == [turn("user", "What is 0 plus 7?") + turn("assistant", "It is 7.", True)]


@pytest.mark.parametrize(
    ("rows", "names", "expected"),
    [
        ("pairs", {}, {"name": "dpo", "beta": 0.1}),
        ("pairs", {"loss_type": ["ipo"], "beta": 0.2}, {"name": "ipo", "beta": 0.2}),
        (
            "pairs",
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
            {"name": "dpo", "beta": 0.1, "nll_weight": 0.5},
        ),
        ("pairs", {"output_dir": "my-orpo"}, {"name": "orpo", "beta": 0.1}),
        ("pairs", {"loss_type": "simpo", "cpo_alpha": 0}, {"name": "simpo", "beta": 0.1, "gamma": 0.5}),
        ("verdicts", {}, {"name": "kto", "beta": 0.1}),
    ],
)
def test_the_script_is_told_from_names_and_rows(work, rows, names, expected):
    config = convert(work, recipe(work, rows, use_peft=True, **names))
    assert objective(config) == expected
    assert (config["optimizer.lr"], config.get("model.lora.dropout")) == (1e-6, None)
    assert f"It is taken for a recipe of {expected['name'].replace('ipo', 'dpo')}" in work.stderr
    if not names:
        assert samples(work)[0].startswith("What is 0 plus 7?[")  # text gets no template there


def test_a_mixture_with_slices_and_a_held_out_part(work, hub):
    hub.add("team/chats", {"train.jsonl": jsonl([chat(f"Say {n}.", str(n)) for n in range(20)]).encode()})
    datasets = [
        {"path": "team/chats", "split": "train[:50%]"},
        {"path": "json", "data_files": {"train": work.write("more.jsonl", ROWS["chats"])}},
    ]
    convert(work, {"model_name_or_path": str(tiny()), "datasets": datasets, "test_split_size": 2})
    assert inspect(work)["kept"] == 10 + 4 - 2


def test_data_that_cannot_be_read_needs_a_row_like_it(work):
    names = {"model_name_or_path": "team/m", "dataset_name": "team/absent"}
    assert "add --rows FILE" in refusal(work, names)
    for rows, trained in (("completions", "responses"), ("chats", "all")):
        config = convert(work, names, "--rows", work.write("like.jsonl", ROWS[rows]))
        assert (config["data.train"], config["data.train_on"]) == ([{"path": "team/absent"}], trained)


@pytest.mark.parametrize(
    ("rows", "names", "message"),
    [
        ("pairs", {"loss_type": "hinge"}, "loss_type: hinge has no counterpart"),
        ("pairs", {"cpo_alpha": 1.0}, "loss_type: sigmoid has no counterpart"),
        ("pairs", {"output_dir": "Qwen2-Reward"}, "a recipe of reward"),
        ("pairs", {"desirable_weight": 2.0}, "splits each pair"),
        ("chats", {"lerning_rate": 1}, "Did you mean learning_rate?"),
        ("chats", {"num_ppo_epochs": 8, "kl_coef": 1}, "no option kl_coef, num_ppo_epochs"),
        ("chats", {"dataset_train_split": "train[5:]"}, "the slice train[5:] has no counterpart"),
    ],
)
def test_refusals(work, rows, names, message):
    assert message in refusal(work, recipe(work, rows, **names))
