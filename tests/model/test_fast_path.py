"""The fast path against plain padded transformers and PEFT, built here without ltune."""

import inspect
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import peft
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FalconForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from ltune import compat
from ltune.config import Config, DataConfig, LoraConfig, ModelConfig, QuantizationConfig, SpeedConfig
from ltune.errors import UserError
from ltune.model import network
from ltune.model.gradient_checkpointing import Checkpointing
from ltune.model.hardware import Cpu, hardware_of
from ltune.model.network import Network
from ltune.model.planning.probes import probing, rows_are_isolated
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.types import IGNORE, Sequence, Vocabulary
from tests.support.families import shrunk
from tests.support.models import tiny, tokenizer
from tests.support.runs import SGD, relative_error, weights

CPU = torch.device("cpu")
VOCABULARY = Vocabulary(len(tokenizer()), pad_id=4, stop_ids=(4,))
ONEDNN = {"onednn"} if hardware_of(CPU).gains_from_onednn(torch.float32) else set()
SPEED_UPS = {"flatten", "share_prefixes", "fused_loss", "fused_lora"}
"""Those that any device and most models have."""
FUSED = ["llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma4_text", "lfm2", "qwen3_5_text"]
FAST = [
    "llama",
    "mistral",
    "gemma",
    "gemma2",
    "phi",
    "falcon",
    "gpt2",
    "qwen2",
    "qwen3",
    "mixtral",
    "cohere",
    "granite",
    "lfm2",
    "qwen3_5_text",
    "gemma4_text",
    "gpt_oss",
    "llama4_text",
]
MIXTURES = ["mixtral", "gpt_oss", "llama4_text"]


def expected_speed_ups(architecture):
    """Older versions of transformers cannot replace Falcon's attention."""
    is_fixed = architecture == "falcon" and not FalconForCausalLM._can_set_attn_implementation()
    fused = {"fused_layer"} if architecture in FUSED else set()
    grouped = {"grouped_experts"} if architecture in MIXTURES else set()
    return SPEED_UPS - {"flatten", "share_prefixes"} if is_fixed else SPEED_UPS | fused | grouped


def sequences():
    """Nested shared prefixes, a duplicate, and rows that are longer than the tiny models' windows."""
    random = np.random.default_rng(1)
    a, b, c, d, e = (random.integers(5, 300, n, dtype=np.int32) for n in (17, 11, 23, 6, 31))
    rows = [np.concatenate(parts) for parts in ([a, b, c], [a, b, d], [a, e], [e], [a, b], [e])]
    return [Sequence(ids, np.arange(len(ids)) >= start) for ids, start in zip(rows, (30, 5, 20, 1, 9, 25), strict=True)]


def build(architecture="llama", device=CPU, dtype=torch.float32, vocabulary=VOCABULARY, **options):
    """`architecture` may be a model's folder."""
    folder = tiny(architecture) if isinstance(architecture, str) else architecture
    config = Config(ModelConfig(str(folder), **options), DataConfig("unused"))
    built = Network.load(config, vocabulary, device, dtype)
    torch.manual_seed(0)
    for name, parameter in built.trainable().items():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    choose_speed_ups(built, config.model)
    return built


def measured(built):
    built.zero_grad()
    total = built(sequences())["next_token"]
    total.backward()
    return float(total.detach()), {name: p.grad.cpu() for name, p in built.trainable().items()}


