"""The `auto` choices of a run. Checkpoints store them, so that a resume on the same hardware repeats its arithmetic."""

from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from ltune.config import Config
from ltune.model.batches import Budget
from ltune.model.gradient_checkpointing import Checkpointing
from ltune.model.hardware import Hardware
from ltune.model.network import SpeedUps


class Plan(NamedTuple):
    speed_ups: SpeedUps
    budget: Budget
    checkpointing: Checkpointing

    def __str__(self) -> str:
        speed_ups = ", ".join(sorted(self.speed_ups)) or "plain path"
        most, preferred = self.budget.tokens, self.budget.preferred
        size = f"about {preferred:,} tokens, at most {most:,}" if preferred < most else f"at most {most:,} tokens"
        checkpointing = f"; {self.checkpointing}" if self.checkpointing.layers else ""
        return f"{speed_ups}; micro-batches of {size}{checkpointing}"

    def smaller(self, failed_tokens: int, alone: bool, choices: list[Checkpointing]) -> "Plan | None":
        """What to try after a micro-batch ran out of memory. `alone`: it held a single sequence."""
        if not alone:
            return self._replace(budget=self.budget._replace(tokens=min(failed_tokens, self.budget.tokens) // 2))
        # The estimate was wrong, so it cannot tell how many layers would do.
        leaner = (choice for choice in choices if choice > self.checkpointing and choice.layers == choices[-1].layers)
        return next((self._replace(checkpointing=choice) for choice in leaner), None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "speed_ups": sorted(self.speed_ups),
            "budget": list(self.budget),
            "checkpointing": list(self.checkpointing),
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any], layers: int) -> "Plan":
        """For a model of this many `layers`."""
        checkpointing = Checkpointing(*values["checkpointing"])
        checkpointing = checkpointing._replace(layers=min(checkpointing.layers, layers))
        return cls(frozenset(values["speed_ups"]), Budget(*values["budget"]), checkpointing)


def circumstances(config: Config, hardware: Hardware, dtype: torch.dtype, strategy: str, ranks: int) -> list[Any]:
    """What a plan depends on. A stored plan is reused only if none of it has changed."""
    model, data = config.model, config.data
    options = asdict(model.speed), model.attention, model.gradient_checkpointing
    sizes = data.micro_batch_tokens, data.micro_batch_size
    return [hardware.identity, str(torch.__version__), str(dtype), strategy, ranks, *options, *sizes]
