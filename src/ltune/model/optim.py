"""Optimizers, and the learning rate as a pure function of the step."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
import transformers
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ltune.config import OptimizerConfig
from ltune.errors import UserError, did_you_mean, first_line, require

_NEED_A_METRIC = ("reduce_lr_on_plateau", "greedy")
STATE_BYTES = {
    "adamw": 8,
    "paged_adamw_32bit": 8,
    "adamw_8bit": 2,
    "paged_adamw_8bit": 2,
    "lion_8bit": 1,
    "adafactor": 0,
    "sgd": 0,
}
"""Optimizer state for each trained weight."""


def build_optimizer(options: OptimizerConfig, parameters: dict[str, nn.Parameter], fused: bool) -> Optimizer:
    """Each group's `peak_lr` is what the schedule scales."""
    groups: dict[str, dict[str, Any]] = {}
    for name, parameter in parameters.items():
        if parameter.ndim < 2:
            kind, lr, decay = "vectors", options.lr, 0.0
        elif "lora_B" in name or "lora_embedding_B" in name:
            kind, lr, decay = "lora_b", options.lr * (options.lora_plus_ratio or 1), options.weight_decay
        else:
            kind, lr, decay = "matrices", options.lr, options.weight_decay
        group = groups.setdefault(kind, {"name": kind, "params": [], "lr": lr, "peak_lr": lr, "weight_decay": decay})
        group["params"].append(parameter)
    adam: dict[str, Any] = {"betas": tuple(options.betas), "eps": options.eps}
    makers: dict[str, Callable[..., Optimizer]] = {
        "adamw": partial(torch.optim.AdamW, fused=fused or None, **adam),  # False would turn `foreach` off too
        "adamw_8bit": partial(bnb.optim.AdamW8bit, **adam),
        "paged_adamw_8bit": partial(bnb.optim.PagedAdamW8bit, **adam),
        "paged_adamw_32bit": partial(bnb.optim.PagedAdamW32bit, **adam),
        "lion_8bit": partial(bnb.optim.Lion8bit, betas=adam["betas"]),
        "adafactor": partial(transformers.Adafactor, scale_parameter=False, relative_step=False),
        "sgd": torch.optim.SGD,
    }
    return makers[options.name](list(groups.values()), lr=options.lr)


def restore_paged(optimizer: Any, saved: dict[str, Any]) -> None:
    """bitsandbytes loads state as ordinary memory. This puts the moments where a new optimizer would have them."""
    optimizer.load_state_dict(saved, move_to_device=False)
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if name in ("state1", "state2"):
                state[name] = optimizer.get_state_buffer(parameter, value.dtype).copy_(value)
            elif isinstance(value, torch.Tensor):
                state[name] = value.to(parameter.device)


def build_schedule(options: OptimizerConfig, steps: int) -> Callable[[int], float]:
    """The share of the peak rate for the update that follows `n` others.

    It has no state, so a resume has none to restore.
    """
    names = [kind.value for kind in transformers.SchedulerType if kind.value not in _NEED_A_METRIC]
    require(
        options.schedule in names,
        f"optimizer.schedule: {options.schedule} is not one of {', '.join(names)}."
        + did_you_mean(options.schedule, names),
    )
    name = "constant_with_warmup" if options.schedule == "constant" else options.schedule
    require(
        name != "constant_with_warmup" or not options.schedule_kwargs,
        f"optimizer.schedule: {options.schedule} takes no schedule_kwargs. Remove them.",
    )
    warmup = math.ceil(options.warmup_ratio * steps) if options.warmup_steps is None else options.warmup_steps
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=options.lr)
    try:
        scheduler = transformers.get_scheduler(name, stand_in, warmup, steps, dict(options.schedule_kwargs))
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer.schedule_kwargs do not fit {options.schedule}: {first_line(error)}") from None
    assert isinstance(scheduler, LambdaLR)
    factor = scheduler.lr_lambdas[0]

    def share(done: int) -> float:
        if done < warmup and not options.starts_at_zero and not factor(0):
            return factor(done + 1) if done + 1 < warmup else 1.0
        # Some schedules divide by the length of their decay, which is 0 when warm-up fills the run.
        return factor(min(done, max(steps - 1, 0)))

    return share


def nothing_to_learn(options: OptimizerConfig, steps: int) -> str | None:
    """Why a run of this many updates would end with the weights that it began with."""
    ending = ", so nothing can be learnt."
    if not steps:
        return f"The run has no updates{ending} Raise trainer.max_steps, max_epochs or limit_train_batches."
    if not options.lr:
        return f"optimizer.lr is 0{ending} Raise it. `ltune validate` scores a model without training it."
    if not any(map(build_schedule(options, steps), range(steps))):
        return f"Every update has a learning rate of 0{ending} Set optimizer.warmup_from_zero to false."
    return None
