"""The tuned model against its base and others, by loss and by greedy generation."""

import logging
from typing import Any

from ltune.data.corpus import Corpus
from ltune.datamodule import DataModule
from ltune.errors import UserError, require
from ltune.evaluation.answer_files import AnswerFile, is_answer_file
from ltune.evaluation.chat_models import LocalModel, base_encoder, open_chat_model
from ltune.evaluation.eval_rows import OpenedData, data_module, open_data, unseen_rows
from ltune.evaluation.evaluated_model import EvaluatedModel
from ltune.evaluation.judging import Judging, read_rubric
from ltune.evaluation.losses import (
    change_interval,
    next_token_scores,
    objective_scores,
    row_losses,
    terms_for,
    tokens_digest,
)
from ltune.evaluation.options import Options
from ltune.evaluation.other_columns import OtherColumn, against, asking, takes_prompting
from ltune.evaluation.outcomes import Labels, Outcome, Problem
from ltune.evaluation.prompting import choose_prompting
from ltune.evaluation.prompts import Constraint, EvalRow, eval_rows, one_for_each_prompt, room_for
from ltune.evaluation.retrieval.evaluate import evaluate_retrieval
from ltune.evaluation.scorer import Answer, Scorer
from ltune.evaluation.training_rows import score_training_rows
from ltune.loading.data import data_config, load_encoder
from ltune.loading.pretrained import Pretrained, has_base
from ltune.objectives.objective import NextToken
from ltune.objectives.reference import Reference
from ltune.objectives.registry import objective_class
from ltune.reports.card import is_edited, write_card
from ltune.reports.differences import Column, Difference, difference, shared_scores
from ltune.reports.page import write_report
from ltune.reports.results import known_scores
from ltune.reports.rows import check_column, grouped_scores
from ltune.run.evaluations import VARIANTS, Evaluation, file_away, keep, rows_digest
from ltune.run.locks import turn
from ltune.run.metrics import read_metrics
from ltune.run.run import Run
from ltune.run.stamp import is_current
from ltune.run.status import update_status
from ltune.scores.custom import Metric
from ltune.scores.judge import MAX_TOKENS

log = logging.getLogger(__name__)

_TRAINING_ROWS = 256


def _answers(
    model: EvaluatedModel, max_tokens: int, labels: Labels, constraint: Constraint, rows: list[EvalRow]
) -> list[Outcome]:
    problems = [Problem(row.example, row.prompt, labels, constraint.grammar(row.conversation)) for row in rows]
    return model.outcomes(problems, max_tokens)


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


