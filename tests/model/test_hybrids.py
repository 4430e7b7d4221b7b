"""Convolutions and the gated delta rule on random forests, against each sequence alone and a token at a time."""

import json
import sys
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

from ltune.model.hybrids import delta_rule, fla
from ltune.model.hybrids.convolution import convolve
from ltune.model.hybrids.row import Row
from ltune.model.kernels.forest import build_forest
from tests.model.test_fast_path import assert_agree, build, measured, sequences
from tests.model.test_forest import rows, rows_of
from tests.support.families import shrunk
from tests.support.models import tiny
from tests.support.rehearsal import linear_attention
from tests.support.runs import FULL, PLAIN, SGD, assert_same_updates, relative_error, slow, sums, weights

FLA_MODELS = """
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

class GlaConfig(LlamaConfig):
    model_type = "gla"

class Gla(LlamaForCausalLM):
    config_class = GlaConfig

AutoConfig.register("gla", GlaConfig)
AutoModelForCausalLM.register(GlaConfig, Gla)
"""


def assert_as_alone(sequences, flat, alone, *shapes, tolerance=2e-5):
    """`flat` takes the row, and `alone` one sequence. A shape that starts with None has a slice for each token."""
    forest, generator = build_forest(sequences, True, min_shared=1), torch.Generator().manual_seed(0)
    sizes = ([size or len(forest.ids) for size in shape] for shape in shapes)
    inputs = [torch.randn(size, generator=generator, requires_grad=True) for size in sizes]
    ours = flat(Row(forest.segments, torch.tensor(forest.positions)), *inputs)[np.concatenate(forest.slots)]
    theirs = torch.cat(
        [alone(*(x if shape[0] else x[own] for x, shape in zip(inputs, shapes, strict=True))) for own in forest.slots]
    )
    upstream = torch.randn(ours.shape, generator=generator)
    results = ((y, torch.autograd.grad(y, inputs, upstream)) for y in (ours, theirs))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@given(rows, st.integers(1, 4), st.integers(1, 3))
def test_a_convolution_sees_its_own_sequence(sequences, taps, dilation):
    def alone(x, weight):
        padded = functional.pad(x.T, ((taps - 1) * dilation, 0))
        return functional.conv1d(padded, weight[:, None], groups=5, dilation=dilation).T

    assert_as_alone(sequences, lambda *inputs: convolve(*inputs, dilation), alone, (None, 5), (5, taps))


def gated(rule, *inputs):
    """One head remembers for hundreds of tokens, and one for none. Beta goes up to 2, as in OLMo's hybrid."""
    *others, g, beta = inputs
    return rule(*others, -functional.softplus(g) * torch.tensor([0.003, 0.3, 20]), 2 * beta.sigmoid())


@settings(max_examples=15)
@given(rows_of([[1], [2, 1, 1], [3] * 17, [4] * 40], 4))
@pytest.mark.parametrize("rule", [delta_rule.gated_delta_rule, fla.gated_delta_rule])
def test_the_delta_rule_goes_on_from_its_own_prefix(rule, sequences):
    def alone(*inputs):
        return gated(lambda *own: linear_attention.token_by_token(*own, torch.zeros(3, 8, 6))[0], *inputs)

    with linear_attention.installed():
        shapes = (None, 3, 8), (None, 3, 8), (None, 3, 6), (None, 3), (None, 3)
        assert_as_alone(sequences, lambda *inputs: gated(rule, *inputs), alone, *shapes, tolerance=2e-4)


@pytest.mark.parametrize("likeness", [0, 3])
def test_in_bfloat16_the_delta_rule_is_as_exact_as_that_of_transformers(likeness):
    """Along a long row, and also where keys are nearly parallel."""
    generator, length = torch.Generator().manual_seed(0), 2000
    q, k, v, upstream = torch.randn(4, length, 3, 32, generator=generator).bfloat16()
    g, beta = torch.randn(2, length, 3, generator=generator)
    row = Row(build_forest([np.zeros(length, np.int32)], False).segments, torch.arange(length))

    def theirs(*inputs):
        return modeling_qwen3_5.torch_chunk_gated_delta_rule(*(x[None] for x in inputs), **normalized)[0][0]

    def results(rule, dtype):
        inputs = [x.clone().requires_grad_() for x in (q.to(dtype), (k + likeness).to(dtype), v.to(dtype), g, beta)]
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            output = gated(rule, *inputs)
        return output.detach(), *torch.autograd.grad(output, inputs, upstream.to(dtype))

    ours, normalized = partial(delta_rule.gated_delta_rule, row), {"use_qk_l2norm_in_kernel": True}
    for fast, plain, exact in zip(
        results(ours, torch.bfloat16), results(theirs, torch.bfloat16), results(theirs, torch.float32), strict=True
    ):
        assert (fast - exact).norm() < 1.5 * (plain - exact).norm()


