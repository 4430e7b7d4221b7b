"""The LightningModule. One training step is one update: its micro-batches are summed and divided once."""

import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import clip_grad_value_, clip_grads_with_norm_, get_total_norm

from ltune import plugins
from ltune.config import Config
from ltune.config.length import count_steps
from ltune.config.parts import Part
from ltune.errors import UserError, is_out_of_memory, require
from ltune.model import memory
from ltune.model.device import without_lightning_casts
from ltune.model.lifecycle import Lifecycle, as_plain, describe
from ltune.model.loading.sharding import local, whole
from ltune.model.network import Network
from ltune.model.objectives.reference import Reference
from ltune.model.objectives.scores import Scores
from ltune.model.objectives.terms import Terms
from ltune.model.optim import build_optimizer
from ltune.model.pace import Pace
from ltune.model.passes import Passes
from ltune.model.planning.plan import Plan
from ltune.model.rate import with_rate
from ltune.model.restoring import own_arguments, saved_config, saved_network
from ltune.model.weights import gather_weights, open_checkpoint, restore_weights
from ltune.types import Sequence, Step, Vocabulary, count_tokens, examples_in

log = logging.getLogger(__name__)

TRAINER_KEYS: dict[str, Any] = {
    "accumulate_grad_batches": 1,
    "gradient_clip_val": 1.0,
    "gradient_clip_algorithm": "norm",
}
"""Keys of the `trainer` section that the Module takes, with their defaults."""


class Diverged(UserError):
    """A loss or a gradient is not finite."""


