"""The learning rate as a pure function of the step. It has no state, so a resume has none to restore."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ltune import plugins
from ltune.config import OptimizerConfig
from ltune.config.parts import Part, check_name, is_path
from ltune.errors import UserError, first_line, require

Schedule = Callable[[int], float]
"""The share of the peak rate for the update that follows `n` others."""
_KEY = "optimizer.schedule"
_NEED_A_METRIC = ("reduce_lr_on_plateau", "greedy")


def _stand_in(options: OptimizerConfig) -> torch.optim.Optimizer:
    return torch.optim.SGD([torch.zeros(1)], lr=1 if options.lr == "auto" else options.lr or 1)


def _named(options: OptimizerConfig, warmup: int, steps: int) -> Schedule:
    name = "constant_with_warmup" if options.schedule == "constant" else options.schedule
    require(
        name != "constant_with_warmup" or not options.schedule_kwargs,
        f"{_KEY}: {options.schedule} takes no schedule_kwargs. Remove them.",
        _KEY,
    )
    try:
        scheduler = transformers.get_scheduler(name, _stand_in(options), warmup, steps, dict(options.schedule_kwargs))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"optimizer.schedule_kwargs do not fit {options.schedule}: {first_line(error)}", "optimizer.schedule_kwargs"
        ) from None
    assert isinstance(scheduler, LambdaLR)
    return scheduler.lr_lambdas[0]


def _replayed(kind: type[LRScheduler], options: OptimizerConfig) -> Schedule:
    """What a scheduler of torch's would do, step by step, to an optimizer at the peak rate."""
    require(
        not issubclass(kind, ReduceLROnPlateau),
        f"{_KEY}: {options.schedule} needs a metric, and a schedule here follows from the step alone. Choose another.",
        _KEY,
    )
    optimizer = _stand_in(options)
    group, peak = optimizer.param_groups[0], optimizer.defaults["lr"]
    scheduler = plugins.construct(kind, _KEY, Part(options.schedule, options.schedule_kwargs), optimizer=optimizer)
    require(
        not group["momentum"],
        f"{_KEY}: {options.schedule} would also change momentum. Add cycle_momentum: false to schedule_kwargs.",
        _KEY,
    )
    shares = [group["lr"] / peak]

    def share(done: int) -> float:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            while len(shares) <= done:
                scheduler.step()
                shares.append(group["lr"] / peak)
        return shares[done]

    return share


def _own(options: OptimizerConfig, warmup: int, steps: int) -> Schedule:
    """It takes over where the warm-up ends, and counts its steps from there."""
    target: Any = plugins.find(options.schedule, _KEY)
    if isinstance(target, type) and issubclass(target, LRScheduler):
        after = _replayed(target, options)
    else:
        plugins.check_call(target, _KEY, options.schedule, ["step", "total_steps"], options.schedule_kwargs)

        def after(done: int, /) -> float:
            return target(done, max(steps - warmup, 1), **options.schedule_kwargs)

    def share(done: int) -> float:
        with plugins.blaming(_KEY, options.schedule):
            value = float(after(max(done - warmup, 0)))
        require(0 <= value < math.inf, f"{_KEY}: {options.schedule} must give a share from 0 up, not {value}.", _KEY)
        return value * min(done / warmup, 1) if warmup else value

    share(0)
    return share


def build_schedule(options: OptimizerConfig, steps: int) -> Schedule:
    check_name(options.schedule, _KEY, [k.value for k in transformers.SchedulerType if k.value not in _NEED_A_METRIC])
    warmup = math.ceil(options.warmup_ratio * steps) if options.warmup_steps is None else options.warmup_steps
    factor = (_own if is_path(options.schedule) else _named)(options, warmup, steps)

    def share(done: int) -> float:
        if done < warmup and not options.warmup_from_zero and not factor(0):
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
