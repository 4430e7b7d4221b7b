"""What every release wrote still opens, resumes and exports. The folders in `releases` are never edited."""

import json
import re
import shutil
import tomllib

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from peft import PeftModel
from pyarrow import parquet
from transformers import AutoModelForCausalLM

import ltune
from tests.support.release import RELEASES, WRITTEN_IN
from tests.support.runs import column, pairs, relative_error, saved_config, weights

ROOT = RELEASES.parents[1]
RUNS = sorted(str(path.parent.relative_to(RELEASES)) for path in RELEASES.glob("*/*/run.json"))
TWINS, DPO, IMPLICIT, MISREAD, STREAM = OUTDATED = [
    f"0.1.0-94dd872/{name}" for name in ("run", "dpo", "implicit", "misread", "stream")
]
"""That release's own code wrote these, on data that it split, scored or read otherwise than today's does."""
EXACT = [name for name in RUNS if name != MISREAD]
SUPERVISED = [name for name in RUNS if name.endswith("/run")]


@pytest.fixture
def stored(name, work):
    """The release's own run folder. The working folder gets a copy, with its configs' paths brought up to date."""
    shutil.copytree((RELEASES / name).parent, work.path, dirs_exist_ok=True)
    for config in work.path.glob("*/config.yaml"):
        config.write_text(config.read_text().replace(str(WRITTEN_IN), str(work.path)))
    return RELEASES / name


def first_config(stored):
    return "config.yaml" if stored.name == "run" else f"{stored.name}.yaml"


def predicted_rows(run):
    return [json.loads(line)["line"] - 1 for line in (run / "predictions.jsonl").read_text().splitlines()]


def interrupt(run):
    (run / "checkpoints/step-000006.ckpt").unlink()
    (run / "checkpoints/last.ckpt").unlink()
    shutil.copyfile(run / "checkpoints/step-000004.ckpt", run / "checkpoints/last.ckpt")


def resume(work, stored, *flags, config=None):
    config = config or f"{stored.name}/config.yaml"
    work.ltune("fit", "--config", config, "--output_dir", stored.name, "--ckpt_path", "last", *flags)
    return work.path / stored.name


def assert_repeats(run, stored):
    for name in ("step", "train/loss", "lr", "tokens", "val/loss"):
        now, then = ([value for value in column(folder, name) if value is not None] for folder in (run, stored))
        assert now == pytest.approx(then, rel=1e-4), name
    assert relative_error(weights(run), weights(stored)) < 1e-3


def test_this_release_is_kept_and_is_small():
    sizes = [path.stat().st_size for path in (RELEASES / ltune.__version__).rglob("*") if path.is_file()]
    assert 0 < sum(sizes) < 10**6


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("is_saved", [True, False])
def test_a_checkpoint_resumes_to_the_same_end(work, stored, is_saved):
    interrupt(work.path / stored.name)
    run = resume(work, stored, config=None if is_saved else first_config(stored))
    assert "Resuming after step 4" in work.stderr
    assert "misread some" not in work.stderr
    assert_repeats(run, stored)


@pytest.mark.parametrize("name", [name for name in SUPERVISED if name != TWINS])
@pytest.mark.parametrize("is_saved", [True, False])
def test_a_config_trains_the_same_run(work, stored, name, is_saved):
    """By default, the first release wasted its first update on a rate of 0."""
    first = ["config.yaml", *["--optimizer.warmup_from_zero=true"] * name.startswith("0.1.0/")]
    work.ltune("fit", "--config", *(["run/config.yaml"] if is_saved else first), "--output_dir", "again")
    assert_repeats(work.path / "again", stored)


@pytest.mark.parametrize("name", [TWINS])
def test_an_old_run_keeps_the_rows_that_it_held_out_and_a_new_one_parts_no_twins(work, stored):
    then = predicted_rows(stored)
    interrupt(work.path / "run")
    for flags in ([], ["--trainer.max_epochs", 3]):
        assert ltune.Run(resume(work, stored, *flags, config="config.yaml")).record.held_out == [then]
    work.ltune("fit", "--config", "run/config.yaml", "--output_dir", "again", "--trainer.max_steps", 1)
    (now,) = ltune.Run("again").record.held_out
    assert len({row % 8 for row in now}) == 2 < len({row % 8 for row in then})


