"""No name is dropped in silence."""

from contextlib import suppress

import pytest

from ltune.config.recipes.conversion import Conversion
from ltune.config.recipes.foreign import EVERY_OPTION, TABLES
from ltune.errors import UserError
from tests.support.recipes import convert, refusal

BASES = {
    "trl": {"model_name_or_path": "team/m", "dataset_name": "team/d", "use_peft": True},
    "axolotl": {"base_model": "team/m", "datasets": [{"path": "team/d", "type": "chat_template"}], "adapter": "lora"},
    "llamafactory": {"model_name_or_path": "team/m", "dataset": "team/d,team/e", "dataset_dir": "ONLINE"},
}


def outcome(system, names):
    """Nothing, if it is refused."""
    needs = {"output_dir": "out", "max_steps": 3} | ({"val_set_size": 2} if system == "axolotl" else {})
    with suppress(UserError):
        conversion = Conversion(BASES[system] | needs | names, system, None, (), lambda *_: None)
        return conversion.config, conversion.report()


@pytest.mark.parametrize("system", BASES)
def test_each_name_of_a_table_changes_the_config_or_the_report(system):
    values = (
        True,
        False,
        7,
        4,
        "steps",
        "no",
        "keep_end",
        "truncate",
        "dpo",
        "pt",
        "full",
        "interleave_over",
        {"a": 1},
    )
    table, plain = TABLES[system], outcome(system, {})
    lists = " ".join([*table.unmatched, table.speed, table.records]).replace("*", "x").split()
    names = {*table.options, *lists} - BASES[system].keys()

    def is_ignored(name):
        results = (result for value in values if (result := outcome(system, {name: value})))
        return next(results, None) == plain and all(result == plain for result in results)

    assert plain
    assert sorted(filter(is_ignored, names)) == []


def test_what_changes_the_training_is_named_and_speed_takes_one_line(work):
    entry = {"path": "team/d", "type": "chat_template", "roles_to_train": ["user"], "train_on_eos": "turn"}
    names = {"flash_attention": True, "deepspeed": "zero2.json", "plugins": ["axolotl.integrations.liger.LigerPlugin"]}
    names |= {"neftune_noise_alpha": 5, "group_by_length": False, "wandb_entity": "me", "sequence_length": 9}
    names |= {"hub_token": "secret", "optimizer": "muon", "peft_init_lora_weights": False}
    config = convert(work, BASES["axolotl"] | names | {"datasets": [entry]})
    assert [line for line in work.stderr.splitlines() if "Left out" in line or "muon" in line] == [
        "Differs in optimizer: adamw takes the place of muon. optimizer.name takes any class's path.",
        "Left out hub_token: set HF_TOKEN in the environment instead.",
        "Left out neftune_noise_alpha: ltune has no counterpart.",
        "Left out peft_init_lora_weights: ltune has no counterpart.",
        "Left out sequence_length: ltune has no counterpart. Did you mean sequence_len?",
        "Left out datasets[0].roles_to_train: ltune has no counterpart.",
        "Left out what only tunes speed or memory there: LigerPlugin, deepspeed, flash_attention.",
        "Left out what only concerns logs and files: wandb_entity.",
    ]
    assert "secret" not in f"{config}{work.stderr}"


def test_left_out_has_each_name_on_its_own():
    names = {"model_name_or_path": "team/m", "dataset_mixer": {"team/d": 1}, "tf32": True, "lora_r": 4, "lora_alpha": 8}
    conversion = Conversion(names | {"report_to": ["aim"]}, "handbook", 1, ["tf32"], lambda *_: None)
    assert conversion.left_out.keys() == {"tf32", "lora_r", "lora_alpha", "report_to aim"}
    assert "Left out lora_r, lora_alpha: LoRA is off." in conversion.report()


def test_a_stated_objective_is_not_overruled(work):
    assert "Remove --objective" in refusal(work, BASES["axolotl"], "--objective", "dpo")


def test_a_name_that_trainers_share_leads_to_one_key():
    assert {(name, o.key) for table in TABLES.values() for name, o in table.options.items()} == {
        (name, option.key) for name, option in EVERY_OPTION.items()
    }
