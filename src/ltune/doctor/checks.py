"""The checks. Each changes one thing in the plainest run, so that a failure names its cause."""

from functools import partial
from itertools import chain
from typing import Any, get_args

import torch
from lightning import Callback, LightningModule, Trainer
from transformers import AutoModelForCausalLM

from ltune.config import Config
from ltune.config.root import OptimizerName
from ltune.data.tokens.encode import Encoder
from ltune.doctor.findings import Check, LeftOff, Wrong, within
from ltune.doctor.reference import relative_error
from ltune.doctor.shapes import MIXTURE
from ltune.doctor.trial import LIMITS, ROWS, SPEED_UPS, Site, Trial
from ltune.errors import UserError
from ltune.exporting.export import export
from ltune.inference.generate import Sampling, generate
from ltune.model.device import fast_dtype
from ltune.model.loading.sharding import check_shardable
from ltune.model.network import Network
from ltune.model.planning.selfcheck import NEEDS, examine_speed_ups, has_flash_attention
from ltune.model.speed.attention import VARLEN
from ltune.run.loader import Run

_DEFAULTS = {"model.quantization": {"type": "nf4"}, **{f"model.speed.{speed_up}": "auto" for speed_up in SPEED_UPS}}
_QUANTIZATIONS = {
    "nf4": {"type": "nf4"},
    "nf4, double": {"type": "nf4", "double_quant": True},
    "fp4": {"type": "fp4"},
    "int8": {"type": "int8"},
}
_PAGED_RANK = 256
"""bitsandbytes pages a weight's state from 100,000 entries."""


def _update(site: Site, changes: dict[str, Any], **trial: Any) -> str:
    if changes.get("model.dtype") == "bfloat16" and fast_dtype(site.device) == torch.float16:
        raise LeftOff("this GPU has no bfloat16, so ltune computes in float16")
    return Trial(site, changes, **trial).fit().compare()


def _objections(site: Site, config: Config) -> dict[str, str | None]:
    network = Network.load(config, Encoder(config).vocabulary(True), site.device, getattr(torch, site.dtype))
    return examine_speed_ups(network, config.model)


def _speed_up(site: Site, speed_up: str) -> str:
    if speed_up in VARLEN and not has_flash_attention(site.device, getattr(torch, site.dtype)):
        raise LeftOff("it needs half precision, and a GPU from Ampere on")
    switches = {f"model.speed.{name}": True for name in (speed_up, *NEEDS.get(speed_up, ())) if name in SPEED_UPS}
    trial = Trial(site, {"model.dtype": site.dtype} | switches)
    if reason := _objections(site, trial.config)[speed_up]:
        raise LeftOff(reason)
    return trial.fit().compare()


def _optimizer(site: Site, name: str, resumed: bool = False) -> str:
    if site.device.type == "mps" and "bit" in name:
        raise LeftOff("bitsandbytes cannot run it on MPS")
    make = partial(Trial, site, {"optimizer.name": name, "optimizer.lr": 1e-3}, rank=_PAGED_RANK)
    trial = make().fit()
    # These scale up gradients that are nearly zero, and their rounding. Lion keeps nothing but the sign.
    limit = 0.2 if name == "lion_8bit" else 5e-2 if "8bit" in name else 2e-3
    return (make().fit(trial.run.checkpoint(1)) if resumed else trial).compare(limit)


class _Overflow(Callback):
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 1:
            next(weight.grad for weight in pl_module.parameters() if weight.grad is not None)[0] = torch.inf


def _loss_scaling(site: Site) -> str:
    trial = Trial(site, {"model.dtype": "float16", "trainer.gradient_clip_val": 0.01, "optimizer.lr": 10})
    if 2 not in trial.fit(callbacks=[_Overflow()]).skipped():
        raise Wrong("an overflow went unnoticed")
    return f"an overflow is skipped, and {trial.compare()}"


