"""LLaMA-Factory's recipes. The expected values are those of its source, in release 0.9.5."""

import json

import pytest
import yaml

from tests.support.models import tiny
from tests.support.recipes import convert, inspect, objective, refusal, samples, turn
from tests.support.runs import chat, jsonl

PAIRED = {"ranking": True, "columns": {"chosen": "chosen", "rejected": "rejected"}}
QUESTION, ANSWER = turn("user", "Sum?"), turn("assistant", "Seven", True)
ALPACA = {"instruction": "Sum?", "input": "", "output": "Seven"}
ASKED = [{"from": "human", "value": "Sum?"}]
GOOD, BAD = ({"from": "gpt", "value": text} for text in ("Seven", "Six"))
SIDES = {"chosen": "chosen", "rejected": "rejected"}


def recipe(work, row=ALPACA, entry=None, **names):
    work.write("data/rows.jsonl", [row] * 8)
    work.write("data/dataset_info.json", json.dumps({"mine": {"file_name": "rows.jsonl"} | (entry or {})}))
    return {"model_name_or_path": str(tiny()), "dataset": "mine", "template": "qwen", "do_train": True} | names


def test_its_defaults(work):
    assert convert(work, recipe(work)) == {
        "model.name_or_path": str(tiny()),
        **{"model.lora.r": 8, "model.lora.alpha": 16, "model.lora.target_modules": "all-linear"},
        "model.quantization": None,
        "data.train": [{"path": "data/rows.jsonl"}],
        **{"data.cutoff_len": 2048, "data.train_on": "responses", "data.truncation": "right"},
        "data.global_batch_size": 8,
        **{"optimizer.lr": 5e-5, "optimizer.schedule": "linear"},
        **{"optimizer.warmup_ratio": 0.0, "optimizer.warmup_from_zero": True},
        **{"trainer.max_epochs": 3, "checkpoint.every": 500},
    }
    assert "not LLaMA-Factory's qwen" in work.stderr


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            {"quantization_bit": 4, "lora_rank": 32, "lora_target": "q_proj, v_proj", "loraplus_lr_ratio": 16},
            {
                "model.quantization.double_quant": True,
                "model.lora.alpha": 64,
                "model.lora.target_modules": ["q_proj", "v_proj"],
                "optimizer.lora_plus_ratio": 16,
            },
        ),
        (
            {"finetuning_type": "full", "mask_history": True, "neat_packing": True, "val_size": 0.1},
            {"model.lora": None, "data.train_on": "last_response", "data.packing": True, "data.val_size": 0.1},
        ),
        (
            {"adapter_name_or_path": "first", "create_new_adapter": True, "ray_num_workers": 4},
            {"model.adapter.merge": True, "model.lora.r": 8, "data.global_batch_size": 32},
        ),
        (
            {"dataset_dir": "ONLINE", "dataset": "team/a,team/b", "mix_strategy": "interleave_over"}
            | {"interleave_probs": "0.75, 0.25"},
            {"data.train": [{"path": "team/a", "weight": 0.75}, {"path": "team/b", "weight": 0.25}]},
        ),
    ],
)
def test_options(work, names, expected):
    assert convert(work, recipe(work, **names)).items() >= expected.items()


@pytest.mark.parametrize(
    ("entry", "row", "expected"),
    [
        ({}, ALPACA | {"system": "Its entry does not name this."}, QUESTION + ANSWER),
        (
            {"columns": {"prompt": "q", "query": "more", "response": "a", "system": "rule", "history": "history"}},
            {"q": "Sum?", "more": "3, 4", "a": "Seven", "rule": "Add.", "history": [["Hello", "there"]]},
            turn("system", "Add.")
            + turn("user", "Hello")
            + turn("assistant", "there", True)
            + "\n"
            + turn("user", "Sum?\n3, 4")
            + ANSWER,
        ),
        ({"formatting": "sharegpt"}, {"conversations": [*ASKED, GOOD]}, QUESTION + ANSWER),
        (
            {"formatting": "sharegpt", "columns": {"messages": "turns"}, "tags": {"role_tag": "role"}},
            {"turns": chat("Sum?", "Seven")["messages"]},
            QUESTION + ANSWER,
        ),
    ],
)
def test_supervised_entries(work, entry, row, expected):
    convert(work, recipe(work, row, entry))
    assert samples(work) == [expected]


