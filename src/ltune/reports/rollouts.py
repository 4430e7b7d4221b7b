"""A prompt's sampled answers as tables, for the terminal and the pages. No torch."""

from collections import Counter
from typing import Any, NamedTuple

from ltune.display import Cells
from ltune.reports.results import shortened
from ltune.run.folder import RunFolder
from ltune.run.rollouts import read_rollouts

_SHOWN_CHARACTERS = 1000


class Watched(NamedTuple):
    """How one prompt's answers have changed."""

    prompt: str
    table: Cells


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def answers_table(group: dict[str, Any], width: int = _SHOWN_CHARACTERS) -> Cells:
    """The best first, and equal ones once. Of several rewards, each has a column."""
    answers = sorted(group["answers"], key=lambda answer: (answer["reward"] is None, -(answer["reward"] or 0)))
    names = list(dict.fromkeys(name for answer in answers for name in answer["rewards"]))
    names = names if len(names) > 1 else []
    counts = Counter(
        (
            *map(_number, (answer["reward"], *map(answer["rewards"].get, names))),
            shortened(answer["text"], width) + ("" if answer["ended"] == "stop" else " [cut off]"),
        )
        for answer in answers
    )
    return [["Times", "Reward", *names, "Answer"], *([str(count), *cells] for cells, count in counts.items())]


def watched(folder: RunFolder) -> Watched | None:
    if not (groups := read_rollouts(folder.watched)):
        return None
    rows = [[f"{group['step']:,}", *row[:2], row[-1]] for group in groups for row in answers_table(group)[1:]]
    return Watched(groups[0]["prompt"], [["Step", "Times", "Reward", "Answer"], *rows])
