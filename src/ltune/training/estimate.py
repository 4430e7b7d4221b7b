"""A run's peak memory on one device, from the model's config and the data's lengths."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from ltune.datamodule import DataModule
from ltune.hub import load_architecture
from ltune.model import batches
from ltune.model.device import PRECISION_OF, choose_dtype
from ltune.model.hardware import SOME_GPU, hardware_of
from ltune.model.kernels.forest import Forest, build_forest
from ltune.model.loading.prequantized import kept_as_stored
from ltune.model.loading.quantizer import quantization_warnings
from ltune.model.planning.footprint import fit_memory, footprint
from ltune.model.planning.selfcheck import wanted_speed_ups
from ltune.objectives.grad_cache import kept_tokens
from ltune.objectives.objective import BatchObjective, Objective
from ltune.rollouts.footprint import sampling_bytes
from ltune.training.module import Module
from ltune.types import Example, Sequence, Step

_SAMPLED_STEPS = 50


class Estimate(NamedTuple):
    parts: dict[str, int]
    """Bytes of `weights`, `optimizer` (with gradients), `activations` and `runtime` (the libraries themselves).

    There may also be a `teacher`. `sampling`, and `loading` on a CPU, are what the peak is higher by meanwhile.
    """
    available: int
    setting: str
    longest_row: int
    """That would fit, with all the checkpointing that the config allows, whatever the model's context is."""
    warnings: list[str]

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = " + ".join(f"{name} {size / 2**30:.2f}" for name, size in self.parts.items() if size)
        return (
            f"Memory      about {self.total / 2**30:.2f} GiB of {self.available / 2**30:.1f} available = {parts}\n"
            f"            {self.setting}\n"
            f"            Rows of up to {self.longest_row:,} tokens would fit."
        )


def _cost(forest: Forest, copy_cost: float) -> int:
    """In tokens, with the copies of its ancestors that each segment attends to."""
    return len(forest.ids) + int(copy_cost * sum(segment.depth for segment in forest.segments))


def _answered(example: Example, objective: Objective) -> Example:
    """At worst, each of its answers is of the greatest length, and like no other."""
    prompt, length = example[-1].ids, objective.max_new_tokens
    rows = (np.concatenate([prompt, np.full(length, number, prompt.dtype)]) for number in range(objective.samples))
    return tuple(Sequence(ids, np.arange(len(ids)) >= len(prompt)) for ids in rows)


def estimate(
    module: Module,
    data: DataModule,
    steps: Iterable[Step],
    device: torch.device,
    precision: str | int | None = None,
    ranks: int = 1,
    sharded: bool = False,
    gpu_bytes: int | None = None,
) -> Estimate:
    """It takes the speed-ups that are not turned off to pass their check.

    `gpu_bytes` stands in for a GPU that is not here.
    """
    config, objective = module.config, module.terms.objective
    hardware = SOME_GPU if gpu_bytes else hardware_of(device)
    if gpu_bytes:
        precision = precision or (PRECISION_OF[hardware.dtype] if config.model.dtype == "auto" else None)
    dtype, runtime = choose_dtype(config.model.dtype, precision, device), hardware.runtime_memory()
    available = gpu_bytes or runtime + hardware.free_memory() // (1 if hardware.has_own_memory else ranks)

    skeleton = module.skeleton(data.vocabulary, dtype)
    speed_ups = frozenset(wanted_speed_ups(skeleton, config.model, hardware))
    flatten, share = "flatten" in speed_ups, {"flatten", "share_prefixes"} <= speed_ups
    needs = footprint(
        skeleton,
        config,
        speed_ups,
        hardware,
        ranks,
        sharded,
        skeleton.trains_token_rows,
        objective.uses_reference,
        data.largest_image,
    )
    teacher = module.companions(data, device, dtype).teacher
    teaching, longest = teacher.size.needs(hardware) if teacher else 0, data.longest + objective.max_new_tokens
    free = available - runtime - needs.weights - teaching
    budget, checkpointing = fit_memory(config, needs, free, longest, hardware)
    sample = list(islice(steps, _SAMPLED_STEPS + 1))
    tokens, sampling = longest if len(sample) > _SAMPLED_STEPS else 0, 0
    copy_cost = 0 if "varlen_prefixes" in speed_ups else needs.shared_cost
    for step in sample:
        if isinstance(objective, BatchObjective):
            drawn = objective.drawn(list(step.examples), np.random.default_rng(0))
            split = batches.split(batches.assign_to_ranks(tuple(drawn), ranks)[0], budget, flatten, share)
            tokens = max(tokens, sum(kept_tokens(split, budget, flatten)[: 1 if sharded else None]))
            continue
        examples = batches.assign_to_ranks(step.examples, ranks)[0]
        if objective.max_new_tokens:
            examples = [_answered(example, objective) for example in examples]
            sampling = max(sampling, sampling_bytes(skeleton, config, hardware, examples, free - needs.optimizer))
        for batch in batches.split(examples, budget, flatten, share, objective.coupled):
            rows = [sequence.ids for sequence in batch]
            tokens = max(
                tokens, _cost(build_forest(rows, share), copy_cost) if flatten else len(rows) * max(map(len, rows))
            )

    parts = {
        "weights": needs.weights,
        "optimizer": needs.optimizer,
        "activations": needs.activations(tokens, checkpointing),
        "runtime": runtime,
    }
    parts |= {"teacher": teaching} if teacher else {}
    if sampling:  # the host's heap keeps most of what each has freed from the other
        parts["sampling"] = max(sampling - parts["activations"], 0) if hardware.has_own_memory else sampling
    warnings = []
    if sum(parts.values()) > available:
        warnings.append(
            "This may not fit. Lower data.cutoff_len, quantize the model, or shard it with trainer.strategy: fsdp."
        )
    if not hardware.has_own_memory and not config.model.from_scratch:
        # While the model loads, its file is mapped and counts as resident, though the system can drop it.
        architecture = load_architecture(config.model)
        stored = architecture.dtype or torch.float32
        if (stored != dtype or config.model.quantization) and not kept_as_stored(config.model, architecture):
            count = sum(p.numel() for p in skeleton.parameters() if not (config.model.lora and p.requires_grad))
            parts["loading"] = max(stored.itemsize * count - (sum(parts.values()) - needs.weights - runtime), 0)
    warnings += quantization_warnings(skeleton.language_model, config.model)
    setting = f"{hardware.device.type}, {str(dtype).removeprefix('torch.')}, up to {tokens:,} tokens a pass"
    setting += f", {checkpointing}" if checkpointing.layers else ""
    setting += f" ({tokens * needs.layers * needs.layer_input / 2**30:.1f} GiB)" if checkpointing.offloaded else ""
    longest_row = max(needs.most_tokens(free, choice) for choice in needs.choices)
    return Estimate(parts, available, setting, longest_row, warnings)
