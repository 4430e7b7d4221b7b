"""A run's code runs only under --trust_code, and no score is made up without it."""

import json
import shutil
import sys

import pytest

import ltune
from ltune.web.serving.models import open_runs
from tests.support.models import tiny
from tests.support.runs import column

BRIEF = ("--max_new_tokens", 1)


def test_a_models_own_code_needs_trust(work):
    base, ran = shutil.copytree(tiny(), work.path / "base"), work.path / "ran"
    config = json.loads((base / "config.json").read_text()) | {"model_type": "trusted"}
    classes = {"AutoConfig": "trusted.Config", "AutoModelForCausalLM": "trusted.Model"}
    work.write("base/config.json", json.dumps(config | {"auto_map": classes}))
    work.write(
        "base/trusted.py",
        "import pathlib, transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'trusted'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
        f"    def post_init(self):\n        pathlib.Path({str(ran)!r}).touch()\n        super().post_init()\n",
    )
    options = {"model.name_or_path": str(base), "model.trust_remote_code": True, "data.val_size": 2}
    run = work.fit(options | {"trainer.max_steps": 1, "model.quantization": None})
    ran.unlink()
    for command in ("generate --prompt Hi", "chat", "evaluate", "validate", "export --format merged"):
        name, *flags = command.split()
        assert "--trust_code" in work.refused(name, run, *flags), command
    for opening in (lambda: open_runs([str(run)]), lambda: ltune.embed(ltune.Run(run), ["a"])):
        with pytest.raises(ltune.UserError, match="trust_code"):
            opening()
    work.ltune("compare", run, shutil.copytree(run, "copy"))
    assert not ran.exists()
    assert list(open_runs([str(run)], trust_code=True)) == ["run"]
    work.ltune("generate", run, "--prompt", "Hi", "--trust_code", *BRIEF)
    assert ran.exists()


def test_a_transform_is_applied_or_its_rows_are_refused(work):
    work.plug("def shout(row): return None if row['prompt'] == 'skip' else row | {'prompt': row['prompt'].upper()}")
    run = work.fit({"data.transform": "mine.shout", "trainer.max_steps": 1})
    rows = work.write("new.jsonl", [{"prompt": text, "response": "a"} for text in ("quiet", "skip")])
    del sys.modules["mine"]
    assert "mine.shout" in work.refused("evaluate", run, "--data", rows)
    assert "mine.shout" in work.refused("generate", run, "--input", rows)
    assert json.loads(work.ltune("generate", run, "--input", work.write("a.txt", "as is"), *BRIEF))["prompt"] == "as is"
    assert "mine" not in sys.modules
    assert json.loads(work.ltune("generate", run, "--input", rows, "--trust_code", *BRIEF))["prompt"] == "QUIET"
    results = json.loads(work.ltune("evaluate", run, "--data", rows, "--trust_code", "--no_base", "--json", *BRIEF))
    assert results["left_out"] == {"dropped by data.transform": 1}
    assert json.loads((run / "predictions.jsonl").read_text())["prompt"] == "QUIET"


def test_a_loss_that_stands_in_has_its_own_name(work):
    work.plug(
        """
        class Twice(ltune.Objective):
            def sums(self, output): return {"loss": -2 * output.token_log_probs.sum()}
        class Reversed(ltune.DataModule):
            def order(self, epoch): return super().order(epoch)[::-1]
        """
    )
    options = {"data.val_size": 3, "trainer.max_steps": 1}
    plain = work.fit(options, name="plain")
    run = work.fit(options | {"objective": "mine.Twice", "datamodule": "mine.Reversed"})
    flags = ("--json", "--no_base", "--train_rows", 0, *BRIEF)
    theirs, ours = (json.loads(work.ltune("evaluate", path, *flags))["tuned"] for path in (plain, run))
    assert "loss" not in ours
    assert 2 * ours["next_token"] == pytest.approx(column(run, "val/loss")[-1], rel=1e-4)
    assert "| Next-token loss |" in (run / "adapter/README.md").read_text()
    scores = json.loads(work.ltune("compare", plain, run, "--json"))["scores"]
    assert scores["next_token"]["values"] == [theirs["loss"], ours["next_token"]]
    assert scores["next_token"]["intervals"][1]

    work.write("train.jsonl", [{"prompt": "Other", "response": "rows"}] * 9)
    assert "read by mine.Reversed" in work.refused("evaluate", run, "--data", "train.jsonl")