@pytest.mark.parametrize(
    ("names", "entry", "row", "expected"),
    [
        (
            {"stage": "dpo", "pref_ftx": 0.5},
            {"ranking": True, "formatting": "sharegpt", "columns": SIDES},
            {"conversations": ASKED, "chosen": GOOD, "rejected": BAD},
            {"name": "dpo", "beta": 0.1, "nll_weight": 0.5},
        ),
        (
            {"stage": "dpo", "pref_loss": "simpo", "pref_beta": 2},
            {"ranking": True, "columns": {"prompt": "q"} | SIDES},
            {"q": "Sum?", "chosen": "Seven", "rejected": "Six"},
            {"name": "simpo", "beta": 2, "gamma": 0.5},
        ),
        (
            {"stage": "kto", "kto_rejected_weight": 1.5},
            {"formatting": "sharegpt", "columns": {"messages": "turns", "kto_tag": "is_good"}},
            {"turns": [*ASKED, GOOD], "is_good": True},
            {"name": "kto", "beta": 0.1, "undesirable_weight": 1.5},
        ),
    ],
)
def test_preference_entries(work, names, entry, row, expected):
    assert objective(convert(work, recipe(work, row, entry, **names))) == expected
    assert samples(work)[0] == QUESTION + ANSWER


def test_a_hub_datasets_column_that_its_entry_does_not_name_is_not_read(work, hub):
    hub.add("team/sums", {"train.jsonl": jsonl([ALPACA | {"system": "Add."}]).encode()})
    config = convert(work, recipe(work, entry={"hf_hub_url": "team/sums", "ms_hub_url": "other/sums"}))
    assert (config["data.train"], config["data.ignore_keys"]) == ([{"path": "team/sums"}], ["system"])


def test_pretraining_packs_a_column(work):
    config = convert(work, recipe(work, {"body": "Hello there"}, {"columns": {"prompt": "body"}}, stage="pt"))
    assert config["data.packing"]
    assert samples(work) == ["[Hello there<|im_end|>]"]


def test_the_data_is_found_from_the_recipe_up_and_a_folder_is_read_whole(work):
    for name in ("train", "test"):
        work.write(f"project/data/parts/{name}.jsonl", [ALPACA] * 4)
    work.write("project/data/dataset_info.json", '{"mine": {"file_name": "parts"}}')
    names = {"model_name_or_path": str(tiny()), "stage": "sft", "dataset": "mine"}
    work.write("converted.yaml", work.ltune("convert", work.write("project/examples/a.yaml", yaml.safe_dump(names))))
    assert inspect(work)["kept"] == 8


@pytest.mark.parametrize(
    ("entry", "names", "message"),
    [
        ({}, {"stage": "ppo"}, "stage: ppo has no counterpart"),
        ({}, {"finetuning_type": "freeze"}, "finetuning_type: freeze has no counterpart"),
        ({}, {"dataset": "mien"}, "has no dataset mien. Did you mean mine?"),
        ({}, {"dataset_dir": "elsewhere"}, "There is no elsewhere/dataset_info.json"),
        (PAIRED, {"stage": "dpo", "ref_model": "team/other"}, "a reference that is another model"),
        (PAIRED, {"stage": "dpo", "pref_loss": "simpo", "pref_ftx": 0.1}, "simpo with an NLL term"),
        ({}, {"stage": "dpo"}, "has no ranking: true"),
        ({"ranking": True}, {"stage": "dpo"}, "needs columns.chosen"),
        ({"columns": {"images": "images"}}, {}, "converts text only"),
        ({"formatting": "sharegpt", "tags": {"user_tag": "client"}}, {}, "tags.user_tag"),
    ],
)
def test_refusals(work, entry, names, message):
    assert message in refusal(work, recipe(work, entry=entry, **names))


def test_a_broken_dataset_info_is_named_with_its_line(work):
    names = recipe(work)
    work.write("data/dataset_info.json", '\ufeff{\r\n"mine": {"file_name": "rows.jsonl"},\r\n}')
    assert "dataset_info.json:3: this is not valid JSON" in refusal(work, names)
