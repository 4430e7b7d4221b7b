"""The base model against the tuned one, by loss and by greedy generation."""

import gc
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xxhash

from ltune import plugins
from ltune.config import Config
from ltune.config.data import Sources
from ltune.config.files import with_absolute_paths
from ltune.config.parts import PREFERENCES
from ltune.data.corpus import Corpus
from ltune.data.datamodule import DataModule
from ltune.data.preferences import longer_wins
from ltune.data.reading.rows import listing
from ltune.data.tokens.encode import Encoder
from ltune.display import progress_bar
from ltune.errors import UserError, require
from ltune.inference.candidate import Candidate, Export, example_key
from ltune.inference.exam import Exam
from ltune.inference.metric import Metric
from ltune.inference.outcomes import Labels, Outcome, Problem
from ltune.inference.prompts import Question, questions, room_for
from ltune.inference.scoring import wilson_interval
from ltune.inference.training_rows import score_training_rows
from ltune.model import batches
from ltune.model.objectives.objective import NextToken, Objective
from ltune.model.objectives.reference import Reference
from ltune.model.objectives.scores import Scores
from ltune.model.objectives.terms import Terms
from ltune.model.passes import Passes
from ltune.model.planning.footprint import preferred_tokens
from ltune.reports.comparison import cost_of_export
from ltune.reports.page import write_report
from ltune.reports.results import read_evaluation
from ltune.reports.stamp import is_current, is_edited, write_card
from ltune.run.evaluations import Evaluation, file_away, keep, rows_digest
from ltune.run.lineage import trained_prompts
from ltune.run.loader import Run
from ltune.run.metrics import read_metrics
from ltune.run.ownership import inputs_of, spare_inputs

log = logging.getLogger(__name__)

_TRAINING_ROWS = 256


def _module(config: Config, encoder: Encoder | None) -> DataModule:
    data = plugins.build("datamodule", config.datamodule, DataModule, config)
    data.encoder = encoder or Encoder(data.config)
    return data


def _data(run: Run, source: Sources | None, max_examples: int | None) -> DataModule:
    run.explain_withheld(has_other_rows=bool(source))
    config = run.tuned_config
    options = config.data
    if source:
        columns = options.columns or options.sources("train")[0].columns
        options = replace(options, val=source, val_size=0, columns=columns, max_val_examples=None, streaming=False)
        options = replace(options, rules="auto")
        config = replace(config, data=options)
        spare_inputs(run.folder.predictions, inputs_of(with_absolute_paths(config)), "Give --data a copy of it.")
    require(
        options.val or options.val_size,
        f"{run.folder.path} was trained without validation data. Give some with --data.",
    )
    config = replace(config, data=replace(options, max_val_examples=max_examples or options.max_val_examples))
    data = _module(config, None if source and run.config.data.rules_version == 1 else run.encoder)
    run.check_held_out(data)
    return data


def _objective_scores(
    candidate: Candidate, terms: Terms, reference: Reference | None, data: DataModule
) -> dict[str, Any]:
    network, name = candidate.network, candidate.name
    options = data.config.data
    budget = batches.Budget(8192, preferred_tokens(network.device), options.micro_batch_size)
    passes, scores = (
        Passes(network, terms, reference, budget, options.cutoff_len),
        Scores(terms, True).to(network.device),
    )
    # Larger steps share more prefixes, but an objective that looks at a whole step must see those of validation.
    steps = data.val_steps(64 if type(terms.objective).prepare is Objective.prepare else options.global_batch_size)
    with progress_bar(
        f"Loss of the {name} model", sum(len(step.examples) for step in steps), "row", leave=False
    ) as bar:
        for step in steps:
            passes.validate(step, scores)
            bar.update(len(step.examples))
    results: dict[str, Any] = {key: float(value) for key, value in scores.compute().items()}
    for key in results.keys() & {"token_accuracy", "preference_accuracy", "chosen_likelier"}:
        results[f"{key}_interval"] = list(wilson_interval(round(results[key] * scores.count(key)), scores.count(key)))
    return results


