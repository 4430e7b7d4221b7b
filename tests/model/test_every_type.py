"""Every causal language model of the installed transformers trains as it does a row at a time, or is refused."""

from collections import Counter

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ltune.errors import UserError
from tests.support.families import shrunk
from tests.support.reference import DOCS
from tests.support.runs import PLAIN, SGD, column, relative_error, sums, weights

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("types")]
TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VERDICTS = {}
REFUSED = {
    **dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), "a Mamba layer's out_proj"),
    **dict.fromkeys(("cpmant", "xlm", "xlnet"), "sees the tokens that it is to predict"),
    **dict.fromkeys(("ergo", "longcat_flash", "rwkv"), "Even without speed-ups, a short row fails"),
    "laguna": "PEFT could not load this adapter again",
}
"""The types that may be refused, with words of the cause."""


def train_and_merge(work, folder):
    """The rows share a prefix, and are longer than the tiny models' windows."""
    options = SGD | {"model.name_or_path": str(folder), "data.system_prompt": "Hello there!", "trainer.max_steps": 1}
    fast = work.fit(options | {"data.val": work.write("val.jsonl", sums(2))}, name="fast")
    plain = work.fit(options | PLAIN | {"data.micro_batch_size": 1}, name="plain")
    assert column(fast, "train/loss") == pytest.approx(column(plain, "train/loss"), rel=1e-4)
    updates = ({name: tensor for name, tensor in weights(run).items() if "lora_B" in name} for run in (fast, plain))
    assert relative_error(*updates) < 1e-3
    work.ltune("export", fast, "--format", "merged")
    return torch.load(fast / "checkpoints/last.ckpt")["ltune"]["plan"]["speed_ups"]


@pytest.mark.parametrize("model_type", TYPES)
def test_a_type_trains_as_the_plain_path_does_or_is_refused(work, record_property, monkeypatch, model_type):
    monkeypatch.setattr("ltune.export.merge._STOP_TOKENS", 4)
    try:
        folder = shrunk(model_type)
    except Exception as error:
        VERDICTS[model_type] = "Not built tiny"
        pytest.skip(f"plain transformers cannot run it tiny: {error!r:.100}")
    try:
        VERDICTS[model_type] = "Fast path" if "flatten" in train_and_merge(work, folder) else "Padded path"
    except UserError as error:
        VERDICTS[model_type] = "Refused"
        assert model_type in REFUSED, error
        assert REFUSED[model_type] in str(error)
        assert not (work.path / "fast/metrics.csv").exists(), f"it was refused only after training: {error}"
    record_property("verdict", VERDICTS[model_type])


def test_the_docs_give_the_counts():
    page = (DOCS / "models.md").read_text()
    if len(VERDICTS) < len(TYPES) or f"transformers {transformers.__version__}" not in page:
        pytest.skip("the docs count all the types, of another version")
    for verdict, count in Counter(VERDICTS.values()).items():
        assert f"| {verdict} | {count} |" in page
