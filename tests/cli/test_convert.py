"""`ltune convert`, and the table of other trainers' names."""

import json

import pytest
import yaml

from ltune.config.schema import flatten
from ltune.convert.foreign import OPTIONS
from tests.support.models import TEMPLATE, tiny
from tests.support.runs import chat, column, jsonl, pairs

BASES = {
    "handbook": {
        "model_name_or_path": "team/m",
        "dataset_mixer": {"team/d": 1.0},
        "use_peft": True,
        "load_in_4bit": True,
    },
    "llara": {"model_name_or_path": "team/m", "train_data": "a.jsonl"},
    "flame": {"model_name_or_path": "team/m", "dataset": "team/a,team/b"},
    "form": {"model_selection": "google/gemma", "model_version_selection": "2b", "dataset_selection": "team/d"},
}
NAMED = {"dataset_mixer": None, "dataset_name": "team/d", "chat_template": TEMPLATE}
# name: (its value, what its ltune key becomes, other options that it needs)
WALK = {
    "model_name_or_path": ("team/x", "team/x"),
    "model_selection": ("microsoft/phi", "microsoft/phi-2b"),
    "model_version_selection": ("7b", "meta-llama/Llama-2-7b-hf", {"model_selection": "meta-llama/Llama-2"}),
    "model_revision": (1234567, "1234567"),
    "base_model_revision": ("v2", "v2", {"model_name_or_path": "adapter"}),
    "model_code_revision": ("v3", "v3", {"trust_remote_code": True}),
    "torch_dtype": ("torch.bfloat16", "bfloat16"),
    "from_config": (False, False),
    "max_prompt_length": (512, "left"),
    "attn_implementation": ("eager", "eager"),
    **dict.fromkeys(("use_flash_attention_2", "use_flash_attn", "flash_attention"), (True, "flash_attention_2")),
    "use_peft": (False, None, {"load_in_4bit": False}),
    "use_lora": (False, None),
    "lora_bias": ("all", "all"),
    **dict.fromkeys(("lora_target_modules", "target_modules", "lora_modules_to_save"), ("a, b", ["a", "b"])),
    "load_in_4bit": (True, "nf4"),
    "load_in_8bit": (True, "int8", {"load_in_4bit": False}),
    "bnb_4bit_quant_type": ("fp4", "fp4"),
    "bnb_4bit_compute_dtype": ("fp16", "float16"),
    "use_slow_tokenizer": (True, False),
    "use_fast_tokenizer": (False, False),
    "pad_value": ("unk_token", "unk"),
    "pad_side": ("left", "left"),
    "train_data": ("b.jsonl", [{"path": "b.jsonl"}]),
    "max_example_num_per_dataset": (5, [{"path": "a.jsonl", "max_examples": 5}]),
    "dataset": ("team/c", [{"path": "team/c"}]),
    "dataset_name": ("x,y", [{"path": "team/a", "subset": "x"}, {"path": "team/b", "subset": "y"}]),
    "split": ("dev", [{"path": "team/a", "split": "dev"}, {"path": "team/b", "split": "dev"}]),
    "dataset_selection": (
        "HuggingFaceH4/deita-10k-v0-sft",
        [{"path": "HuggingFaceH4/deita-10k-v0-sft", "split": "train_sft"}],
    ),
    "dataset_mixer": ({"team/e": 0.5}, [{"path": "team/e", "split": "train", "fraction": 0.5}]),
    "dataset_mixture": (
        {"datasets": [{"id": "team/e", "weight": 0.5}]},
        [{"path": "team/e", "fraction": 0.5}],
        {"dataset_mixer": None, "chat_template": TEMPLATE},
    ),
    "dataset_splits": (["train_sft", "test_sft"], [{"path": "team/d", "split": "train_sft", "fraction": 1.0}]),
    "dataset_configs": (["tiny"], [{"path": "team/d", "subset": "tiny", "split": "train", "fraction": 1.0}]),
    "dataset_config": ("all", [{"path": "team/d", "subset": "all"}], NAMED),
    "dataset_train_split": ("long", [{"path": "team/d", "split": "long"}], NAMED),
    "dataset_test_split": ("dev", [{"path": "team/d", "split": "dev"}], NAMED | {"eval_strategy": "epoch"}),
    "dataset_text_field": ("body", "body", NAMED),
    "text_column": ("body", "body"),
    **dict.fromkeys(("assistant_only_loss", "completion_only_loss"), (True, "responses", NAMED)),
    "dtype": ("bf16", "bfloat16"),
    "truncation_side": ("left", "left"),
    "packing": (False, False),
    "mask": (False, "all"),
    "per_device_train_batch_size": (3, 3),
    "gradient_accumulation_steps": (3, 24),
    "optim": ("adamw_bnb_8bit", "adamw_8bit"),
    "adam_beta1": (0.5, [0.5, 0.999]),
    "adam_beta2": (0.5, [0.9, 0.5]),
    "lr_scheduler_type": ("cosine", "cosine"),
    "lr_scheduler_kwargs": ({}, {}),
    **dict.fromkeys(("evaluation_strategy", "eval_strategy"), ("steps", 500)),
    "eval_steps": (7, 7, {"eval_strategy": "steps"}),
    "report_to": ("tensorboard", [{"class_path": "TensorBoardLogger", "init_args": {"save_dir": ""}}]),
    "bf16": (True, "bf16-mixed"),
    "fp16": (True, "16-mixed"),
    "save_strategy": ("no", "never"),
    "load_best_model_at_end": (True, "best"),
    "push_to_hub": (True, "name", {"output_dir": "out/name"}),
    **dict.fromkeys(("repo_id", "hub_model_id"), ("me/m", "me/m", {"push_to_hub": True})),
    "hub_private_repo": (False, False),
    "passage_max_len": (160, 160),
    "sub_batch_size": (4, 4),
    "from_peft": ("adapter", "adapter"),
}
UNCHANGED = {
    True: "trust_remote_code gradient_checkpointing use_bnb_nested_quant bnb_4bit_use_double_quant remove_stop_words "
    "streaming save_merged_lora_model",
    "text": "config_name cache_dir tokenizer_name tokenizer_name_or_path tokenizer chat_template cache_path output_dir "
    "readme",
    0.25: "lora_dropout learning_rate adam_epsilon weight_decay warmup_ratio max_grad_norm",
    7: "lora_r lora_rank lora_alpha max_train_samples max_eval_samples cutoff_len max_seq_length max_length "
    "context_length buffer_size dataset_seed "
    "preprocessing_num_workers dataset_num_proc warmup_steps num_train_epochs max_steps max_steps_id logging_steps "
    "save_steps save_total_limit seed",
}
WALK |= {name: (value, value) for value, names in UNCHANGED.items() for name in names.split()}


