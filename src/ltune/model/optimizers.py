"""Optimizers: ltune's by their names, and any other by its dotted path."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from ltune import plugins
from ltune.config import OptimizerConfig
from ltune.errors import require
from ltune.model.hardware import default_device

_KEY = "optimizer.name"
_BUILT_IN: dict[str, tuple[Callable[..., Optimizer], int]] = {
    "adamw": (torch.optim.AdamW, 8),
    "adamw_8bit": (bnb.optim.AdamW8bit, 2),
    "paged_adamw_8bit": (bnb.optim.PagedAdamW8bit, 2),
    "paged_adamw_32bit": (bnb.optim.PagedAdamW32bit, 8),
    "lion_8bit": (bnb.optim.Lion8bit, 1),
    "adafactor": (partial(transformers.Adafactor, scale_parameter=False, relative_step=False), 0),
    "sgd": (torch.optim.SGD, 0),
}
"""Each with its bytes of state for a trained weight."""


def _groups(options: OptimizerConfig, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    peak = options.peak
    for name, parameter in parameters.items():
        if parameter.ndim < 2:
            kind, lr, decay = "vectors", peak, 0.0
        elif "lora_B" in name or "lora_embedding_B" in name:
            kind, lr, decay = "lora_b", peak * (options.lora_plus_ratio or 1), options.weight_decay
        else:
            kind, lr, decay = "matrices", peak, options.weight_decay
        group = groups.setdefault(kind, {"name": kind, "params": [], "lr": lr, "weight_decay": decay})
        group["params"].append(parameter)
    return list(groups.values())


def build_optimizer(options: OptimizerConfig, parameters: dict[str, nn.Parameter], fused: bool) -> Optimizer:
    name, given = options.name, {"betas": tuple(options.betas), "eps": options.eps}
    arguments: dict[str, Any] = {key: value for key, value in given.items() if value != getattr(OptimizerConfig, key)}
    if name in _BUILT_IN:
        make = _BUILT_IN[name][0]
        if name == "lion_8bit":
            arguments["betas"] = given["betas"]
        if name == "adamw" and fused and "foreach" not in options.kwargs:  # False would turn `foreach` off too
            arguments["fused"] = True
    else:
        make = plugins.find_subclass(name, _KEY, Optimizer)
        takes = inspect.signature(make).parameters
        require(
            not options.weight_decay or "weight_decay" in takes or any(p.kind is p.VAR_KEYWORD for p in takes.values()),
            f"{name} takes no weight_decay. Remove optimizer.weight_decay.",
        )
    arguments |= {"lr": options.lr} | {k: tuple(v) if isinstance(v, list) else v for k, v in options.kwargs.items()}
    plugins.check_call(make, "optimizer.kwargs" if options.kwargs else _KEY, name, ["params"], arguments)
    with plugins.blaming(_KEY, name):
        return make(_groups(options, parameters), **arguments)


def _after_two_steps(options: OptimizerConfig, gradients: list[Tensor], device: torch.device) -> Optimizer:
    """On weights that start equal to their gradients."""
    weights = {f"weight {n}": nn.Parameter(gradient.to(device, copy=True)) for n, gradient in enumerate(gradients)}
    optimizer = build_optimizer(options, weights, fused=False)
    with plugins.blaming(_KEY, f"an update by {options.name}"):
        for _ in range(2):
            for weight, gradient in zip(weights.values(), gradients, strict=True):
                weight.grad = gradient.to(device, copy=True)
            optimizer.step(closure=lambda: 0.0)  # as Lightning calls it
    return optimizer


def _matrix() -> Tensor:
    return torch.randn(128, 64, generator=torch.Generator().manual_seed(0))


def _state(optimizer: Optimizer) -> list[Tensor]:
    return [value for state in optimizer.state.values() for value in state.values() if isinstance(value, Tensor)]


def _is_plain_built_in(options: OptimizerConfig) -> bool:
    return options.name in _BUILT_IN and not options.kwargs


def dry_run_optimizer(options: OptimizerConfig, trained: list[nn.Parameter], device: torch.device) -> None:
    """Try it on weights of these kinds, so that a fault shows before the real ones load."""
    if not _is_plain_built_in(options):
        has_vectors = any(weight.ndim < 2 for weight in trained)
        _after_two_steps(options, [_matrix(), _matrix()[0]] if has_vectors else [_matrix()], device)


def state_bytes(options: OptimizerConfig) -> float:
    """For each trained weight."""
    if _is_plain_built_in(options):
        return _BUILT_IN[options.name][1]
    optimizer = _after_two_steps(options, [_matrix()], default_device())
    return sum(tensor.nbytes for tensor in _state(optimizer)) / _matrix().numel()


def is_elementwise(options: OptimizerConfig) -> bool:
    """Whether it updates the shards of a weight as it does the whole."""
    if options.name in _BUILT_IN:
        return options.name in ("adamw", "sgd")
    whole, sharded = (_after_two_steps(options, list(_matrix().chunk(n)), default_device()) for n in (1, 2))
    moves = [torch.cat(each.param_groups[0]["params"]).detach().cpu() - _matrix() for each in (whole, sharded)]
    return all(tensor.shape in ((), _matrix().shape) for tensor in _state(whole)) and torch.equal(*moves)


def restore_paged(optimizer: Any, saved: dict[str, Any]) -> None:
    """bitsandbytes loads state as ordinary memory. This puts the moments where a new optimizer would have them."""
    optimizer.load_state_dict(saved, move_to_device=False)
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if name in ("state1", "state2"):
                state[name] = optimizer.get_state_buffer(parameter, value.dtype).copy_(value)
            elif isinstance(value, torch.Tensor):
                state[name] = value.to(parameter.device)
