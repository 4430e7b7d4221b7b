"""The rows of an evaluation, and the scores that a model's answers get."""

import json
import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ltune.data.labels import are_labels
from ltune.data.tokens.encode import Encoder
from ltune.engine.replies import Replies, Reply
from ltune.errors import require
from ltune.evaluation.outcomes import Labels, Outcome
from ltune.evaluation.prompts import EvalRow, earlier_turns, label_spans
from ltune.reports.results import with_common_scores
from ltune.reports.rows import closest_reference, mean_scores, overlap_statistics
from ltune.scores.calls import calls_agree, score_calls
from ltune.scores.custom import Metric
from ltune.scores.intervals import proportion
from ltune.scores.overlap import are_sentences
from ltune.scores.tasks import JsonTask, NumberTask, Scores, Task, choose_task
from ltune.scores.text import label_scores, rouge_l

log = logging.getLogger(__name__)

_DETAILS = ("fields", "confusions", "scored_rows")
"""What stands among a model's scores, and is no number."""


class Answer(NamedTuple):
    reply: Reply
    stopped: bool
    outcome: Outcome = Outcome()
    """Its loss and its likeliest label, from a model that has the run's tokens."""


Generate = Callable[[list[EvalRow]], list[Answer]]


def _texts(name: str, reply: Reply) -> dict[str, str]:
    return {name: reply.text} | ({f"{name}_reasoning": reply.reasoning} if reply.reasoning else {})


