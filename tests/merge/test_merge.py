"""`ltune merge`, against PEFT's own `add_weighted_adapter` on the whole model."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from ltune.run.merged import METHODS
from ltune.run.run import Run
from tests.support.models import tiny
from tests.support.runs import FULL, Workspace, column, saved_config, slow, sums
from tests.web.test_serve import serving

IDS = torch.arange(5, 40)[None]
OPTIONS = {"model.quantization": None, "data.val_size": 3, "trainer.max_steps": 2}
OTHER_SHAPE = {"r": 4, "alpha": 3, "use_rslora": True, "target_modules": ["q_proj", "embed_tokens"]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("merged"))
    changes = {
        "a": {"export.readme": "About a."},
        "b": {"seed_everything": 1, "model.lora.alpha": 8, "data.train": work.write("b.jsonl", sums(20)[8:])},
        "c": {"model.lora": OTHER_SHAPE},
    }
    return [work.fit(OPTIONS | change, name=name) for name, change in changes.items()]


@pytest.fixture
def runs(work, trained):
    for run in trained:
        shutil.copytree(run, run.name)


def adapted(folder, base=None):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base or tiny()), f"{folder}/adapter")


def by_peft(names, weights, method, **options):
    model = adapted(names[0])
    for name in names[1:]:
        model.load_adapter(f"{name}/adapter", f"of_{name}")
    for config in model.peft_config.values():  # it takes no mix of lists and patterns
        config.target_modules = set(config.target_modules)
    model.add_weighted_adapter(list(model.peft_config), weights, "joined", method, **options)
    model.set_adapter("joined")
    return model


def assert_same_model(ours, theirs):
    torch.testing.assert_close(ours(IDS).logits, theirs(IDS).logits, atol=2e-4, rtol=0)


def changes(folder, base=None):
    """To each of the base's weights."""
    before = AutoModelForCausalLM.from_pretrained(base or tiny()).state_dict()
    return {name: w - before[name] for name, w in adapted(folder, base).merge_and_unload().state_dict().items()}


@pytest.mark.parametrize("method", ["ties", "svd", *slow(*(name for name in METHODS if name not in ("ties", "svd")))])
def test_each_method_gives_pefts_model(work, runs, method):
    prunes = method not in ("cat", "svd", "linear")
    options = {"density": 1.0 if "dare" in method else 0.3} if prunes else {}
    flags = [f"--{key}={value}" for key, value in options.items()]
    work.ltune("merge", "a", "b", "--weights", 0.7, -0.4, "--method", method, *flags)
    assert_same_model(adapted("a+b"), by_peft("ab", [0.7, -0.4], method, **options))


