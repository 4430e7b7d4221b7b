"""The checks. Each changes one thing in the plainest run, so that a failure names its cause."""

from functools import partial
from itertools import chain
from typing import Any, get_args

import torch
from lightning import Callback, LightningModule, Trainer

from ltune.config import Config
from ltune.config.root import OptimizerName
from ltune.doctor.findings import Check, LeftOff, within
from ltune.doctor.methods import distillation, rewards
from ltune.doctor.reference import load_float32, relative_error
from ltune.doctor.shapes import MIXTURE, OUTLIERS, SMALL
from ltune.doctor.trial import LIMITS, ROWS, SPEED_UPS, Site, Trial
from ltune.engine.check import reading
from ltune.engine.coroutines import Request
from ltune.engine.engine import Engine, Mode, cache_budget
from ltune.engine.generate import generate
from ltune.engine.sampling import Sampling
from ltune.errors import UserError
from ltune.export.export import export
from ltune.loading.networks import load_fast, load_network
from ltune.model.kernels.attention import VARLEN
from ltune.model.loading.sharding import check_shardable
from ltune.model.network import Network
from ltune.model.planning.selfcheck import NEEDS, check_speed_ups
from ltune.objectives.registry import build_encoder
from ltune.run.run import Run

_DEFAULTS = {"model.quantization": {"type": "nf4"}, **{f"model.speed.{speed_up}": "auto" for speed_up in SPEED_UPS}}
_QUANTIZATIONS = {
    "nf4": {"type": "nf4"},
    "nf4, double": {"type": "nf4", "double_quant": True},
    "fp4": {"type": "fp4"},
    "int8": {"type": "int8"},
}
_GENTLE = {"optimizer.lr": 1e-5}
"""Outliers make the loss so steep that a larger update would carry one step's rounding into the next."""
_PAGED_RANK = 256
"""bitsandbytes pages a weight's state from 100,000 entries."""


def _update(site: Site, changes: dict[str, Any], **trial: Any) -> str:
    if changes.get("model.dtype") == "bfloat16" and site.hardware.dtype == torch.float16:
        raise LeftOff("this GPU has no bfloat16, so ltune computes in float16")
    return Trial(site, changes, **trial).fit().compare()


def _in_half(dtype: str, check: Check) -> str:
    """With outliers, plain PEFT's own rounding in float32 reaches that dtype's limit, so it can be no reference."""
    if dtype == "float32":
        raise LeftOff("outliers show the faults of half precision, and this computes in float32")
    return check()


def _objections(site: Site, config: Config) -> dict[str, str | None]:
    network = Network.load(config, build_encoder(config).vocabulary(True), site.device, getattr(torch, site.dtype))
    return check_speed_ups(network, config.model)


def _speed_up(site: Site, speed_up: str) -> str:
    if speed_up in VARLEN and not site.hardware.has_flash_attention(getattr(torch, site.dtype)):
        raise LeftOff("it needs half precision, and a GPU from Ampere on")
    switches = {f"model.speed.{name}": True for name in (speed_up, *NEEDS.get(speed_up, ())) if name in SPEED_UPS}
    trial = Trial(site, {"model.dtype": site.dtype} | switches)
    if reason := _objections(site, trial.config)[speed_up]:
        raise LeftOff(reason)
    return trial.fit().compare()


def _optimizer(site: Site, name: str, resumed: bool = False) -> str:
    if "bit" in name and not site.hardware.has_8_bit_optimizers:
        raise LeftOff("bitsandbytes cannot run it on this device")
    make = partial(Trial, site, {"optimizer.name": name, "optimizer.lr": 1e-3}, rank=_PAGED_RANK)
    trial = make().fit()
    # These scale up gradients that are nearly zero, and their rounding. Lion keeps nothing but the sign.
    limit = 0.2 if name == "lion_8bit" else 5e-2 if "8bit" in name else 2e-3
    return (make().fit(trial.run.checkpoint(1)) if resumed else trial).compare(limit)


class _Overflow(Callback):
    """Once, in the second update."""

    _is_done = False

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 1 and not self._is_done:
            next(weight.grad for weight in pl_module.parameters() if weight.grad is not None)[0] = torch.inf
            self._is_done = True


def _loss_scaling(site: Site) -> str:
    trial = Trial(site, {"model.dtype": "float16", "trainer.gradient_clip_val": 0.01, "optimizer.lr": 10})
    return f"after an overflow, {trial.fit(callbacks=[_Overflow()]).compare()}"


