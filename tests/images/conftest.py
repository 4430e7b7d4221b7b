import pytest
from transformers import PROCESSOR_MAPPING, Mistral3Config

from ltune.model.vision.tower import Tower
from tests.support.vision import ROWS, processor_class, write_photos


@pytest.fixture
def work(work, monkeypatch):
    """With photos, rows about them, and a cache of its own."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(work.path / "home"))
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", str)  # it is for videos
    monkeypatch.setitem(PROCESSOR_MAPPING._extra_content, Mistral3Config, processor_class("Pixtral"))
    write_photos(work)
    work.write("train.jsonl", ROWS)
    return work


@pytest.fixture
def seen(monkeypatch):
    """The digest of each image that goes through a tower."""
    digests, pixels = [], Tower._pixels
    monkeypatch.setattr(
        Tower, "_pixels", lambda tower, image, *rest: digests.append(image.digest) or pixels(tower, image, *rest)
    )
    return digests
