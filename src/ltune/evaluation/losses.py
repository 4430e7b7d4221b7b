"""A model's loss on the rows of an evaluation, by the run's objective."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
import xxhash

from ltune.data.corpus import Corpus
from ltune.datamodule import DataModule
from ltune.display import progress_bar
from ltune.errors import UserError
from ltune.evaluation.companions import open_companions
from ltune.evaluation.evaluated_model import EvaluatedModel, example_key
from ltune.evaluation.outcomes import Outcome, Problem
from ltune.evaluation.prompts import EvalRow
from ltune.model.hardware import HOST
from ltune.objectives.metrics import LossMetrics
from ltune.objectives.objective import NextToken, Objective
from ltune.objectives.reference import Reference
from ltune.objectives.step_runner import Companions, StepRunner
from ltune.objectives.terms import LossTerms
from ltune.run.run import Run
from ltune.scores.intervals import Interval, loss_interval, wilson_interval

log = logging.getLogger(__name__)


def tokens_digest(corpus: Corpus) -> str:
    return xxhash.xxh3_64_hexdigest(corpus.column("hash").tobytes())


def _companions(
    run: Run, objective: Objective, data: DataModule, device: torch.device, dtype: torch.dtype
) -> Companions:
    return open_companions(objective, data.encoder, run.record.vocabulary, run.record.is_chat, device, dtype)


def terms_for(run: Run, data: DataModule) -> LossTerms:
    """Those of its objective. A student whose teacher is gone still has the loss of the rows' own answers."""
    terms = LossTerms.of(data.config)
    try:
        _companions(run, terms.objective, data, HOST, torch.float32)
    except UserError as error:
        if not (terms.objective.teacher and data.encoder.has_answers):
            raise
        log.warning(f"The loss here is next_token. {error}")
        return LossTerms(NextToken())
    return terms


def objective_scores(
    model: EvaluatedModel,
    terms: LossTerms,
    reference: Callable[[EvaluatedModel], Reference],
    data: DataModule,
    corpus: Corpus,
) -> dict[str, Any]:
    """Those of a built-in objective are stored. The user's own code or a teacher may have changed by then."""
    config, options, objective = data.config, data.config.data, terms.objective

    def compute() -> dict[str, Any]:
        # An objective that samples is validated by its answers alone.
        frozen = reference(model) if objective.uses_reference and not objective.max_new_tokens else None
        network = model.network
        companions = _companions(model.run, objective, data, network.device, network.dtype)
        budget = network.scoring_budget(options.micro_batch_size)
        runner = StepRunner(network, terms, frozen, budget, options.cutoff_len, companions=companions)
        scores = LossMetrics(terms, validating=True).to(network.device)
        # Larger steps share more prefixes, but an objective that looks at a whole step must see those of validation.
        is_plain = type(objective).prepare is Objective.prepare
        step_size = 64 if is_plain else options.global_batch_size * objective.samples
        steps = data.in_steps(corpus, step_size)
        for step in progress_bar(f"Loss of the {model.name} model", len(steps), "batch", iterable=steps, leave=False):
            runner.validate(step, scores)
        results: dict[str, Any] = {key: float(value) for key, value in scores.compute().items()}
        fractions = {"token_accuracy", *(name for name, score in terms.scores.items() if score.is_fraction)}
        for key in results.keys() & fractions:
            hits = round(results[key] * scores.count(key), 1)  # a tie counts half
            results[f"{key}_interval"] = list(wilson_interval(hits, scores.count(key)))
        return {key: value for key, value in results.items() if key != "loss" or objective.headline == "loss"}

    if config.without_own_code()[1] or objective.teacher:
        return compute()
    return model.remembered([config.objective, asdict(options), tokens_digest(corpus)], compute)


def row_losses(model: EvaluatedModel, corpus: Corpus, answered: list[tuple[EvalRow, Outcome]]) -> list[Outcome]:
    """Those that came with the answers, and then one for each other example."""
    covered = {example_key((sequence,)) for row, _ in answered for sequence in row.example}
    others = [Problem(example) for example in corpus if not all(example_key((s,)) in covered for s in example)]
    return [outcome for _, outcome in answered] + model.outcomes(others)


def next_token_scores(outcomes: list[Outcome], name: str) -> dict[str, Any]:
    """`name` is the loss's."""
    tokens, right = sum(outcome.tokens for outcome in outcomes), sum(outcome.right_tokens for outcome in outcomes)
    loss = sum(outcome.total_loss for outcome in outcomes) / tokens
    accuracy = {"token_accuracy": right / tokens, "token_accuracy_interval": list(wilson_interval(right, tokens))}
    return {name: loss, "perplexity": float(torch.tensor(loss).exp())} | accuracy


def change_interval(before: list[Outcome], after: list[Outcome]) -> Interval | None:
    pairs = [(first, second) for first, second in zip(before, after, strict=True) if first.tokens]
    return loss_interval([(b.total_loss - a.total_loss) / a.tokens for a, b in pairs], [a.tokens for a, _ in pairs])
