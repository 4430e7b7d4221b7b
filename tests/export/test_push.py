"""What reaches the Hub."""

import json
import shutil
from pathlib import Path

import pytest

from ltune.errors import UserError
from tests.export.bases import SHORT
from tests.support.hub import TOKEN
from tests.support.models import tiny
from tests.support.runs import FULL, slow, sums

pytestmark = pytest.mark.usefixtures("short_check")


@pytest.fixture
def signed_in(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return hub


def names(folder):
    return {path.name for path in Path(folder).iterdir()}


def test_a_push_is_private_and_a_failed_one_can_be_repeated(work, signed_in):
    signed_in.refuses_commits = True
    message = work.fit_error(SHORT | {"export.repo_id": "me/tuned"})
    assert "quota" in message
    signed_in.refuses_commits = False
    assert "without --format" in work.refused("export", "run", "--push", "--gguf_type", "q8_0")
    assert "Pushed to" in work.ltune(*message.splitlines()[-1].split()[1:])
    repo = signed_in.find("me/tuned", "main")
    assert repo.private
    assert repo.files.keys() == names("run/adapter")
    assert repo.files["adapter_model.safetensors"] == Path("run/adapter/adapter_model.safetensors").read_bytes()
    repo.files |= (theirs := {"notes.md": b"mine", "models/old.safetensors": b"mine"})
    work.ltune("export", "run", "--format", "merged", "--push")
    assert repo.files.keys() == {*theirs, *names("run/merged")}
    work.fit(SHORT | {"export.repo_id": "open", "export.private": False, "export.merge": True}, name="open")
    assert not signed_in.find("me/open", "main").private
    assert signed_in.find("me/open", "main").files.keys() == names("open/merged")


def test_the_adapter_is_on_the_hub_before_the_merge_begins(work, signed_in, monkeypatch):
    def fail(*_):
        raise UserError("out of memory")

    monkeypatch.setattr("ltune.export.export.save_merged", fail)
    work.fit_error(SHORT | {"export.repo_id": "me/tuned", "export.merge": True})
    assert signed_in.find("me/tuned", "main").files.keys() == names("run/adapter")


def test_only_what_ltune_wrote_is_sent(work, signed_in, monkeypatch):
    monkeypatch.setattr("ltune.export.shards._SHARD_BYTES", 1)
    run = work.fit(SHORT | {"export.merge": True})
    work.ltune("export", run, "--format", "gguf")
    for folder in ("adapter", "merged", "gguf"):
        written = names(run / folder)
        for name in (".env", "customers.csv", "model-copy.safetensors", "keys.py", "theirs.gguf", "data/config.json"):
            work.write(f"run/{folder}/{name}", "secret")
        work.ltune("export", run, "--repo_id", f"me/{folder}", "--output", run / folder)
        assert signed_in.find(f"me/{folder}", "main").files.keys() == written

    repo = signed_in.find("me/adapter", "main")
    before = dict(repo.files)
    for place in (run, ".", "train.jsonl", run / "checkpoints" / "..", run / "tokenizer", run / "gguf/theirs.gguf"):
        work.refused("export", run, "--repo_id", "me/adapter", "--output", place)
    assert "not an export" in work.refused("export", run, "--repo_id", "me/new", "--output", run)
    other = work.fit(SHORT | {"trainer.max_steps": 1}, name="other")
    for folder in ("adapter", "merged", "gguf"):
        assert "other weights" in work.refused("export", other, "--repo_id", "me/adapter", "--output", run / folder)
    assert repo.files == before
    assert not signed_in.find("me/new", "main")
    work.ltune("export", run, "--repo_id", "me/adapter", "--output", run / "gguf")
    assert repo.files.items() > before.items()


def test_a_models_own_code_is_sent_with_it(work, signed_in):
    base = shutil.copytree(tiny(), work.path / "base")
    classes = {"AutoConfig": "pushed.Config", "AutoModelForCausalLM": "pushed.Model"}
    config = json.loads((base / "config.json").read_text()) | {"model_type": "pushed", "auto_map": classes}
    work.write("base/config.json", json.dumps(config))
    work.write("base/parents.py", "from transformers import LlamaConfig, LlamaForCausalLM\n")
    work.write(
        "base/pushed.py",
        "from .parents import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'pushed'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n",
    )
    run = work.fit(SHORT | {"model.name_or_path": "base", "model.trust_remote_code": True})
    work.ltune("export", run, "--format", "merged", "--trust_code", "--repo_id", "me/tuned")
    assert signed_in.find("me/tuned", "main").files.keys() == names(run / "merged") > {"pushed.py", "parents.py"}


@pytest.mark.parametrize("options", [{}, *slow(FULL, {"data.streaming": True})])
def test_no_local_path_is_sent(work, signed_in, options):
    base = shutil.copytree(tiny(), work.path / "base")
    settings = json.loads((base / "tokenizer_config.json").read_text()) | {"merges_path": str(base / "merges.txt")}
    work.write("base/tokenizer_config.json", json.dumps(settings))
    for name in ("a", "b"):
        work.write(f"rows/{name}.jsonl", sums(4))
    local = {"model.name_or_path": "base", "data.train": str(work.path / "rows/*.jsonl"), "data.val": "train.jsonl"}
    local |= {"tokenizer.chat_template": work.write("mine.jinja", (base / "chat_template.jinja").read_text())}
    run = work.fit(SHORT | local | options | {"export.repo_id": "me/result"})
    for kind in ("merged", "gguf"):
        work.ltune("export", run, "--format", kind, "--repo_id", f"me/{kind}")
    sent = {(key, name): content for key, repo in signed_in.repos.items() for name, content in repo.files.items()}
    assert len(sent) > 10
    assert [name for name, content in sent.items() if work.path.name.encode() in content] == []
    if options != FULL:
        published = signed_in.find("me/result", "main").files["adapter_config.json"]
        here = json.loads((run / "adapter/adapter_config.json").read_text())
        assert here["base_model_name_or_path"] == str(base)
        assert json.loads(published) == here | {"base_model_name_or_path": "./base"}


def test_access_is_checked_before_weights_load(work, hub, monkeypatch):
    monkeypatch.setattr("ltune.model.network.load_base", None)
    assert "needs a Hub token" in work.fit_error({"export.repo_id": "me/tuned"})
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "cannot write to me/tuned" in work.fit_error({"export.repo_id": "me/tuned"})
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.add("them/theirs", {}, private=True, writable=False)
    hub.add("me/public", {})
    assert "refused access" in work.fit_error({"export.repo_id": "them/theirs"})
    assert "exists and is public" in work.fit_error({"export.repo_id": "me/public"})
