"""`--judge`: a model's grades for the answers of an evaluation, or its preferences between them and the tuned ones."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ltune.data.shapes.records import Conversation
from ltune.errors import UserError, require
from ltune.evaluation.chat_models import ChatModel, LocalModel
from ltune.evaluation.prompts import EvalRow
from ltune.evaluation.scorer import Scorer
from ltune.reports.rows import mean_scores, references_of
from ltune.scores.judge import Case, Chat, Judge

log = logging.getLogger(__name__)


def _is_file(text: str) -> bool:
    with suppress(OSError, RuntimeError):  # too long for a name, or ~ before a word that is no user
        return Path(text).expanduser().is_file()
    return False


def read_rubric(rubric: str) -> str:
    """The text itself, or a file's."""
    if re.fullmatch(r"\S+\.[a-z]{2,4}", rubric) or _is_file(rubric):
        try:
            rubric = Path(rubric).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"--rubric: cannot read {rubric}: {error}.") from None
    require(rubric.strip(), "--rubric is empty. Say what makes an answer good.")
    return rubric


def _asked(row: EvalRow) -> str:
    messages = row.history.messages
    return row.text if len(messages) == 1 else "\n\n".join(f"{m['role']}: {m['content']}" for m in messages)


class Judging:
    def __init__(self, model: ChatModel, rubric: str, max_tokens: int, is_pairwise: bool) -> None:
        require(
            not isinstance(model, LocalModel) or model.model.run.record.is_chat,
            f"--judge: {model.source} has no chat template, so it cannot follow a rubric. Name an instruct model.",
        )
        self._model, self._max_tokens, self._is_pairwise = model, max_tokens, is_pairwise
        self._judge, self._cut = Judge(self._ask, rubric), 0
        self.described = {"name": model.name, "source": model.source, "rubric": rubric, "pairwise": is_pairwise}

    def _ask(self, chats: list[Chat]) -> list[str | None]:
        answers = self._model.answer([[Conversation(chat)] for chat in chats], self._max_tokens)
        self._cut += sum(not answer.stopped for answer in answers)
        return [answer.reply.content if answer.stopped else None for answer in answers]

    def _verdicts(self, scorer: Scorer, model: str) -> list[float | None]:
        predictions, judged = scorer.predictions, "tuned" if self._is_pairwise else model
        cases = [
            Case(_asked(row), prediction[judged], "\nOr: ".join(references_of(prediction)))
            for row, prediction in zip(scorer.rows, predictions, strict=True)
        ]
        if self._is_pairwise:
            return self._judge.compare(cases, [prediction[model] for prediction in predictions])
        return self._judge.grade(cases)

    def score(self, scorer: Scorer, models: list[str]) -> dict[str, dict[str, Any]]:
        """Each model's new scores. A row with a verdict gets it among its own."""
        name, found = "judge_prefers_tuned" if self._is_pairwise else "judge_grade", {}
        for model in (model for model in models if not (self._is_pairwise and model == "tuned")):
            verdicts = self._verdicts(scorer, model)
            for prediction, verdict in zip(scorer.predictions, verdicts, strict=True):
                prediction[f"{model}_scores"] |= {} if verdict is None else {name: verdict}
            found[model] = mean_scores(scorer.predictions, model) | {"judge_unreadable": verdicts.count(None)}
        self._model.unload()
        if unreadable := sum(scores["judge_unreadable"] for scores in found.values()):
            cause = f" {self._cut:,} replies were cut at --judge_tokens {self._max_tokens}." if self._cut else ""
            log.warning(f"{unreadable:,} of the judge's verdicts cannot be read, and count for no model.{cause}")
        return found
