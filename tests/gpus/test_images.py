"""The machines where a GPU is most often found have ltune's dependencies, or get them."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
DEPENDENCIES = list(map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
IN_A_PYTORCH_IMAGE = (
    "accelerate filelock huggingface-hub jinja2 lightning numpy pillow psutil pyarrow pyyaml regex safetensors "
    "torch torchmetrics tqdm transformers xxhash"
)


def test_the_offline_bundle_has_every_dependency_that_the_image_lacks():
    bundled = re.search(r"packages=\(([^)]*)\)", (ROOT / "scripts/offline-bundle").read_text())[1]
    assert {dependency.name for dependency in DEPENDENCIES} <= {*bundled.split(), *IN_A_PYTORCH_IMAGE.split()}


def test_installing_on_colab_replaces_only_peft():
    pins = re.findall(r"(?m)^([\w-]+)(?:==|>=)([\d.]+)", (ROOT / "constraints-colab.txt").read_text())
    colab = {name.lower().replace("_", "-"): version for name, version in pins}
    present = [dependency for dependency in DEPENDENCIES if dependency.name in colab]
    assert [dependency.name for dependency in present if colab[dependency.name] not in dependency.specifier] == ["peft"]