@pytest.mark.parametrize("name", [IMPLICIT])
def test_what_a_run_took_unasked_is_written_down_when_it_resumes(work, stored):
    saved = saved_config(resume(work, stored, "--trainer.max_epochs", 3))
    assert saved["data.train"] == [{"path": str(work.path / "sheets/*.csv"), "split": "all", "encoding": "cp1252"}]
    assert saved["data.val"] == [{"path": str(work.path / "sheets"), "split": "test", "encoding": "cp1252"}]
    assert saved["trainer.gradient_clip_val"] is None
    resume(work, stored, "--trainer.max_epochs", 4, config="implicit.yaml")
    assert "Resuming after step 9" in work.stderr
    assert "split" in work.refused("fit", "--config", "implicit.yaml", "--output_dir", "again")


@pytest.mark.parametrize("name", [MISREAD])
def test_a_run_that_misread_its_data_goes_on_with_the_right_tokens(work, stored):
    assert "val/loss" in work.ltune("validate", "misread")
    interrupt(work.path / "misread")
    run = resume(work, stored)
    assert "Resuming after step 4" in work.stderr
    assert "goes on from the stored state, with the right tokens" in work.stderr
    record = ltune.Run(run).record
    assert [True, "0.1<|im_end|>"] in record.sample
    assert record.held_out == [predicted_rows(stored)]
    assert column(run, "train/loss")[:4] == column(stored, "train/loss")[:4]
    assert column(run, "lr") == pytest.approx(column(stored, "lr"))


@pytest.mark.parametrize("name", [DPO])
def test_where_other_rows_can_be_used_today_the_untrained_prompts_are_held_out(work, stored):
    """That release trained a list of answers as one text. Without that row, its draw would fall on other rows."""
    work.ltune("fit", "--config", "dpo.yaml", "--output_dir", "same", "--ckpt_path", "dpo/checkpoints/last.ckpt")
    held = ltune.Run("same").record.held_out
    bad = min({*range(14)} - {*held[0]})
    work.write("pairs.jsonl", [row | {"rejected": ["A", "B"]} if n == bad else row for n, row in enumerate(pairs(14))])
    run = resume(work, stored, "--trainer.max_epochs", 3, "--data.on_error", "skip")
    assert ltune.Run(run).record.held_out == held
    assert "with the right tokens" in work.stderr


@pytest.mark.parametrize("name", [TWINS, MISREAD])
def test_an_edit_is_not_taken_for_a_corrected_misreading(work, stored):
    work.write("train.jsonl", (work.path / "train.jsonl").read_text().replace("It is", "It was"))
    parquet.write_table(parquet.read_table("tenths.parquet")[:13], "tenths.parquet")
    assert "has changed since the run" in work.refused("validate", stored.name)
    with pytest.raises(ltune.UserError, match="belongs to a run with other settings"):
        resume(work, stored)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_loads_as_a_module(work, stored):
    """Its base is where the release was written, which has moved."""
    path, config = f"{stored.name}/checkpoints/last.ckpt", ltune.read_config(f"{stored.name}/config.yaml")
    with pytest.raises(ltune.UserError, match="Pass a `config` that names that model"):
        ltune.Module.load_from_checkpoint(path)
    assert relative_error(ltune.Module.load_from_checkpoint(path, config=config).state_dict(), weights(stored)) == 0


@pytest.mark.parametrize("name", [name for name in EXACT if name != STREAM])
def test_a_run_validates_as_it_did(work, stored):
    assert float(work.ltune("validate", stored.name).split()[1]) == pytest.approx(column(stored, "val/loss")[-1], 1e-4)


@pytest.mark.parametrize("name", [name for name in RUNS if name not in OUTDATED])
def test_a_run_evaluates_as_it_did(work, stored):
    then = json.loads((stored / "evaluation.json").read_text())
    now = json.loads(work.ltune("evaluate", stored.name, "--json"))
    for model in ("base", "tuned"):
        assert now[model].keys() >= then[model].keys()
        assert now[model]["loss"] == pytest.approx(then[model]["loss"], rel=1e-4)


@pytest.mark.parametrize("name", SUPERVISED)
def test_a_run_compares_by_its_stored_scores_and_merges_with_its_held_out_rows(work, stored):
    shutil.copytree("run", "twin")
    assert re.search(r"\nExact match +\+0.0% .* higher\n", work.ltune("compare", "run", "twin"))
    work.ltune("merge", "run", "twin")
    assert float(work.ltune("validate", "run+twin").split()[1]) == pytest.approx(column(stored, "val/loss")[-1], 1e-4)