class Scorer:
    """`predictions` has an entry for each row, to which `score` adds a model's answer and its scores."""

    def __init__(
        self, rows: list[EvalRow], encoder: Encoder, known_labels: Collection[str], metrics: list[Metric]
    ) -> None:
        self.rows, self._encoder, self._metrics, self.replies = rows, encoder, metrics, Replies(encoder)
        self._references = list(map(self._distinct_references, rows))
        expected, first = [text for references in self._references for text in references], rows[0]
        known = {self.replies.reply(first.prompt, label, first.conversation).text for label in known_labels}
        distinct, longest = set(expected), len(encoder.tokenizer.encode(max(expected, key=len)))
        is_small_set = are_labels(len(distinct), sum(1 + len(row.others) for row in rows), longest)
        self._labels = distinct | known if is_small_set or distinct <= known else set()
        self.known_labels = sorted(known) if distinct & known else []
        """Those of training, if these rows are of its task."""
        self._earlier = self._earlier_turns()
        self._task = Task() if self._earlier else choose_task(expected)
        self._is_prose = not (self._earlier or isinstance(self._task, JsonTask)) and are_sentences(expected)
        names = [metric.name for metric in metrics]
        common = with_common_scores({})
        taken = {*common, *_DETAILS, *(f"{name}_interval" for name in (*common, *names))}
        for metric in metrics:
            is_taken = metric.name in taken or names.count(metric.name) > 1
            require(not is_taken, f"{metric.key}: there is a score named {metric.name} already. Rename the function.")
            metric(expected[0], expected[0], first.row, first.place)  # before weights load
        self.predictions = list(map(self._prediction, rows, self._references))
        for prediction, turns in zip(self.predictions, self._earlier, strict=False):
            prediction["earlier"] = [{"prompt": t.text, **_texts("reference", self._reply(t, t.answer))} for t in turns]

    def _reply(self, row: EvalRow, ids: list[int]) -> Reply:
        return self.replies.reply(row.prompt, self._encoder.tokenizer.decode(ids), row.conversation)

    def _distinct_references(self, row: EvalRow) -> dict[str, tuple[Reply, EvalRow]]:
        """By their texts, each with the row that it is from."""
        found: dict[str, tuple[Reply, EvalRow]] = {}
        for each in (row, *row.others):
            reply = self._reply(each, each.answer)
            found.setdefault(reply.text, (reply, each))
        return found

    @staticmethod
    def _prediction(row: EvalRow, references: dict[str, tuple[Reply, EvalRow]]) -> dict[str, Any]:
        first, _ = next(iter(references.values()))
        several = {"references": list(references)} if len(references) > 1 else {}
        place: dict[str, Any] = {"source": row.source, "line": row.line}
        before = row.history.messages[:-1] if row.conversation else []
        place |= {"before_prompt": json.loads(json.dumps(before, default=str))} if before else {}
        place |= {"images": [picture.digest for picture in row.pictures]} if row.pictures else {}
        if files := [picture.source for picture in row.pictures if isinstance(picture.source, str)]:
            place["image_files"] = files
        return place | {"prompt": row.text, **_texts("reference", first), **several, "row": row.columns}

    @property
    def has_calls(self) -> bool:
        return bool(self._earlier)

    @property
    def headline(self) -> str:
        """The one score that says most about this task."""
        if self.has_calls:
            return "calls_right"
        if isinstance(self._task, JsonTask | NumberTask):
            return "json_equal" if isinstance(self._task, JsonTask) else "final_number"
        return "rouge_l" if self._is_prose and not self._labels else "exact_match"

    def label_spans(self) -> Labels:
        """Empty unless the task is classification. A label that follows reasoning has no likelihood of its own."""
        if not self._labels or any("reference_reasoning" in prediction for prediction in self.predictions):
            return {}
        firsts = [prediction["reference"] for prediction in self.predictions]
        return label_spans(self._labels, self.rows, firsts, self._encoder)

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

    def parsed(self, rows: list[EvalRow], outcomes: list[Outcome]) -> list[Answer]:
        """The answers of a model that has the run's tokens."""
        return [Answer(self._reply(row, o.ids), o.stopped, o) for row, o in zip(rows, outcomes, strict=True)]

    def _best(self, answer: Answer, references: Collection[str]) -> tuple[str, Scores]:
        """The closest reference, and each score against the one that suits the answer best."""
        text, is_cut = answer.reply.text, not answer.stopped
        each = {ref: self._task.score(text, ref, is_cut) | {"rouge_l": rouge_l(text, [ref])} for ref in references}
        closest = max(each, key=lambda ref: (next(iter(each[ref].values())), each[ref]["rouge_l"]))
        return closest, {name: max(scores.get(name, 0) for scores in each.values()) for name in each[closest]}

    def score(self, model: str, generate: Generate) -> dict[str, Any]:
        call_scores = self._score_rows(model, generate)
        return mean_scores(self.predictions, model) | self._of_the_whole_set(model) | call_scores

    def headline_score(self, generate: Generate) -> dict[str, Any]:
        """With its interval."""
        self._score_rows("tuned", generate)
        return {key: v for key, v in mean_scores(self.predictions, "tuned").items() if key.startswith(self.headline)}

    def _score_rows(self, model: str, generate: Generate) -> dict[str, Any]:
        """Into the predictions. It returns the scores of tool calls, which are no means over rows."""
        answers = generate(self.rows)
        calls_right, call_scores = self._score_calls(model, answers, generate) if self._earlier else ([], {})
        for number, (prediction, answer) in enumerate(zip(self.predictions, answers, strict=True)):
            references, outcome = self._references[number], answer.outcome
            closest, scores = self._best(answer, references)
            prediction |= _texts(model, answer.reply) | {f"{model}_stopped": answer.stopped}
            if len(references) > 1:
                prediction[f"{model}_reference"] = closest
            if calls_right:  # the words around a call may differ
                scores = {"calls_right": calls_right[number]} | scores
            if outcome.tokens:
                prediction |= {f"{model}_loss": outcome.loss, "trained_tokens": outcome.tokens}
            if outcome.label is not None:
                prediction |= {f"{model}_label": outcome.label, f"{model}_confidence": outcome.confidence}
                scores["likeliest_label"] = outcome.label in references
            _, row = references[closest]
            for metric in self._metrics:
                scores |= metric(answer.reply.text, closest, row.row, row.place)
            prediction |= {f"{model}_correct": next(iter(scores.values())), f"{model}_scores": scores}
        return call_scores

    def _of_the_whole_set(self, model: str) -> dict[str, Any]:
        rows = self.predictions
        texts, expected = [row[model] for row in rows], [closest_reference(row, model) for row in rows]
        scores = proportion("stopped", [row[f"{model}_stopped"] for row in rows]) | self._task.details(texts, expected)
        for name, statistics in (overlap_statistics(rows, model) if self._is_prose else {}).items():
            scores |= statistics.as_scores(name)
        return scores | (label_scores(texts, expected, self._labels) if self._labels else {})

    def _score_calls(self, model: str, last: list[Answer], generate: Generate) -> tuple[list[bool], dict[str, Any]]:
        """Whether all of each row's calls are right, and the scores of calls.

        An earlier turn is generated after the reference's history, not after the model's own.
        """
        all_turns = [turn for turns in self._earlier for turn in turns]
        answers, right, made, expected = iter(generate(all_turns) if all_turns else []), [], [], []
        rows = zip(self.predictions, self._earlier, last, self._references, strict=True)
        for prediction, turns, (final, *_), references in rows:
            pairs = [(next(answers).reply, self._reply(turn, turn.answer)) for turn in turns]
            for entry, (answer, _) in zip(prediction["earlier"], pairs, strict=True):
                entry |= _texts(model, answer)
            choices = [reference for reference, _ in references.values()]
            pairs.append((final, next((r for r in choices if calls_agree(final.calls, r.calls)), choices[0])))
            right.append(all(answer.text and calls_agree(answer.calls, reference.calls) for answer, reference in pairs))
            made += [answer.calls for answer, _ in pairs]
            expected += [reference.calls for _, reference in pairs]
        return right, score_calls(made, expected)
