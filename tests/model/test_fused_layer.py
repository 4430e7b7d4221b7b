"""What is particular to fused layers. `test_fast_path` compares them with the plain libraries."""

import json
import mmap
import os
import sys
from functools import cache
from importlib.resources import files

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from ltune.config import Config, DataConfig, LoraConfig, ModelConfig, SpeedConfig
from ltune.errors import UserError
from ltune.model.gradient_checkpointing import Checkpointing
from ltune.model.hardware import hardware_of
from ltune.model.kernels.families import FAMILIES
from ltune.model.kernels.fused_lora import Dropout
from ltune.model.kernels.matmuls import onednn_matmul
from ltune.model.network import Network
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.types import Sequence
from tests.model.test_fast_path import CPU, VOCABULARY, assert_agree, build, measured, reference, sequences
from tests.support.families import shrunk
from tests.support.models import tiny
from tests.support.runs import relative_error

DTYPES = torch.float32, torch.bfloat16


def test_a_layer_compiles_without_a_break_and_no_new_length_compiles_again(monkeypatch):
    counter, built = CompileCounter(), build("qwen3", speed=SpeedConfig(onednn=False))
    whole = cache(lambda function: torch.compile(function, backend=counter, dynamic=True, fullgraph=True))
    monkeypatch.setattr("ltune.model.kernels.fused_layer.compiled", whole)
    monkeypatch.setattr("ltune.model.network.compiled_norms", lambda _: {})
    built.use(built.speed_ups | {"compile"})
    assert_agree(measured(built), reference(built, "qwen3", nf4=True))
    # Projections, each norm of heads, rotation, output and MLP, each way. The first layer's input needs no gradient.
    graphs = counter.frame_count
    assert graphs <= 13
    for length in (3, 16, 64, 97, 700):
        built([Sequence(np.full(length, 9, np.int32), np.arange(length) > 0)])["next_token"].backward()
    assert counter.frame_count == graphs


def test_a_hook_inside_a_layer_is_still_called():
    built, calls = build(), []
    expected = measured(built)
    built.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    assert_agree(measured(built), expected)
    assert calls == [1]


