"""The LightningModule. One training step is one update: its micro-batches are summed and divided once."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import clip_grad_value_, clip_grads_with_norm_, get_total_norm

from ltune.config import Config
from ltune.config.length import count_steps
from ltune.errors import UserError, is_out_of_memory, require
from ltune.model import batches, memory
from ltune.model.device import choose_dtype, without_lightning_casts
from ltune.model.loading.sharding import check_shardable, load_sharded, local, whole
from ltune.model.network import Network
from ltune.model.objectives.scores import Scores
from ltune.model.optim import build_optimizer, build_schedule, restore_paged
from ltune.model.planning.footprint import fit_memory, footprint, weight_bytes
from ltune.model.planning.plan import Plan, circumstances
from ltune.model.planning.probes import probe_sequences
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.model.weights import FORMAT_VERSION, gather_weights, restore_weights
from ltune.types import Sequence, Step, count_tokens

log = logging.getLogger(__name__)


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

    def __init__(
        self,
        config: Config,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = 1.0,
        gradient_clip_algorithm: Literal["norm", "value"] = "norm",
    ) -> None:
        super().__init__()
        require(accumulate_grad_batches >= 1, "trainer.accumulate_grad_batches must be at least 1.")
        require((gradient_clip_val or 0) >= 0, "trainer.gradient_clip_val must not be negative.")
        require(gradient_clip_algorithm in ("norm", "value"), "trainer.gradient_clip_algorithm is norm or value.")
        self.automatic_optimization = False
        self.config, self.accumulate_grad_batches = config, accumulate_grad_batches
        self.gradient_clip_val, self.gradient_clip_algorithm = gradient_clip_val, gradient_clip_algorithm
        self._schedule: Callable[[int], float]
        self._grad_norm = math.nan
        self._paged_state: dict[str, Any] | None = None

    # Setting up

    def configure_model(self) -> None:
        """FSDP needs this hook to exist. Lightning runs it with the GPU as torch's default device, so `setup` loads."""

    def setup(self, stage: str) -> None:
        if hasattr(self, "network"):
            self.network.set_checkpointing(self.plan.checkpointing)
            return
        config, strategy, data = self.config, self.trainer.strategy, self.trainer.datamodule  # type: ignore[attr-defined]
        require(hasattr(data, "vocabulary"), "An ltune Module needs an ltune DataModule: pass it as `datamodule`.")
        device, sharded = strategy.root_device, isinstance(strategy, ModelParallelStrategy)
        dtype = choose_dtype(config.model.dtype, self.trainer.precision, device)
        require(
            dtype != torch.float16 or self._scaler,
            "float16 needs loss scaling. Set the Trainer's precision to 16-mixed.",
        )
        if sharded:
            check_shardable(config, dtype)
        skeleton = Network.load(config, data.vocabulary, torch.device("meta"), dtype)
        if isinstance(strategy, ModelParallelStrategy):
            self.network = load_sharded(config, data.vocabulary, dtype, weight_bytes(skeleton, config), strategy)
        else:
            self.network = Network.load(config, data.vocabulary, device, dtype)
        work = self._tokens_for_each_rank(data) * skeleton.language_model.num_parameters()
        speed_ups = choose_speed_ups(self.network, config.model, work, strategy.reduce_boolean_decision)
        needs = footprint(
            skeleton, config, speed_ups, device, self.trainer.world_size, sharded, self.network.trains_token_rows
        )
        free = memory.free_memory(device) // (1 if device.type == "cuda" else self.trainer.num_devices)
        free = int(strategy.reduce(torch.tensor(free, device=device), reduce_op="min"))
        self._adopt(Plan(speed_ups, *fit_memory(config, needs, free, data.longest, device)))
        self.scores = Scores(self.network.objective.weights)
        self.val_scores = Scores(self.network.objective.weights)

    def teardown(self, stage: str) -> None:
        if hasattr(self, "network"):
            self.network.set_checkpointing(False)  # it would keep `generate` from using its cache

    def _tokens_for_each_rank(self, data: Any) -> float:
        trainer = self.trainer
        if trainer.state.fn != "fit":
            return 0
        return data.run_tokens(trainer.max_steps, trainer.max_epochs, self.accumulate_grad_batches) / trainer.world_size

    def _adopt(self, plan: Plan) -> None:
        self.plan = plan
        self.network.use(plan.speed_ups)
        self.network.set_checkpointing(plan.checkpointing)
        self.network.rest()

    def to(self, *args: Any, **kwargs: Any) -> "Module":
        """Lightning's `-true` precisions would cast adapters and rotary frequencies, which must stay float32."""
        kwargs.pop("dtype", None)
        return super().to(*args, **kwargs) if args or kwargs else self

    @property
    def _scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def _optimizer(self) -> torch.optim.Optimizer:
        # A fused optimizer unscales for itself, which would leave no moment at which to clip.
        fused = not self._scaler and self.network.device.type in ("cpu", "cuda")
        return build_optimizer(self.config.optimizer, self.network.trainable(), fused)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._optimizer()

    @property
    def total_steps(self) -> int:
        """The updates of the whole run."""
        trainer = self.trainer
        length = trainer.num_training_batches
        return count_steps(trainer.max_steps, trainer.max_epochs, None if length == math.inf else int(length))

    def on_train_start(self) -> None:
        if self._paged_state:
            restore_paged(self.trainer.optimizers[0], self._paged_state)
            self._paged_state = None
        self._schedule = build_schedule(self.config.optimizer, self.total_steps)
        self._set_learning_rate()
        if isinstance(self.trainer.strategy, DDPStrategy):
            # DDP regroups its buckets after the first exchange. With that done, a resumed run sums in the same order.
            self._exchange_gradients()
            self.network.zero_grad()

    def _set_learning_rate(self) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * self._schedule(self.global_step)

    # One update

    def training_step(self, step: Step) -> dict[str, Any]:
        require(not step.fault, step.fault)
        with without_lightning_casts(self.device):
            while not self._try_accumulate(step):
                self.network.zero_grad()
                memory.release_cache(self.device)
            if isinstance(self.trainer.strategy, DDPStrategy):
                self._exchange_gradients()
            scores = {name: float(value) for name, value in self.scores.compute().items()}
            self._step = step
            self._require_finite(scores["loss"], "loss")
            results = {f"train/{name}": scores[name] for name in scores if name not in ("perplexity", "token_accuracy")}
            results["lr"] = self.config.optimizer.lr * self._schedule(self.global_step)
            self.optimizers().step()  # type: ignore[union-attr]
        self.network.zero_grad()
        self._set_learning_rate()
        if self.global_step == self.total_steps:
            self.trainer.should_stop = True  # so that the last step is validated, also in the middle of an epoch
        results |= {"grad_norm": self._grad_norm, "tokens": sum(map(count_tokens, step.examples))}
        self.log_dict({name: float(value) for name, value in results.items()}, batch_size=1)
        return results

    def _micro_batches(self, step: Step) -> list[tuple[list[Sequence], bool]]:
        """This rank's, each with whether it counts. FSDP needs equally many passes on every rank."""
        budget, shares = self.plan.budget, batches.deal(step.examples, self.trainer.world_size)
        mine = [(batch, True) for batch in self.network.split(shares[self.global_rank], budget)]
        if isinstance(self.network, FSDPModule):
            passes = max(len(self.network.split(share, budget)) for share in shares)
            mine += [(probe_sequences(self.network.vocabulary.size)[:1], False)] * (passes - len(mine))
        return mine

    def _try_accumulate(self, step: Step) -> bool:
        """Add up this rank's gradients. False means that memory ran out, and that the plan is now smaller."""
        network, strategy, objective = self.network, self.trainer.strategy, self.network.objective
        # Dropout follows from the step's number, so there is no generator state to save.
        seed = np.random.SeedSequence([self.config.seed_everything, self.global_step, self.global_rank])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        counts = objective.counts([sequence for example in step.examples for sequence in example])
        # DDP and FSDP average over ranks, and the update is a sum over them.
        factors = {
            name: weight * self.trainer.world_size / max(counts[name], 1)
            for name, weight in objective.weights.items()
            if weight
        }
        self.scores.reset()
        self.scores.update()
        micro_batches = self._micro_batches(step)
        with strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) else nullcontext():
            for number, (batch, is_real) in enumerate(micro_batches, 1):
                if isinstance(network, FSDPModule):
                    # Holding back a whole model's gradients would undo the sharding; an adapter's are small.
                    network.set_requires_gradient_sync(number == len(micro_batches) or not self.config.model.lora)
                try:
                    with network.working():
                        sums = network(batch)
                        terms = [sums[name] * (factor * is_real) for name, factor in factors.items()]
                        self.manual_backward(torch.stack(terms).sum())
                except (RuntimeError, MemoryError) as error:
                    self._shrink_plan(error, batch)
                    return False
                if is_real:
                    self.scores.update(sums, objective.counts(batch))
        return True

    def _shrink_plan(self, error: BaseException, batch: list[Sequence]) -> None:
        if not is_out_of_memory(error):
            raise error
        tokens = sum(len(sequence.ids) for sequence in batch)
        may_checkpoint = self.config.model.gradient_checkpointing == "auto" and self.training
        plan = self.plan.smaller(tokens, len(batch) == 1, may_checkpoint)
        if plan is None or isinstance(self.network, FSDPModule):
            what = f"{batch[0].source}:{batch[0].line} alone" if len(batch) == 1 else f"{len(batch)} sequences"
            keys = "data.cutoff_len" if len(batch) == 1 else "data.micro_batch_tokens or data.cutoff_len"
            raise UserError(
                f"Out of memory on {what} ({tokens:,} tokens). Lower {keys}, set model.gradient_checkpointing to true, "
                "or make the weights smaller with model.quantization."
            ) from None
        log.warning(f"Out of memory in step {self.global_step + 1}. Trying again with: {plan}.")
        self._adopt(plan)

    def _exchange_gradients(self) -> None:
        """One empty backward pass through every weight has DDP reduce what has been accumulated.

        A rank with no examples takes part like any other, and an out-of-memory retry involves no other rank.
        """
        self.manual_backward(torch.stack([p.view(-1)[:0].sum() for p in self.network.trainable().values()]).sum())

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Lightning calls this once the gradients are unscaled."""
        parameters = [p for p in self.network.trainable().values() if p.grad is not None]
        norm = whole(get_total_norm([p.grad for p in parameters if p.grad is not None]))
        self._grad_norm = float(norm)
        if not self._scaler:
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
        for sequence in (sequence for example in self._step.examples for sequence in example):
            lines.setdefault(sequence.source, set()).add(sequence.line)
        rows = "; ".join(f"{source}:{','.join(map(str, sorted(numbers)))}" for source, numbers in lines.items())
        raise UserError(
            f"The {what} of step {self.global_step + 1} is {value}, so the run stops before that update.\n"
            f"Its rows: {rows}\nLook at them, or resume with a lower optimizer.lr or a wider model.dtype."
        )

    # Validation

    def on_validation_epoch_start(self) -> None:
        self.val_scores.reset()
        self.val_scores.update()

    def validation_step(self, step: Step) -> None:
        with without_lightning_casts(self.device):
            for batch, is_real in self._micro_batches(step):
                sums = self.network(batch)
                if is_real:
                    self.val_scores.update(sums, self.network.objective.counts(batch))

    def on_validation_epoch_end(self) -> None:
        scores = {f"val/{name}": float(value) for name, value in self.val_scores.compute().items()}
        self.log_dict(scores, batch_size=1, sync_dist=True, reduce_fx="max")  # every rank has the same values

    # Checkpoints

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """The trainable weights alone."""
        return gather_weights(self.network, keep=self._trainer is None or self.trainer.is_global_zero)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> None:
        restore_weights(self.network, state_dict)

    def _circumstances(self) -> list[Any]:
        strategy = type(self.trainer.strategy).__name__
        return circumstances(self.config, self.network.device, self.network.dtype, strategy, self.trainer.world_size)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        facts = {"format_version": FORMAT_VERSION, "plan": self.plan.to_dict(), "circumstances": self._circumstances()}
        checkpoint["ltune"] = checkpoint.get("ltune", {}) | facts

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["ltune"]
        if saved["circumstances"] == self._circumstances():
            self._adopt(Plan.from_dict(saved["plan"]))
        if self.trainer.state.fn == "fit":
            # The optimizer's state is restored, but its settings are the config's, which may have changed.
            for state in checkpoint.get("optimizer_states", ()):
                state["param_groups"] = self._optimizer().state_dict()["param_groups"]
                if self.config.optimizer.name.startswith("paged"):  # Lightning would move all of it to the GPU
                    self._paged_state, state["state"] = dict(state), {}