def convert(work, recipe, *flags):
    return flatten(yaml.safe_load(work.ltune("convert", work.write("recipe.json", json.dumps(recipe)), *flags)))


@pytest.mark.parametrize(
    ("names", "flags", "expected"),
    [
        (
            {"beta": 0.01, "rpo_alpha": 1, "label_smoothing": 0.1},
            [],
            {"name": "dpo", "beta": 0.01, "nll_weight": 1, "label_smoothing": 0.1},
        ),
        ({"loss_type": "ipo"}, [], {"name": "ipo", "beta": 0.1}),
        ({"beta": 0.05, "output_dir": "data/zephyr-orpo"}, [], {"name": "orpo", "beta": 0.05}),
        ({"beta": 0.05}, ["--objective", "orpo"], {"name": "orpo", "beta": 0.05}),
    ],
)
def test_preference_recipes(work, names, flags, expected):
    config = convert(work, BASES["handbook"] | names, *flags)
    assert {key[10:]: value for key, value in config.items() if key.startswith("objective.")} == expected
    assert (config["data.packing"], config["data.train_on"], config.get("model.lora.dropout")) == (
        False,
        "responses",
        None,
    )


def test_a_dpo_recipe_trains_from_its_supervised_adapter(work):
    adapter = work.fit({"trainer.max_steps": 1}, name="sft") / "adapter"
    data = {"dataset_mixer": {work.write("pairs.jsonl", pairs(4)): 1.0}, "dataset_splits": ["train_prefs"]}
    recipe = BASES["handbook"] | data | {"model_name_or_path": str(adapter), "beta": 0.01, "num_train_epochs": 1}
    work.write("dpo.yaml", work.ltune("convert", work.write("recipe.json", json.dumps(recipe))))
    work.ltune("fit", "--config", "dpo.yaml", "--output_dir", "run", "--trainer.accelerator", "cpu")
    assert column(work.path / "run", "train/loss") == pytest.approx([0.693147])
    unknown = work.write("recipe.json", json.dumps(recipe | {"loss_type": "apo_zero"}))
    assert "loss_type: apo_zero has no counterpart" in work.refused("convert", unknown)


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.key != "objective"])
def test_the_whole_table(work, name):
    key, _, system = OPTIONS[name]
    base = BASES[system or "handbook"]
    if key == "HF_TOKEN":
        assert "secret" not in str(convert(work, base | {name: "secret"})) + work.stderr
        assert "HF_TOKEN" in work.stderr
        return
    work.write("adapter/adapter_config.json", '{"base_model_name_or_path": "team/base"}')
    value, expected, needs = (*WALK[name], {})[:3]
    assert convert(work, base | needs | {name: value})[key.replace("columns", "columns.text")] == expected


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        (
            "handbook",
            {
                "model.lora.dropout": 0.05,
                "model.lora.target_modules": None,
                "data.train_on": "all",
                "data.val": [{"path": "team/d", "split": "test"}],
            },
        ),
        (
            "llara",
            {
                "objective": "llama2vec",
                "model.lora.r": 64,
                "model.lora.alpha": 16,
                "model.lora.dropout": 0.1,
                "model.quantization": None,
            },
        ),
        (
            "flame",
            {
                "model.from_scratch": True,
                "tokenizer.name_or_path": "mistralai/Mistral-7B-v0.1",
                "data.packing": True,
                "model.lora": None,
            },
        ),
        ("form", {"model.name_or_path": "google/gemma-2b", "data.train_on": "all"}),
    ],
)
def test_each_systems_defaults(work, system, expected):
    expected = expected | {
        "optimizer.lr": 5e-5,
        "optimizer.schedule": "linear",
        "trainer.max_epochs": 3,
        "data.global_batch_size": 32,
    }
    assert convert(work, BASES[system], "--devices", 4).items() >= expected.items()