class Module(LightningModule):
    """Trains the model of a `Config` on the steps of an ltune `DataModule`.

    Lightning refuses these arguments of its Trainer under manual optimization, so they are given here.

    Args:
        config: The run's options.
        accumulate_grad_batches: Global batches in one update.
        gradient_clip_val: The limit on an update's gradient. None or 0 for no limit.
        gradient_clip_algorithm: Whether that limits the gradient's norm or each of its values.
    """

    network: Network
    plan: Plan
    pace: Pace
    scores: Scores
    val_scores: Scores

    def __init__(
        self,
        config: Config,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = 1.0,
        gradient_clip_algorithm: Literal["norm", "value"] = "norm",
    ) -> None:
        super().__init__()
        self.config, self.automatic_optimization = with_rate(config), False
        self.reference: Reference | None = None
        self.results: dict[str, float] = {}
        """The last update's figures."""
        self._step, self._skeletons = Step(()), dict[tuple[Vocabulary, torch.dtype], Network]()
        self._grad_norm: float | None = None
        self.save_hyperparameters(as_plain({"config": asdict(self.config)}))
        self.configure_update(accumulate_grad_batches, gradient_clip_val, gradient_clip_algorithm)

    def __init_subclass__(cls, **options: Any) -> None:
        """As in Lightning, an override sees the gradients before they are clipped, and need not call `super()`."""
        super().__init_subclass__(**options)
        override = cls.on_before_optimizer_step

        @wraps(override)
        def then_clip(self: "Module", optimizer: torch.optim.Optimizer) -> None:
            override(self, optimizer)
            Module.on_before_optimizer_step(self, optimizer)

        if override is not Module.on_before_optimizer_step:
            cls.on_before_optimizer_step = then_clip  # type: ignore[method-assign]

    # Setting up

    def configure_update(
        self, accumulate_grad_batches: int, gradient_clip_val: float | None, gradient_clip_algorithm: str
    ) -> None:
        require(accumulate_grad_batches >= 1, "trainer.accumulate_grad_batches must be at least 1.")
        require((gradient_clip_val or 0) >= 0, "trainer.gradient_clip_val must not be negative.")
        require(gradient_clip_algorithm in ("norm", "value"), "trainer.gradient_clip_algorithm is norm or value.")
        self.accumulate_grad_batches = accumulate_grad_batches
        self.gradient_clip_val, self.gradient_clip_algorithm = gradient_clip_val, gradient_clip_algorithm
        self.save_hyperparameters({key: getattr(self, key) for key in TRAINER_KEYS})

    @cached_property
    def terms(self) -> Terms:
        return Terms.of(self.config)

    @property
    def step_size(self) -> int:
        """The examples of one update."""
        return self.config.data.global_batch_size * self.accumulate_grad_batches

    def skeleton(self, vocabulary: Vocabulary, dtype: torch.dtype) -> Network:
        """The network's shapes, without its weights."""
        if (vocabulary, dtype) not in self._skeletons:
            self._skeletons[vocabulary, dtype] = Network.load(self.config, vocabulary, torch.device("meta"), dtype)
        return self._skeletons[vocabulary, dtype]

    def configure_callbacks(self) -> list[Callback]:
        return [Lifecycle()]

    def configure_model(self) -> None:
        """FSDP needs this hook to exist. Lightning runs it with the GPU as torch's default device, too late to load."""
        require(hasattr(self, "plan"), "module: configure_callbacks must also return super().configure_callbacks().")

    def adopt(self, plan: Plan) -> None:
        self.plan = plan
        self.network.checkpointing = plan.checkpointing
        self.network.use(plan.speed_ups)
        self.network.rest()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Lightning's `-true` precisions would cast adapters and rotary frequencies, which must stay float32."""
        kwargs.pop("dtype", None)
        return super().to(*args, **kwargs) if args or kwargs else self

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def configure_optimizers(self) -> Any:
        # A fused optimizer unscales for itself, which would leave no moment at which to clip.
        fused = not self.scaler and self.network.device.type in ("cpu", "cuda")
        return build_optimizer(self.config.optimizer, self.network.trainable(), fused)

    @property
    def total_steps(self) -> int:
        """The updates of the whole run."""
        trainer = self.trainer
        length = trainer.num_training_batches
        return count_steps(trainer.max_steps, trainer.max_epochs, None if length == math.inf else int(length))

    def log(self, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:
        """Lightning would look for tensors in a step to tell its size, and find none."""
        super().log(*args, batch_size=batch_size or len(self._step.examples) or 1, **kwargs)  # type: ignore[misc]

    def _passes(self) -> Passes:
        add_up = partial(self.trainer.strategy.reduce, reduce_op="sum")
        place = self.global_rank, self.trainer.world_size, add_up
        return Passes(self.network, self.terms, self.reference, self.plan.budget, self.config.data.cutoff_len, *place)

    # One update

    def training_step(self, step: Step, batch_idx: int = 0) -> dict[str, Any]:
        require(
            isinstance(step, Step), "datamodule: its loaders must yield what ltune.DataModule's do. Override order."
        )
        require(not step.fault, step.fault)
        self._step, self._grad_norm = step, None
        # Dropout follows from the step's number, so there is no generator state to save.
        seeds = np.random.SeedSequence([self.config.seed_everything, self.global_step, self.global_rank])
        with without_lightning_casts(self.device):
            step = self._passes().prepared(step)
            while not self._try_accumulate(step, int(seeds.generate_state(1)[0])):
                self.network.zero_grad()
                memory.release_cache(self.device)
            if isinstance(self.trainer.strategy, DDPStrategy):
                self.exchange_gradients()
            results = {f"train/{name}": float(value) for name, value in self.scores.compute().items()}
            self._require_finite(results["train/loss"], "loss")
            results["lr"] = self.pace.rate
            self.optimizers().step()  # type: ignore[union-attr]
        self.network.zero_grad()
        self.pace.advance()
        if self.global_step == self.total_steps:
            self.trainer.should_stop = True  # so that the last step is validated, also in the middle of an epoch
        assert self._grad_norm is not None
        self.results = results | {"grad_norm": self._grad_norm, "tokens": sum(map(count_tokens, step.examples))}
        self.log_dict({name: float(value) for name, value in self.results.items()})
        return dict(self.results)

    def _try_accumulate(self, step: Step, seed: int) -> bool:
        """Add up this rank's gradients. False means that memory ran out, and that the plan is now smaller."""
        network, strategy, passes = self.network, self.trainer.strategy, self._passes()
        torch.manual_seed(seed)
        self.scores.reset()
        counts = passes.count(step, self.scores)
        # DDP and FSDP average over ranks, and the update is a sum over them.
        factors = {
            name: weight * self.trainer.world_size / (counts[name] or 1)
            for name, weight in self.terms.weights.items()
            if weight
        }
        micro_batches = passes.micro_batches(step)
        with strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) else nullcontext():
            for number, (batch, is_real) in enumerate(micro_batches, 1):
                if isinstance(network, FSDPModule):
                    # Holding back a whole model's gradients would undo the sharding; an adapter's are small.
                    network.set_requires_gradient_sync(number == len(micro_batches) or not self.config.model.lora)
                try:
                    with network.working():
                        sums = network(batch, self.terms.sums) if is_real else network(batch)
                        wanted = factors if is_real else {"next_token": 0}
                        self.manual_backward(torch.stack([sums[name] * wanted[name] for name in wanted]).sum())
                except (RuntimeError, MemoryError) as error:
                    self._shrink_plan(error, batch)
                    return False
                if is_real:
                    self.scores.update(sums)
        return True

    def _shrink_plan(self, error: BaseException, batch: list[Sequence]) -> None:
        if not is_out_of_memory(error):
            raise error
        tokens = sum(len(sequence.ids) for sequence in batch)
        alone = len(examples_in(batch)) == 1
        plan = self.plan.smaller(tokens, alone, self.network.checkpointing_choices(self.config, self.device))
        if plan is None or isinstance(self.network, FSDPModule):
            what = f"{batch[0].source}:{batch[0].line} alone" if alone else f"{len(batch)} sequences"
            keys = "data.cutoff_len" if alone else "data.micro_batch_tokens or data.cutoff_len"
            raise UserError(
                f"Out of memory on {what} ({tokens:,} tokens). Lower {keys}, set model.gradient_checkpointing to true, "
                "or make the weights smaller with model.quantization."
            ) from None
        log.warning(f"Out of memory in step {self.global_step + 1}. Trying again with: {plan}.")
        self.adopt(plan)

    def exchange_gradients(self) -> None:
        """One empty backward pass through every weight has DDP reduce what has been accumulated.

        A rank with no examples takes part like any other, and an out-of-memory retry involves no other rank.
        """
        self.manual_backward(torch.stack([p.view(-1)[:0].sum() for p in self.network.trainable().values()]).sum())

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Lightning calls this once the gradients are unscaled."""
        if self._grad_norm is not None:
            return
        parameters = [p for p in self.network.trainable().values() if p.grad is not None]
        norm = whole(get_total_norm([p.grad for p in parameters if p.grad is not None]))
        self._grad_norm = float(norm)
        if not self.scaler:
            self._require_finite(self._grad_norm, "gradient")
        elif not math.isfinite(self._grad_norm) and self.trainer.is_global_zero:
            log.warning(f"Step {self.global_step + 1} overflows float16. It is skipped, and the loss scale is lowered.")
        if not self.gradient_clip_val:
            return
        shards = [local(p) for p in parameters]
        for weight, parameter in zip(shards, parameters, strict=True):
            weight.grad = local(parameter.grad)  # type: ignore[arg-type]
        if self.gradient_clip_algorithm == "value":
            clip_grad_value_(shards, self.gradient_clip_val)
        else:
            clip_grads_with_norm_(shards, self.gradient_clip_val, norm)

    def _require_finite(self, value: float, what: str) -> None:
        if math.isfinite(value):
            return
        lines: dict[str, set[int]] = {}
        for sequence in self._step.sequences:
            lines.setdefault(sequence.source, set()).add(sequence.line)
        rows = "; ".join(f"{source}:{','.join(map(str, sorted(numbers)))}" for source, numbers in lines.items())
        raise Diverged(
            f"The {what} of step {self.global_step + 1} is {value}, so the run stops before that update.\n"
            f"Its rows: {rows}\nLook at them, or resume with a lower optimizer.lr or a wider model.dtype."
        )

    def validation_step(self, step: Step, batch_idx: int = 0) -> None:
        self._step = step
        with without_lightning_casts(self.device):
            self._passes().validate(step, self.val_scores)

    # Checkpoints

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """The trainable weights alone."""
        return gather_weights(self.network, keep=self._trainer is None or self.trainer.is_global_zero)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> None:
        restore_weights(self.network, state_dict)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        describe(self.trainer, self, checkpoint)  # for checkpoints of weights alone, of which callbacks are not told

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: torch.device | str | None = None, **kwargs: Any
    ) -> Self:
        """The module with its base model and its trained weights. `kwargs` replace its saved arguments."""
        path = Path(checkpoint_path)
        checkpoint = open_checkpoint(path)
        kwargs = {key: value for key, value in kwargs.items() if key not in ("strict", "weights_only")}
        config = kwargs.pop("config", None) or saved_config(checkpoint, path)
        saved = checkpoint.get("hyper_parameters", {})
        update = {key: kwargs.pop(key, saved.get(key, default)) for key, default in TRAINER_KEYS.items()}
        module = plugins.construct(
            cls, "module", Part(cls.__name__, own_arguments(cls, config, saved) | kwargs), config=config
        )
        module.configure_update(**update)
        device = torch.device(map_location or ("cuda" if torch.cuda.is_available() else "cpu"))
        module.network = saved_network(checkpoint, path, config, device)
        module.load_state_dict(checkpoint["state_dict"])
        return module.to(device)
