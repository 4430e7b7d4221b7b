"""What would be trained on, in numbers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray

from ltune.config.length import count_steps
from ltune.data.corpus import HELD_OUT, Corpus
from ltune.data.labels import are_labels
from ltune.data.reading.folders import some_of
from ltune.data.reading.rows import counted, listing, unread_key
from ltune.data.tokens.encode import Balance
from ltune.datamodule import DataModule
from ltune.images.pictures import Picture
from ltune.types import Sequence, shared_length

_SAMPLED_STEPS = 50
_SAMPLED_ANSWERS = 20_000
_SHOWN_PICTURES = 8
_FEW = 10
"""Fewer updates than this teach little, and fewer validation examples tell little."""


@dataclass(frozen=True)
class SourceSummary:
    path: str
    shape: str
    read: int
    kept: int
    dropped: dict[str, int]
    tokens: int
    places: list[str]
    """The first rows that were dropped for a fault of their own."""
    files: list[str]
    """What a folder or a glob came to."""
    passed_over: dict[str, str]
    """Keys that nothing read, each with a row that has it."""

    @property
    def held_out(self) -> int:
        return self.dropped.get(HELD_OUT, 0)


@dataclass(frozen=True)
class ImageSummary:
    rows: int
    """Those that have any."""
    distinct: int
    tokens: int
    fewest: int
    """The tokens of images in such a row, as is the next."""
    most: int

    @classmethod
    def of(cls, corpus: Corpus) -> "ImageSummary | None":
        if not (counts := [sum(image.tokens for image in own) for own in corpus.images if own]):
            return None
        distinct = {image for own in corpus.images for image in own}
        return cls(len(counts), len(distinct), sum(counts), min(counts), max(counts))

    def __str__(self) -> str:
        each = f"{self.most:,}" if self.fewest == self.most else f"{self.fewest:,} to {self.most:,}"
        return f"Images      {self.distinct:,} in {counted(self.rows, 'row')}; {self.tokens:,} tokens, {each} in a row"


@dataclass(frozen=True)
class Summary:
    """The training set. Rows that `fraction` or `weight` repeats count each time."""

    template: str
    sources: list[SourceSummary]
    read: int
    kept: int
    dropped: dict[str, int]
    truncated: int
    truncated_answers: int
    tokens: int
    trained_tokens: int
    cut_trained_tokens: int
    longest: int
    duplicates: int
    packed_rows: int | None
    steps_per_epoch: int
    prefix_sharing_saves: float
    """The fraction of tokens that repeat a prefix within their step, over the first steps."""
    val_examples: int
    val_dropped: dict[str, int]
    val_in_train: int
    """Validation examples whose prompt, or text, is also trained on, here or by the run that this one starts from."""
    has_parent: bool
    labels: dict[str, int]
    """If the answers are a small set of short ones: each as it is trained, with its count, the commonest first."""
    balance: Balance | None = None
    images: ImageSummary | None = None
    marked_as: str = "trained"

    def lines(self) -> list[str]:
        """What `fit` prints."""
        held_out, lost = self.dropped.get(HELD_OUT, 0), really_dropped(self.dropped)
        rows = f"{self.kept:,} kept + {held_out:,} held out" if held_out else f"{self.kept:,} kept"
        reasons = f" ({listing(lost)})" if lost else ""
        files = [name for source in self.sources for name in source.files]
        packed = f", in {self.packed_rows:,} packed rows" if self.packed_rows else ""
        trained = f", of which {self.trained_tokens:,} {self.marked_as}" if self.trained_tokens else " in prompts"
        shapes = "; ".join(dict.fromkeys(source.shape for source in self.sources))
        val = counted(self.val_examples, "example") if self.val_examples else "none"
        return [
            f"Shape       {shapes}; template: {self.template}",
            *([f"Files       {some_of(files)}"] if files else []),
            f"Rows        {self.read:,} read = {rows} + {sum(lost.values()):,} dropped{reasons}",
            f"Tokens      {self.tokens:,}{trained}{packed}; "
            f"longest {self.longest:,}; {self.truncated:,} rows truncated",
            *([str(self.images)] if self.images else []),
            *([self.balance.line] if self.balance else []),
            f"Validation  {val}" + (f"; dropped: {listing(self.val_dropped)}" if self.val_dropped else ""),
            f"Steps       {self.steps_per_epoch:,} an epoch; "
            f"{self.prefix_sharing_saves:.0%} of tokens are shared prefixes",
        ]

    def warnings(self, max_steps: int, max_epochs: int | None) -> list[str]:
        """The limits are the Trainer's."""
        found = [f"Dropped {place}" for source in self.sources for place in source.places]
        found += [unread_key(*entry) for source in self.sources for entry in source.passed_over.items()]
        found += self.balance.warnings if self.balance else []
        cut = self.cut_trained_tokens / max(self.cut_trained_tokens + self.trained_tokens, 1)
        if cut > 0.05 or self.truncated_answers > 0.1 * self.kept:
            found.append(
                f"data.cutoff_len cuts {cut:.0%} of the text to be trained, "
                f"in {self.truncated_answers:,} of {self.kept:,} rows. "
                "An answer that loses its end does not teach the model to stop. Raise data.cutoff_len; "
                "for plain text, set data.packing."
            )
        if self.val_in_train:
            parent = ", or in that of the run that model.adapter is from" if self.has_parent else ""
            found.append(
                f"{self.val_in_train:,} of {self.val_examples:,} validation examples are also in the training set"
                f"{parent}, which flatters the score."
            )
        if variants := _variants(self.labels):
            found.append(
                f"These answers differ only in case or spacing, and are trained as different ones: {variants}. "
                "Spell each label one way."
            )
        if 0 < self.val_examples < _FEW:
            found.append(f"Scores on {counted(self.val_examples, 'validation example')} say little. Use more rows.")
        if max_steps < 0 and (steps := count_steps(max_steps, max_epochs, self.steps_per_epoch)) < _FEW:
            found.append(
                f"The run makes only {counted(steps, 'update')}. Raise trainer.max_epochs, "
                "or lower data.global_batch_size."
            )
        return found