@pytest.mark.parametrize("architecture", ["lfm2", "qwen3_5_text"])
def test_a_hybrid_is_pretrained_on_packed_rows_as_the_plain_path_does(work, architecture):
    texts = [{"text": row["prompt"] + row["response"]} for row in sums(24)]
    data = {"data.train": work.write("a.jsonl", texts), "data.packing": True, "data.cutoff_len": 80}
    options = SGD | FULL | data | {"model.name_or_path": str(tiny(architecture)), "model.from_scratch": True}
    fast = work.fit(options)
    assert "flatten" in torch.load(fast / "checkpoints/last.ckpt")["ltune"]["plan"]["speed_ups"]
    assert_same_updates(fast, work.fit(options | PLAIN | {"data.micro_batch_size": 1}, name="plain"))


def test_a_model_of_flash_linear_attention_is_pretrained_once_that_is_installed(work, monkeypatch):
    shape = json.loads((tiny() / "config.json").read_text()) | {"model_type": "gla"}
    options = FULL | {"model.from_scratch": True, "tokenizer.name_or_path": str(tiny()), "trainer.max_steps": 1}
    options["model.name_or_path"] = work.write("gla.json", json.dumps(shape))
    assert "pip install -U flash-linear-attention" in work.fit_error(options)
    work.write("packages/fla/models.py", FLA_MODELS)
    monkeypatch.syspath_prepend(work.path / "packages")
    for mapping in (CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
        monkeypatch.setattr(mapping, "_extra_content", {})
    try:
        assert json.loads((work.fit(options) / "model/config.json").read_text())["architectures"] == ["Gla"]
    finally:
        del sys.modules["fla"], sys.modules["fla.models"]


@pytest.mark.parametrize("architecture", ["qwen3_5_text", *slow("lfm2", "gpt_oss", "llama4_text")])
def test_a_resume_is_exact_with_dropout_and_checkpointing_in_half_precision(work, architecture):
    options = {
        "model.name_or_path": str(tiny(architecture, attention_dropout=0.1)),
        "model.lora": {"dropout": 0.1} | ({"target_modules": ["q_proj"]} if architecture == "gpt_oss" else {}),
        "model.dtype": "bfloat16",
        "model.gradient_checkpointing": True,
        "model.speed.share_prefixes": True,
        "data.system_prompt": "Hello there! The user asks.",
        "checkpoint.every": 1,
        "trainer.max_steps": 2,
    }
    run = work.fit(options)
    resumed = work.fit(options, "--ckpt_path", run / "checkpoints/step-000001.ckpt", name="resumed")
    assert relative_error(weights(resumed), weights(run)) == 0


def test_mambas_fused_layer_is_kept_from_a_flat_row(monkeypatch):
    """It runs only in training mode, which the start-up check never is in."""
    module = "transformers.models.bamba.modeling_bamba"
    monkeypatch.setattr(f"{module}.mamba2_split_conv1d_scan_combined", lambda x, *_, **__: x[..., :64])
    built = build(shrunk("bamba"))
    assert_agree(measured(built.train()), measured(built.eval()))


@pytest.mark.parametrize("model_type", ["roberta", "bart", "jamba", *slow("bamba", "kimi_linear", "mimo_v2_flash")])
def test_other_families_give_each_row_what_transformers_gives_it_alone(model_type):
    built = build(shrunk(model_type), quantization=None, lora=None)
    assert ("flatten" in built.speed_ups, "share_prefixes" in built.speed_ups) == (True, model_type != "jamba")
    plain, given, total = AutoModelForCausalLM.from_pretrained(shrunk(model_type)), sequences(), 0
    for sequence in given:
        sequence.ids[4] = 0  # the pad token, which RoBERTa does not count
        ids = torch.tensor(sequence.ids).long()
        log_probs = plain(ids[None], use_cache=False).logits[0].log_softmax(1)
        total -= sum(log_probs[at, ids[after]] for at, after in pairwise(range(len(ids))) if sequence.trained[after])
    ours = built(given)["next_token"]
    (ours + total).backward()
    grads = ({name: p.grad for name, p in m.named_parameters() if p.grad is not None} for m in (built.model, plain))
    assert_agree(*zip((ours.item(), total.item()), grads, strict=True))


def test_llama_4s_temperature_does_not_count_padding():
    built = build("llama4_text")
    flat = measured(built)
    built.vocabulary = built.vocabulary._replace(padding_side="left")
    built.use(frozenset())
    assert_agree(measured(built), flat)
