"""A Hub that fails gives a short error or is not needed. It never changes what is trained."""

import uuid

import pytest
from huggingface_hub.utils import httpx

from ltune.errors import UserError
from ltune.hub import fetching
from tests.support.models import tiny
from tests.support.runs import assert_same_run, column


@pytest.fixture
def name(monkeypatch):
    """Of a repository that is in no cache. Retries do not wait."""
    monkeypatch.setattr("time.sleep", lambda _: None)
    return f"team/model{uuid.uuid4().hex[:8]}"


@pytest.mark.parametrize("file", ["config.json", "chat_template.jinja", "generation_config.json", "model.safetensors"])
def test_a_file_that_fails_to_download_is_not_taken_for_absent(work, hub, name, file):
    hub.add_folder(name, tiny())
    hub.failing = (f"/{file}",)
    assert "HTTP 503" in work.fit_error({"model.name_or_path": name})


def test_a_mirrors_plain_404_is_an_answer(work, hub, name):
    hub.add_folder(name, tiny(chat=False))
    hub.is_mirror = True
    mirrored = work.fit({"model.name_or_path": name}, name="mirrored")
    assert_same_run(mirrored, work.fit({"model.name_or_path": str(tiny(chat=False))}))
    assert "Wrote" in work.ltune("export", mirrored, "--format", "merged")
    assert "HTTP 404" in work.fit_error({"model.name_or_path": f"{name}-misspelt"}, name="absent")


def test_a_dropped_download_says_so(work, monkeypatch):
    def drop(*_, **__):
        raise httpx.ReadError("connection reset")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", drop)
    assert "cannot be reached" in work.fit_error()


def test_only_a_model_with_code_of_its_own_is_said_to_need_it(work):
    work.write("custom/config.json", [{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}])
    assert "needs its own Python code" in work.fit_error({"model.name_or_path": "custom"})
    with pytest.raises(UserError, match="cannot be reached"), fetching("model.name_or_path", "local"):
        raise ValueError("Could not verify the publisher. Set trust_remote_code=True") from httpx.ConnectError("down")


@pytest.mark.parametrize("offline", [False, True])
def test_after_one_download_the_hub_is_not_needed(work, hub, name, monkeypatch, offline):
    hub.add_folder(name, tiny(chat=False))
    hub.add_folder(f"{name}-adapter", work.fit({"model.name_or_path": name}, name="first") / "adapter")
    options = {"model.name_or_path": name, "model.adapter.name_or_path": f"{name}-adapter", "data.val_size": 2}
    online = work.fit(options, name="online")
    hub.failing = ("",)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    assert_same_run(work.fit(options), online)
    assert "Wrote" in work.ltune("export", "run", "--format", "merged")
    assert column(online, "step") == [1, 2]