MODEL_TYPES = (
    *("gemma", "gemma2", "gemma3_text", "gemma4_text", "lfm2", "lfm2_moe", "llama", "ministral", "mistral", "mixtral"),
    *("olmo", "olmo2", "olmo3", "olmoe", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen3_5_text", "qwen3_5_moe_text"),
)
USUAL = ("gemma3_text", "gemma4_text", "olmo", "olmo2", "phi3")
VARIANTS = [
    ("gemma4_text", {"num_kv_shared_layers": 2}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("gemma4_text", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}),
    ("olmo", {"clip_qkv": 0.5}),
    ("olmoe", {"clip_qkv": 0.5}),
    ("olmo2", {"clip_qkv": 0.5}),  # transformers ignores this key here, and the next one too
    ("gemma3_text", {"attn_logit_softcapping": 0.5}),
    ("phi3", {"partial_rotary_factor": 0.5}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
]


def with_trained_weights(folder, dtype=torch.float32, **options):
    """Norms start at 1 and B at 0, where a wrong use of either would not show."""
    config = Config(ModelConfig(str(folder), **options), DataConfig("unused"))
    built = Network.load(config, VOCABULARY, CPU, dtype)
    torch.manual_seed(0)
    for name, tensor in built.state_dict().items():
        if "lora_B" in name or name.endswith(("norm.weight", "layer_scalar")):
            tensor += torch.randn_like(tensor) * (0.05 if "lora_B" in name else 0.2)
        if name.endswith("q_norm.weight") and built.decoder.config.model_type == "gemma4_text":
            tensor /= len(tensor) ** 0.5  # Gemma 4 learns its scale, and attention this sharp would magnify rounding
    assert "fused_layer" in choose_speed_ups(built, config.model)
    return built


def assert_as_peft(built, tolerance=1e-4):
    fused = measured(built)
    built.use(frozenset())
    assert_agree(fused, measured(built), tolerance)


def test_every_family_is_tested():
    names = {CONFIG_MAPPING[name].__name__.removesuffix("Config").removesuffix("Text") for name in MODEL_TYPES}
    assert names == {name.removesuffix("Text") for name in FAMILIES}


@pytest.mark.parametrize("name", [n if n in USUAL else pytest.param(n, marks=pytest.mark.slow) for n in MODEL_TYPES])
def test_each_family_equals_transformers_and_peft(name):
    assert_as_peft(with_trained_weights(shrunk(name)))


@pytest.mark.parametrize(("name", "changes"), VARIANTS)
def test_so_do_their_variants(tmp_path, name, changes):
    values = json.loads((shrunk(name) / "config.json").read_text()) | changes
    if factor := changes.get("partial_rotary_factor"):
        values["rope_parameters"] |= {"partial_rotary_factor": factor}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(CONFIG_MAPPING[name].from_dict(values)).save_pretrained(tmp_path)
    assert_as_peft(with_trained_weights(tmp_path))


@pytest.mark.parametrize("name", ["gemma2", "olmo2", "qwen3"])
def test_bfloat16_is_as_near_to_float32_as_the_plain_path(name):
    exact, built = (with_trained_weights(shrunk(name), dtype, quantization=None) for dtype in DTYPES)
    built.load_state_dict(exact.state_dict())
    expected, fused = measured(exact)[1], measured(built)[1]
    built.use(frozenset())
    assert relative_error(fused, expected) < 1.2 * relative_error(measured(built)[1], expected)


@pytest.mark.parametrize(
    "targets", [["q_proj", "v_proj"], ["k_proj"], ["o_proj", "up_proj"], ["down_proj"], r".*\.1\..*(gate|v)_proj"]
)
def test_any_subset_of_layers_may_have_adapters(targets):
    assert_as_peft(with_trained_weights(tiny(), lora=LoraConfig(target_modules=targets)))


@pytest.mark.parametrize("checkpointing", [Checkpointing(), Checkpointing(1)])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj", "up_proj"]])
def test_dropout_equals_peft_with_the_same_masks(monkeypatch, targets, checkpointing):
    built = with_trained_weights(tiny(), lora=LoraConfig(dropout=0.3, target_modules=targets))
    built.set_checkpointing(checkpointing)
    row, drawn, draw = sequences()[:1], [], Dropout.masks

    def recorded(*arguments):
        drawn.extend(mask for masks in draw(*arguments) for mask in masks)
        return draw(*arguments)

    def run():
        built.zero_grad()
        (loss := built(row, reads_untrained=True)["next_token"]).backward()
        return float(loss.detach()), {name: p.grad for name, p in built.trainable().items()}

    monkeypatch.setattr(Dropout, "masks", recorded)
    fused = run()
    built.checkpointing = Checkpointing()
    built.use(frozenset())
    dropouts = [module for module in built.modules() if isinstance(module, torch.nn.Dropout)]
    masks = drawn[: len(dropouts)]
    for dropout, mask in zip(dropouts, masks, strict=True):
        dropout.forward = lambda x, mask=mask: x * mask / 0.7
    assert_agree(fused, run())
    assert torch.cat([mask.flatten() for mask in masks]).mean() == pytest.approx(0.7, abs=0.015)
    assert len({mask.numpy().tobytes() for mask in masks}) == len(masks)


def kept_bytes(built, rows, **options):
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(id(t), t), lambda t: t):
        built(rows, **options)
    return sum(tensor.nbytes for tensor in kept.values())


@pytest.mark.parametrize("fused_layer", [False, True])
def test_no_dropout_mask_is_kept(fused_layer):
    plain, dropping = (build(lora=LoraConfig(dropout=p), speed=SpeedConfig(fused_layer=fused_layer)) for p in (0, 0.1))
    assert kept_bytes(dropping, sequences()) == kept_bytes(plain, sequences())


def test_the_last_layer_ends_at_its_attention_for_untrained_tokens():
    built, row = build(), Sequence(np.arange(5, 105, dtype=np.int32), np.arange(100) > 96)
    assert len(built([row], lambda output: output.predictions.hidden)) == 4
    assert kept_bytes(built, [row]) < 0.8 * kept_bytes(built, [row], reads_untrained=True)
    with pytest.raises(IndexError):
        built([row], lambda output: output.predictions.logits(torch.tensor(output.slots[0][50:51])))


def test_other_adapters_go_without_it_unless_the_config_insists(caplog):
    lora = LoraConfig(use_dora=True)
    assert "fused_layer" not in build(lora=lora).speed_ups
    assert "Running without" not in caplog.text
    with pytest.raises(UserError, match="only plain LoRA of one rank trains"):
        build(lora=lora, speed=SpeedConfig(fused_layer=True))


def test_speed_ups_outlast_a_change_of_mode():
    built = build(speed=SpeedConfig(fused_layer=False))
    built.use(built.speed_ups - {"onednn"} | {"compile"})
    patched = {module: module.forward for module in built.modules() if "forward" in vars(module)}
    built.eval().train()
    assert built.layers[0].input_layernorm in patched
    assert {module: module.forward for module in patched} == patched


@pytest.mark.skipif(not hardware_of(CPU).has_onednn(torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize("switch", [False, True])
@pytest.mark.parametrize(("key", "operator"), [("onednn", "mkldnn::_linear_pointwise"), ("fused_layer", "_Run")])
def test_each_key_changes_what_runs(key, operator, switch):
    built = build(speed=SpeedConfig(**{key: switch}))
    with torch.autograd.profiler.profile() as profile:
        measured(built)
    assert (operator in {event.name for event in profile.function_events}) == switch


@pytest.mark.parametrize("keys", [{"onednn": True, "compile": True}, {"fused_layer": True, "flatten": False}])
def test_keys_that_exclude_each_other_are_refused(keys):
    with pytest.raises(UserError, match="to auto"):
        SpeedConfig(**keys)


@pytest.mark.skipif(not hardware_of(CPU).has_onednn(torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize("plus", [None, (5,), (9, 5)])
@pytest.mark.parametrize("turn_x", [False, True])
@pytest.mark.parametrize("turn_y", [False, True])
def test_onednn_multiplies_any_layout(turn_x, turn_y, plus):
    torch.manual_seed(0)
    x, y = torch.randn(7, 9).T if turn_x else torch.randn(9, 7), torch.randn(5, 7).T if turn_y else torch.randn(7, 5)
    added = plus and torch.randn(plus)
    expected = x @ y + (added if plus else 0)
    torch.testing.assert_close(onednn_matmul(x, y, added), expected)


@pytest.mark.skipif(
    sys.platform != "linux" or not hardware_of(CPU).has_onednn(torch.float32), reason="it reads torch's library"
)
def test_torch_reads_the_variables_that_bound_onednns_caches():
    with (
        (files("torch") / "lib/libtorch_cpu.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            assert int(os.environ[name]) < 1024
            assert library.find(name.removeprefix("ONEDNN_").encode()) > 0
