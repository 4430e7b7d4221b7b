"""As much of a GPU's work as runs without one: shapes, dtypes and devices, through the real operators' own checks."""

import subprocess
import sys
from importlib.resources import files

import pytest
import torch

from ltune import compat
from ltune.config import Config, DataConfig, LoraConfig, ModelConfig, OptimizerConfig, QuantizationConfig
from ltune.errors import is_out_of_memory
from ltune.model.gradient_checkpointing import Checkpointing
from ltune.model.hardware import SOME_GPU
from ltune.model.kernels.attention import VARLEN
from ltune.model.network import Network
from ltune.model.optimizers import build_optimizer, restore_paged
from ltune.model.planning.footprint import footprint
from ltune.objectives.metrics import LossMetrics
from ltune.objectives.objective import NextToken, Update
from ltune.objectives.terms import LossTerms
from tests.model.test_fast_path import CPU, SPEED_UPS, VOCABULARY, expected_speed_ups, sequences
from tests.support.models import tiny
from tests.support.reference import DOCS
from tests.support.trace import META, Trace, allow_meta


def traced(
    monkeypatch,
    folder,
    speed_ups,
    dtype=torch.bfloat16,
    vocabulary=VOCABULARY,
    checkpointing=False,
    rows=None,
    **options,
):
    """One micro-batch, as the training step runs it."""
    network = Network.load(Config(ModelConfig(str(folder), **options), DataConfig("unused")), vocabulary, CPU, dtype)
    for layer in network.modules():
        if hasattr(layer, "quant_state"):
            layer.weight = torch.nn.Parameter(layer.weight.data, requires_grad=False)
            layer.quant_state.to(META)
    network.to(META).use(frozenset(speed_ups))
    network.set_checkpointing(Checkpointing(len(network.layers) * checkpointing))
    scores = LossMetrics(terms := LossTerms(NextToken()), False).to(META)
    allow_meta(monkeypatch)
    rows = rows or sequences()
    with Trace() as trace:
        sums = network(rows)
        sums["next_token"].backward()
        scores.update(sums, Update([], terms.counts([tuple(rows)])))
    monkeypatch.undo()
    assert {(p.grad.device, p.grad.dtype) for p in network.trainable().values()} == {(META, torch.float32)}
    return trace


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("dtype", "flash"), [(torch.float16, False), (torch.bfloat16, True)], ids=["T4", "Ampere"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral", "gemma2"])
def test_a_micro_batch_never_waits_for_the_device(monkeypatch, architecture, dtype, flash, checkpointing):
    options = {"checkpointing": checkpointing, "quantization": QuantizationConfig(double_quant=checkpointing)}
    speed_ups = expected_speed_ups(architecture) | ({"varlen"} if flash else set())
    trace = traced(monkeypatch, tiny(architecture), speed_ups, dtype, **options)
    assert trace.blocking == []
    suits_flash = architecture != "gemma2" and (architecture != "mistral" or compat.flash_has_windows())
    assert any("varlen_attn_backward" in name for name in trace.calls) == (flash and suits_flash)


def test_the_trace_sees_waits():
    weights = torch.ones(3, device=META)
    with Trace() as trace:
        weights[torch.tensor([1])]
        with pytest.raises(RuntimeError):
            weights.sum().item()
    assert len(trace.blocking) == 1


def test_the_docs_give_a_layers_operator_calls(monkeypatch):
    speed_ups = SPEED_UPS | {"fused_layer", *VARLEN}
    two, three = (traced(monkeypatch, tiny(num_hidden_layers=n), speed_ups).calls.total() for n in (2, 3))
    page = (DOCS / "gpus.md").read_text()
    if f"torch {torch.__version__.partition('+')[0]}" not in page:
        pytest.skip("the docs count them on another version")
    assert f"{three - two} operator calls" in page


def test_dropout_adds_few_operator_calls(monkeypatch):
    def calls(dropout):
        options = {"speed_ups": SPEED_UPS | {"fused_layer", *VARLEN}, "lora": LoraConfig(dropout=dropout)}
        two, three = (traced(monkeypatch, tiny(num_hidden_layers=n), **options) for n in (2, 3))
        assert three.blocking == []
        return three.calls.total() - two.calls.total()

    assert calls(0) < calls(0.05) <= 1.2 * calls(0)


def test_cuda_has_the_fused_norm_that_the_trace_stands_in_for():
    operators = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    assert "CUDA: _fused_rms_norm_cuda" in operators
    assert "CUDA: _fused_rms_norm_backward_cuda" in operators


def test_the_estimate_has_the_copies_that_trained_token_rows_make(monkeypatch):
    folder, plain = tiny(vocab_size=200_000, tie_word_embeddings=True), VOCABULARY._replace(size=200_000)
    measured, estimated = [], []
    for vocabulary in (plain, plain._replace(new_ids=(7,))):
        measured.append(traced(monkeypatch, folder, SPEED_UPS | {"varlen"}, vocabulary=vocabulary).peak)
        config = Config(ModelConfig(str(folder)), DataConfig("unused"))
        skeleton = Network.load(config, vocabulary, META, torch.bfloat16)
        estimated.append(
            footprint(skeleton, config, SPEED_UPS, SOME_GPU, 1, False, skeleton.trains_token_rows).workspace
        )
    assert estimated[1] - estimated[0] == pytest.approx(measured[1] - measured[0], rel=0.15)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY",
        "HIP error: hipErrorOutOfMemory",
        "MPS backend out of memory (MPS allocated: 9.00 GB)",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
    ],
)
def test_each_librarys_word_for_no_memory_is_known(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


def test_a_resumed_paged_optimizer_has_its_state_in_paged_buffers(monkeypatch):
    weight = torch.nn.Parameter(torch.randn(400, 400))
    options = OptimizerConfig("paged_adamw_8bit", lr=2e-4)
    first, second = (build_optimizer(options, {"w": weight}, False) for _ in range(2))
    weight.grad = torch.randn_like(weight)
    first.step()
    buffers = []
    monkeypatch.setattr(second, "get_state_buffer", lambda p, dtype: buffers.append(p.data.to(dtype)) or buffers[-1])
    restore_paged(second, first.state_dict())
    assert [id(second.state[weight][name]) for name in ("state1", "state2")] == list(map(id, buffers))
    torch.testing.assert_close(second.state[weight], first.state[weight], rtol=0, atol=0)


def test_mps_is_let_through_when_it_is_asked_for(work, monkeypatch):
    monkeypatch.setattr("ltune.training.trainer.MPSAccelerator.is_available", lambda: True)
    assert work.fit({"trainer.accelerator": "auto", "trainer.devices": 1}).exists()
    assert "MPS" not in work.stderr
    assert "on MPS. Use adamw" in work.fit_error({"trainer.accelerator": "mps", "optimizer.name": "adamw_8bit"})
    monkeypatch.setattr("ltune.training.trainer.Trainer", lambda **options: sys.exit(options["accelerator"]))
    with pytest.raises(SystemExit, match="mps"):
        work.fit({"trainer.accelerator": "mps"}, name="mps")
    assert "never run on MPS" in work.stderr


def test_the_command_starts_without_what_windows_lacks():
    program = (
        "import signal, sys; del signal.SIGHUP, signal.SIGUSR1; sys.modules.update(resource=None, readline=None); "
        "from ltune.cli.main import main; main()"
    )
    assert subprocess.run([sys.executable, "-c", program, "--version"], check=False).returncode == 0
    for path in (DOCS.parent / "src").rglob("*.py"):
        assert not {"import resource", "import readline", "import fcntl"} & set(path.read_text().splitlines()), path