def dropped_rows(corpus: Corpus) -> Counter[str]:
    """By their reasons, over all sources."""
    return sum(map(corpus.dropped, range(len(corpus.stores))), Counter[str]())


def really_dropped(dropped: dict[str, int]) -> dict[str, int]:
    return {reason: count for reason, count in dropped.items() if reason != HELD_OUT}


def spans(sequence: Sequence) -> list[tuple[bool, list[int]]]:
    """Runs of trained and of masked tokens."""
    edges = [0, *(np.flatnonzero(np.diff(sequence.trained)) + 1), len(sequence.ids)]
    return [(bool(sequence.trained[start]), sequence.ids[start:stop].tolist()) for start, stop in pairwise(edges)]


def thumbnails(sequence: Sequence) -> list[str]:
    """Of its first images, as data URLs."""
    return [Picture(image.source).thumbnail() for image in sequence.images[:_SHOWN_PICTURES]]


def _sources(corpus: Corpus) -> Iterator[SourceSummary]:
    tokens = corpus.column("tokens")
    for number, store in enumerate(corpus.stores):
        in_source, dropped, reader = corpus.members[:, 0] == number, corpus.dropped(number), store.reader
        shape = "; ".join(dict.fromkeys(str(reader.shape(table)) for table in range(len(reader.tables))))
        kept = int(in_source.sum())
        yield SourceSummary(
            path=reader.source.path,
            shape=shape,
            read=kept + dropped.total(),
            kept=kept,
            dropped=dict(dropped),
            tokens=int(tokens[in_source].sum()),
            places=store.tally.shown,
            files=reader.files,
            passed_over=store.tally.passed_over,
        )


def summarize(data: DataModule, step_size: int | None, inherited: NDArray[np.uint64]) -> Summary:
    """`inherited` are the prompts that the adapter to start from has been trained on."""
    train, val, epochs = data.train_set, data.val_set, data.epochs(step_size)
    sources = list(_sources(train))
    shared = total = 0
    for step in islice(epochs, _SAMPLED_STEPS):
        ids = sorted((s.ids for s in step.sequences), key=np.ndarray.tobytes)
        shared += sum(shared_length(first, second) for first, second in pairwise(ids))
        total += sum(map(len, ids))
    return Summary(
        template=data.encoder.tokenizer.template_name,
        sources=sources,
        read=sum(source.read for source in sources),
        kept=len(train),
        dropped=dict(dropped_rows(train)),
        truncated=int(np.count_nonzero(train.column("cut"))),
        truncated_answers=int(np.count_nonzero(train.column("cut_trained"))),
        tokens=int(train.column("tokens").sum()),
        trained_tokens=int(train.column("trained").sum()),
        cut_trained_tokens=int(train.column("cut_trained").sum()),
        longest=int(train.column("longest").max()),
        duplicates=len(train) - len(np.unique(train.column("hash"))),
        packed_rows=len(data.train_examples) if data.config.data.packing else None,
        steps_per_epoch=len(epochs),
        prefix_sharing_saves=shared / total,
        val_examples=len(val) if val else 0,
        val_dropped=dict(dropped_rows(val)) if val and data.config.data.val else {},
        val_in_train=val.count_among(np.concatenate([train.prompts, inherited])) if val else 0,
        has_parent=bool(len(inherited)),
        labels=_labels(data) if data.encoder.has_answers else {},
        balance=data.encoder.balance(train),
        images=ImageSummary.of(train),
        marked_as=data.encoder.marked_as,
    )


def _labels(data: DataModule) -> dict[str, int]:
    """A large set is counted on an even sample."""
    corpus, answers = data.train_set, Counter[tuple[int, ...]]()
    indices = np.unique(np.linspace(0, len(corpus) - 1, _SAMPLED_ANSWERS, dtype=np.int64))
    for index in indices:
        sequence = corpus[index][-1]
        answers[tuple(sequence.ids[sequence.trained][:-1].tolist())] += 1
        if not are_labels(len(answers), len(indices), int(sequence.trained.sum()) - 1):
            return {}
    labels = Counter[str]()
    for ids, count in answers.items():
        labels[data.encoder.tokenizer.decode(ids)] += count
    return dict(labels.most_common())


def _variants(labels: dict[str, int]) -> str:
    """The first few groups of labels that a reader would take for one."""
    groups = defaultdict(list)
    for label, count in labels.items():
        groups[" ".join(label.casefold().split())].append(f"{label!r} ({count:,})")
    return "; ".join([", ".join(group) for group in groups.values() if len(group) > 1][:3])
