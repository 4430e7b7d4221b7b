"""Three updates of the real `fit` on a small random model, and how far they are from the reference's."""

import tempfile
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch

from ltune.config import SpeedConfig
from ltune.config.files import dump_yaml, parse_config
from ltune.config.schema import nest
from ltune.doctor.findings import within
from ltune.doctor.random_inputs import TokenRows, add_outliers, random_rows, write_model, write_rows
from ltune.doctor.reference import Loss, load_float32, load_plain, next_token_loss, relative_error, train_plainly
from ltune.doctor.shapes import OUTLIERS, SMALL
from ltune.model.hardware import Hardware, hardware_of
from ltune.run.folder import RunFolder
from ltune.supervisor import Child, run_command
from ltune.training.job import fit

STEPS, _BATCH = 3, 4
ROWS = random_rows(STEPS * _BATCH, longest=60, shared=20)
SPEED_UPS = tuple(asdict(SpeedConfig()))
LIMITS = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""The relative error that each dtype's rounding may cause."""
_PLAINEST = {
    "model.dtype": "float32",
    "model.quantization": None,
    **{f"model.speed.{speed_up}": False for speed_up in SPEED_UPS},
    "data.global_batch_size": _BATCH,
    "data.micro_batch_size": _BATCH - 1,
    "data.shuffle": False,
    "optimizer.name": "sgd",  # Adam would hide a wrongly scaled gradient
    "optimizer.lr": 0.1,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
    "checkpoint.every": 1,
    "checkpoint.keep": STEPS,
    "trainer.gradient_clip_val": 0,
    "trainer.gradient_clip_algorithm": "norm",
    "trainer.devices": 1,
    "trainer.logger": False,
    "trainer.enable_progress_bar": False,
}


class Site(NamedTuple):
    """Where the checks run."""

    scratch: Path
    device: torch.device
    devices: int
    dtype: str
    """The one that a run here would compute in."""

    @property
    def hardware(self) -> Hardware:
        return hardware_of(self.device)


def _write_adapter(base: Path, folder: Path, rank: int, outliers: bool) -> None:
    """Its B is not zero, so that the first update already depends on all of it."""
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=rank, target_modules="all-linear")
    model = peft.get_peft_model(load_float32(base), settings)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1 * rank**-0.5)
            if outliers:
                add_outliers(name, weight.data, OUTLIERS["head_dim"])
    model.save_pretrained(folder)


class Trial:
    """`changes` are dotted config keys. Without any, it is the plainest run that ltune can make."""

    def __init__(self, site: Site, changes: dict[str, Any], shape: dict[str, Any] = SMALL, rank: int = 32) -> None:
        outliers, folder = shape is OUTLIERS, Path(tempfile.mkdtemp(dir=site.scratch))
        base = site.scratch / ("outliers" if outliers else shape["model_type"])
        self._device, self._start = site.device, base.with_name(f"{base.name}-rank-{rank}")
        if not base.exists():
            write_model(base, shape, outliers)
        if not self._start.exists():
            _write_adapter(base, self._start, rank, outliers)
        self.run = RunFolder(folder / "run")
        places = {
            "model.name_or_path": str(base),
            "model.adapter.name_or_path": str(self._start),
            "data.train": write_rows(folder / "rows.jsonl", ROWS),
            "data.cache_dir": str(site.scratch / "cache"),
            "output_dir": str(self.run.path),
            "trainer.accelerator": site.device.type,
        }
        self._values = nest(_PLAINEST | places | changes)
        self.config = parse_config(self._values)

    def fit(self, ckpt_path: Path | None = None, **trainer: Any) -> "Trial":
        fit(self.config, ckpt_path, **self._values["trainer"] | trainer)
        return self

    def fit_by_command(self) -> "Trial":
        """Lightning starts further ranks by running the command again, so there must be one."""
        path = self.run.path.with_name("config.yaml")
        path.write_text(dump_yaml(self._values), encoding="utf-8")
        with closing(Child()) as child:
            child.call(run_command, ["fit", "--config", str(path)])
        return self

    def result(self) -> peft.PeftModel:
        """The trained adapter, as the plain libraries compute it."""
        return load_plain(self.config.model, str(self.run.adapter), self._device)

    def compare(self, limit: float = 0, updates: list[TokenRows] | None = None, loss: Loss = next_token_loss) -> str:
        """`limit` is for what errs more than its dtype does."""
        config, trainer = self.config, self._values["trainer"]
        model = load_plain(config.model, str(self._start), self._device)
        updates = updates or [ROWS[step * _BATCH :][:_BATCH] for step in range(STEPS)]
        train_plainly(
            model, updates, loss, config.optimizer, trainer["gradient_clip_val"], trainer["gradient_clip_algorithm"]
        )
        start, ours = (peft.load_peft_weights(str(folder), "cpu") for folder in (self._start, self.run.adapter))
        moves = ([end[name] - start[name] for name in start] for end in (ours, peft.get_peft_model_state_dict(model)))
        return within(max(limit, LIMITS[config.model.dtype]), relative_error(*moves), "the update")
