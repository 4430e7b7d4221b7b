"""No name is dropped in silence."""

from contextlib import suppress

import pytest

from ltune.convert.conversion import convert as translate
from ltune.convert.foreign import EVERY_OPTION, TABLES
from ltune.errors import UserError
from tests.support.recipes import convert, refusal
from tests.support.runs import pairs

BASES = {
    "trl": {"model_name_or_path": "team/m", "dataset_name": "team/d", "use_peft": True},
    "axolotl": {"base_model": "team/m", "datasets": [{"path": "team/d", "type": "chat_template"}], "adapter": "lora"},
    "llamafactory": {"model_name_or_path": "team/m", "dataset": "team/d,team/e", "dataset_dir": "ONLINE"},
}
PAIRS = {"model_name_or_path": "team/m", "dataset_mixer": {"team/d": 1}, "beta": 2}


@pytest.fixture
def chats(monkeypatch):
    """A dense model and rows of chats, without the time that looking them up takes."""
    monkeypatch.setattr("ltune.convert.lookups._model_file", lambda *names: "{}" if "config.json" in names else "")
    monkeypatch.setattr("ltune.convert.lookups.read_row", lambda _: {"messages": []})


def outcome(system, names):
    """Nothing, if it is refused."""
    needs = {"output_dir": "out", "max_steps": 3} | ({"val_set_size": 2} if system == "axolotl" else {})
    with suppress(UserError):
        conversion = translate(BASES[system] | needs | names, system)
        return conversion.config, conversion.report()


@pytest.mark.parametrize("system", BASES)
def test_each_name_of_a_table_changes_the_config_or_the_report(chats, system):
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
    entry = {"path": "team/d", "type": "chat_template", "drop_system_message": True, "train_on_eos": "turn"}
    names = {"flash_attention": True, "deepspeed": "zero2.json", "plugins": ["axolotl.integrations.liger.LigerPlugin"]}
    names |= {"neftune_noise_alpha": 5, "group_by_length": False, "wandb_entity": "me", "sequence_length": 9}
    names |= {"hub_token": "secret", "optimizer": "adamw_torch_4bit", "peft_autocast_adapter_dtype": False}
    config = convert(work, BASES["axolotl"] | names | {"datasets": [entry]})
    assert [line for line in work.stderr.splitlines() if "Left out" in line or "4bit" in line] == [
        "Differs in optimizer: adamw_8bit takes the place of adamw_torch_4bit.",
        "Left out hub_token: set HF_TOKEN in the environment instead.",
        "Left out neftune_noise_alpha: ltune has no counterpart.",
        "Left out peft_autocast_adapter_dtype: ltune has no counterpart.",
        "Left out sequence_length: ltune has no counterpart. Did you mean sequence_len?",
        "Left out datasets[0].drop_system_message: ltune has no counterpart.",
        "Left out what only tunes speed or memory there: LigerPlugin, deepspeed, flash_attention.",
        "Left out what only concerns logs and files: wandb_entity.",
    ]
    assert "secret" not in f"{config}{work.stderr}"


@pytest.mark.parametrize("system", BASES)
def test_a_name_that_turns_on_another_method_is_refused_unless_it_is_off(chats, system):
    for name in " ".join(TABLES[system].methods).split():
        assert outcome(system, {name: 0.5}) is None, name
        assert outcome(system, {name: TABLES[system].neutral.get(name, [False])[0]}) == outcome(system, {}), name


@pytest.mark.parametrize(
    ("base", "names", "message"),
    [
        (BASES["axolotl"], {"kd_trainer": True, "kd_alpha": 0.9}, "the recipe names none. Add --teacher"),
        (BASES["axolotl"], {"plugins": ["axolotl.integrations.spectrum.SpectrumPlugin"]}, "what SpectrumPlugin does"),
        (BASES["axolotl"], {"unfrozen_parameters": ["^lm_head"]}, "training some of the layers"),
        (BASES["axolotl"], {"optimizer": "muon"}, "muon is an optimizer that ltune does not have"),
        (BASES["axolotl"], {"optimizer": "galore_adamw_8bit"}, "is an optimizer that ltune does not have"),
        (BASES["axolotl"], {"rl": "simpo"}, "CPO-SimPO"),
        (BASES["axolotl"], {"rl": "ipo", "rpo_alpha": 1}, "rpo_alpha asks for ipo with an NLL term"),
        (BASES["llamafactory"], {"use_galore": True}, "use_galore asks for GaLore"),
        (BASES["trl"], {"loss_type": "dft"}, "dynamic fine-tuning"),
        (BASES["trl"], {"beta": 0.1, "output_dir": "qwen-cpo"}, "a recipe of cpo"),
        (BASES["trl"], {"loss_type": "simpo", "cpo_alpha": 0, "label_smoothing": 0.1}, "SimPO with label smoothing"),
        (BASES["trl"], {"packing": False, "simpo_gamma": 1}, "simpo_gamma is for simpo"),
        (PAIRS, {"gamma_beta_ratio": 0.5, "sft_weight": 0.1}, "sft_weight asks for SimPO with an NLL term"),
        (PAIRS, {"gamma_beta_ratio": 0.5, "loss_type": "hinge"}, "SimPO with a hinge loss"),
        (PAIRS, {"sync_ref_model": True}, "TR-DPO"),
        (PAIRS, {"output_dir": "zephyr-kto"}, "no script for kto"),
        (PAIRS, {"tdpo_alpha": 0.5}, "If that is for a method that ltune lacks, the rest would train by another"),
    ],
)
def test_another_method_is_never_left_out(work, base, names, message):
    assert message in refusal(work, base | names, "--rows", work.write("rows.jsonl", pairs(1)))


def test_simpos_options_overrule_a_stated_objective(work):
    assert "options of SimPO" in refusal(work, PAIRS | {"gamma_beta_ratio": 0.5}, "--objective", "dpo")


def test_left_out_has_each_name_on_its_own(chats):
    names = {"model_name_or_path": "team/m", "dataset_mixer": {"team/d": 1}, "tf32": True, "lora_r": 4, "lora_alpha": 8}
    conversion = translate(names | {"report_to": ["aim"]}, "handbook", 1)
    assert {*conversion.left_out, *conversion.speed} == {"tf32", "lora_r", "lora_alpha", "report_to aim"}
    assert "Left out lora_r, lora_alpha: LoRA is off." in conversion.report()


def test_a_stated_objective_is_not_overruled(work):
    assert "Remove --objective" in refusal(work, BASES["axolotl"], "--objective", "dpo")


def test_a_name_that_trainers_share_leads_to_one_key():
    assert {(name, o.key) for table in TABLES.values() for name, o in table.options.items()} == {
        (name, option.key) for name, option in EVERY_OPTION.items()
    }
