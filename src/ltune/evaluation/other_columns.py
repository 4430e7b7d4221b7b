"""What the tuned model is held against, beside its bare base: that base prompted, and whatever `--against` names."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ltune.data.reading.rows import counted
from ltune.evaluation.answer_files import AnswerFile
from ltune.evaluation.chat_models import ChatModel, LocalModel, Versions
from ltune.evaluation.prompting import Prompting, without_system
from ltune.evaluation.prompts import EvalRow, with_system
from ltune.evaluation.scorer import Answer, Generate
from ltune.loading.lineage import trained_prompts
from ltune.loading.pretrained import Pretrained
from ltune.run.parent import Prompts
from ltune.run.run import Run

log = logging.getLogger(__name__)

_OFTEN = 0.1


class OtherColumn(NamedTuple):
    described: dict[str, Any]
    generate: Generate
    unload: Callable[[], None] = lambda: None


def run_of(model: ChatModel | AnswerFile) -> Run | None:
    """If it is one of ltune's."""
    return model.model.run if isinstance(model, LocalModel) and not isinstance(model.model.run, Pretrained) else None


def takes_prompting(model: ChatModel | AnswerFile) -> bool:
    """A run has had its own training."""
    return not isinstance(model, AnswerFile) and not run_of(model)


def asking(model: ChatModel, versions: Callable[[EvalRow], Versions], max_tokens: int) -> Generate:
    return lambda rows: model.answer(list(map(versions, rows)), max_tokens)


def _as_trained(run: Run, other: Run) -> Callable[[EvalRow], Versions]:
    """With the other run's system prompt in the place of this one's."""

    def versions(row: EvalRow) -> Iterator[Any]:
        system, messages = without_system(row.history.messages)
        is_the_runs = system == run.config.data.system_prompt
        yield with_system(other, row.history._replace(messages=messages) if is_the_runs else row.history)

    return versions


def _trained_on(run: Run, other: Run, name: str, scored: Prompts) -> int | None:
    """It warns of what makes the comparison unfair."""
    ours, theirs = ((each.config.data.sources("train")[0].columns or {}).get("prompt", "") for each in (run, other))
    if ours != theirs and "{" in ours + theirs:
        log.warning(f"{name} gets this run's prompts, and was trained on others. Evaluate it, and use `ltune compare`.")
    if (trained := trained_prompts(other)) is None:
        return None
    if count := int(np.isin(scored, trained).sum()):
        log.warning(f"{name} was trained on {counted(count, 'row')} of these, which flatters its scores.")
    return count


def against(
    model: ChatModel | AnswerFile, run: Run, prompting: Prompting | None, scored: Prompts, max_tokens: int
) -> OtherColumn:
    described: dict[str, Any] = {"name": model.name, "source": model.source}
    if isinstance(model, AnswerFile):
        return OtherColumn(described | {"kind": "file"}, lambda _: model.answers)
    if other := run_of(model):
        described |= {"kind": "run", "trained_on": _trained_on(run, other, model.name, scored)}
        versions = _as_trained(run, other)
    else:
        described["kind"] = "model" if isinstance(model, LocalModel) else "endpoint"
        versions = prompting.chats if prompting else lambda row: [row.history]

    def generate(rows: list[EvalRow]) -> list[Answer]:
        answers = asking(model, versions, max_tokens)(rows)
        if (cut := sum(not answer.stopped for answer in answers)) > _OFTEN * len(answers):
            log.warning(
                f"{cut:,} of {model.name}'s {counted(len(answers), 'answer')} were cut at {max_tokens:,} tokens. "
                "If it reasons first, raise --max_new_tokens."
            )
        return answers

    return OtherColumn(described, generate, model.unload)
