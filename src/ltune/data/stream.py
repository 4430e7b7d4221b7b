"""Steps from sources that are read and tokenized on the way, in the memory of one block.

Source rows are taken in fixed blocks, and each block is shuffled and packed on its own. A position in the
stream is therefore a block and an offset, and a resume reads past earlier blocks without tokenizing them.
"""

import heapq
import json
import logging
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice, takewhile

import numpy as np
import xxhash

from ltune.data.cache import encode_rows
from ltune.data.packing import Packed
from ltune.data.reading.reader import Reader, Selected
from ltune.data.reading.rows import Tally, listing, unread_key
from ltune.data.tokens.encode import Encoder
from ltune.errors import UserError, require
from ltune.types import Example, Examples, Position, Step, count_tokens

log = logging.getLogger(__name__)


def _source_rows(reader: Reader) -> Iterator[Selected]:
    """The selected rows, again and again where the fraction is above 1."""
    fraction = reader.source.fraction
    if fraction <= 1:
        return reader.select(fraction)
    copies, rest = divmod(reader.rows_for(fraction), reader.size or 1)
    partial = takewhile(lambda selected: selected.index < rest, reader.select())
    return chain(chain.from_iterable(reader.select() for _ in range(copies)), partial)


def _expected_rows(reader: Reader) -> float | None:
    source = reader.source
    if reader.size is None:
        return None
    sampled = sum(min(table.size or 0, source.max_examples or reader.size) for table in reader.tables)
    return min(sampled, source.fraction * reader.size) * max(source.fraction, 1) or 1


def _by_size(readers: list[Reader]) -> Iterator[tuple[Reader, Selected]]:
    """Interleaved so as to end together, or in turns if a size is unknown."""
    sizes = [_expected_rows(reader) for reader in readers] if len(readers) > 1 else [None]
    weights = [size if size and None not in sizes else 1 for size in sizes]
    return _interleaved(readers, map(_source_rows, readers), weights)


def _by_weight(readers: list[Reader]) -> Iterator[tuple[Reader, Selected]]:
    """A source that ends begins again, until each has been read once."""
    unfinished = set(readers)

    def endless(reader: Reader) -> Iterator[Selected]:
        require(any(_source_rows(reader)), f"data.train: {reader.source.path} has a weight, but no rows.")
        while unfinished:
            yield from _source_rows(reader)
            unfinished.discard(reader)

    merged = _interleaved(readers, map(endless, readers), [reader.source.weight or 1 for reader in readers])
    return takewhile(lambda _: unfinished, merged)


def _interleaved(
    readers: list[Reader], rows: Iterable[Iterator[Selected]], weights: list[float]
) -> Iterator[tuple[Reader, Selected]]:
    def timed(reader: Reader, own: Iterator[Selected], weight: float) -> Iterator[tuple[float, Reader, Selected]]:
        return (((n + 0.5) / weight, reader, row) for n, row in enumerate(own))

    return (item[1:] for item in heapq.merge(*map(timed, readers, rows, weights), key=lambda item: item[0]))


class Stream:
    def __init__(self, readers: list[Reader], encoder: Encoder) -> None:
        self.readers, self.encoder = readers, encoder
        self.tally = Tally()
        """The rows that this process has tokenized, each counted once."""
        self._last_counted_block = -1
        self._truncated = self._reported = 0

    @property
    def fingerprint(self) -> str:
        data = self.encoder.config.data
        sources = [[reader.source.options, [table.fingerprint for table in reader.tables]] for reader in self.readers]
        key = [sources, self.encoder.fingerprint, data.shuffle_buffer, data.max_train_examples]
        return xxhash.xxh3_128_hexdigest(json.dumps(key).encode())

    def rows(self) -> Iterator[tuple[Reader, Selected]]:
        """One pass."""
        mix = _by_weight if self.readers[0].source.weight else _by_size
        return islice(mix(self.readers), self.encoder.config.data.max_train_examples)

    def _block(self, rows: list[tuple[Reader, Selected]], epoch: int, number: int) -> Examples:
        config, data = self.encoder.config, self.encoder.config.data
        is_new = number > self._last_counted_block
        known = set(self.tally.passed_over)
        usable = [encoded for _, encoded in encode_rows(self.encoder, rows, self.tally if is_new else Tally())]
        examples = [encoded.example for encoded in usable]
        if is_new:
            self._last_counted_block = number
            self._truncated += sum(encoded.cut > 0 for encoded in usable)
        for key in self.tally.passed_over.keys() - known:
            log.warning(unread_key(key, self.tally.passed_over[key]))
        if self._lost > 2 * self._reported:  # ever more rarely, as a stream may be long
            self.report()

        random = np.random.default_rng([config.data_seed, 0, epoch, number])
        order = random.permutation(len(examples)) if data.shuffle else np.arange(len(examples))
        if not data.packing:
            return [examples[index] for index in order]
        tokens = np.array([count_tokens(example) for example in examples], np.int32)
        longest = np.array([max(len(s.ids) for s in example) for example in examples], np.int32)
        return Packed(examples, tokens, longest, order, data.cutoff_len, data.shuffle_buffer)

    def first_block(self) -> tuple[Example, ...]:
        block = self._block(list(islice(self.rows(), self.encoder.config.data.shuffle_buffer)), 0, 0)
        return tuple(block[index] for index in range(len(block)))

    @property
    def _lost(self) -> int:
        """The rows that were dropped or truncated."""
        return self.tally.dropped.total() + self._truncated

    def report(self) -> None:
        """Say what has been lost so far, if that is news."""
        if self._lost <= self._reported:
            return
        tally = self.tally
        counts = f"{tally.read:,} rows read, {self._truncated:,} truncated, {tally.dropped.total():,} dropped"
        reasons = f" ({listing(tally.dropped)})" if tally.dropped else ""
        places = [] if self._reported else tally.shown
        log.warning("\n  ".join([f"The stream so far: {counts}{reasons}.", *places]))
        self._reported = self._lost

    def _examples(self, start: Position) -> Iterator[tuple[int, int, Example]]:
        size = self.encoder.config.data.shuffle_buffer
        rows = islice(self.rows(), start.block * size, None)
        for number in count(start.block):
            if not (block_rows := list(islice(rows, size))):
                return
            block = self._block(block_rows, start.epoch, number)
            for offset in range(start.offset if number == start.block else 0, len(block)):
                yield number, offset, block[offset]

    def steps(self, start: Position, step_size: int) -> Iterator[Step]:
        """From `start` to the end of the stream. Every rank sees the same steps, so all end together.

        If it breaks, the last step has no examples and says why, so that the run can save before it ends.
        """
        try:
            for step in self._steps(start, step_size):
                yield step
                start = step.end
        except UserError as error:
            yield Step((), start, start, fault=str(error))

    def _steps(self, start: Position, step_size: int) -> Iterator[Step]:
        examples = self._examples(start)
        waiting = list(islice(examples, 1))
        require(waiting, f"data.train: the stream has no usable rows. Dropped: {listing(self.tally.dropped)}.")
        while waiting:
            waiting += islice(examples, step_size)  # one more than a step, to see whether it is the last
            taken, waiting = waiting[:step_size], waiting[step_size:]
            end = Position(start.epoch, start.step + 1, *waiting[0][:2]) if waiting else Position(start.epoch + 1)
            yield Step(tuple(example for _, _, example in taken), start, end)
            start = end