def reference(built, architecture, nf4, dora=False):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if nf4 else None
    model = AutoModelForCausalLM.from_pretrained(
        tiny(architecture), quantization_config=quantization, attn_implementation="eager"
    )
    for name, stack in model.named_parameters():
        if nf4 and ".experts." in name and stack.ndim == 3:
            stack.data = dequantize_4bit(*quantize_4bit(stack.data, quant_type="nf4"))
    if isinstance(built.model, peft.PeftModel):
        routers = ["router"] if architecture == "llama4_text" else None
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", exclude_modules=routers, use_dora=dora)
        model = peft.get_peft_model(model, lora)
    assert not model.load_state_dict(built.trainable(), strict=False).unexpected_keys

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row).long() for row in rows], True, value)

    ids, labels = padded([s.ids for s in sequences()], -1), padded([s.labels for s in sequences()], IGNORE)
    total = (
        model.train()(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), labels=labels).loss
        * (labels != IGNORE).sum()
    )
    total.backward()
    return float(total.detach()), {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_agree(ours, theirs, tolerance=1e-4):
    assert ours[0] == pytest.approx(theirs[0], rel=tolerance)
    assert relative_error(ours[1], theirs[1]) < tolerance


@pytest.mark.parametrize("nf4", [False, True])
@pytest.mark.parametrize("architecture", FAST)
def test_loss_and_gradients_equal_the_plain_libraries(monkeypatch, architecture, nf4):
    monkeypatch.setattr("ltune.model.gradient_checkpointing.TILE", 40)
    built = build(architecture, quantization=QuantizationConfig() if nf4 else None)
    assert built.speed_ups == expected_speed_ups(architecture) | ONEDNN
    expected = reference(built, architecture, nf4)
    for checkpointing in (Checkpointing(), Checkpointing(1), Checkpointing(2, tiled=True, offloaded=True)):
        built.set_checkpointing(checkpointing)
        assert_agree(measured(built), expected)


@pytest.mark.parametrize("architecture", ["llama", "phi", "gemma2", "gpt2", "lfm2", "qwen3_5_text", "gpt_oss"])
def test_full_fine_tuning_equals_the_plain_library(architecture):
    built = build(architecture, quantization=None, lora=None)
    assert built.speed_ups - {"grouped_experts"} == SPEED_UPS - {"fused_lora"}
    assert_agree(measured(built), reference(built, architecture, nf4=False))


def test_dora_equals_the_plain_libraries():
    built = build(lora=LoraConfig(use_dora=True))
    assert_agree(measured(built), reference(built, "llama", nf4=True, dora=True))


@pytest.mark.parametrize("architecture", ["bloom", "lfm2"])
@pytest.mark.usefixtures("unknown_recurrences")
def test_a_model_that_would_leak_falls_back_and_is_still_right(architecture, caplog):
    built = build(architecture)
    assert built.speed_ups == {"fused_loss", "fused_lora"} | ONEDNN
    assert caplog.text.count("Running without") == 1
    assert_agree(measured(built), reference(built, architecture, nf4=True))
    with pytest.raises(UserError, match=r"model.speed.flatten is true, but"):
        build(architecture, speed=SpeedConfig(flatten=True))


@pytest.mark.parametrize(
    "options",
    [
        {"speed": SpeedConfig(False, False, False, False, False)},
        {"speed": SpeedConfig(flatten=False), "vocabulary": VOCABULARY._replace(padding_side="left")},
        {"speed": SpeedConfig(share_prefixes=False, fused_loss=False)},
        {"speed": SpeedConfig(fused_layer=False)},
        {"speed": SpeedConfig(onednn=not ONEDNN and hardware_of(CPU).has_onednn(torch.float32))},
        {"attention": "eager"},
        {"attention": "sdpa"},
    ],
)
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_every_way_of_running_gives_the_same(architecture, options):
    built = build(architecture, **options)
    assert_agree(measured(built), reference(built, architecture, nf4=True))


@pytest.mark.parametrize("fused_layer", [False, True])
@pytest.mark.slow
def test_compiled_layers_give_the_same(fused_layer):
    built = build(speed=SpeedConfig(compile=True, fused_layer=fused_layer))
    assert "compile" in built.speed_ups
    built.set_checkpointing(Checkpointing(2))
    assert_agree(measured(built), reference(built, "llama", nf4=True))


@pytest.mark.parametrize("options", [{"type": "fp4"}, {"double_quant": True}, {"type": "int8"}])
def test_other_quantizations_equal_their_dequantized_model(options):
    built, dense = (
        build(quantization=QuantizationConfig(**options)),
        build(quantization=None, speed=SpeedConfig(False, False, False, False)),
    )
    dense.model.load_state_dict(built.trainable(), strict=False)
    for name, layer in built.named_modules():
        if hasattr(layer, "dequantize") and name.endswith("base_layer"):
            original = dense.get_submodule(name).weight
            assert 0 < (layer.dequantize(layer.weight) - original).norm() / original.norm() < 0.15
            original.data = layer.dequantize(layer.weight)
    assert_agree(measured(built), measured(dense))
    built.use(frozenset())
    assert_agree(measured(built), measured(dense))


@pytest.mark.parametrize("architecture", ["phi", "gemma2"])
@pytest.mark.parametrize(
    "options", [{"lora": None, "quantization": None}, {"vocabulary": VOCABULARY._replace(size=1300)}]
)
def test_the_loss_is_the_same_over_several_chunks_of_the_vocabulary(monkeypatch, architecture, options):
    monkeypatch.setattr(Cpu, "chunk_logits", 1)
    built = build(architecture, **{"vocabulary": VOCABULARY._replace(size=1300)} | options)
    assert "fused_loss" in built.speed_ups
    fast = measured(built)
    with torch.no_grad():
        scores = built(sequences())
        built.use(frozenset())
        torch.testing.assert_close(scores, built(sequences()))
    assert_agree(fast, measured(built))


def test_the_check_catches_a_planted_leak(monkeypatch, caplog):
    def leaky(rows, share):
        forest = build_forest(rows, share)
        return forest._replace(
            segments=[forest.segments[0]._replace(stop=len(forest.ids), subtree_stop=len(forest.ids))]
        )

    build_forest = network.build_forest
    monkeypatch.setattr(network, "build_forest", leaky)
    assert "flatten" not in build().speed_ups
    assert "differ from the plain path's" in caplog.text
    assert "flatten" not in build(dtype=torch.bfloat16).speed_ups


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_text", "llama"])
@pytest.mark.usefixtures("unknown_recurrences")
def test_in_bfloat16_a_small_leak_is_found_and_a_right_path_passes_on_every_probe(model_type):
    config = Config(ModelConfig(str(shrunk(model_type))), DataConfig("unused"))
    built = Network.load(config, VOCABULARY, CPU, torch.bfloat16)
    with probing(built):
        assert {rows_are_isolated(built, frozenset(SPEED_UPS), seed) for seed in range(4)} == {model_type == "llama"}
    assert ("flatten" in choose_speed_ups(built, config.model)) == (model_type == "llama")


def test_a_model_that_sees_ahead_is_refused(work):
    assert "sees the tokens that it is to predict" in work.fit_error({"model.name_or_path": str(tiny(is_causal=False))})


def test_a_model_that_mixes_the_rows_of_a_padded_batch_runs_them_alone(work, monkeypatch):
    norm = LlamaRMSNorm.forward
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda layer, x: norm(layer, x + 0.1 * x.mean(0)))
    batched = work.fit(SGD | {"model.speed.flatten": False})
    assert "each row runs alone" in work.stderr
    alone = work.fit(SGD | {"model.speed.flatten": False, "data.micro_batch_size": 1}, name="alone")
    assert relative_error(weights(batched), weights(alone)) < 1e-6