class _Evaluator:
    """Building it makes every check that needs no weights."""

    def __init__(self, run: Run, data: OpenedData, options: Options) -> None:
        require(options.dimensions is None, "--dimensions is for a retriever and its queries. Remove it.")
        self._run, self._options, with_base = run, options, has_base(run) and not options.no_base
        require(with_base or not options.rank_base, "--rank_base needs the base model. Remove --no_base.")
        self._metrics = [Metric(path, "--metric") for path in options.metric]
        self._data, self._has_own_shape = data
        self._corpus, self.results = unseen_rows(run, self._data, options.max_examples)
        self._terms, self._constraint = terms_for(run, self._data), Constraint(run, options.schema)
        for path, metric in zip(options.metric, self._metrics, strict=True):  # a reward may be its own metric
            is_free = metric.name not in self._terms.names(True) or path in run.config.own_rewards
            require(is_free, f"--metric: there is a score named {metric.name} already. Rename the function.")
        is_own = self._data.config.objective == run.config.objective
        self._loss_name = (
            run.loss_name if is_own and type(self._terms.objective) is objective_class(run.config) else "next_token"
        )
        self._scorer, self._max_tokens = self._open_scorer()
        self._labels = self._scorer.label_spans() if self._scorer else {}
        require(self._labels or not options.rank_base, "--rank_base ranks labels, and these answers are none.")

        self._base = EvaluatedModel(run, "base", options.batch_size)
        self._models = [self._base] * with_base + [EvaluatedModel(run, "tuned", options.batch_size)]
        if options.export:
            self._models.append(EvaluatedModel(run, "export", options.batch_size, options.export))
        self._others = self._open_others(self._scorer, with_base) if self._scorer else {}
        self._judging = self._open_judge() if options.judge else None
        self._training_rows = _training_rows(run, self._data, options.train_rows, bool(options.data))
        self._reference: Reference | None = None
        self._losses: dict[str, list[Outcome]] = {}
        read_metrics(run.folder.metrics)  # the report needs it, after all the work

    def _open_scorer(self) -> tuple[Scorer | None, int]:
        """And the most tokens in an answer."""
        options, encoder = self._options, self._data.encoder
        limit = options.max_new_tokens or (0 if encoder.has_answers else self._terms.objective.max_new_tokens)
        each = list(eval_rows(self._corpus, encoder)) if limit or encoder.has_answers else []
        rows = one_for_each_prompt(each)
        self.results |= {"answered": len(rows), "repeated_prompts": len(each) - len(rows)}
        if not rows:
            hint = "Remove it" if limit or encoder.has_answers else "For preferences, add --max_new_tokens"
            for flag in ("metric", "by", "system", "shots", "against", "judge"):
                require(not getattr(options, flag), f"--{flag} is for answers, and these rows get none. {hint}.")
            require(options.schema is None, "--schema shapes answers, and these rows get none. Remove it.")
            return None, 0
        scorer = Scorer(rows, load_encoder(self._run), self._run.record.labels, self._metrics)
        if options.by:
            check_column(scorer.predictions, options.by)
        references = sum(len(row.get("references", [None])) for row in scorer.predictions)
        max_tokens = limit or room_for(rows)
        self.results |= {"references": references, "max_new_tokens": max_tokens, "headline": scorer.headline}
        return scorer, max_tokens

    def _open_others(self, scorer: Scorer, with_base: bool) -> dict[str, OtherColumn]:
        run, options, scored = self._run, self._options, self._corpus.prompts
        is_whole = not (self.results["left_out"] or self.results["held_out"])
        models = [
            AnswerFile(named, run, scorer, is_whole)
            if is_answer_file(named)
            else open_chat_model(named, "--against", run, options.batch_size, options.schema)
            for named in options.against
        ]
        prompting, columns = None, {}
        if with_base or any(map(takes_prompting, models)):
            shots = options.shots
            if shots is None and self._has_own_shape:
                log.info("No model is shown training rows, which may be of another task. --shots 3 shows them.")
                shots = 0
            prompting = choose_prompting(run, options.system, shots, scorer.known_labels, scored)
        else:
            unused = "is for the base model, or for a model or an endpoint in --against, and there is neither."
            require(
                options.system is None and not options.shots, f"--{'shots' if options.shots else 'system'} {unused}"
            )
        if prompting:
            self.results["prompting"] = prompting.described
        if prompting and with_base:
            base = LocalModel(self._base, base_encoder(run), run.written.model.name_or_path, options.schema)
            columns["prompted"] = OtherColumn({}, asking(base, prompting.chats, self._max_tokens))
        for number, model in enumerate(models, 1):
            columns[f"against_{number}"] = column = against(model, run, prompting, scored, self._max_tokens)
            self.results.setdefault("against", {})[f"against_{number}"] = column.described
        return columns

    def _open_judge(self) -> Judging:
        options = self._options
        require(
            len(self._columns) > 1 or not options.pairwise,
            "--pairwise needs answers to compare the tuned ones with. Add --against, or keep the base model.",
        )
        rubric = read_rubric(options.rubric or "")
        model = open_chat_model(options.judge, "--judge", self._run, options.batch_size)
        return Judging(model, rubric, options.judge_tokens or MAX_TOKENS, options.pairwise)

    @property
    def _columns(self) -> list[str]:
        return [*(model.name for model in self._models), *self._others]

    def _load_reference(self, model: EvaluatedModel) -> Reference:
        """For the scores of `model`, beside which the base model does not stay in memory."""
        if not self._reference:
            self._reference = Reference(self._base.network, self._data.config, None)
        if model is not self._base:
            self._base.unload()
        return self._reference

    def _score(self, model: EvaluatedModel) -> dict[str, Any]:
        """One that has the run's tokens, and so a loss."""
        scores, answered = {}, list[tuple[EvalRow, Outcome]]()
        if scorer := self._scorer:
            labels = self._labels if model is not self._base or self._options.rank_base else {}

            def generate(rows: list[EvalRow]) -> list[Answer]:
                outcomes = _answers(
                    model, self._max_tokens, labels if rows is scorer.rows else {}, self._constraint, rows
                )
                answered.extend(zip(rows, outcomes, strict=True))
                return scorer.parsed(rows, outcomes)

            scores = scorer.score(model.name, generate)
        if type(self._terms.objective) is NextToken:
            self._losses[model.name] = row_losses(model, self._corpus, [pair for pair in answered if pair[1].tokens])
            losses = next_token_scores(self._losses[model.name], self._loss_name)
        else:
            losses = objective_scores(model, self._terms, self._load_reference, self._data, self._corpus)
        return losses | {"exact_match": losses.get("exact_match")} | scores

    def _score_all(self) -> None:
        """With one model in memory at a time."""
        results, scorer = self.results, self._scorer
        for model in self._models:
            results[model.name] = self._score(model)
            if model is self._base and scorer and "prompted" in self._others:
                results["prompted"] = scorer.score("prompted", self._others["prompted"].generate)
            if model.name == "tuned" and self._training_rows:
                score_training_rows(self._run, self._training_rows, self._options.train_rows or _TRAINING_ROWS, model)
            model.unload()
        for name in results.get("against", ()):
            assert scorer
            results[name] = scorer.score(name, self._others[name].generate)
            self._others[name].unload()

    def _differences(self, first: str, second: str, predictions: list[dict[str, Any]]) -> dict[str, Difference]:
        pair = [Column(self.results[name], predictions, name) for name in (first, second)]
        found = {name: difference(name, *pair) for name in shared_scores(pair, list(known_scores(self._run)))}
        if {first, second} <= self._losses.keys():
            interval = change_interval(self._losses[first], self._losses[second])
            found[self._loss_name] = found[self._loss_name]._replace(interval=interval)
        return found

    def evaluate(self) -> Evaluation:
        run, options, results, scorer = self._run, self._options, self.results, self._scorer
        predictions = scorer.predictions if scorer else []
        results |= {"step": run.step, "weights": run.digest, "base": None, "prompted": None}
        results["rows"] = rows_digest(predictions) if scorer else tokens_digest(self._corpus)
        results |= self._data.encoder.baselines(self._corpus)
        if options.schema is not None:
            results["schema"] = options.schema
        update_status(run.folder, step=run.step)
        self._score_all()
        for metric in self._metrics:
            if not any(name.partition(".")[0] == metric.name for name in results["tuned"]):
                log.warning(f"--metric: {metric.name} returns None for every answer of the tuned model.")
        if scorer and self._judging:
            results["judge"] = self._judging.described
            for name, scores in self._judging.score(scorer, self._columns).items():
                results[name] |= scores
        if options.by:
            results["by"] = {"column": options.by, "groups": grouped_scores(predictions, options.by, self._columns)}
        results["differences"] = {
            other: {name: change.as_json() for name, change in self._differences(other, "tuned", predictions).items()}
            for other in self._columns
            if other not in ("tuned", "export")
        }
        if options.export:
            cost = {name: own.as_json() for name, own in self._differences("tuned", "export", predictions).items()}
            results["exported"] = options.export.described(predictions, cost)
        return Evaluation(results, predictions)


def evaluate(run: Run, options: Options) -> dict[str, Any]:
    """Score the models on the run's validation set, or on `options.data`, less the rows that were trained on."""
    data = open_data(run, options.data, options.max_examples)
    if data.module.config.is_retriever:
        evaluation = evaluate_retrieval(run, data.module, options)
    else:
        evaluation = _Evaluator(run, data, options).evaluate()
    try:
        _save(run, evaluation)
    except UserError as error:  # the work is done, and the caller still gets its result
        log.warning(f"The scores are not saved. {error}")
    return evaluation.results


def _save(run: Run, evaluation: Evaluation) -> None:
    if isinstance(run, Pretrained):
        file_away(run.folder, evaluation)
        return
    with turn(run.folder):
        # The report and the cards are of the run's own weights and answers.
        if run.chosen_step is None and not evaluation.results.keys() & {"export", *VARIANTS}:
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
