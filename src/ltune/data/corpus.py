"""The training and validation sets: sources mixed by fraction and weight, split and capped."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ltune.config import Config
from ltune.data.cache import Store
from ltune.data.reading.rows import listing
from ltune.data.shapes.records import Record
from ltune.errors import UserError, require
from ltune.types import Example, Image, RowIndices

HELD_OUT = "held out for validation"
MAX_REPEATS = 1000


@dataclass(frozen=True)
class Corpus:
    """A choice of examples from stores, in source order."""

    stores: list[Store]
    members: NDArray[np.int64]
    """[examples, 2]: the store, and the index in it."""
    left_out: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """For each reason, how many examples of each store it removed."""

    @classmethod
    def mix(cls, stores: list[Store]) -> "Corpus":
        """Every store's examples, repeated where its fraction is above 1."""
        parts = []
        for number, store in enumerate(stores):
            indices = np.arange(len(store.examples))
            if store.reader.source.fraction > 1:
                copies, rest = divmod(store.reader.rows_for(store.reader.source.fraction), store.available)
                indices = np.concatenate([np.tile(indices, copies), indices[store.examples["row"] < rest]])
            parts.append(np.stack([np.full_like(indices, number), indices], axis=1))
        return cls(stores, np.concatenate(parts))

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Example:
        store, position = self.members[index]
        return self.stores[store][position]

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def column(self, name: str) -> NDArray[Any]:
        """One fact about each example, such as `tokens`, without touching the tokens themselves."""
        return np.concatenate(
            [store.examples[name][self.members[self.members[:, 0] == n, 1]] for n, store in enumerate(self.stores)]
        )

    @property
    def prompts(self) -> NDArray[np.uint64]:
        """A digest of each example's prompt, or of its text."""
        return self.column("prompt_hash")

    @cached_property
    def images(self) -> list[tuple[Image, ...]]:
        """Each example's distinct ones. Empty if no source has any."""
        if not any(store.has_images for store in self.stores):
            return []
        return [tuple(dict.fromkeys(image for sequence in example for image in sequence.images)) for example in self]

    def count_among(self, prompts: NDArray[np.uint64]) -> int:
        return int(np.isin(self.prompts, prompts).sum())

    def records(self, system_prompt: str | None) -> Iterator[tuple[str, int, dict[str, Any], Record, Example]]:
        """Each example's source, line, row and record, read again from its file, and the example."""
        for number, store in enumerate(self.stores):
            positions = self.members[self.members[:, 0] == number, 1]
            reader, wanted = store.reader, dict(zip(store.examples["row"][positions].tolist(), positions, strict=True))
            chosen = (selected for selected in reader.select(reader.source.fraction) if selected.index in wanted)
            for selected in islice(chosen, len(wanted)):
                table, row = selected.table, selected.row
                assert isinstance(row.value, dict)
                record = reader.shape(table).read(row.value, system_prompt)
                yield reader.tables[table].name, row.line, row.value, record, store[wanted[selected.index]]

    def keep(self, mask: NDArray[np.bool_], reason: str) -> "Corpus":
        removed = np.bincount(self.members[~mask, 0], minlength=len(self.stores))
        return replace(self, members=self.members[mask], left_out=self.left_out | {reason: removed})

    def dropped(self, number: int) -> Counter[str]:
        """Why rows of one store are not here."""
        store = self.stores[number]
        unselected = {"outside fraction or max_examples": store.available - store.tally.read}
        left_out = {reason: int(counts[number]) for reason, counts in self.left_out.items()}
        return store.tally.dropped + Counter(unselected | left_out)

    def weighted(self, seed: int) -> "Corpus":
        """Each source in proportion to its weight. Nothing is left out: those that fall short repeat."""
        weights = np.array([store.reader.source.weight or 0 for store in self.stores])
        if not weights.all():
            return self
        parts = [self.members[self.members[:, 0] == number] for number in range(len(self.stores))]
        total = max(len(part) / weight for part, weight in zip(parts, weights, strict=True))
        for number, (part, store) in enumerate(zip(parts, self.stores, strict=True)):
            wanted = round(total * weights[number])
            require(
                len(part) and wanted <= MAX_REPEATS * len(part),
                f"data.train: {store.reader.source.path} has {len(part):,} examples, and its weight asks for "
                f"{wanted:,}. Lower that weight, or shorten the other sources with max_examples.",
            )
            copies, rest = divmod(wanted, len(part))
            sample = np.random.default_rng([seed, 4, number]).permutation(len(part)) < rest
            parts[number] = np.concatenate([*[part] * copies, part[sample]])
        return replace(self, members=np.concatenate(parts))

    def cap(self, limit: int | None, key: str, config: Config) -> "Corpus":
        if limit is None or limit >= len(self):
            return self
        # Files are often sorted by label, and the first rows of one would be a poor sample.
        random = np.random.default_rng([config.data_seed, 1])
        ranks = random.permutation(len(self)) if config.data.shuffle else np.arange(len(self))
        return self.keep(ranks < limit, f"over {key}")

    def distinct(self) -> "Corpus":
        """Without the repeats that `fraction` makes."""
        return Corpus(self.stores, np.unique(self.members, axis=0))

    def only(self, mask: NDArray[np.bool_]) -> "Corpus":
        """A set of its own, which does not account for the rest."""
        return Corpus(self.stores, self.members[mask])

    @property
    def rows(self) -> RowIndices:
        indices = self.column("row")
        return [indices[self.members[:, 0] == number].tolist() for number in range(len(self.stores))]

    def hold_out(self, rows: RowIndices) -> tuple["Corpus", "Corpus"]:
        """The training part, and those rows. One that `fraction` repeats is held out once, and never trained on."""
        held, own = np.zeros(len(self), np.bool_), self.column("row")
        for number, indices in enumerate(rows):
            held |= (self.members[:, 0] == number) & np.isin(own, indices)
        return self.keep(~held, HELD_OUT), self.only(held).distinct()

    def require_examples(self, key: str) -> None:
        if len(self):
            return
        reasons = sum(map(self.dropped, range(len(self.stores))), Counter[str]())
        places = [place for store in self.stores for place in store.tally.shown[:2]]
        advice = " Raise data.cutoff_len, or set data.truncation to left." if "cutoff_len" in str(reasons) else ""
        raise UserError("\n  ".join([f"{key}: no rows are left. Dropped: {listing(reasons)}.{advice}", *places]))
