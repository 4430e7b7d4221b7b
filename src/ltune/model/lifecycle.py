"""What ltune does in Lightning's hooks. It is a callback, so that a subclass of `Module` can override any of them."""

import json
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from ltune.errors import require
from ltune.model import memory
from ltune.model.device import choose_dtype
from ltune.model.loading.sharding import check_shardable, load_sharded
from ltune.model.network import Network
from ltune.model.objectives.reference import Reference, store_path
from ltune.model.objectives.scores import Scores
from ltune.model.pace import Pace
from ltune.model.planning.footprint import fit_memory, footprint, weight_bytes
from ltune.model.planning.plan import Plan, circumstances
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.model.weights import FORMAT_VERSION
from ltune.types import Data

if TYPE_CHECKING:
    from ltune.model.module import Module


def _load(trainer: Trainer, module: "Module", data: Data) -> None:
    """The network, and the plan that suits it on this hardware."""
    config, strategy, objective = module.config, trainer.strategy, module.terms.objective
    device, sharded = strategy.root_device, isinstance(strategy, ModelParallelStrategy)
    dtype = choose_dtype(config.model.dtype, trainer.precision, device)
    require(
        dtype != torch.float16 or module.scaler, "float16 needs loss scaling. Set the Trainer's precision to 16-mixed."
    )
    if sharded:
        check_shardable(config, dtype)
    skeleton = module.skeleton(data.vocabulary, dtype)
    if isinstance(strategy, ModelParallelStrategy):
        network = load_sharded(config, data.vocabulary, dtype, weight_bytes(skeleton, config), strategy)
    else:
        network = Network.load(config, data.vocabulary, device, dtype)
    tokens = (
        data.run_tokens(trainer.max_steps, trainer.max_epochs, module.step_size) if trainer.state.fn == "fit" else 0
    )
    work = tokens / trainer.world_size * skeleton.language_model.num_parameters()
    speed_ups = choose_speed_ups(network, config.model, work, strategy.reduce_boolean_decision)
    require(
        not (sharded and objective.coupled and data.longest > (network.longest_in_company or data.longest)),
        "This model needs a pass for each answer of a row, which trainer.strategy: fsdp cannot do. Use ddp.",
    )
    needs = footprint(
        skeleton,
        config,
        speed_ups,
        device,
        trainer.world_size,
        sharded,
        network.trains_token_rows,
        objective.uses_reference,
    )
    free = memory.free_memory(device) // (1 if device.type == "cuda" else trainer.num_devices)
    free = int(strategy.reduce(torch.tensor(free, device=device), reduce_op="min"))
    module.network = network
    module.adopt(Plan(speed_ups, *fit_memory(config, needs, free, data.longest, device)))
    if objective.uses_reference:  # before any checkpoint is restored
        module.reference = Reference(network, config, store_path(network, config))


def _circumstances(trainer: Trainer, module: "Module") -> list[Any]:
    network, strategy = module.network, type(trainer.strategy).__name__
    return circumstances(module.config, network.device, network.dtype, strategy, trainer.world_size)


def as_plain(values: dict[str, Any]) -> dict[str, Any]:
    """Without the objects among them. A checkpoint that held one could not be read without running code."""
    plain = {}
    for name, value in values.items():
        with suppress(TypeError):
            plain[name] = json.loads(json.dumps(value))
    return plain


def describe(trainer: Trainer, module: "Module", checkpoint: dict[str, Any]) -> None:
    """Add what a resume and `load_from_checkpoint` need."""
    network = module.network
    checkpoint["ltune"] = checkpoint.get("ltune", {}) | {
        "format_version": FORMAT_VERSION,
        "plan": module.plan.to_dict(),
        "circumstances": _circumstances(trainer, module),
        "vocabulary": network.vocabulary._asdict(),
        "dtype": str(network.dtype).removeprefix("torch."),
    }
    checkpoint["hyper_parameters"] = as_plain({**module.hparams, "config": asdict(module.config)})


class Lifecycle(Callback):
    def __init__(self) -> None:
        self._saved_optimizer: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        require(
            hasattr(type(data), "vocabulary"), "An ltune Module needs an ltune DataModule: pass it as `datamodule`."
        )
        if not hasattr(pl_module, "plan"):
            restored = pl_module.state_dict() if hasattr(pl_module, "network") else None  # by load_from_checkpoint
            _load(trainer, pl_module, data)
            if restored:
                pl_module.load_state_dict(restored)
        pl_module.scores, pl_module.val_scores = (Scores(pl_module.terms, validating) for validating in (False, True))

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        saved = set(pl_module.network.trainable().values())
        others = [name for name, weight in pl_module.named_parameters() if weight.requires_grad and weight not in saved]
        require(
            not others,
            f"module: {others and others[0]} would train outside the model, and be neither saved nor exported. "
            "Freeze it, or train a part of the model through model.lora.modules_to_save.",
        )
        pl_module.pace, self._saved_optimizer = Pace(trainer, self._saved_optimizer), None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.pace.begin(pl_module.config.optimizer, pl_module.total_steps)
        if isinstance(trainer.strategy, DDPStrategy):
            # DDP regroups its buckets after the first exchange. With that done, a resumed run sums in the same order.
            pl_module.exchange_gradients()
            pl_module.network.zero_grad()

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.val_scores.reset()
        pl_module.val_scores.update()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        scores = {f"val/{name}": float(value) for name, value in pl_module.val_scores.compute().items()}
        pl_module.log_dict(scores, sync_dist=True, reduce_fx="max")  # every rank has the same values

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        describe(trainer, pl_module, checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["ltune"]
        if saved["circumstances"] == _circumstances(trainer, pl_module):
            pl_module.adopt(Plan.from_dict(saved["plan"], len(pl_module.network.layers)))
        if trainer.state.fn == "fit":
            self._saved_optimizer = next(iter(checkpoint.get("optimizer_states", ())), None)
