"""The base model against the tuned one, by loss and by greedy generation."""

import gc
import logging
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import xxhash

from ltune.config.data import Sources
from ltune.data.corpus import Corpus
from ltune.datamodule import DataModule
from ltune.display import progress_bar
from ltune.engine.grammars import Schema
from ltune.errors import UserError, require
from ltune.evaluation.eval_rows import data_module, open_data, unseen_rows
from ltune.evaluation.evaluated_model import EvaluatedModel, Export, example_key
from ltune.evaluation.outcomes import Labels, Outcome, Problem
from ltune.evaluation.prompts import Constraint, EvalRow, eval_rows, room_for
from ltune.evaluation.scorer import Scorer
from ltune.evaluation.training_rows import score_training_rows
from ltune.loading.data import data_config, load_encoder
from ltune.loading.pretrained import Pretrained, has_base
from ltune.model import batches
from ltune.objectives.metrics import LossMetrics
from ltune.objectives.objective import NextToken, Objective
from ltune.objectives.reference import Reference
from ltune.objectives.step_runner import StepRunner
from ltune.objectives.terms import LossTerms
from ltune.reports.card import is_edited, write_card
from ltune.reports.comparison import cost_of_export
from ltune.reports.page import write_report
from ltune.reports.results import known_scores
from ltune.run.evaluations import Evaluation, file_away, keep, rows_digest
from ltune.run.locks import turn
from ltune.run.metrics import read_metrics
from ltune.run.run import Run
from ltune.run.stamp import is_current
from ltune.run.status import update_status
from ltune.scores.custom import Metric
from ltune.scores.intervals import wilson_interval

log = logging.getLogger(__name__)

_TRAINING_ROWS = 256


def _objective_scores(
    model: EvaluatedModel, terms: LossTerms, reference: Reference | None, data: DataModule, corpus: Corpus
) -> dict[str, Any]:
    network, options = model.network, data.config.data
    budget = batches.Budget(8192, network.hardware.micro_batch_tokens, options.micro_batch_size)
    runner = StepRunner(network, terms, reference, budget, options.cutoff_len)
    scores = LossMetrics(terms, validating=True).to(network.device)
    # Larger steps share more prefixes, but an objective that looks at a whole step must see those of validation.
    step_size = 64 if type(terms.objective).prepare is Objective.prepare else options.global_batch_size
    steps = data.in_steps(corpus, step_size)
    for step in progress_bar(f"Loss of the {model.name} model", len(steps), "batch", iterable=steps, leave=False):
        runner.validate(step, scores)
    results: dict[str, Any] = {key: float(value) for key, value in scores.compute().items()}
    fractions = {"token_accuracy", *(name for name, score in terms.scores.items() if score.is_fraction)}
    for key in results.keys() & fractions:
        hits = round(results[key] * scores.count(key), 1)  # a tie counts half
        results[f"{key}_interval"] = list(wilson_interval(hits, scores.count(key)))
    return results


def _next_token_scores(
    model: EvaluatedModel, corpus: Corpus, answered: dict[bytes, Outcome], name: str
) -> dict[str, Any]:
    """`answered` has the rows whose loss came with their answers. `name` is the loss's."""
    others = [Problem(example) for example in corpus if example_key(example) not in answered]
    outcomes = [*filter(None, (answered.get(example_key(example)) for example in corpus)), *model.outcomes(others)]
    tokens, right = sum(outcome.tokens for outcome in outcomes), sum(outcome.right_tokens for outcome in outcomes)
    loss = sum(outcome.total_loss for outcome in outcomes) / tokens
    accuracy = {"token_accuracy": right / tokens, "token_accuracy_interval": list(wilson_interval(right, tokens))}
    return {name: loss, "perplexity": float(torch.tensor(loss).exp())} | accuracy


def _answers(
    model: EvaluatedModel,
    max_tokens: int | None,
    labels: Labels,
    constraint: Constraint,
    answered: dict[bytes, Outcome],
    rows: list[EvalRow],
) -> list[Outcome]:
    """They are also noted in `answered`, by their examples."""
    problems = [
        Problem(row.example, row.prompt, labels if row.conversation else None, constraint.grammar(row.conversation))
        for row in rows
    ]
    outcomes = model.outcomes(problems, max_tokens or room_for(rows))
    answered |= {example_key(row.example): outcome for row, outcome in zip(rows, outcomes, strict=True)}
    return outcomes


def _training_rows(run: Run, data: DataModule, count: int | None, has_other_rows: bool) -> Corpus | None:
    """By default they are scored only beside the run's own validation rows, and only if they are at hand."""
    if count == 0 or (count is None and has_other_rows):
        return None
    try:
        require(data.encoder.has_answers, "These rows have no one loss each.")
        require(not run.config.data.streaming, "A stream keeps no list of its rows.")
        if has_other_rows:
            data = data_module(run, data_config(run))
        require(data.fingerprint == run.record.data_fingerprint, "The training data has changed since the run.")
    except UserError as error:
        require(count is None, f"--train_rows: {error}")
        return None
    return data.train_set


