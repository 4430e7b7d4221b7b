"""The Alignment Handbook's recipes that run TRL's scripts, and those of SimPO's repository."""

import math

import pytest

from tests.support.models import TEMPLATE, tiny
from tests.support.recipes import convert, objective, refusal, samples, turn
from tests.support.runs import chat, column, jsonl, pairs

PAIRS = {"dataset_mixer": {"pairs.jsonl": 1.0}, "dataset_splits": ["train_prefs"], "output_dir": "out"}


def recipe(**names):
    return {"model_name_or_path": str(tiny())} | names


def test_a_dataset_by_name_trains_whole_chats_unpacked_in_the_recipes_template(work, hub):
    hub.add("team/chats", {f"{split}.jsonl": jsonl([chat(split, "Yes")]).encode() for split in ("train", "test")})
    names = {"dataset_name": "team/chats", "dataset_test_split": "test", "eval_strategy": "epoch"}
    config = convert(work, recipe(**names, chat_template=TEMPLATE.replace("<|im_start|>", "<|im_start|>#")))
    expected = {"data.val": [{"path": "team/chats", "split": "test"}], "data.packing": False, "optimizer.lr": 2e-5}
    assert config.items() >= expected.items()
    assert samples(work)[0].endswith("#user\ntrain<|im_end|>\n<|im_start|>#assistant\nYes<|im_end|>]")


def test_a_mixture_trains_its_answers_with_each_rows_template_variables(work, hub):
    row = chat("Sum?", "Seven") | {"chat_template_kwargs": {"mode": "Be brief. "}, "source": "mine"}
    hub.add("team/chats", {"train.jsonl": jsonl([row] * 2).encode()})
    mixture = {"datasets": [{"id": "team/chats", "columns": ["messages", "chat_template_kwargs"], "weight": 1.0}]}
    names = {"assistant_only_loss": True, "packing": True, "packing_strategy": "ffd", "eos_token": "<|im_end|>"}
    config = convert(work, recipe(**names, dataset_mixture=mixture, chat_template="{{ mode }}" + TEMPLATE))
    assert config["data.packing"]
    assert samples(work) == ["Be brief. <s>" + turn("user", "Sum?") + turn("assistant", "Seven", True)]


def test_rows_that_are_out_of_reach_must_turn_out_to_be_chats(work, hub):
    convert(work, recipe(dataset_name="team/later", chat_template=TEMPLATE))
    hub.add("team/later", {"train.jsonl": jsonl([{"prompt": "Sum?", "completion": "Seven"}]).encode()})
    assert "messages" in work.refused("inspect", "--config", "converted.yaml")


@pytest.mark.parametrize(
    ("names", "beta", "gamma"),
    [
        ({"beta": 2.5, "gamma_beta_ratio": 0.55}, 2.5, 1.375),
        ({"gamma": 1.6, "loss_type": "sigmoid"}, 2.0, 1.6),
        ({"beta": 10, "output_dir": "outputs/llama-simpo-v2"}, 10, 2.5),
    ],
)
def test_simpos_recipes_are_simpo(work, names, beta, gamma):
    assert objective(convert(work, recipe(**PAIRS | names))) == {"name": "simpo", "beta": beta, "gamma": gamma}


def test_a_recipe_with_rmsprop_trains_with_it(work):
    work.write("pairs.jsonl", pairs(4))
    config = convert(work, recipe(**PAIRS, optim="rmsprop", max_steps=1))
    assert config["optimizer.name"] == "torch.optim.RMSprop"
    work.ltune("fit", "--config", "converted.yaml", "--trainer.accelerator", "cpu")
    assert column(work.path / "out", "train/loss") == pytest.approx([math.log(2)])


def test_a_loss_that_ltune_lacks_converts_once_it_is_a_class(work):
    assert "set loss_type to its dotted path" in refusal(work, recipe(**PAIRS, loss_type="apo_zero"))
    assert objective(convert(work, recipe(**PAIRS, loss_type="mine.APO"))) == {"name": "mine.APO", "beta": 0.1}
