"""What a Module trains: the network, the plan that suits it on this hardware, the reference, and the metrics."""

import logging

import torch
from lightning import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import clip_grad_value_, clip_grads_with_norm_, get_total_norm

from ltune.config import Config
from ltune.datamodule import DataModule
from ltune.errors import UserError, require
from ltune.model.hardware import hardware_of
from ltune.model.loading.sharding import check_shardable, full_tensor, load_sharded, local_tensor
from ltune.model.network import Network
from ltune.model.planning.footprint import fit_memory, footprint, weight_bytes
from ltune.model.planning.plan import Plan
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.model.planning.timing import fastest_size, sizes_to_time
from ltune.objectives.metrics import LossMetrics
from ltune.objectives.objective import Objective
from ltune.objectives.reference import Reference, store_path
from ltune.objectives.step_runner import Companions
from ltune.objectives.terms import LossTerms
from ltune.rollouts.sampler import Sampler
from ltune.types import Sequence, examples_in

log = logging.getLogger(__name__)


class Learner(nn.Module):
    def __init__(self, config: Config, terms: LossTerms, network: Network, plan: Plan, companions: Companions) -> None:
        """`network` is as training found it, before any checkpoint is restored."""
        super().__init__()
        self._config, self.network, self.companions = config, network, companions
        self.train_metrics, self.val_metrics = (LossMetrics(terms, validating) for validating in (False, True))
        self.apply_plan(plan)
        uses_reference = terms.objective.uses_reference
        self.reference = Reference(network, config, store_path(network, config)) if uses_reference else None

    def apply_plan(self, plan: Plan) -> None:
        self.plan = plan
        self.network.use(plan.speed_ups)
        self.network.set_checkpointing(plan.checkpointing)
        self.network.unpatch()

    def shrink_plan(self, batch: list[Sequence]) -> None:
        """After this micro-batch ran out of memory."""
        network, tokens = self.network, sum(len(sequence.ids) for sequence in batch)
        alone = len(examples_in(batch)) == 1
        plan = self.plan.smaller(tokens, alone, network.checkpointing_choices(self._config, network.hardware))
        if plan is None or isinstance(network, FSDPModule):
            what = f"{batch[0].source}:{batch[0].line} alone" if alone else f"{len(batch)} sequences"
            keys = "data.cutoff_len" if alone else "data.micro_batch_tokens or data.cutoff_len"
            raise UserError(
                f"Out of memory on {what} ({tokens:,} tokens). Lower {keys}, set model.gradient_checkpointing to true, "
                "or make the weights smaller with model.quantization."
            ) from None
        self.apply_plan(plan)

    def gradient_norm(self) -> Tensor:
        return full_tensor(get_total_norm([p.grad for p in self.network.trainable().values() if p.grad is not None]))

    def clip_gradients(self, limit: float, algorithm: str, norm: Tensor) -> None:
        parameters = [p for p in self.network.trainable().values() if p.grad is not None]
        shards = [local_tensor(p) for p in parameters]
        for weight, parameter in zip(shards, parameters, strict=True):
            weight.grad = local_tensor(parameter.grad)  # type: ignore[arg-type]
        if algorithm == "value":
            clip_grad_value_(shards, limit)
        else:
            clip_grads_with_norm_(shards, limit, norm)


def refuse_sampling(objective: Objective) -> None:
    """For a model that is to be sharded."""
    require(
        not objective.max_new_tokens,
        "trainer.strategy: a model that fsdp has sharded cannot generate, and this objective samples answers. Use ddp.",
        "trainer.strategy",
    )


def build_learner(
    config: Config,
    terms: LossTerms,
    skeleton: Network,
    companions: Companions,
    data: DataModule,
    trainer: Trainer,
    step_size: int,
) -> Learner:
    """Every rank must call this. `skeleton` has the network's shapes and dtype."""
    strategy, objective, dtype = trainer.strategy, terms.objective, skeleton.dtype
    device, sharded = strategy.root_device, isinstance(strategy, ModelParallelStrategy)
    hardware = hardware_of(device)
    if isinstance(strategy, ModelParallelStrategy):
        refuse_sampling(objective)
        check_shardable(config, dtype)
        network = load_sharded(config, data.vocabulary, dtype, weight_bytes(skeleton, config), strategy)
    else:
        network = Network.load(config, data.vocabulary, device, dtype)
    rows, tokens, longest = 0, 0.0, data.longest + objective.max_new_tokens
    if trainer.state.fn == "fit":
        rows = data.run_steps(trainer.max_steps, trainer.max_epochs, step_size) * step_size
        tokens = data.run_tokens(trainer.max_steps, trainer.max_epochs, step_size)
        tokens += rows * objective.samples * objective.max_new_tokens / 2  # a guess at the sampled ones
    work = tokens / trainer.world_size * skeleton.language_model.num_parameters()
    if data.largest_image:
        require(
            network.tower and network.tower.identity,
            "model.adapter is for the language model alone, so the model is loaded without its tower. "
            "Start from no adapter, or from one for the whole model.",
            "model.adapter",
        )
    has_images = bool(data.largest_image or config.data.streaming)
    speed_ups = choose_speed_ups(network, config.model, work, strategy.reduce_boolean_decision, has_images)
    require(
        not (sharded and objective.coupled and data.longest > (network.batch_length_limit or data.longest)),
        "This model needs a pass for each answer of a row, which trainer.strategy: fsdp cannot do. Use ddp.",
    )
    if companions.replies and trainer.state.fn == "fit":
        gap = Sampler(network, companions.replies).check()
        log.info(f"Sampling    on the training weights; a token's log-probability differs from training's by {gap:.1e}")
    ranks, trains_tokens = trainer.world_size, network.trains_token_rows
    needs = footprint(
        skeleton,
        config,
        speed_ups,
        hardware,
        ranks,
        sharded,
        trains_tokens,
        objective.uses_reference,
        data.largest_image,
    )
    free = hardware.free_memory() // (1 if hardware.has_own_memory else trainer.num_devices)
    if teacher := companions.teacher:  # its weights load later
        free -= teacher.size.needs(hardware)
    free = int(strategy.reduce(torch.tensor(free, device=device), reduce_op="min"))
    plan = Plan(speed_ups, *fit_memory(config, needs, free, longest, hardware))
    learner = Learner(config, terms, network, plan, companions)
    may_time = hardware.has_own_memory and not (sharded or torch.are_deterministic_algorithms_enabled())
    if may_time and tokens and config.data.micro_batch_tokens == "auto":
        sizes = sizes_to_time(plan.budget.tokens, tokens / rows * step_size / ranks, tokens / ranks)
        length = min(round(tokens / rows / objective.samples), longest)
        size = strategy.broadcast(fastest_size(network, sizes, length) if sizes and trainer.is_global_zero else None)
        if size:
            learner.apply_plan(plan._replace(budget=plan.budget._replace(preferred=max(size, longest))))
    return learner