def evaluate(
    run: Run,
    source: Sources | None = None,
    max_examples: int | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 128,
    metrics: Collection[str] = (),
    by: str | None = None,
    with_base: bool = True,
    rank_base: bool = False,
    train_rows: int | None = None,
    export: Export | None = None,
    schema: Schema | None = None,
) -> dict[str, Any]:
    """Score both models on the run's validation set, or on `source`, less the rows that were trained on.

    `max_new_tokens` defaults to one and a half times the longest reference, and 8 more. Preferences have no one right
    answer, so for them nothing is generated without it. `train_rows` is how many training rows are searched for the
    highest losses. An `export` is scored as a third model, and compared with the tuned one. With a `schema`, every
    answer is JSON that fits it.
    """
    for name, value in (("max_examples", max_examples), ("max_new_tokens", max_new_tokens), ("batch_size", batch_size)):
        require(value is None or value >= 1, f"--{name} must be at least 1.")
    require(train_rows is None or train_rows >= 0, "--train_rows must not be negative.")
    with_base = with_base and has_base(run)
    require(with_base or not rank_base, "--rank_base needs the base model. Remove --no_base.")
    custom = [Metric(path, "--metric") for path in metrics]
    data = open_data(run, source, max_examples)
    corpus, results = unseen_rows(run, data)
    terms, reference = LossTerms.of(data.config), None
    rows = list(eval_rows(corpus, data.encoder)) if max_new_tokens or data.encoder.has_answers else []
    require(
        rows or not (custom or by),
        "--metric and --by score answers, and these rows get none. For preferences, add --max_new_tokens.",
    )
    require(rows or schema is None, "--schema shapes answers, and these rows get none. Remove it.")
    constraint = Constraint(run, schema)
    if schema is not None:
        results["schema"] = schema
    scorer = Scorer(rows, load_encoder(run), run.record.labels, custom) if rows else None
    if scorer and by:
        scorer.check_column(by)
    labels = scorer.label_spans() if scorer else {}
    require(labels or not rank_base, "--rank_base ranks labels, and these answers are not labels alone. Remove it.")
    training_rows = _training_rows(run, data, train_rows, bool(source))
    results |= {"answered": len(rows), "step": run.step, "weights": run.digest}
    tokens = xxhash.xxh3_64_hexdigest(corpus.column("hash").tobytes())
    results["rows"] = rows_digest(scorer.predictions) if scorer else tokens
    read_metrics(run.folder.metrics)  # the report needs it, after all the work
    update_status(run.folder, step=run.step)
    results |= data.encoder.baselines(corpus)
    if rows:
        results["max_new_tokens"] = max_new_tokens or room_for(rows)
    results["base"] = None
    models = [name for name, is_wanted in (("base", with_base), ("tuned", True), ("export", export)) if is_wanted]
    for name in dict.fromkeys(["base", *models]) if terms.objective.uses_reference else models:
        model = EvaluatedModel(run, name, batch_size, export if name == "export" else None)
        answered: dict[bytes, Outcome] = {}
        if terms.objective.uses_reference and not reference:
            reference = Reference(model.network, data.config, None)
        if name in models:
            ranked = labels if name != "base" or rank_base else {}
            answering = partial(_answers, model, max_new_tokens, ranked, constraint, answered)
            scores = scorer.score(name, answering) if scorer else {}
            if type(terms.objective) is NextToken:
                losses = _next_token_scores(model, corpus, answered, run.loss_name)
            else:
                losses = _objective_scores(model, terms, reference, data, corpus)
            results[name] = losses | {"exact_match": None} | scores
        if name == "tuned":
            if training_rows:
                score_training_rows(run, training_rows, train_rows or _TRAINING_ROWS, model)
            if not export:  # the next export needs these rows again
                model.forget()  # its rows were kept only in case of an interruption
        del model
        gc.collect()  # one model in memory at a time
    if scorer and by:
        results["by"] = {"column": by, "groups": scorer.grouped_by(by, models)}
    evaluation = Evaluation(results, scorer.predictions if scorer else [])
    if export:
        cost = cost_of_export(evaluation, type(terms.objective) is NextToken, known_scores(run))
        results["exported"] = {"path": str(export.path), "digest": export.digest} | cost

    try:
        _save(run, evaluation)
    except UserError as error:  # the work is done, and the caller still gets its result
        log.warning(f"The scores are not saved. {error}")
    return results


def _save(run: Run, evaluation: Evaluation) -> None:
    if isinstance(run, Pretrained):
        file_away(run.folder, evaluation)
        return
    with turn(run.folder):
        # The report and the cards are of the run's own weights and answers.
        if run.chosen_step is None and not evaluation.results.keys() & {"export", "schema"}:
            if run.snapshot.is_replaced:
                run = Run(run.folder.path, written=run.written)
            if run.is_scored_by(evaluation.results):
                _publish(run, evaluation)
                return
            log.info(f"The run has been trained on meanwhile. These scores are of step {evaluation.results['step']}.")
        file_away(run.folder, evaluation)


def _publish(run: Run, evaluation: Evaluation) -> None:
    exports = [folder for folder in (run.result, run.folder.merged) if folder.is_dir() and is_current(run, folder)]
    edited = [folder for folder in exports if is_edited(run, folder)]
    keep(run, evaluation)
    write_report(run)
    for folder in exports:
        if folder in edited:
            log.warning(f"{folder / 'README.md'} has been edited, so it is left as it is, without these scores.")
            continue
        try:
            write_card(run, folder, whole_model=folder != run.folder.adapter)
        except UserError as error:
            log.warning(f"{folder / 'README.md'} does not have these scores. {error}")
