"""The `auto` choices of a run. Checkpoints store them, so that a resume on the same hardware repeats its arithmetic."""

from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from ltune.config import Config
from ltune.model.batches import Budget
from ltune.model.gradient_checkpointing import Checkpointing
from ltune.model.network import SpeedUps


class Plan(NamedTuple):
    speed_ups: SpeedUps
    budget: Budget
    checkpointing: Checkpointing

    def __str__(self) -> str:
        speed_ups = ", ".join(sorted(self.speed_ups)) or "plain path"
        most, preferred = self.budget.tokens, self.budget.preferred
        size = f"about {preferred:,} tokens, at most {most:,}" if preferred < most else f"at most {most:,} tokens"
        return f"{speed_ups}; micro-batches of {size}" + (
            f"; {self.checkpointing}" if self.checkpointing.layers else ""
        )

    def smaller(self, failed_tokens: int, alone: bool, choices: list[Checkpointing]) -> "Plan | None":
        """What to try after a micro-batch ran out of memory. `alone`: it held a single sequence."""
        if not alone:
            return self._replace(budget=self.budget._replace(tokens=min(failed_tokens, self.budget.tokens) // 2))
        # The estimate was wrong, so it cannot tell how many layers would do.
        leaner = (choice for choice in choices if choice > self.checkpointing and choice.layers == choices[-1].layers)
        return next((self._replace(checkpointing=choice) for choice in leaner), None)

    def to_dict(self) -> dict[str, Any]:
        values = {"levers": sorted(self.speed_ups), "budget": list(self.budget)}
        return values | {"checkpointing": bool(self.checkpointing.layers), "recomputed": list(self.checkpointing)}

    @classmethod
    def from_dict(cls, values: dict[str, Any], layers: int) -> "Plan":
        """Without `recomputed`, checkpointing is of all the model's `layers`."""
        checkpointing = Checkpointing(*values.get("recomputed", [layers * values["checkpointing"]]))
        return cls(frozenset(values["levers"]), Budget(*values["budget"]), checkpointing)


def circumstances(config: Config, device: torch.device, dtype: torch.dtype, strategy: str, ranks: int) -> list[Any]:
    """What a plan depends on. A stored plan is reused only if none of it has changed."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    model, data = config.model, config.data
    # A run that began before there were these two keys keeps its plan.
    speed = {k: v for k, v in asdict(model.speed).items() if v != "auto" or k not in ("fused_layer", "onednn")}
    options = [
        speed,
        model.attention,
        model.gradient_checkpointing,
        data.micro_batch_tokens,
        data.micro_batch_size,
    ]
    return [hardware, str(torch.__version__), str(dtype), strategy, ranks, *options]
