"""Data of your own: `data.transform: examples.rows.tidy`, and `datamodule: examples.rows.ShortFirst`."""

from typing import Any

import ltune


def tidy(row: dict[str, Any]) -> dict[str, str] | None:
    """Drop the rows without an answer, and the stray white space in the others."""
    if not row["response"].strip():
        return None
    return {"prompt": " ".join(row["prompt"].split()), "response": row["response"].strip()}


class ShortFirst(ltune.DataModule):
    """The first epoch goes from the shortest example to the longest."""

    def order(self, epoch: int) -> list[int]:
        shuffled = super().order(epoch)
        if epoch:
            return shuffled
        return sorted(shuffled, key=lambda index: sum(len(part.ids) for part in self.train_examples[index]))
