"""Every test talks to a loopback stand-in for the Hub and uses a cache of its own, so the environment comes first."""

import gc
import hashlib
import os
import subprocess
import tempfile
from contextlib import nullcontext
from contextvars import ContextVar
from pathlib import Path

from tests.support.hub import Hub

os.environ.setdefault("LTUNE_TEST_ENDPOINT", os.environ.get("HF_ENDPOINT", "https://huggingface.co"))
os.environ.setdefault("LTUNE_TEST_HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
HUB, _HOME = Hub(), tempfile.TemporaryDirectory(prefix="ltune-tests-")
os.environ.pop("HF_TOKEN", None)
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=_HOME.name,
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    OMP_NUM_THREADS="1",
    ONEDNN_MAX_CPU_ISA="AVX512_CORE",  # so that `dtype: auto` is float32 on every CPU
)

import ltune  # noqa: E402, F401, I001 (first, as in a command: it keeps bitsandbytes from fetching a kernel)

import bitsandbytes  # noqa: E402
import datasets  # noqa: E402
import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

from ltune.model.hardware import HOST, hardware_of  # noqa: E402
from tests.support.rehearsal import rehearsing  # noqa: E402
from tests.support.runs import Workspace, build_parsers_once  # noqa: E402

# Plain bitsandbytes is a reference here. On some CPUs it would repack its weights and evaluate in bfloat16.
bitsandbytes.nn.modules.has_avx512bf16 = lambda: False
build_parsers_once()
datasets.config.USE_PARQUET_EXPORT = False
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slice", type=int, metavar="N", help="Also run one slow test in N, chosen by the commit's hash.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not (size := config.getoption("--slice")):
        return
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=config.rootpath, capture_output=True).stdout
    for item in items:
        if int.from_bytes(hashlib.sha256(commit + item.nodeid.encode()).digest()) % size == 0:
            item.add_marker("in_slice")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_runtest_teardown():
    gc.collect()
    gc.freeze()  # what is left would make each later collection take most of a second


@pytest.fixture(autouse=True)
def torch_settings():
    """A Trainer's `deterministic` and `benchmark` hold for the whole process, and so would for every later test."""
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = False


@pytest.fixture
def hub():
    yield HUB
    HUB.reset()


@pytest.fixture
def work(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path, capsys)


@pytest.fixture(params=["A100", "T4", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """The `Hardware` of each rehearsed GPU, and of the real one."""
    with nullcontext() if request.param == "real" else rehearsing(request.param):
        yield hardware_of(torch.device("cuda", 0) if request.param == "real" else HOST)


@pytest.fixture
def unknown_recurrences(monkeypatch):
    """Hybrids then leak between flat rows, as one would whose functions ltune does not know."""
    monkeypatch.setattr("ltune.model.hybrids.functions.current_row", ContextVar("no row", default=None))


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("LTUNE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "gsm8k_train.jsonl").exists():
        pytest.skip("the public data files are absent; set LTUNE_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def smollm2():
    """The one real model that tests use."""
    from huggingface_hub import snapshot_download

    return snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["*.json", "model.safetensors", "*.txt"],
        ignore_patterns=["*/*"],
        endpoint=os.environ["LTUNE_TEST_ENDPOINT"],
        cache_dir=Path(os.environ["LTUNE_TEST_HF_HOME"], "hub"),
    )
