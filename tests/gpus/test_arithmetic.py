"""Passes and the engine on a rehearsed A100 and T4, and on the real GPU where there is one."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from ltune.config import Config, DataConfig, ModelConfig, SpeedConfig
from ltune.doctor.random_inputs import add_outliers
from ltune.engine.generate import running
from ltune.model.gradient_checkpointing import Checkpointing
from ltune.model.hardware import HOST, Cuda, hardware_of
from ltune.model.kernels import lse_attention as kernels
from ltune.model.kernels.attention import VARLEN
from ltune.model.network import Network
from ltune.model.planning.footprint import footprint
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.types import Sequence
from tests.evaluation.test_engine import assert_reads_as_alone, load, wandering
from tests.gpus.test_joined_attention import behind_one_prompt
from tests.model.test_fast_path import (
    FAST,
    MIXTURES,
    SPEED_UPS,
    VOCABULARY,
    assert_agree,
    build,
    expected_speed_ups,
    measured,
    sequences,
)
from tests.support.models import tiny, with_outliers
from tests.support.rehearsal import linear_attention, rehearsing
from tests.support.runs import relative_error, slow

LIMITS = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@pytest.mark.parametrize("half", [True, *slow(False)])
@pytest.mark.parametrize("architecture", FAST)
def test_every_family_passes_the_check_and_equals_the_plain_path(gpu, architecture, half):
    dtype = gpu.dtype if half else torch.float32
    built = build(architecture, gpu.device, dtype)
    assert built.speed_ups - set(VARLEN) == expected_speed_ups(architecture)
    has_flash = "flatten" in built.speed_ups and gpu.has_flash_attention(dtype)
    assert built.speed_ups & set(VARLEN) == set(VARLEN if has_flash else ())
    fast = measured(built)
    built.set_checkpointing(Checkpointing(2, tiled=True, offloaded=True))
    lean = measured(built)
    built.set_checkpointing(Checkpointing())
    built.use(frozenset())
    for result in (fast, lean):
        assert_agree(result, measured(built), 0.1 if half else 1e-4)


def test_only_the_layers_with_heads_too_wide_for_flash_attention_do_without_it(caplog):
    with rehearsing("A100"):
        assert "varlen" in build(tiny("gemma4_text", global_head_dim=512), HOST, torch.bfloat16).speed_ups
    assert not caplog.messages


def test_flash_linear_attention_is_asked_for_and_used_if_it_passes_the_check(caplog):
    with rehearsing("A100"):
        own = measured(build("qwen3_5_text", HOST, torch.bfloat16))
        assert "pip install flash-linear-attention" in caplog.text
        caplog.clear()
        with linear_attention.installed() as kernel:
            built = build("qwen3_5_text", HOST, torch.bfloat16)
            kernel.reset_mock()
            assert_agree(measured(built), own, LIMITS[torch.bfloat16])
            assert (kernel.call_count, caplog.messages) == (3, [])  # for roots, children and grandchildren
            kernel.side_effect = RuntimeError("Triton cannot compile it")
            assert build("qwen3_5_text", HOST, torch.bfloat16).speed_ups == built.speed_ups - {"fla"}


@pytest.mark.parametrize("architecture", ["gpt_oss", "llama4_text", "lfm2", "qwen3_5_text"])
def test_the_engine_is_flat_for_sinks_chunks_and_hybrids(gpu, architecture, caplog):
    """Without a choice of experts, which rounding could change."""
    folder = tiny(architecture, **{"num_experts_per_tok": 4} if architecture in MIXTURES else {})
    assert engine_error(load(folder, gpu.device, gpu.dtype), folder) < 2 * LIMITS[gpu.dtype]
    assert not [message for message in caplog.messages if "pip install" not in message]


def gradients(device, dtype, rows, **options):
    config = Config(ModelConfig(str(with_outliers()), quantization=None, **options), DataConfig("unused"))
    network = Network.load(config, VOCABULARY, device, dtype)
    for name, parameter in network.trainable().items():
        parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(len(name))))
        add_outliers(name, parameter.data, 16)
    if dtype != torch.float32:
        assert "fused_layer" in choose_speed_ups(network, config.model)
    (network(rows)["next_token"] / 16).backward()
    return {name: parameter.grad.cpu() for name, parameter in network.trainable().items()}


@pytest.mark.parametrize("rows", [sequences, lambda: behind_one_prompt()[:6]], ids=["copied", "joined"])
def test_gradients_bear_outliers(gpu, rows):
    error = relative_error(gradients(gpu.device, gpu.dtype, rows()), gradients(HOST, torch.float32, rows()))
    assert error < LIMITS[gpu.dtype]


def engine_error(network, folder):
    """That of the worst read. Some of them see a part of the shared start, and some nothing of it."""
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with running(network, 4) as engine:
        reads = [pair for _, seen in engine.run([wandering(seed) for seed in range(14)]) for pair in seen]
    expected = (plain(torch.tensor([read.ids])).logits[0, -read.asked :].detach() for read, _ in reads)
    pairs = [(torch.tensor(scores.log_probs), logits) for (_, scores), logits in zip(reads, expected, strict=True)]
    # Log-probabilities differ from the logits by one number in each position.
    return max(relative_error({0: ours + (theirs - ours).mean(1, True)}, {0: theirs}) for ours, theirs in pairs)


@pytest.mark.parametrize("model", [with_outliers, lambda: tiny("gemma2")], ids=["outliers", "capped, in windows"])
def test_the_engine_keeps_its_scores_in_float32(gpu, model, caplog):
    assert engine_error(load(model(), gpu.device, gpu.dtype).keep_dense(), model()) < LIMITS[gpu.dtype]
    assert not caplog.messages


def in_half_precision(_, q, k, v, mask, scale):
    scores = (q * scale @ k.mT).float() + (0 if mask is None else mask)
    return kernels.Attended(scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1))


def in_bits(hardware, *arguments, own=Cuda.attend):
    output, log_sum = own(hardware, *arguments)
    return kernels.Attended(output, 1.44 * log_sum)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "remedy"),
    [
        (Cuda, "attend", in_half_precision, "in padded batches"),
        (Cuda, "attend", lambda *_: torch.ones(2) @ torch.ones(3), "fails with RuntimeError"),
        (Cuda, "attend", in_bits, "attends to a shared prefix for each row"),
    ],
)
def test_the_engines_check_finds_a_fault_and_the_answers_stay_right(monkeypatch, caplog, owner, name, fault, remedy):
    monkeypatch.setattr(owner, name, fault)
    with rehearsing("A100"):
        assert engine_error(load(with_outliers(), HOST, torch.bfloat16), with_outliers()) < LIMITS[torch.bfloat16]
    assert remedy in caplog.text


def test_a_row_that_sees_nothing_of_the_shared_start_gets_nothing_from_it(gpu):
    """The lowest float32 or bfloat16 would overflow in the kernel, which then reports a log-sum-exp of 0."""
    q = torch.ones(1, 1, 3, 8, device=gpu.device, dtype=gpu.dtype)
    mask = kernels.additive_mask(torch.ones(1, 1, 3, 3, dtype=torch.bool, device=gpu.device), gpu.dtype)
    assert gpu.attend(q, q, q, mask, 1.0).log_sum.max() < -6e4


def test_heads_that_the_kernel_cannot_take_are_attended_to_all_the_same():
    folder = tiny(head_dim=12)
    with rehearsing("T4") as calls:
        plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        assert_reads_as_alone(load(folder), plain, [wandering(seed) for seed in range(6)])
    assert not calls["efficient"]


@pytest.mark.parametrize(("name", "route"), [("T4", "efficient"), ("A100", "flash"), ("H100", "flash")])
def test_a_row_of_a_model_that_runs_padded_takes_a_kernel_with_no_plan_and_no_square(name, route):
    with rehearsing(name) as calls:
        built = build("llama", HOST, hardware_of(HOST).dtype, speed=SpeedConfig(flatten=False))
        calls.clear()
        built(sequences()[:1])
    assert calls.keys() == {route}


def kept_for_a_token(layers, speed_ups, architecture="llama", **changes):
    """The bytes that a pass keeps for its backward pass, and the estimate for one layer."""
    shape = {"hidden_size": 256, "num_attention_heads": 16, "intermediate_size": 704, "num_hidden_layers": layers}
    config, hardware = (
        Config(ModelConfig(str(tiny(architecture, **shape | changes))), DataConfig("unused")),
        hardware_of(HOST),
    )
    network, totals = Network.load(config, VOCABULARY, HOST, hardware.dtype), []
    network.use(frozenset(speed_ups))
    for length in (128, 256):
        rows, kept = [Sequence(ids, ids > 0) for ids in (torch.arange(length - n).numpy() for n in (0, 1))], {}

        def note(tensor, kept=kept):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            network(rows)
        totals.append(sum(tensor.untyped_storage().nbytes() for tensor in kept.values()))
    return (totals[1] - totals[0]) / 256, footprint(network, config, network.speed_ups, hardware, 1, False, False).layer


@pytest.mark.parametrize(("name", "more"), [("T4", set()), ("A100", {"varlen"})])
def test_the_estimate_has_what_a_layer_keeps(name, more):
    with rehearsing(name):
        speed_ups = expected_speed_ups("llama") - {"share_prefixes"} | more
        (two, estimate), (three, _) = (kept_for_a_token(layers, speed_ups) for layers in (2, 3))
    assert estimate == pytest.approx(three - two, rel=0.02)


@pytest.mark.parametrize(("name", "more"), [("T4", set()), ("A100", {"varlen"})])
def test_the_estimate_has_what_a_gated_delta_layer_keeps(name, more):
    speed_ups, heads = SPEED_UPS | {"fused_layer"} | more, {"linear_key_head_dim": 128, "linear_value_head_dim": 64}
    with rehearsing(name):
        (two, estimate), (three, _) = (
            kept_for_a_token(len(kinds), speed_ups - {"share_prefixes"}, "qwen3_5_text", layer_types=kinds, **heads)
            for kinds in (("linear_attention",) * 2, ("linear_attention",) * 3)
        )
    assert estimate == pytest.approx(three - two, rel=0.02)


def test_the_estimate_has_what_a_mixture_keeps():
    speed_ups = expected_speed_ups("mixtral") - {"share_prefixes"} | {"varlen"}
    with rehearsing("A100"):
        (two, estimate), (three, _) = (kept_for_a_token(n, speed_ups, "mixtral", intermediate_size=64) for n in (2, 3))
    assert estimate == pytest.approx(three - two, rel=0.02)


@pytest.mark.gpu
def test_a_pass_never_waits_for_the_device():
    built = build("llama", torch.device("cuda", 0), hardware_of(torch.device("cuda", 0)).dtype)
    torch.cuda.set_sync_debug_mode("error")
    try:
        total = built(sequences())["next_token"]
        total.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert total.isfinite()


def test_the_greatest_logits_are_those_of_a_full_sort(gpu):
    logits = torch.randn(3, 500, generator=torch.Generator().manual_seed(0))
    logits[0, 5:] = -torch.inf
    expected = logits.sort(descending=True).values[:, :7]
    assert torch.equal(gpu.greatest(logits.to(gpu.device), 7).cpu(), expected)