def _next_token_scores(candidate: Candidate, corpus: Corpus, answered: dict[bytes, Outcome]) -> dict[str, Any]:
    """`answered` has the rows whose loss came with their answers."""
    rest = [Problem(example) for example in corpus if example_key(example) not in answered]
    outcomes = [*filter(None, (answered.get(example_key(example)) for example in corpus)), *candidate.outcomes(rest)]
    tokens, right = sum(outcome.tokens for outcome in outcomes), sum(outcome.right_tokens for outcome in outcomes)
    loss = sum(outcome.total_loss for outcome in outcomes) / tokens
    accuracy = {"token_accuracy": right / tokens, "token_accuracy_interval": list(wilson_interval(right, tokens))}
    return {"loss": loss, "perplexity": float(torch.tensor(loss).exp())} | accuracy


def _answers(
    candidate: Candidate,
    max_new_tokens: int | None,
    labels: Labels,
    answered: dict[bytes, Outcome],
    asked: list[Question],
) -> list[Outcome]:
    """They are also noted in `answered`, by their examples."""
    problems = [Problem(q.example, q.prompt, labels if q.conversation else None) for q in asked]
    outcomes = candidate.outcomes(problems, max_new_tokens or room_for(asked))
    answered |= {example_key(question.example): outcome for question, outcome in zip(asked, outcomes, strict=True)}
    return outcomes


def _training_rows(run: Run, data: DataModule, count: int | None, has_other_rows: bool) -> Corpus | None:
    """Unasked, they are scored only beside the run's own validation rows, and only if they are at hand."""
    if count == 0 or (count is None and has_other_rows):
        return None
    try:
        require(data.encoder.rows == "answers", "These rows have no one loss each.")
        require(not run.config.data.streaming, "A stream keeps no list of its rows.")
        data = _module(run.tuned_config, run.encoder) if has_other_rows else data
        require(data.fingerprint == run.record.data_fingerprint, "The training data has changed since the run.")
    except UserError as error:
        require(count is None, f"--train_rows: {error}")
        return None
    return data.train_set


