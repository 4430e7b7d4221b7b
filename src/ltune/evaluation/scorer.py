"""The rows of an evaluation, and the scores that a model's answers get."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from statistics import fmean
from typing import Any

from ltune.data.labels import are_labels
from ltune.data.shapes.records import as_json
from ltune.data.tokens.encode import Encoder
from ltune.engine.replies import Replies, Reply
from ltune.errors import did_you_mean, require
from ltune.evaluation.outcomes import Labels, Outcome
from ltune.evaluation.prompts import EvalRow, earlier_turns, label_spans
from ltune.reports.results import with_common_scores
from ltune.scores.calls import calls_agree, score_calls
from ltune.scores.custom import Metric
from ltune.scores.intervals import proportion
from ltune.scores.tasks import Task, choose_task
from ltune.scores.text import score_answers

log = logging.getLogger(__name__)

Generate = Callable[[list[EvalRow]], list[Outcome]]


def _mean_scores(predictions: list[dict[str, Any]], model: str) -> dict[str, Any]:
    """Each over the rows that have it."""
    columns = defaultdict(list)
    for prediction in predictions:
        for name, value in prediction[f"{model}_scores"].items():
            columns[name].append(value)
    means: dict[str, Any] = {}
    for name, values in columns.items():
        means |= proportion(name, values) if isinstance(values[0], bool) else {name: fmean(values)}
    return means


def _texts(name: str, reply: Reply) -> dict[str, str]:
    return {name: reply.text} | ({f"{name}_reasoning": reply.reasoning} if reply.reasoning else {})


class Scorer:
    """`predictions` has an entry for each row, to which `score` adds a model's answer and its scores."""

    def __init__(
        self, rows: list[EvalRow], encoder: Encoder, known_labels: Collection[str], metrics: list[Metric]
    ) -> None:
        self.rows, self._encoder, self._metrics, self._replies = rows, encoder, metrics, Replies(encoder)
        self._references = [self._reply(row, row.answer) for row in rows]
        self._expected = expected = [reference.text for reference in self._references]
        distinct, first = set(expected), rows[0]
        known = {self._replies.reply(first.prompt, label, first.conversation).text for label in known_labels}
        is_small_set = are_labels(len(distinct), len(rows), len(encoder.tokenizer.encode(max(expected, key=len))))
        self._labels = distinct | known if is_small_set or distinct <= known else set()
        self._earlier = self._earlier_turns()
        self._task = Task() if self._earlier else choose_task(expected)
        names = [metric.name for metric in metrics]
        for metric in metrics:
            is_taken = metric.name in with_common_scores({}) or names.count(metric.name) > 1
            require(not is_taken, f"{metric.key}: there is a score named {metric.name} already. Rename the function.")
            metric(expected[0], expected[0], first.row, first.place)  # before weights load
        self.predictions: list[dict[str, Any]] = [
            {"source": row.source, "line": row.line, "prompt": row.text, **_texts("reference", ref), "row": row.columns}
            for row, ref in zip(rows, self._references, strict=True)
        ]
        for prediction, turns in zip(self.predictions, self._earlier, strict=False):
            prediction["earlier"] = [{"prompt": t.text, **_texts("reference", self._reply(t, t.answer))} for t in turns]

    def _reply(self, row: EvalRow, ids: list[int]) -> Reply:
        return self._replies.reply(row.prompt, self._encoder.tokenizer.decode(ids), row.conversation)

    def label_spans(self) -> Labels:
        """Empty unless the task is classification. A label that follows reasoning has no likelihood of its own."""
        if not self._labels or any(reference.reasoning for reference in self._references):
            return {}
        return label_spans(self._labels, self.rows, self._expected, self._encoder)

    def _earlier_turns(self) -> list[list[EvalRow]]:
        """Those of each row if tool calls are to be scored, since a chat rarely ends in one. Otherwise nothing."""
        chats = [row.conversation for row in self.rows if row.conversation]
        if not any("tool_calls" in chat.messages[index] for chat in chats for index in chat.answers()):
            return []
        earlier = [earlier_turns(row, self._encoder) for row in self.rows]
        if any(self._reply(turn, turn.answer).calls for turns in (self.rows, *earlier) for turn in turns):
            return earlier
        log.info("Tool calls get no scores of their own, since none can be parsed from the trained answers.")
        return []

    def score(self, model: str, generate: Generate) -> dict[str, Any]:
        outcomes = generate(self.rows)
        answers = [self._reply(row, outcome.ids) for row, outcome in zip(self.rows, outcomes, strict=True)]
        texts, stopped = [answer.text for answer in answers], [outcome.stopped for outcome in outcomes]
        totals = score_answers(texts, self._expected, stopped, self._labels) | self._task.details(texts, self._expected)
        calls_right, call_scores = self._score_calls(model, answers, generate) if self._earlier else ([], {})
        for number, (prediction, answer, outcome) in enumerate(zip(self.predictions, answers, outcomes, strict=True)):
            reference = prediction["reference"]
            prediction |= _texts(model, answer) | {f"{model}_stopped": outcome.stopped}
            scores = self._task.score(answer.text, reference, is_cut=not outcome.stopped)
            if calls_right:  # the words around a call may differ
                scores = {"calls_right": calls_right[number]} | scores
            if outcome.tokens:
                prediction |= {f"{model}_loss": outcome.loss, "trained_tokens": outcome.tokens}
            if outcome.label is not None:
                prediction |= {f"{model}_label": outcome.label, f"{model}_confidence": outcome.confidence}
                scores["likeliest_label"] = outcome.label == reference
            for metric in self._metrics:
                scores |= metric(answer.text, reference, self.rows[number].row, self.rows[number].place)
            prediction |= {f"{model}_correct": next(iter(scores.values())), f"{model}_scores": scores}
        return _mean_scores(self.predictions, model) | totals | call_scores

    def _score_calls(self, model: str, last: list[Reply], generate: Generate) -> tuple[list[bool], dict[str, Any]]:
        """Whether all of each row's calls are right, and the scores of calls.

        An earlier turn is generated after the reference's history, not after the model's own.
        """
        all_turns = [turn for turns in self._earlier for turn in turns]
        outcomes, right, made, expected = iter(generate(all_turns) if all_turns else []), [], [], []
        for prediction, turns, *final in zip(self.predictions, self._earlier, last, self._references, strict=True):
            pairs = [[self._reply(turn, next(outcomes).ids), self._reply(turn, turn.answer)] for turn in turns]
            for entry, (answer, _) in zip(prediction["earlier"], pairs, strict=True):
                entry |= _texts(model, answer)
            pairs.append(final)
            right.append(all(answer.text and calls_agree(answer.calls, reference.calls) for answer, reference in pairs))
            made += [answer.calls for answer, _ in pairs]
            expected += [reference.calls for _, reference in pairs]
        return right, score_calls(made, expected)

    def check_column(self, column: str) -> None:
        columns = list(dict.fromkeys(name for prediction in self.predictions for name in prediction["row"]))
        require(
            column in columns,
            f"--by: the rows have no column {column}.{did_you_mean(column, columns)} They have: {', '.join(columns)}.",
        )

    def grouped_by(self, column: str, models: list[str]) -> list[dict[str, Any]]:
        """The mean scores for each value of a column, the commonest first."""
        groups = defaultdict(list)
        for prediction in self.predictions:
            value = prediction["row"].get(column)
            groups[value if isinstance(value, str) else as_json(value, column)].append(prediction)
        return [
            {"value": value, "examples": len(group)} | {model: _mean_scores(group, model) for model in models}
            for value, group in sorted(groups.items(), key=lambda item: -len(item[1]))
        ]