@pytest.mark.parametrize("flags", [[], *slow(["--method", "svd", "--rank", 70])])
def test_by_default_it_is_the_exact_mean_of_adapters_of_any_shape(work, runs, flags):
    work.ltune("merge", "c", "a", "b", "--output", "all", *flags)
    parts = list(map(changes, "abc"))
    mean = {name: sum(part[name] for part in parts) / 3 for name in parts[0]}
    torch.testing.assert_close(changes("all"), mean, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_dare_drops_the_same_values_each_time(work, runs):
    for name in ("first", "second"):
        work.ltune("merge", "a", "b", "--method", "dare_linear", "--output", name)
    assert Run("first").digest == Run("second").digest


@pytest.mark.parametrize(
    "change",
    [
        {"model.name_or_path": "plain", "tokenizer.chat_template": "chatml"},
        *slow({"model.lora.modules_to_save": ["norm"]}, {"model.name_or_path": "gpt2", "model.lora.bias": "all"}),
    ],
    ids=["new tokens", "saved modules", "biases"],
)
def test_what_is_trained_whole_is_merged_too(work, change):
    base = {"plain": tiny(chat=False), "gpt2": tiny("gpt2")}.get(change.get("model.name_or_path"), tiny())
    for name, rate in (("a", 0.01), ("b", 0.03)):
        work.fit(OPTIONS | change | {"model.name_or_path": str(base), "optimizer.lr": rate}, name=name)
    work.ltune("merge", "a", "b", "--weights", 0.25, 0.75)
    a, b, joined = (peft.load_peft_weights(f"{name}/adapter") for name in ("a", "b", "a+b"))
    whole = [key for key in a if "lora_" not in key]
    assert whole
    for key in whole:
        torch.testing.assert_close(joined[key], 0.25 * a[key] + 0.75 * b[key])


def test_every_command_takes_the_result(work, runs):
    assert "(rank 32)" in work.ltune("merge", "a", "b", "--weights", 1, 0, "--output", "made")
    assert {path.name for path in work.path.glob(".*")} == set()
    shutil.rmtree("b")
    shutil.move("made", "moved")
    card = Path("moved/adapter/README.md").read_text()
    assert ("# made\n" in card, "merged from 2 adapters by PEFT's `cat`" in card, "About a" in card) == (
        True,
        True,
        False,
    )

    loss = column(work.path / "a", "val/loss")[-1]
    assert float(work.ltune("validate", "moved").split()[1]) == pytest.approx(loss, rel=1e-4)
    asked = "--prompt", "Hello", "--max_new_tokens", 4
    answer = work.ltune("generate", "a", *asked)
    assert work.ltune("generate", "moved", *asked) == answer
    with serving([work.path / "moved"]) as client:
        messages = [{"role": "user", "content": "Hello"}]
        reply = client.chat.completions.create(model="moved", messages=messages, max_tokens=4, temperature=0)
    assert reply.choices[0].message.content.strip() == answer.strip()

    flags = "--data", work.write("all.jsonl", sums(24)), "--no_base", "--max_new_tokens", 1, "--json"
    left_out = [json.loads(work.ltune("evaluate", run, *flags))["left_out"]["trained on"] for run in ("a", "moved")]
    assert left_out[0] == 7 < 14 <= left_out[1]
    compared = json.loads(work.ltune("compare", "a", "moved", "--json"))
    assert compared["config"]["merge.weights"] == [None, [1, 0]]
    assert "merge" not in compared["config"]
    assert compared["scores"]["loss"]["differences"][1] == pytest.approx(0, abs=1e-4)

    work.ltune("export", "moved", "--format", "merged")
    assert_same_model(AutoModelForCausalLM.from_pretrained("moved/merged"), adapted("a"))
    further = work.fit(OPTIONS | {"model.adapter": "moved"}, name="further")
    assert Run(further).record.baseline["val/loss"] == pytest.approx(loss, rel=1e-4)
    work.ltune("merge", "further", "moved", "--weights", 1, 0)
    assert_same_model(adapted("further+moved"), adapted("further"))
    assert "already holds" in work.refused("fit", "--config", "moved/config.yaml")


@pytest.mark.slow
def test_quantized_runs_on_a_folded_adapter_in_half_precision(work, runs):
    options = {"model.adapter": {"name_or_path": "a", "merge": True}, "model.dtype": "bfloat16", "data.val_size": 3}
    first = work.fit(options, name="first")
    work.fit(options | {"optimizer.lr": 0.001}, name="second")
    work.ltune("merge", "first", "second", "--weights", 1, 0)
    assert float(work.ltune("validate", "first+second").split()[1]) == pytest.approx(
        column(first, "val/loss")[-1], 0.01
    )
    assert saved_config(work.path / "first+second")["model.quantization.type"] == "nf4"
    assert "differ in their base model" in work.refused("merge", "first", "b")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a ./a", "two or more different"),
        ("a b --weights 1", "needs 2 numbers"),
        ("a b --weights 1 nan", "must be finite"),
        ("a b --density 0.5", "is for the methods that prune"),
        ("a b --method ties --density 50", "at most 1"),
        ("a b --rank 8", "is for the methods that end in svd"),
        ("a c --method ties", "these are 16, 4. Use cat or ties_svd"),
        ("a b --output c", "c exists"),
        ("a b --output b/adapter", "is part of a run"),
        ("a train.jsonl", "is not a run folder"),
    ],
)
def test_mistakes_are_named_before_weights_load(work, runs, monkeypatch, arguments, message):
    monkeypatch.delattr("ltune.model.network.Network.load")
    before = set(work.path.rglob("*"))
    assert message in work.refused("merge", *arguments.split())
    assert set(work.path.rglob("*")) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.name_or_path": "other"}, "differ in their base model"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                (FULL, "trained every weight"),
                ({"model.lora.use_dora": True}, "is a DoRA adapter"),
                ({"tokenizer.add_tokens": ["<new>"]}, "differ in their vocabulary"),
                ({"model.lora.modules_to_save": ["norm"]}, "differ in their modules_to_save"),
            )
        ),
    ],
)
def test_runs_that_do_not_fit_together_are_refused(work, runs, change, message):
    base = {"model.name_or_path": str(tiny(initializer_range=0.05))} if "model.name_or_path" in change else {}
    work.fit(OPTIONS | change | base, name="odd")
    assert message in work.refused("merge", "a", "odd")