def test_the_check_sees_errors_in_adapters_that_start_at_zero_and_leaves_no_trace(monkeypatch):
    config = Config(ModelConfig(str(tiny("cohere"))), DataConfig("unused"))
    built = Network.load(config, VOCABULARY, CPU, torch.float32)
    before, state = {name: p.clone() for name, p in built.trainable().items()}, torch.get_rng_state()
    monkeypatch.setattr("ltune.model.kernels.fused_lora._Settings.scale", property(lambda _: 1.0))
    assert choose_speed_ups(built, config.model) == SPEED_UPS - {"fused_lora"}
    torch.testing.assert_close(built.trainable(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert built.training
    assert all(p.grad is None for p in built.parameters())
    with pytest.raises(UserError, match="fused_lora is true"):
        choose_speed_ups(built, replace(config.model, speed=SpeedConfig(fused_lora=True)))


def test_fused_dropout_has_the_gradient_of_its_own_mask():
    built = build(lora=LoraConfig(dropout=0.5))

    def run():
        torch.manual_seed(3)
        return measured(built)

    _, grads = run()
    length, values = 1e-3 / sum(grad.square().sum() for grad in grads.values()).sqrt(), []
    for shift in (length, -2 * length):
        for name, parameter in built.trainable().items():
            parameter.data += shift * grads[name]
        values.append(run()[0])
    assert (values[0] - values[1]) / 2e-3 == pytest.approx(float(1e-3 / length), rel=0.02)
    assert run()[0] != measured(built)[0]


def test_an_evaluation_does_not_repack_4_bit_weights(monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    built = build(speed=SpeedConfig(fused_lora=False))
    before = measured(built)
    with torch.no_grad():
        built.eval()(sequences())
    assert_agree(measured(built.train()), before, tolerance=1e-7)


def test_fused_layers_keep_no_dequantized_weight_and_no_logits():
    built, kept = build(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        built(sequences())
    shapes = {tuple(t.shape) for t in kept if t.is_floating_point() and not isinstance(t, torch.nn.Parameter)}
    assert not shapes & {(96, 64), (64, 96), (64, 64)}
    assert not any(VOCABULARY.size in shape for shape in shapes)


def test_offloading_is_handed_each_layers_input_and_nothing_else(monkeypatch):
    built, sent = build(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sent.append(t) or t.clone(), lambda t: t)
    monkeypatch.setattr("ltune.model.gradient_checkpointing._on_the_host", lambda: hooks)
    built.set_checkpointing(Checkpointing(2, offloaded=True))
    measured(built)
    assert [tensor.shape[-1] for tensor in sent if tensor.numel()] == [64, 64]


def flash_2_12(q, k, v, query_offsets, key_offsets, most_queries, most_keys, *, scale, window_size, enable_gqa=False):
    """FlashAttention's contract, spelled out on the CPU: queries align with the last keys, and a window counts back."""
    assert query_offsets.dtype == torch.int32
    assert (most_queries, most_keys) == (query_offsets.diff().max(), key_offsets.diff().max())
    outputs = []
    for parts in zip(
        q.split(query_offsets.diff().tolist()), *(t.split(key_offsets.diff().tolist()) for t in (k, v)), strict=True
    ):
        back = torch.arange(len(parts[1]))[-len(parts[0]) :, None] - torch.arange(len(parts[1]))
        mask = (back >= -window_size[1]) & ((back <= window_size[0]) | (window_size[0] < 0))
        heads = (part.transpose(0, 1) for part in parts)
        output = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def flash_2_11(*inputs, scale, window_size):
    return flash_2_12(*inputs, scale=scale, window_size=window_size)


def flash_2_10(*inputs, is_causal):
    assert is_causal
    return flash_2_12(*inputs, scale=None, window_size=(-1, 0))


@pytest.mark.parametrize("flash", [flash_2_10, flash_2_11, flash_2_12])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "granite"])  # the last two have a window and a scale
def test_the_variable_length_call_is_given_the_forest(monkeypatch, architecture, flash):
    monkeypatch.setattr(compat, "varlen_attn", spy := Mock(wraps=flash))
    monkeypatch.setattr(compat, "VARLEN_OPTIONS", inspect.signature(flash).parameters)
    built = build(architecture)
    built.use(built.speed_ups | {"varlen"})
    assert_agree(measured(built), reference(built, architecture, nf4=True))
    assert spy.called == ((architecture, flash) != ("mistral", flash_2_10))


def test_a_real_model_passes_the_check(smollm2):
    config = Config(ModelConfig(smollm2), DataConfig("unused"))
    assert (
        choose_speed_ups(Network.load(config, VOCABULARY._replace(size=49152), CPU, torch.float32), config.model)
        == expected_speed_ups("llama") | ONEDNN
    )