@torch.no_grad()
def _shortfall(trial: Trial) -> float:
    """By how much a chosen token was not the likeliest. Rounding may swap two that are nearly equal."""
    prompts, plain, gaps = [row["input_ids"] for row in ROWS[:4]], trial.result(), []
    run = Run(trial.run.path)
    requests = [Request(prompt, Sampling(8)) for prompt in prompts]
    # The first runs flat, and the second padded.
    for index, answer in chain(*(generate(load(run), requests) for load in (load_fast, load_network))):
        logits = plain(torch.tensor([prompts[index] + answer.ids])).logits[0, len(prompts[index]) - 1 : -1]
        gaps.append((logits.amax(1) - logits[range(len(logits)), answer.ids]) / logits.abs().amax(1))
    return float(torch.cat(gaps).max())


def _generation(site: Site) -> str:
    trial = Trial(site, _DEFAULTS | {"model.dtype": site.dtype}).fit()
    return within(LIMITS[site.dtype], _shortfall(trial), "each token's logit")


def _engine(site: Site, shape: dict[str, Any]) -> str:
    """Its logits, for prompts with a shared prefix. The start-up check would hide a fault here by doing without."""
    trial = Trial(site, _DEFAULTS | _GENTLE | {"model.dtype": site.dtype}, shape).fit()
    network, plain, rows = load_fast(Run(trial.run.path)).keep_dense(), trial.result(), ROWS[:4]
    if "flatten" not in network.speed_ups:
        raise LeftOff("the start-up check has left off flatten")
    prompts = [row["input_ids"] for row in rows]
    with network.inference():
        engine = Engine(network, Mode.SHARED, len(prompts), cache_budget(network), retries=False)
        found = dict(engine.run(reading(ids, network.vocabulary.size) for ids in prompts))
    ours = [found[number] for number in range(len(prompts))]
    theirs = [
        plain(torch.tensor([ids])).logits[0, -len(ours[0]) :, : network.vocabulary.size].detach() for ids in prompts
    ]
    # The engine gives log-probabilities, which differ from the logits by one number in each position.
    ours = [rows + (logits - rows).mean(1, keepdim=True) for rows, logits in zip(ours, theirs, strict=True)]
    return within(LIMITS[site.dtype], relative_error(ours, theirs), "each logit")


def _merging(site: Site) -> str:
    trial = Trial(site, _DEFAULTS | {"model.dtype": site.dtype}).fit()
    merged = load_float32(export(Run(trial.run.path), "merged")[0])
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
    loaded_in = "float32" if site.hardware.dtype == torch.float32 else site.dtype  # as a run is loaded here
    clipped = {"trainer.gradient_clip_val": 0.01, "optimizer.lr": 10}
    return {
        **{f"dtype {dtype}": update({"model.dtype": dtype}) for dtype in LIMITS},
        **{f"quantization {name}": update(native | {"model.quantization": q}) for name, q in _QUANTIZATIONS.items()},
        # In half precision, rounding sends some tokens to other experts.
        "quantization of experts": update({"model.quantization": {"type": "nf4"}}, shape=MIXTURE),
        **{f"speed-up {speed_up}": partial(_speed_up, site, speed_up) for speed_up in (*SPEED_UPS, *VARLEN)},
        **{f"defaults in {dtype}": update(_DEFAULTS | {"model.dtype": dtype}) for dtype in ("float32", site.dtype)},
        "defaults, with outliers": partial(_in_half, site.dtype, update(_DEFAULTS | native | _GENTLE, shape=OUTLIERS)),
        "gradient checkpointing": update(_DEFAULTS | native | {"model.gradient_checkpointing": True}),
        **{f"optimizer {name}": partial(_optimizer, site, name) for name in get_args(OptimizerName)},
        "clipping by norm": update(clipped),
        "clipping by value": update({"trainer.gradient_clip_algorithm": "value", "trainer.gradient_clip_val": 1e-3}),
        "loss scaling": partial(_loss_scaling, site),
        "checkpoint and resume": partial(_optimizer, site, "adamw", resumed=True),
        "resume with a paged optimizer": partial(_optimizer, site, "paged_adamw_8bit", resumed=True),
        "generation": partial(_generation, site),
        "engine": partial(_engine, site, SMALL),
        "engine, with outliers": partial(_in_half, loaded_in, partial(_engine, site, OUTLIERS)),
        "learning from rewards": partial(rewards, site, _DEFAULTS | native),
        "learning from a teacher": partial(distillation, site, _DEFAULTS | native),
        "merging": partial(_merging, site),
        **{f"{strategy} on two devices": partial(_two_devices, site, strategy) for strategy in ("ddp", "fsdp")},
    }
