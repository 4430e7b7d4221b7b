"""The LightningModule. One training step is one update: its micro-batches are summed and divided once."""

import json
import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ltune import plugins
from ltune.config import Config
from ltune.config.parts import Part, check
from ltune.datamodule import DataModule
from ltune.errors import UserError, is_out_of_memory, require
from ltune.evaluation.companions import open_companions
from ltune.model.device import choose_dtype, without_lightning_casts
from ltune.model.hardware import default_device
from ltune.model.network import Network
from ltune.model.optimizers import build_optimizer
from ltune.model.planning.plan import Plan, circumstances
from ltune.model.weights import gather_weights, restore_weights
from ltune.objectives.grad_cache import GradCache
from ltune.objectives.objective import Update
from ltune.objectives.step_runner import Companions, StepRunner
from ltune.objectives.terms import LossTerms
from ltune.run import migrations
from ltune.run.checkpoints import FORMAT_VERSION
from ltune.run.folder import RunFolder
from ltune.training.checkpoint_io import read_checkpoint
from ltune.training.hooks import after_overrides, before_overrides, keep_hooks, refuse_uncalled_hooks
from ltune.training.learner import Learner, build_learner
from ltune.training.optim.auto_lr import with_learning_rate
from ltune.training.optim.lr_schedule import LRSchedule
from ltune.training.restoring import as_plain_update, from_plain_update, own_arguments, saved_config, saved_network
from ltune.types import Step, Vocabulary, count_tokens

log = logging.getLogger(__name__)

TRAINER_KEYS: dict[str, Any] = {
    "accumulate_grad_batches": 1,
    "gradient_clip_val": 1.0,
    "gradient_clip_algorithm": "norm",
}
"""Keys of the `trainer` section that the Module takes, with their defaults."""


class Diverged(UserError):
    """A loss or a gradient is not finite."""


def _as_plain(values: dict[str, Any]) -> dict[str, Any]:
    """Without the objects among them. A checkpoint that held one could not be read without running code."""
    plain = {}
    for name, value in values.items():
        with suppress(TypeError):
            plain[name] = json.loads(json.dumps(value))
    return plain


