"""What every release wrote still opens, resumes and exports. The folders in `releases` are never edited."""

import json
import shutil
import tomllib

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from peft import PeftModel
from transformers import AutoModelForCausalLM

import ltune
from tests.support.release import RELEASES, WRITTEN_IN
from tests.support.runs import column, relative_error, weights

ROOT = RELEASES.parents[1]


@pytest.fixture(params=sorted(path.name for path in RELEASES.iterdir()))
def stored(request, work):
    """The release's own run folder. The working folder gets a copy, with the paths in its config brought up to date."""
    shutil.copytree(RELEASES / request.param, work.path, dirs_exist_ok=True)
    config = work.path / "run/config.yaml"
    config.write_text(config.read_text().replace(str(WRITTEN_IN), str(work.path)))
    return RELEASES / request.param / "run"


def assert_repeats(run, stored):
    for name in ("step", "train/loss", "lr", "tokens", "val/loss"):
        now, then = ([value for value in column(folder, name) if value is not None] for folder in (run, stored))
        assert now == pytest.approx(then, rel=1e-4), name
    assert relative_error(weights(run), weights(stored)) < 1e-3


def test_this_release_is_kept_and_is_small():
    sizes = [path.stat().st_size for path in (RELEASES / ltune.__version__).rglob("*") if path.is_file()]
    assert 0 < sum(sizes) < 10**6


@pytest.mark.parametrize("config", ["config.yaml", "run/config.yaml"])
def test_a_checkpoint_resumes_to_the_same_end(work, stored, config):
    run = work.path / "run"
    (run / "checkpoints/step-000006.ckpt").unlink()
    shutil.copyfile(run / "checkpoints/step-000004.ckpt", run / "checkpoints/last.ckpt")
    work.ltune("fit", "--config", config, "--output_dir", "run", "--ckpt_path", "last")
    assert "Resuming after step 4" in work.stderr
    assert_repeats(run, stored)


@pytest.mark.parametrize("config", ["config.yaml --optimizer.warmup_from_zero true", "run/config.yaml"])
def test_a_config_trains_the_same_run(work, stored, config):
    """By default, the first release wasted its first update on a rate of 0."""
    work.ltune("fit", "--config", *config.split(), "--output_dir", "again")
    assert_repeats(work.path / "again", stored)


def test_a_checkpoint_loads_as_a_module(work, stored):
    """Its base is where the release was written, which has moved."""
    with pytest.raises(ltune.UserError, match="Pass a `config` that names that model"):
        ltune.Module.load_from_checkpoint("run/checkpoints/last.ckpt")
    module = ltune.Module.load_from_checkpoint("run/checkpoints/last.ckpt", config=ltune.read_config("run/config.yaml"))
    assert relative_error(module.state_dict(), weights(stored)) == 0


def test_a_run_evaluates_as_it_did(work, stored):
    then = json.loads((stored / "evaluation.json").read_text())
    now = json.loads(work.ltune("evaluate", "run", "--json"))
    for model in ("base", "tuned"):
        assert now[model].keys() >= then[model].keys()
        assert now[model]["loss"] == pytest.approx(then[model]["loss"], rel=1e-4)


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_exports_what_plain_peft_makes_of_its_adapter(work, stored, finished):
    if not finished:
        shutil.rmtree("run/adapter")
    work.ltune("export", "run", "--format", "merged", "--base", "original")
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), stored / "adapter")
    ids = torch.arange(5, 25)[None]
    ours = AutoModelForCausalLM.from_pretrained("run/merged")
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("edit", ["", "\nMy own notes.\n"])
def test_a_card_gains_new_scores_unless_it_was_edited(work, stored, edit):
    card = work.path / "run/adapter/README.md"
    card.write_text(before := card.read_text() + edit)
    work.ltune("evaluate", "run", "--max_examples", 1)
    assert (card.read_text() == before) == bool(edit)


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