@pytest.mark.parametrize("name", [TWINS, IMPLICIT, MISREAD])
def test_a_run_whose_scores_were_wrong_evaluates_on_its_own_rows(work, stored):
    work.ltune("evaluate", stored.name, "--max_new_tokens", 1)
    if stored.name == "implicit":
        assert "Café 8" in (work.path / "implicit/predictions.jsonl").read_text()
    else:
        assert set() < {*predicted_rows(work.path / stored.name)} <= {*predicted_rows(stored)}


@pytest.mark.parametrize("name", [DPO])
def test_a_preference_run_evaluates_as_it_did_on_the_same_rows(work, stored):
    """Its parent was trained on the prompt of one of its two held-out rows, which that release counted."""
    then = json.loads((stored / "evaluation.json").read_text())
    assert json.loads(work.ltune("evaluate", "dpo", "--json"))["left_out"] == {"trained on": 1}
    (work.path / "dpo/parent/prompts.npy").unlink()
    now = json.loads(work.ltune("evaluate", "dpo", "--json"))
    for model in ("base", "tuned"):
        assert now[model]["loss"] == pytest.approx(then[model]["loss"], rel=1e-4)


@pytest.mark.parametrize(("name", "finished"), [*((name, True) for name in RUNS), *((n, False) for n in SUPERVISED)])
def test_a_run_exports_what_plain_peft_makes_of_its_adapter(work, stored, finished):
    if not finished:
        shutil.rmtree("run/adapter")
    work.ltune("export", stored.name, "--format", "merged", "--base", "original")
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), stored / "adapter")
    ids = torch.arange(5, 25)[None]
    ours = AutoModelForCausalLM.from_pretrained(f"{stored.name}/merged")
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SUPERVISED)
@pytest.mark.parametrize("edit", ["", "\nMy own notes.\n"])
def test_a_card_gains_new_scores_unless_it_was_edited(work, stored, edit):
    card = work.path / "run/adapter/README.md"
    card.write_text(before := card.read_text() + edit)
    work.ltune("evaluate", "run", "--max_examples", 1)
    assert (card.read_text() == before) == bool(edit)


@pytest.mark.parametrize("name", SUPERVISED)
def test_a_run_exports_as_gguf(work, stored):
    work.ltune("export", "run", "--format", "gguf")
    assert (work.path / "run/gguf/model-f16.gguf").read_bytes()[:4] == b"GGUF"
    assert 'SYSTEM """Add."""' in (work.path / "run/gguf/Modelfile").read_text()


def test_every_dependency_range_starts_at_a_version_that_is_tested():
    lines = [line for line in (ROOT / "constraints-oldest.txt").read_text().splitlines() if not line.startswith("#")]
    tested = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for requirement in map(Requirement, [*project["dependencies"], *extras["gguf"], *extras["tensorboard"]]):
        floors = [part.version for part in requirement.specifier if part.operator == ">="]
        assert floors == [tested[canonicalize_name(requirement.name)]], requirement


@pytest.mark.parametrize("name", [TWINS])
def test_a_sweep_goes_on_with_the_defaults_and_the_held_out_rows_that_it_began_with(work, stored):
    """The release's run stands for its one trial, and that run's learning rate for a default of that time."""
    trial = shutil.move(work.path / "run", work.path / "1-seed_everything=42")
    interrupt(trial)
    record = json.loads((stored / "run.json").read_text()) | {"exported_step": None}
    work.write(trial / "run.json", json.dumps(record))
    data = [record["data_fingerprint"], torch.load(trial / "checkpoints/last.ckpt")["ltune"]["best_on"]]
    identity = {"optimizer.lr": 0.01, "optimizer.warmup_from_zero": "auto", "the contents of its data": [data]}
    state = {"format_version": 1, "identity": identity, "date": None, "marks": {trial.name: {}}}
    work.write("sweep.json", json.dumps(state))
    for _ in range(2):  # the second time from the file that the first has written
        work.ltune("sweep", "-c", "config.yaml", "--over=seed_everything=42", "--optimizer.lr=auto", "--output_dir=.")
    assert_repeats(trial, stored)