@torch.no_grad()
def _shortfall(trial: Trial) -> float:
    """By how much a chosen token was not the likeliest. Rounding may swap two that are nearly equal."""
    prompts, plain, gaps = [row["input_ids"] for row in ROWS[:4]], trial.result(), []
    run = Run(trial.run.path)
    # The engine answers for the first, and transformers for the second.
    for index, answer in chain(*(generate(load(), prompts, Sampling(8)) for load in (run.load_fast, run.load))):
        logits = plain(torch.tensor([prompts[index] + answer.ids])).logits[0, len(prompts[index]) - 1 : -1]
        gaps.append((logits.amax(1) - logits[range(len(logits)), answer.ids]) / logits.abs().amax(1))
    return float(torch.cat(gaps).max())


def _generation(site: Site) -> str:
    trial = Trial(site, _DEFAULTS | {"model.dtype": site.dtype}).fit()
    return within(LIMITS[site.dtype], _shortfall(trial), "each token's logit")


def _merging(site: Site) -> str:
    trial = Trial(site, _DEFAULTS | {"model.dtype": site.dtype}).fit()
    merged = AutoModelForCausalLM.from_pretrained(export(Run(trial.run.path), "merged")[0], dtype="float32")
    logits = ([model(torch.tensor([ROWS[0]["input_ids"]])).logits.detach()] for model in (merged, trial.result()))
    return within(LIMITS[site.dtype], relative_error(*logits), "the merged model")


def _two_devices(site: Site, strategy: str) -> str:
    if site.devices < 2:
        raise LeftOff("there is one device")
    trial = Trial(site, _DEFAULTS | {"model.dtype": site.dtype, "trainer.devices": 2, "trainer.strategy": strategy})
    if strategy == "fsdp":
        try:
            check_shardable(trial.config, getattr(torch, site.dtype))
        except UserError as error:
            raise LeftOff(error) from None
    return trial.fit_by_command().compare()


def own_model(site: Site, config: Config) -> str:
    """The start-up check on the real weights."""
    objections = _objections(site, config)
    if refused := [f"{speed_up}: {reason}" for speed_up, reason in objections.items() if reason]:
        raise LeftOff("; ".join(refused))
    return f"it trains with {', '.join(objections) or 'the plain path'}"


def all_checks(site: Site) -> dict[str, Check]:
    native, update = {"model.dtype": site.dtype}, partial(partial, _update, site)
    clipped = {"trainer.gradient_clip_val": 0.01, "optimizer.lr": 10}
    return {
        **{f"dtype {dtype}": update({"model.dtype": dtype}) for dtype in LIMITS},
        **{f"quantization {name}": update(native | {"model.quantization": q}) for name, q in _QUANTIZATIONS.items()},
        # In half precision, rounding sends some tokens to other experts.
        "quantization of experts": update({"model.quantization": {"type": "nf4"}}, shape=MIXTURE),
        **{f"speed-up {speed_up}": partial(_speed_up, site, speed_up) for speed_up in (*SPEED_UPS, *VARLEN)},
        **{f"defaults in {dtype}": update(_DEFAULTS | {"model.dtype": dtype}) for dtype in ("float32", site.dtype)},
        "gradient checkpointing": update(_DEFAULTS | native | {"model.gradient_checkpointing": True}),
        **{f"optimizer {name}": partial(_optimizer, site, name) for name in get_args(OptimizerName)},
        "clipping by norm": update(clipped),
        "clipping by value": update({"trainer.gradient_clip_algorithm": "value", "trainer.gradient_clip_val": 1e-3}),
        "loss scaling": partial(_loss_scaling, site),
        "checkpoint and resume": partial(_optimizer, site, "adamw", resumed=True),
        "resume with a paged optimizer": partial(_optimizer, site, "paged_adamw_8bit", resumed=True),
        "generation": partial(_generation, site),
        "merging": partial(_merging, site),
        **{f"{strategy} on two devices": partial(_two_devices, site, strategy) for strategy in ("ddp", "fsdp")},
    }