def test_meanings_that_depend_on_the_system(work):
    assert convert(work, BASES["flame"] | {"cache_dir": "tokens"})["data.train"] == ["tokens"]
    work.write("adapter/adapter_config.json", '{"base_model_name_or_path": "team/base"}')
    values = convert(work, BASES["handbook"] | {"model_name_or_path": "adapter", "model_revision": "v1"})
    assert [values[f"model.{k}"] for k in ("name_or_path", "revision", "adapter.revision", "adapter.merge")] == [
        "team/base",
        "main",
        "v1",
        True,
    ]


def test_what_is_left_out_is_listed_and_what_is_unknown_is_refused(work):
    convert(work, BASES["handbook"] | {"log_level": "info", "hub_strategy": "end"})
    assert "Left out log_level" in work.stderr
    assert "Left out hub_strategy" in work.stderr
    for change, message in {"lerning_rate": "Did you mean learning_rate?", "load_in_8bit": "both set"}.items():
        assert message in work.refused("convert", work.write("r.json", json.dumps(BASES["handbook"] | {change: True})))


def test_a_converted_recipe_trains(work):
    recipe = BASES["form"] | {
        "model_selection": str(tiny()),
        "model_version_selection": None,
        "dataset_selection": "train.jsonl",
    }
    config = work.ltune(
        "convert",
        work.write("r.json", json.dumps(recipe | {"output_dir": "run", "report_to": "tensorboard", "max_steps_id": 2})),
    )
    work.ltune("fit", "--config", work.write("converted.yaml", config))
    assert column(work.path / "run", "lr") == [5e-5, 2.5e-5]


MIXTURE = {"datasets": [{"id": "team/chat", "split": "train", "columns": ["messages"], "weight": 0.8}], "seed": 1}


@pytest.mark.parametrize(
    "data",
    [
        {
            "dataset_mixer": {"train.jsonl": 0.8},
            "dataset_splits": ["train", "test"],
            "torch_dtype": "float16",
            "bf16": True,
        },
        {"dataset_mixture": MIXTURE | {"test_split_size": 2}, "eos_token": "<|im_end|>"},
    ],
)
def test_the_handbooks_recipes_run_and_log_where_they_are_told(work, hub, data):
    hub.add("team/chat", {"train.jsonl": jsonl([chat(f"Q{n}", "A") for n in range(10)]).encode()})
    recipe = {"model_name_or_path": str(tiny()), "use_peft": True, "load_in_4bit": True, "output_dir": "theirs"}
    recipe |= {"lora_target_modules": ["all-linear"], "report_to": ["tensorboard"], "max_steps": 1}
    config = work.write("converted.yaml", work.ltune("convert", work.write("r.json", json.dumps(recipe | data))))
    work.ltune("fit", "--config", config, "--output_dir", "ours", "--trainer.accelerator", "cpu")
    assert "outside fraction or max_examples: 2" in work.stderr
    assert list(work.path.glob("ours/lightning_logs/*/events*"))
    assert not (work.path / "theirs").exists()
