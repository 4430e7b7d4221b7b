"""What `auto` takes for the size of a micro-batch on a GPU, and for the dtype on a CPU."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from ltune.model import hardware
from ltune.model.planning import timing
from ltune.model.planning.timing import sizes_to_time
from tests.support.rehearsal import rehearsing
from tests.support.runs import assert_same_run, sums

RESUMABLE = {"checkpoint.every": 1, "checkpoint.keep": 9, "model.lora": {"dropout": 0.2}}


def resumed(work, run, options):
    copy = shutil.copytree(run, work.path / "resumed")
    return work.fit(options, "--ckpt_path", copy / "checkpoints/step-000001.ckpt", name="resumed")


@pytest.mark.parametrize(
    ("fitting", "step", "run", "sizes"),
    [
        (2**16, 20_000, 1e8, [2048, 4096, 8192, 16384, 32768]),
        (8192, 20_000, 1e8, [2048, 4096, 8192]),
        (2**16, 20_000, 1e6, []),
        (2**16, 1800, 1e8, []),
    ],
)
def test_sizes_are_timed_if_they_fit_differ_and_cost_little(fitting, step, run, sizes):
    assert sizes_to_time(fitting, step, run) == sizes


@pytest.fixture
def clock(monkeypatch):
    """Passes are really made, but take the seconds a token that `rate` says."""
    clock, real = SimpleNamespace(rate=None, sizes=[]), timing._seconds

    def seconds(network, rows):
        real(network, rows)
        clock.sizes.append(tokens := sum(len(row.ids) for row in rows))
        return tokens * clock.rate(tokens)

    for name, value in {"_seconds": seconds, "_SMALLEST": 64, "_SHARE_OF_RUN": 99}.items():
        monkeypatch.setattr(timing, name, value)
    with rehearsing("A100"):
        yield clock


def test_the_fastest_size_is_taken_and_a_resume_under_dropout_keeps_it(work, clock):
    work.write("train.jsonl", sums(48))
    options = RESUMABLE | {"data.global_batch_size": 16}
    clock.rate = lambda tokens: 1 if 64 < tokens <= 128 else 2
    run = work.fit(options)
    assert "micro-batches of about 128 tokens" in work.stderr
    assert max(clock.sizes) > 128
    clock.rate = lambda tokens: 1 / tokens
    assert_same_run(resumed(work, run, options), run)
    assert "micro-batches of about 128 tokens" in work.stderr


def test_timing_leaves_no_trace_and_stops_where_memory_ends(work, clock):
    def rate(tokens):
        if tokens > 128:
            raise torch.OutOfMemoryError
        return 1 / tokens

    work.write("train.jsonl", sums(32))
    clock.rate, options = rate, RESUMABLE | {"data.global_batch_size": 16}
    run = work.fit(options)
    assert "micro-batches of about 128 tokens" in work.stderr
    clock.sizes.clear()
    assert_same_run(work.fit(options | {"data.micro_batch_tokens": 128}, name="given"), run)
    assert not clock.sizes


def test_a_deterministic_run_is_not_timed(work, clock):
    work.write("train.jsonl", sums(32))
    clock.rate, options = lambda tokens: 1, {"data.global_batch_size": 16}
    work.fit(options)
    assert clock.sizes
    clock.sizes.clear()
    work.fit(options | {"trainer.deterministic": True}, name="deterministic")
    assert not clock.sizes


@pytest.fixture
def cpu_with(monkeypatch):
    def change(bfloat16, limit=""):
        monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: bfloat16)
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
        hardware.hardware_of.cache_clear()
        return hardware.hardware_of(hardware.HOST)

    torch.ones(64, 64, dtype=torch.bfloat16) @ torch.ones(64, 64, dtype=torch.bfloat16)  # oneDNN reads its limit once
    yield change
    hardware.hardware_of.cache_clear()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
class TestOnACpu:
    def test_bfloat16_is_taken_only_where_it_is_fast(self, cpu_with):
        assert cpu_with(True).dtype == cpu_with(True, "AVX512_CORE_AMX").dtype == torch.bfloat16
        assert cpu_with(False).dtype == cpu_with(True, "avx2").dtype == torch.float32

    def test_a_run_in_bfloat16_resumes_exactly(self, work, cpu_with):
        cpu_with(True)
        run = work.fit(RESUMABLE)
        assert "computing in bfloat16" in work.stderr
        assert "Running without" not in work.stderr
        assert_same_run(resumed(work, run, RESUMABLE), run)

    def test_a_run_that_began_in_float32_stays_in_it(self, work, cpu_with):
        cpu_with(False)
        run = work.fit(RESUMABLE)
        cpu_with(True)
        assert_same_run(resumed(work, run, RESUMABLE), run)
        assert "computing in float32" in work.stderr
