"""The user's own parts keep ltune's promises, and the examples of the Extending page run."""

import json
import sys
from dataclasses import replace

import pytest
import torch
import transformers

import ltune
from ltune.model import network
from tests.model.test_update import batch
from tests.support.callbacks import named
from tests.support.models import tiny
from tests.support.reference import DOCS
from tests.support.runs import (
    FULL,
    PLAIN,
    SGD,
    assert_same_run,
    assert_same_updates,
    column,
    pairs,
    relative_error,
    weights,
)

FOCAL = {"objective": {"name": "examples.losses.Focal", "gamma": 200}}
EVERYTHING = FOCAL | {
    "module": {"class_path": "examples.training.Watched", "init_args": {"momentum": 0.5}},
    "datamodule": "examples.rows.ShortFirst",
    "data.transform": "examples.rows.tidy",
    "data.val": "train.jsonl",
    "optimizer.schedule": "examples.training.staircase",
    "optimizer.warmup_steps": 0,
    "trainer.max_epochs": 2,
}


def test_an_objective_gives_the_update_of_a_plain_loop(work):
    options = FULL | SGD | FOCAL | {"trainer.max_steps": 1, "trainer.gradient_clip_val": 0}
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    inputs = batch(next(iter(work.data(options).epochs())).examples)
    labels = inputs.pop("labels")[:, 1:]
    losses = torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].mT, labels, reduction="none")[labels >= 0]
    loss = ((1 - (-losses).exp()) ** 200 * losses).mean()
    loss.backward()
    run = work.fit(options | {"data.micro_batch_tokens": 50})
    assert column(run, "train/loss") == pytest.approx([loss.item()], rel=1e-4)
    moves = {name: (weight.detach() - weights(run)[name]) / 0.1 for name, weight in model.named_parameters()}
    assert relative_error(moves, {name: weight.grad for name, weight in model.named_parameters()}) < 1e-3


def test_all_parts_together_give_the_same_update_and_resume_exactly(work):
    whole = work.fit(EVERYTHING, name="whole")
    assert column(whole, "lr") == [0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025]
    assert [value is not None for value in column(whole, "val/weight_norm")] == [False, False, True] * 2
    assert column(whole, "tokens")[0] < column(whole, "tokens")[1]
    assert_same_updates(work.fit(EVERYTHING | PLAIN | {"data.micro_batch_size": 1}, name="other"), whole)
    with pytest.raises(SystemExit):
        work.fit(EVERYTHING | named("Signal", step=2))
    assert_same_run(work.fit(EVERYTHING, "--ckpt_path", "last"), whole)
    assert work.inspect(EVERYTHING)["steps"] == 6


@pytest.mark.parametrize(
    "constructor",
    [
        "(self, settings, size: int = 1): super().__init__(settings)",
        "(self, size: int = 1, **more): super().__init__(**more)",
    ],
)
def test_the_trainers_keys_reach_a_subclass_however_it_is_made(work, constructor):
    work.plug(f"class Mine(ltune.Module):\n def __init__{constructor}; assert size == 3")
    module = {"class_path": "mine.Mine", "init_args": {"size": 3}}
    run = work.fit({"module": module, "trainer.accumulate_grad_batches": 3})
    assert column(run, "step") == [1]
    assert sys.modules["mine"].Mine.load_from_checkpoint(run / "checkpoints/last.ckpt").step_size == 12


def test_a_pairwise_loss_of_ones_own(work):
    data = {"data.train": work.write("pairs.jsonl", pairs(4)), "data.cache_dir": "cache"}  # no other run's rounding
    run = work.fit({"objective": "examples.losses.Hinge"} | data)
    assert column(run, "train/loss") == [1]


def test_the_extending_page_shows_the_examples_as_they_are():
    sources = "".join(path.read_text() for path in (DOCS.parent / "examples").glob("*.py"))
    blocks = [part.partition("```")[0] for part in (DOCS / "extending.md").read_text().split("```python\n")[1:]]
    assert len(blocks) >= 5
    assert [block for block in blocks if block not in sources] == []


def test_any_optimizer_class_and_scheduler_class_act_as_in_torch(work):
    options = FULL | {
        "optimizer.name": "torch.optim.RMSprop",
        "optimizer.kwargs": {"alpha": 0.9, "eps": 1e-3},
        "optimizer.lr": 1e-3,
        "optimizer.schedule": "torch.optim.lr_scheduler.ExponentialLR",
        "optimizer.schedule_kwargs": {"gamma": 0.5},
        "optimizer.warmup_steps": 0,
        "trainer.gradient_clip_val": 0,
    }
    run, model = work.fit(options), transformers.AutoModelForCausalLM.from_pretrained(tiny())
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3, alpha=0.9, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in work.data(options).epochs():
        model.zero_grad()
        model(**batch(step.examples)).loss.backward()
        optimizer.step()
        scheduler.step()
    assert relative_error(weights(run), {k: v.detach() for k, v in model.named_parameters()}) < 1e-6
    memory = work.inspect(options)["memory"]
    assert memory["optimizer"] == pytest.approx(2 * memory["weights"], rel=0.01)


