"""The bytes that one long row holds on the CUDA path, above the weights, by dispatch trace."""

import json

import numpy as np
import peft
import pytest
import torch
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from ltune.config import Config, DataConfig, ModelConfig
from ltune.doctor.shapes import NAMED
from ltune.model.gradient_checkpointing import Checkpointing
from ltune.model.hardware import SOME_GPU, Hardware
from ltune.model.network import Network
from ltune.model.planning.footprint import footprint
from ltune.types import Sequence, Vocabulary, count_tokens
from tests.gpus.test_joined_attention import behind_one_prompt
from tests.model.test_fast_path import SPEED_UPS
from tests.support.reference import DOCS
from tests.support.trace import META, Trace, allow_meta

FAST = frozenset(SPEED_UPS | {"fused_layer", "varlen"})


def write_shape(work, layers):
    work.write("model/config.json", json.dumps(NAMED["135M"] | {"num_hidden_layers": layers}))
    return work.path / "model"


def traced(folder, rows, speed_ups, checkpointing):
    """The trace, and the estimate of its peak."""
    config, size = Config(ModelConfig(str(folder)), DataConfig("unused")), NAMED["135M"]["vocab_size"]
    network = Network.load(config, Vocabulary(size, pad_id=0, stop_ids=(0,)), META, torch.bfloat16)
    for weight in network.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    network.use(speed_ups)
    network.set_checkpointing(checkpointing)
    with pytest.MonkeyPatch.context() as patch:
        allow_meta(patch)
        patch.setattr(Hardware, "chunk_logits", SOME_GPU.chunk_logits)
        with Trace() as trace:
            network(rows)["next_token"].backward()
    needs = footprint(network, config, speed_ups, SOME_GPU, 1, False, False)
    return trace, needs.activations(count_tokens(rows), checkpointing)


def ours(folder, tokens, checkpointing):
    trace, estimate = traced(folder, [Sequence(np.ones(tokens, np.int32), np.arange(tokens) > 0)], FAST, checkpointing)
    return trace.peak, estimate


def flash(module, query, key, value, mask, scaling, **_):
    """The kernel that `sdpa` takes on a GPU. On the meta device it would take a quadratic one."""
    output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=True, scale=scaling)[0]
    return output.transpose(1, 2), None


def plain(folder, tokens):
    """All in bfloat16, the adapter too, which is the least that they can hold."""
    AttentionInterface.register("traced", flash)
    with META:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), attn_implementation="traced")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).bfloat16().train()
    ids = torch.ones(1, tokens, dtype=torch.long, device=META)
    with pytest.MonkeyPatch.context() as patch:
        allow_meta(patch)
        with Trace() as trace:
            model(input_ids=ids, labels=ids, attention_mask=torch.ones_like(ids), use_cache=False).loss.backward()
    return trace.peak


@pytest.mark.slow
def test_each_step_holds_less_and_the_estimate_covers_it(work):
    folder, steps = write_shape(work, 4), [Checkpointing(), Checkpointing(2), Checkpointing(4), Checkpointing(4, True)]
    peaks, estimates = zip(*(ours(folder, 65_536, step) for step in steps), strict=True)
    assert list(peaks) == sorted(peaks, reverse=True)
    for peak, estimate in zip(peaks, estimates, strict=True):
        assert peak < estimate


@pytest.mark.slow
def test_the_docs_give_the_peaks_of_long_rows(work):
    folder, page = write_shape(work, 30), (DOCS / "memory.md").read_text()
    lengths = (8192, 16_384, 32_768, 65_536)
    theirs = [plain(folder, tokens) for tokens in lengths]
    rows = [
        [ours(folder, tokens, step)[0] for tokens in lengths]
        for step in (Checkpointing(), Checkpointing(15), Checkpointing(30), Checkpointing(30, tiled=True))
    ]
    lines = [" | ".join(f"{peak / 2**30:.2f}" for peak in row) for row in (theirs, *rows)]
    assert all(line in page for line in lines), "\n".join(lines)
    assert rows[2][2] < theirs[2] / 2
    for row in rows:
        assert row[3] <= 2 * row[2]


@pytest.mark.slow
def test_the_docs_give_what_joined_prefixes_save_and_cost(work):
    folder, page = write_shape(work, 30), " ".join((DOCS / "gpus.md").read_text().split())
    copying, joining = (
        traced(folder, behind_one_prompt(), FAST | more, Checkpointing())[0] for more in (set(), {"varlen_prefixes"})
    )
    calls = round((joining.calls.total() - copying.calls.total()) / 30)
    assert f"from {copying.peak / 2**30:.2f} GiB to {joining.peak / 2**30:.2f}, for {calls} more calls" in page