def _left_out(corpus: Corpus) -> dict[str, int]:
    return {reason: count for store in corpus.stores for reason, count in store.tally.dropped.items()}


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
) -> dict[str, Any]:
    """Score both models on the run's validation set, or on `source`, and save the predictions in the run folder.

    `max_new_tokens` defaults to one and a half times the longest reference, and 8 more. Preferences have no one right
    answer, so for them nothing is generated without it. `train_rows` is how many training rows are searched for the
    highest losses. An `export` is scored as a third model, and held against the tuned one.
    """
    for name, value in (("max_examples", max_examples), ("max_new_tokens", max_new_tokens), ("batch_size", batch_size)):
        require(value is None or value >= 1, f"--{name} must be at least 1.")
    require(train_rows is None or train_rows >= 0, "--train_rows must not be negative.")
    require(with_base or not rank_base, "--rank_base needs the base model. Remove --no_base.")
    own = [Metric(path) for path in metrics]
    data = _data(run, source, max_examples)
    corpus = data.val_set
    assert corpus
    if source and (dropped := _left_out(corpus)):
        log.warning(f"Rows that are left out: {listing(dropped)}.")
    terms, reference = Terms.of(data.config), None
    asked = list(questions(corpus, data.encoder)) if max_new_tokens or data.encoder.rows not in PREFERENCES else []
    require(
        asked or not (own or by),
        "--metric and --by score answers, and these rows get none. For preferences, add --max_new_tokens.",
    )
    exam = Exam(asked, run.encoder, run.record.labels, own) if asked else None
    if exam and by:
        exam.check_column(by)
    labels = exam.label_spans() if exam else {}
    require(labels or not rank_base, "--rank_base ranks labels, and these answers are not labels. Remove it.")
    training_rows = _training_rows(run, data, train_rows, bool(source))
    results: dict[str, Any] = {"examples": len(corpus), "answered": len(asked), "step": run.step}
    results |= {"weights": run.digest, "held_out": bool(data.config.data.val_size)}
    tokens = xxhash.xxh3_64_hexdigest(corpus.column("hash").tobytes())
    results["rows"] = rows_digest(exam.predictions) if exam else tokens
    read_metrics(run.folder.metrics)  # the report needs it, after all the work
    results["data"] = [store.reader.source.path for store in corpus.stores]
    prompts = trained_prompts(run)
    results["trained_on"] = seen = None if prompts is None else corpus.count_among(prompts)
    if seen:
        log.warning(f"{seen:,} of these {len(corpus):,} examples were trained on, which flatters the tuned scores.")
    earlier = read_evaluation(run) if run.chosen_step is None and not export else None
    if earlier and (earlier["data"], earlier["examples"]) != (results["data"], len(corpus)):
        log.info(
            f"In the report, this replaces the scores on {earlier['examples']:,} of the rows in "
            f"{', '.join(earlier['data'])}. Those stay in {run.folder.evaluations}."
        )
    if data.encoder.rows == "pairs":
        results["longer_wins"] = longer_wins(corpus)
    if asked:
        results["max_new_tokens"] = max_new_tokens or room_for(asked)
    models, results["base"] = ["base"] * with_base + ["tuned"] + ["export"] * bool(export), None
    for name in dict.fromkeys(["base"] * terms.objective.uses_reference + models):
        candidate = Candidate(run, name, batch_size, export if name == "export" else None)
        answered: dict[bytes, Outcome] = {}
        if terms.objective.uses_reference and not reference:
            reference = Reference(candidate.network, data.config, None)
        if name in models:
            ranked = labels if name != "base" or rank_base else {}
            marks = exam.sit(name, partial(_answers, candidate, max_new_tokens, ranked, answered)) if exam else {}
            if type(terms.objective) is NextToken:
                losses = _next_token_scores(candidate, corpus, answered)
            else:
                losses = _objective_scores(candidate, terms, reference, data)
            results[name] = losses | {"exact_match": None} | marks
        if name == "tuned":
            if training_rows:
                score_training_rows(run, training_rows, train_rows or _TRAINING_ROWS, candidate)
            if not export:  # the next export needs these rows again
                candidate.forget()  # its rows were kept only in case of an interruption
        del candidate
        gc.collect()  # one model in memory at a time
    if exam and by:
        results["by"] = {"column": by, "groups": exam.by(by, models)}
    evaluation = Evaluation(results, exam.predictions if exam else [])
    if export:
        cost = cost_of_export(evaluation, type(terms.objective) is NextToken)
        results["exported"] = {"path": str(export.path), "digest": export.digest} | cost

    try:
        _save(run, evaluation)
    except UserError as error:  # the work is done, and the caller still gets its result
        log.warning(f"The scores are not saved. {error}")
    return results


def _save(run: Run, evaluation: Evaluation) -> None:
    # The report and the cards are of the run's own weights.
    if run.chosen_step is not None or "export" in evaluation.results:
        file_away(run.folder, evaluation)
        return
    exports = [folder for folder in (run.result, run.folder.merged) if folder.is_dir() and is_current(run, folder)]
    edited = [folder for folder in exports if is_edited(run, folder)]
    keep(run.folder, evaluation)
    write_report(run)
    for folder in exports:
        if folder in edited:
            log.warning(f"{folder / 'README.md'} has been edited, so it is left as it is, without these scores.")
            continue
        try:
            write_card(run, folder, whole_model=folder != run.folder.adapter)
        except UserError as error:
            log.warning(f"{folder / 'README.md'} does not have these scores. {error}")