def test_opening_a_run_imports_none_of_its_code_unless_asked(work):
    work.plug(
        """
        class Loss(ltune.Objective):
            def sums(self, output): return {"loss": -2 * output.token_log_probs.sum()}
        class Mine(ltune.Module): ...
        class Optimizer(torch.optim.SGD): ...
        def same(row): return row
        """
    )
    options = {"objective": "mine.Loss", "module": "mine.Mine", "optimizer.name": "mine.Optimizer", "data.val_size": 2}
    run = work.fit(options | {"trainer.max_steps": 1})
    assert "--trust_code" in work.stdout
    hidden = "{x: {class_path: mine.Loss}}"  # which the parser would build, wherever it stands
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("schedule_kwargs: {}", f"schedule_kwargs: {hidden}"))
    del sys.modules["mine"]
    work.ltune("generate", run, "--prompt", "Hello", "--max_new_tokens", 2)
    work.ltune("export", run, "--format", "merged")
    work.ltune("validate", run)
    plain = json.loads(work.ltune("evaluate", run, "--json", "--max_new_tokens", 1))["tuned"]["next_token"]
    assert "the loss here is next_token" in work.stderr
    config.write_text(config.read_text().replace("transform: null", "transform: mine.same"))
    assert "--trust_code" in work.refused("evaluate", run)
    assert "mine" not in sys.modules
    own = json.loads(work.ltune("evaluate", run, "--json", "--max_new_tokens", 1, "--trust_code"))["tuned"]["loss"]
    assert own == pytest.approx(2 * plain)


FAULTS = """
class NoSums(ltune.Objective): ...
class OtherKey(ltune.Objective):
    def sums(self, output): return {"focal": output.token_log_probs.sum()}
class NotSummed(ltune.Objective):
    def sums(self, output): return {"loss": output.token_log_probs}
class Typo(ltune.Objective):
    def sums(self, output): return {"loss": output.logprobs.sum()}
class NoConfig(ltune.Module):
    def __init__(self): ...
class Short(ltune.DataModule):
    def order(self, epoch): return [0]
def lonely(step): return 1
class Mean(ltune.Objective):
    def sums(self, output): return {"loss": -output.token_log_probs.mean()}
class Clips(ltune.Module):
    def configure_gradient_clipping(self, *arguments): ...
class KeepsNone(ltune.Objective):
    def sums(self, output): return {"loss": -output.token_log_probs.sum()}
    def prepare(self, examples, models): return []
class Skips(ltune.Module):
    def training_step(self, batch, batch_idx): return None if batch_idx else super().training_step(batch)
class OwnValidation(ltune.Module):
    def validation_step(self, batch, batch_idx): ...
"""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "yours.Loss"}, "objective: there is no module yours. Put yours.py in"),
        ({"objective": "mine.Typoo"}, "has no Typoo. Did you mean Typo?"),
        ({"objective": "mine.lonely"}, "must be a subclass of ltune.Objective"),
        ({"objective": "mine.NoSums"}, "needs a method sums"),
        ({"objective": "mine.OtherKey"}, "keys of its weights: loss"),
        ({"objective": "mine.NotSummed"}, "as one number"),
        ({"objective": "mine.Mean"}, "the same loss for twice the rows"),
        ({"module": "mine.Clips"}, "never calls Clips.configure_gradient_clipping"),
        ({"objective": "mine.Typo"}, "no attribute 'logprobs' (mine.py:9)"),
        ({"objective": {"gamma": 2}}, "has arguments but no name"),
        ({"module": "Mine"}, "module must be a dotted path"),
        ({"module": "mine.Short"}, "must be a subclass of ltune.Module"),
        ({"module": "mine.NoConfig"}, "mine.NoConfig(config) cannot be called"),
        ({"datamodule": "mine.Short"}, "order must give 10 indices"),
        ({"optimizer.name": "torch.optim.RMSProp"}, "Did you mean RMSprop?"),
        ({"optimizer.name": "torch.optim.RMSprop", "optimizer.kwargs": {"alfa": 1}}, "Did you mean alpha?"),
        ({"optimizer.name": "torch.optim.Rprop", "optimizer.weight_decay": 0.1}, "takes no weight_decay"),
        ({"optimizer.name": "torch.optim.SparseAdam"}, "an update by torch.optim.SparseAdam fails"),
        ({"optimizer.name": "torch.optim.Adafactor", "trainer.strategy": "fsdp"}, "fsdp cannot run the optimizer"),
        ({"optimizer.kwargs": {"lr": 1}}, "Move it to optimizer.lr"),
        ({"optimizer.schedule": "mine.lonely"}, "mine.lonely(step, total_steps) cannot be called"),
        ({"optimizer.schedule": "torch.optim.lr_scheduler.ReduceLROnPlateau"}, "needs a metric"),
    ],
)
def test_a_wrong_part_is_a_short_error_before_weights_load(work, monkeypatch, options, message):
    work.plug(FAULTS)
    monkeypatch.delattr(network, "load_base")
    error = work.fit_error(options)
    assert message in error
    assert len(error) < 450


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "mine.KeepsNone"}, "prepare left no example"),
        ({"module": "mine.Skips"}, "Skips.training_step must call super().training_step"),
        ({"module": "mine.OwnValidation", "data.val_size": 2}, "must call super().validation_step"),
    ],
)
def test_a_part_that_leaves_a_batch_out_stops_the_run(work, options, message):
    work.plug(FAULTS)
    assert message in work.fit_error(options)


def test_a_file_that_does_not_import_is_named_with_its_line(work):
    work.plug("import not_installed")
    assert "No module named 'not_installed' (mine.py:2)" in work.fit_error({"module": "mine.Mine"})


def test_old_configs_read_as_before():
    config = ltune.Config(ltune.ModelConfig("m"), ltune.DataConfig("d"))
    assert config.objective == "next_token"
    assert replace(config, objective={"name": "llama2vec"}).objective == "llama2vec"
    assert ltune.OptimizerConfig().lr == "auto"
