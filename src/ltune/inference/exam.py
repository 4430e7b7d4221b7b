"""The questions of an evaluation, and the marks that a model's answers get."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from statistics import fmean
from typing import Any

from ltune.data.labels import are_labels
from ltune.data.shapes.records import as_json
from ltune.data.tokens.encode import Encoder
from ltune.errors import did_you_mean, require
from ltune.inference.metric import Metric
from ltune.inference.outcomes import Labels, Outcome
from ltune.inference.prompts import Question, earlier_questions, label_spans
from ltune.inference.scoring import rate, score_answers
from ltune.inference.tasks import Marks, Task, choose_task
from ltune.inference.tool_calls import calls_agree, calls_in, score_calls
from ltune.reports.results import SCORE_NAMES

log = logging.getLogger(__name__)

Answering = Callable[[list[Question]], list[Outcome]]


def _means(marks: list[Marks]) -> dict[str, Any]:
    """Each over the rows that have it."""
    means: dict[str, Any] = {}
    for name in dict.fromkeys(name for row in marks for name in row):
        values: list[Any] = [row[name] for row in marks if name in row]
        means |= rate(name, values) if isinstance(values[0], bool) else {name: fmean(values)}
    return means


class Exam:
    """`predictions` has a row for each question, to which each model that sits the exam adds its answer and marks."""

    def __init__(
        self, asked: list[Question], encoder: Encoder, known_labels: Collection[str], metrics: list[Metric]
    ) -> None:
        self._asked, self._encoder, self._metrics = asked, encoder, metrics
        self._references = [self._text(question.answer) for question in asked]
        distinct, known = set(self._references), set(known_labels)
        is_small_set = are_labels(len(distinct), len(asked), max(len(question.answer) for question in asked))
        self._labels = distinct | known if is_small_set or distinct <= known else set()
        self._earlier = self._earlier_answers(encoder)
        self._task = Task() if self._earlier else choose_task(self._references)
        names = [metric.name for metric in metrics]
        for metric in metrics:
            is_taken = metric.name in SCORE_NAMES or names.count(metric.name) > 1
            require(not is_taken, f"--metric: there is a score named {metric.name} already. Rename the function.")
            metric(self._references[0], self._references[0], asked[0])  # before weights load
        self.predictions: list[dict[str, Any]] = [
            {"source": q.source, "line": q.line, "prompt": q.text, "reference": text, "row": q.columns}
            for q, text in zip(asked, self._references, strict=True)
        ]
        for row, earlier in zip(self.predictions, self._earlier, strict=False):
            row["earlier"] = [{"prompt": q.text, "reference": self._text(q.answer)} for q in earlier]

    def _text(self, ids: list[int]) -> str:
        return self._encoder.tokenizer.decode(ids).strip()

    def label_spans(self) -> Labels:
        """Empty unless the task is classification."""
        return label_spans(self._labels, self._asked, self._encoder) if self._labels else {}

    def _earlier_answers(self, encoder: Encoder) -> list[list[Question]]:
        """Those of each row if tool calls are to be scored, since a chat rarely ends in one. Otherwise nothing."""
        chats = [question.conversation for question in self._asked if question.conversation]
        if not any("tool_calls" in chat.messages[index] for chat in chats for index in chat.answers()):
            return []
        earlier = [earlier_questions(question, encoder) for question in self._asked]
        if any(calls_in(self._text(q.answer)) for part in (self._asked, *earlier) for q in part):
            return earlier
        log.warning("Tool calls are not scored: no trained answer has one as JSON with a name and arguments.")
        return []

    def sit(self, name: str, answering: Answering) -> dict[str, Any]:
        """The scores of the model `name`."""
        completions, references = answering(self._asked), self._references
        answers, stopped = [self._text(c.ids) for c in completions], [c.stopped for c in completions]
        scores = score_answers(answers, references, stopped, self._labels) | self._task.details(answers, references)
        for row, answer, completion in zip(self.predictions, answers, completions, strict=True):
            row |= {name: answer, f"{name}_stopped": completion.stopped}
            if completion.tokens:
                row |= {f"{name}_loss": completion.loss, "trained_tokens": completion.tokens}
            if completion.label is not None:
                row |= {f"{name}_label": completion.label, f"{name}_confidence": completion.confidence}
        if self._earlier:
            scores |= self._sit_earlier(name, answering)
        for row, question in zip(self.predictions, self._asked, strict=True):
            marks = self._task.mark(row[name], row["reference"])
            if self._earlier:  # the words around a call may differ
                turns = [*row["earlier"], row]
                marks = {"calls_right": all(calls_agree(turn[name], turn["reference"]) for turn in turns)} | marks
            if f"{name}_label" in row:
                marks |= {"likeliest_label": row[f"{name}_label"] == row["reference"]}
            own = {metric.name: metric(row[name], row["reference"], question) for metric in self._metrics}
            row |= {f"{name}_correct": next(iter(marks.values())), f"{name}_scores": marks | own}
        return scores | _means([row[f"{name}_scores"] for row in self.predictions])

    def _sit_earlier(self, name: str, answering: Answering) -> dict[str, Any]:
        """Each is asked after the reference's history, not after the model's own."""
        asked = [question for part in self._earlier for question in part]
        turns = [turn for row in self.predictions for turn in row["earlier"]]
        for turn, completion in zip(turns, answering(asked) if asked else [], strict=True):
            turn[name] = self._text(completion.ids)
        turns += self.predictions
        return score_calls([turn[name] for turn in turns], [turn["reference"] for turn in turns])

    def check_column(self, column: str) -> None:
        columns = list(dict.fromkeys(name for row in self.predictions for name in row["row"]))
        require(
            column in columns,
            f"--by: the rows have no column {column}.{did_you_mean(column, columns)} They have: {', '.join(columns)}.",
        )

    def by(self, column: str, models: list[str]) -> list[dict[str, Any]]:
        """The mean marks for each value of a column, the commonest first."""
        groups = defaultdict(list)
        for row in self.predictions:
            value = row["row"].get(column)
            groups[value if isinstance(value, str) else as_json(value, column)].append(row)
        return [
            {"value": value, "examples": len(rows)}
            | {name: _means([row[f"{name}_scores"] for row in rows]) for name in models}
            for value, rows in sorted(groups.items(), key=lambda group: -len(group[1]))
        ]
