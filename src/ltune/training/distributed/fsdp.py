"""`trainer.strategy: fsdp`: Lightning's FSDP2 strategy, writing the same checkpoint file as any other.

The module shards itself (`ltune.model.loading.sharding`). Here weights and optimizer state are gathered whole when
saved and sliced when loaded, so that a checkpoint does not depend on the number of ranks.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor
from torch.optim import Optimizer

from ltune.model.loading.sharding import full_tensor, sharded_like


def _map_tensors(function: Callable[[Tensor], Any], state: dict[str, Any]) -> dict[str, Any]:
    return {name: function(value) if isinstance(value, Tensor) else value for name, value in state.items()}


class Fsdp(ModelParallelStrategy):
    def __init__(self) -> None:
        super().__init__(tensor_parallel_size=1)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes  # the default would shard nothing on one node
        super().setup_environment()

    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True
    lightning_module_state_dict = Strategy.lightning_module_state_dict
    load_model_state_dict = Strategy.load_model_state_dict
    save_checkpoint = Strategy.save_checkpoint
    load_checkpoint = Strategy.load_checkpoint

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        def gathered(tensor: Tensor) -> Tensor | None:
            tensor = full_tensor(tensor)
            return tensor.cpu() if self.is_global_zero else None

        saved = optimizer.state_dict()
        return saved | {"state": {index: _map_tensors(gathered, entry) for index, entry in saved["state"].items()}}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (saved,) = self.optimizers, checkpoint["optimizer_states"]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state = {
            index: _map_tensors(partial(sharded_like, like=parameters[index]), entry)
            for index, entry in saved["state"].items()
        }
        optimizer.load_state_dict(saved | {"state": state})