class Module(LightningModule):
    """Trains the model of a `Config` on the steps of an ltune `DataModule`.

    Lightning refuses these arguments of its Trainer under manual optimization, so they are given here.

    Args:
        config: The run's options.
        accumulate_grad_batches: Global batches in one update.
        gradient_clip_val: The limit on an update's gradient. None or 0 for no limit.
        gradient_clip_algorithm: Whether that limits the gradient's norm or each of its values.
    """

    def __init__(
        self,
        config: Config,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = 1.0,
        gradient_clip_algorithm: Literal["norm", "value"] = "norm",
    ) -> None:
        super().__init__()
        refuse_uncalled_hooks(type(self))
        self.config, self.automatic_optimization = with_learning_rate(config), False
        self._learner: Learner | None = None
        self._schedule: LRSchedule | None = None
        self._loaded: Network | None = None
        """By `load_from_checkpoint`, until a Trainer sets the module up."""
        self._saved_optimizer: dict[str, Any] | None = None
        self.results: dict[str, float] = {}
        """The last update's figures."""
        self._step, self._skeletons = Step(()), dict[tuple[Vocabulary, torch.dtype], Network]()
        self._companions: dict[tuple[torch.device, torch.dtype], Companions] = {}
        self._reused: Update | None = None
        """The batch under way, while it has updates to come."""
        self.rollouts: list[dict[str, Any]] = []
        """Those that were sampled for the last update."""
        self._grad_norm: float | None = None
        self._steps_run = 0
        """Of training and validation. It shows whether an override has called `super()`."""
        self.save_hyperparameters(_as_plain({"config": asdict(self.config)}))
        self.configure_update(accumulate_grad_batches, gradient_clip_val, gradient_clip_algorithm)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        keep_hooks(Module, cls)

    # Setting up

    def configure_update(
        self, accumulate_grad_batches: int, gradient_clip_val: float | None, gradient_clip_algorithm: str
    ) -> None:
        check("trainer.accumulate_grad_batches", accumulate_grad_batches >= 1, "must be at least 1.")
        check("trainer.gradient_clip_val", (gradient_clip_val or 0) >= 0, "must not be negative.")
        check("trainer.gradient_clip_algorithm", gradient_clip_algorithm in ("norm", "value"), "is norm or value.")
        self.accumulate_grad_batches = accumulate_grad_batches
        self.gradient_clip_val, self.gradient_clip_algorithm = gradient_clip_val, gradient_clip_algorithm
        self.save_hyperparameters({key: getattr(self, key) for key in TRAINER_KEYS})

    @cached_property
    def terms(self) -> LossTerms:
        return LossTerms.of(self.config)

    @property
    def step_size(self) -> int:
        """The examples of one update."""
        return self.config.data.global_batch_size * self.accumulate_grad_batches

    def skeleton(self, vocabulary: Vocabulary, dtype: torch.dtype) -> Network:
        """The network's shapes, without its weights."""
        if (vocabulary, dtype) not in self._skeletons:
            self._skeletons[vocabulary, dtype] = Network.load(self.config, vocabulary, torch.device("meta"), dtype)
        return self._skeletons[vocabulary, dtype]

    def companions(self, data: DataModule, device: torch.device, dtype: torch.dtype) -> Companions:
        """The objective's teacher and judges, without their weights."""
        if (device, dtype) not in self._companions:
            student = data.encoder, data.vocabulary, data.is_chat
            self._companions[device, dtype] = open_companions(self.terms.objective, *student, device, dtype)
        return self._companions[device, dtype]

    @property
    def learner(self) -> Learner:
        if self._learner is None:
            raise AttributeError("A Trainer has not set this module up yet.")
        return self._learner

    @property
    def network(self) -> Network:
        return self._loaded or self.learner.network

    @property
    def data(self) -> DataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        require(isinstance(data, DataModule), "An ltune Module needs an ltune DataModule: pass it as `datamodule`.")
        return data

    @before_overrides
    def setup(self, stage: str) -> None:
        data, trainer = self.data, self.trainer
        if self._learner:
            return
        dtype = choose_dtype(self.config.model.dtype, trainer.precision, trainer.strategy.root_device)
        require(
            dtype != torch.float16 or self.scaler,
            "float16 needs loss scaling. Set the Trainer's precision to 16-mixed.",
        )
        weights, self._loaded = self._loaded and self.state_dict(), None
        skeleton = self.skeleton(data.vocabulary, dtype)
        companions = self.companions(data, trainer.strategy.root_device, dtype)
        self._learner = build_learner(self.config, self.terms, skeleton, companions, data, trainer, self.step_size)
        if weights:
            self.load_state_dict(weights)

    def configure_model(self) -> None:
        """FSDP needs this hook to exist. Lightning runs it with the GPU as torch's default device, too late to load."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Lightning's `-true` precisions would cast adapters and rotary frequencies, which must stay float32."""
        kwargs.pop("dtype", None)
        return super().to(*args, **kwargs) if args or kwargs else self

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def configure_optimizers(self) -> Any:
        # A fused optimizer unscales for itself, which would leave no moment at which to clip.
        fused = not self.scaler and self.network.hardware.has_fused_optimizers
        return build_optimizer(self.config.optimizer, self.network.trainable(), fused)

    @property
    def total_steps(self) -> int:
        """The updates of the whole run."""
        return self.data.count_steps(self.trainer, self.step_size)

    @before_overrides
    def on_fit_start(self) -> None:
        saved = set(self.network.trainable().values())
        others = [name for name, weight in self.named_parameters() if weight.requires_grad and weight not in saved]
        require(
            not others,
            f"module: {others and others[0]} would train outside the model, and be neither saved nor exported. "
            "Freeze it, or train a part of the model through model.lora.modules_to_save.",
            "module",
        )
        self._schedule = LRSchedule(self.trainer, self.config.optimizer, self.total_steps, self._saved_optimizer)
        self._saved_optimizer = None

    @before_overrides
    def on_train_start(self) -> None:
        assert self._schedule
        self._schedule.start()
        if isinstance(self.trainer.strategy, DDPStrategy):
            # DDP regroups its buckets after the first exchange. With that done, a resumed run sums in the same order.
            self._exchange_gradients()
            self.network.zero_grad()

    def log(self, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:
        """Lightning would look for tensors in a step to tell its size, and find none."""
        super().log(*args, batch_size=batch_size or len(self._step.examples) or 1, **kwargs)  # type: ignore[misc]

    def runner(self, is_training: bool = True) -> StepRunner:
        learner, add_up = self.learner, partial(self.trainer.strategy.reduce, reduce_op="sum")
        limits, place = (learner.plan.budget, self.config.data.cutoff_len), (self.global_rank, self.trainer.world_size)
        parts = learner.network, self.terms, learner.reference
        runner = StepRunner(*parts, *limits, *place, add_up, learner.companions)
        if not is_training:
            return runner
        epoch = self.global_step / self.trainer.num_training_batches
        return replace(runner, step=self.global_step, steps=self.total_steps, epoch=epoch, seed=self.config.data_seed)

    # One update

    def training_step(self, step: Step, batch_idx: int = 0) -> dict[str, Any]:
        require(
            isinstance(step, Step),
            "datamodule: its loaders must yield what ltune.DataModule's do. Override order.",
            "datamodule",
        )
        require(not step.fault, step.fault)
        assert self._schedule
        self._step, self._grad_norm = step, None
        self._steps_run += 1
        with without_lightning_casts(self.device):
            update = self._prepared(step)
            results = self._accumulate(update)
            while self._lower_loss_scale():
                results = self._accumulate(update)
            results["lr"] = self._schedule.learning_rate
            self.optimizers().step()  # type: ignore[union-attr]
        self.network.zero_grad()
        self._schedule.advance()
        if self.global_step == self._schedule.steps:
            self.trainer.should_stop = True  # so that the last step is validated, also in the middle of an epoch
        assert self._grad_norm is not None
        self.results = results | {"grad_norm": self._grad_norm, "tokens": sum(map(count_tokens, update.examples))}
        self.log_dict({name: float(value) for name, value in self.results.items()})
        return dict(self.results)

    def _prepared(self, step: Step) -> Update:
        """A batch that makes several updates is prepared for the first."""
        done, updates = step.start.step % self.terms.objective.updates, self.terms.objective.updates
        update = (self._reused if done else None) or self.runner().prepared(step)
        self.rollouts, self._reused = update.rollouts, update._replace(rollouts=[]) if done + 1 < updates else None
        return update

    def _accumulate(self, update: Update) -> dict[str, float]:
        """Add up the gradients of all ranks. It returns the step's scores."""
        # Dropout follows from the step's number, so there is no generator state to save.
        seeds = np.random.SeedSequence([self.config.seed_everything, self.global_step, self.global_rank])
        cache = GradCache()
        while not self._try_accumulate(update, cache, int(seeds.generate_state(1)[0])):
            self.network.zero_grad()
            self.network.hardware.release_cache()
        # An update without a pass has gradients of 0 on any number of devices, and the optimizer's momentum.
        if isinstance(self.trainer.strategy, DDPStrategy) or not update.examples:
            self._exchange_gradients()
        scores = {name: float(value) for name, value in self.learner.train_metrics.compute().items()}
        scores |= {name: value for name, value in update.logged.items() if name not in scores}
        results = {f"train/{name}": value for name, value in scores.items()}
        self._require_finite(results["train/loss"], "loss")
        return results

    def _lower_loss_scale(self) -> bool:
        """Whether the gradients overflowed float16, and are to be made again. torch would skip the update's rows."""
        scaler = self.scaler
        if not scaler or self.learner.gradient_norm().isfinite() or scaler.get_scale() <= 1:
            return False
        scaler.update(scaler.get_scale() / 2)
        self.network.zero_grad()
        return True

    def _try_accumulate(self, update: Update, cache: GradCache, seed: int) -> bool:
        """Add up this rank's gradients. False means that memory ran out, and that the plan is now smaller."""
        network, strategy, runner = self.network, self.trainer.strategy, self.runner()
        torch.manual_seed(seed)
        if not self.terms.objective.uses_dropout:
            network.eval()
        self.learner.train_metrics.reset()
        runner.count(update, self.learner.train_metrics)
        # DDP and FSDP average over ranks, and the update is a sum over them.
        factors = {
            name: weight * self.trainer.world_size / (update.counts.get(name) or 1)
            for name, weight in self.terms.weights.items()
            if weight
        }
        with strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) else nullcontext():
            for batch, run, is_last in runner.passes(update, cache):
                if isinstance(network, FSDPModule):
                    # Holding back a whole model's gradients would undo the sharding; an adapter's are small.
                    network.set_requires_gradient_sync(is_last or not self.config.model.lora)
                try:
                    with network.patched():
                        sums = run()
                        terms = [sums[name] * factors[name] for name in factors if name in sums]
                        if any(term.requires_grad for term in terms):
                            self.manual_backward(torch.stack(terms).sum())
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self.learner.shrink_plan(batch)
                    log.warning(
                        f"Out of memory in step {self.global_step + 1}. Trying again with: {self.learner.plan}."
                    )
                    return False
                self.learner.train_metrics.update(sums)
        return True

    def _exchange_gradients(self) -> None:
        """One empty backward pass through every weight has DDP reduce what has been accumulated.

        A rank with no examples takes part like any other, and an out-of-memory retry involves no other rank.
        """
        self.manual_backward(torch.stack([p.view(-1)[:0].sum() for p in self.network.trainable().values()]).sum())

    @after_overrides
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The gradients are unscaled now. As in Lightning, an override sees them before they are clipped."""
        norm = self.learner.gradient_norm()
        self._grad_norm = float(norm)
        self._require_finite(self._grad_norm, "gradient")
        if self.gradient_clip_val:
            self.learner.clip_gradients(self.gradient_clip_val, self.gradient_clip_algorithm, norm)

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

    # Validation

    @before_overrides
    def on_validation_epoch_start(self) -> None:
        self.learner.val_metrics.reset()
        self.learner.val_metrics.update()

    def validation_step(self, step: Step, batch_idx: int = 0) -> None:
        self._step = step
        self._steps_run += 1
        with without_lightning_casts(self.device):
            self.runner(is_training=False).validate(step, self.learner.val_metrics)

    @before_overrides
    def on_validation_epoch_end(self) -> None:
        scores = {f"val/{name}": float(value) for name, value in self.learner.val_metrics.compute().items()}
        self.log_dict(scores, sync_dist=True, reduce_fx="max")  # every rank has the same values

    # Checkpoints

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """The trainable weights alone."""
        return gather_weights(self.network, keep=self._trainer is None or self.trainer.is_global_zero)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> None:
        restore_weights(self.network, state_dict)

    @property
    def _circumstances(self) -> list[Any]:
        network, trainer = self.network, self.trainer
        strategy = type(trainer.strategy).__name__
        return circumstances(self.config, network.hardware, network.dtype, strategy, trainer.world_size)

    @before_overrides
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["ltune"] = checkpoint.get("ltune", {}) | {
            "format_version": FORMAT_VERSION,
            "plan": self.learner.plan.to_dict(),
            "circumstances": self._circumstances,
            "vocabulary": self.network.vocabulary._asdict(),
            "dtype": str(self.network.dtype).removeprefix("torch."),
        }
        if self._reused:
            checkpoint["ltune"]["reused"] = as_plain_update(self._reused)
        if teacher := self.learner.companions.teacher:
            checkpoint["ltune"]["teacher"] = teacher.identity
        checkpoint["hyper_parameters"] = _as_plain({**self.hparams, "config": asdict(self.config)})

    @before_overrides
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A Trainer of the user's own reads the file without ltune's reader."""
        migrations.checkpoint(checkpoint, RunFolder.of_checkpoint(Path(str(self.trainer.ckpt_path))).record)
        facts = checkpoint["ltune"]
        if facts["circumstances"] == self._circumstances:
            self.learner.apply_plan(Plan.from_dict(facts["plan"], len(self.network.layers)))
        if (teacher := self.learner.companions.teacher) and teacher.identity != facts.get("teacher"):
            log.warning("The teacher's weights or its dtype are not those that this checkpoint has learnt from.")
        if self.trainer.state.fn == "fit":
            self._reused = from_plain_update(facts["reused"]) if "reused" in facts else None
            self._saved_optimizer = next(iter(checkpoint.get("optimizer_states", ())), None)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: torch.device | str | None = None, **kwargs: Any
    ) -> Self:
        """The module with its base model and its trained weights. `kwargs` replace its saved arguments."""
        path = Path(checkpoint_path)
        checkpoint = read_checkpoint(path, needs="plan")
        kwargs = {key: value for key, value in kwargs.items() if key not in ("strict", "weights_only")}
        config = kwargs.pop("config", None) or saved_config(checkpoint, path)
        saved = checkpoint.get("hyper_parameters", {})
        update = {key: kwargs.pop(key, saved.get(key, default)) for key, default in TRAINER_KEYS.items()}
        module = plugins.construct(
            cls, "module", Part(cls.__name__, own_arguments(cls, config, saved) | kwargs), config=config
        )
        module.configure_update(**update)
        device = torch.device(map_location or default_device())
        module._loaded = saved_network(checkpoint, path, config, device)
        module.load_state_dict(checkpoint["state_dict"])
        return module.to(device)
