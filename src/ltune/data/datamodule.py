"""The LightningDataModule. One batch is one update: a `Step`, the same on every rank."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

import numpy as np
import xxhash
from lightning import LightningDataModule

from ltune.config import Config
from ltune.config.length import count_steps
from ltune.data.cache import Store
from ltune.data.corpus import Corpus
from ltune.data.order import Epochs
from ltune.data.packing import Examples, Packed
from ltune.data.reading.reader import Reader
from ltune.data.stream import Stream
from ltune.data.tokens.encode import Encoder
from ltune.errors import require
from ltune.types import Example, Position, Step, Vocabulary

log = logging.getLogger(__name__)

_PACKING_BLOCK = 4096


def _fingerprint(corpus: Corpus) -> str:
    return xxhash.xxh3_128_hexdigest(corpus.column("hash").tobytes())


class DataModule(LightningDataModule):
    """Reads, masks, truncates and orders the data of a `Config`. Each part is prepared when first needed."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self._readers: dict[str, list[Reader]] = {}
        self._restored = Position()
        self._fetched: tuple[int, Step] | None = None

    def readers(self, part: Literal["train", "val"]) -> list[Reader]:
        if part not in self._readers:
            self._readers[part] = [Reader(self.config, source, part) for source in self.config.data.sources(part)]
        return self._readers[part]

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.config)

    @cached_property
    def _shapes(self) -> set[str]:
        return {reader.shape(n).name for reader in self.readers("train") for n in range(len(reader.tables))}

    @cached_property
    def is_chat(self) -> bool:
        """Whether the training data may hold conversations, rather than plain text alone."""
        is_pretraining = self._shapes == {"tokenized"} and self.config.model.from_scratch
        return not self._shapes <= {"text", "text pairs", "llama2vec"} and not is_pretraining

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.encoder.vocabulary(self.is_chat)

    @cached_property
    def stream(self) -> Stream:
        return Stream(self.readers("train"), self.encoder)

    @cached_property
    def _split(self) -> tuple[Corpus, Corpus | None]:
        data = self.config.data
        limit = data.max_train_examples if data.streaming else None
        corpus = Corpus.mix([Store(reader, self.encoder, limit) for reader in self.readers("train")])
        corpus.require_examples("data.train")
        return corpus.hold_out(data.val_size, self.config.data_seed) if data.val_size else (corpus, None)

    @cached_property
    def train_set(self) -> Corpus:
        """The training examples, before packing. Training on a stream never builds it."""
        corpus = self._split[0].weighted(self.config.data_seed)
        return self._checked(corpus.cap(self.config.data.max_train_examples, "max_train_examples", self.config))

    @cached_property
    def val_set(self) -> Corpus | None:
        data = self.config.data
        if data.val:
            limit = data.max_val_examples if data.streaming else None
            corpus: Corpus | None = Corpus.mix([Store(reader, self.encoder, limit) for reader in self.readers("val")])
        else:
            corpus = self._split[1] if data.val_size else None
        if corpus is None:
            return None
        corpus.require_examples("data.val")
        return self._checked(corpus.cap(data.max_val_examples, "max_val_examples", self.config))

    def _longest(self, corpus: Corpus) -> int:
        return min(int(corpus.column("longest").max()), self.config.data.cutoff_len)

    def _checked(self, corpus: Corpus) -> Corpus:
        longest, limit = self._longest(corpus), self.encoder.max_positions
        require(
            not limit or longest <= limit,
            f"The data has sequences of {longest} tokens, and the model has {limit} positions. "
            f"Set data.cutoff_len to {limit}.",
        )
        return corpus

    def _examples(self, corpus: Corpus, shuffle: bool) -> Examples:
        """What a batch counts. Packing happens once, so that every epoch has the same number of steps."""
        if not self.config.data.packing:
            return corpus
        random = np.random.default_rng([self.config.data_seed, 3])
        order = random.permutation(len(corpus)) if shuffle else np.arange(len(corpus))
        tokens, longest = corpus.column("tokens"), corpus.column("longest")
        return Packed(corpus, tokens, longest, order, self.config.data.cutoff_len, _PACKING_BLOCK)

    @cached_property
    def train_examples(self) -> Examples:
        return self._examples(self.train_set, self.config.data.shuffle)

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the training tokens do, wherever they are stored."""
        if self.config.data.streaming:
            return self.stream.fingerprint
        return _fingerprint(self.train_set)

    @property
    def val_fingerprint(self) -> str | None:
        return _fingerprint(self.val_set) if self.val_set else None

    @cached_property
    def longest(self) -> int:
        """The most tokens that cannot be spread over micro-batches: a sequence's, or a pair's."""
        are_pairs = self.encoder.rows == "pairs"
        if self.config.data.streaming:
            return self.config.data.cutoff_len * (1 + are_pairs)
        sets = filter(None, (self.train_set, self.val_set))
        return max(int(corpus.column("tokens").max()) if are_pairs else self._longest(corpus) for corpus in sets)

    def prepare_data(self) -> None:
        self.check()

    def check(self) -> None:
        """Find every fault that can be found before the weights load, and fill the cache."""
        _ = self.readers("train"), self.readers("val")
        require(
            self.is_chat or not self.config.data.system_prompt,
            "data.system_prompt is set, but the data is plain text. Remove it, "
            "or map the rows to prompts with data.columns.",
        )
        if self._shapes == {"tokenized"} and self.config.data.system_prompt:
            log.warning("The data is tokenized already, so data.system_prompt is added only when the run generates.")
        _ = self.vocabulary, self.val_set
        if not self.config.data.streaming:
            _ = self.train_set
            return
        require(
            type(self).order is DataModule.order,
            "datamodule: a stream has no order to choose. Turn data.streaming off.",
        )
        limit = self.encoder.max_positions
        require(
            not limit or self.config.data.cutoff_len <= limit,
            f"The model has {limit} positions, and a stream may hold longer rows. Set data.cutoff_len to {limit}.",
        )
        _ = self.first_example

    @cached_property
    def first_example(self) -> Example:
        """Of a stream, reading it checks the first block."""
        if not self.config.data.streaming:
            return self.train_set[0]
        step = next(self.stream.steps(Position(), 1))
        require(not step.fault, step.fault)
        return step.examples[0]

    def order(self, epoch: int) -> list[int]:
        """The indices of `train_examples`, as this epoch takes them. The same epoch must always get the same."""
        count, random = len(self.train_examples), np.random.default_rng([self.config.data_seed, 0, epoch])
        return random.permutation(count).tolist() if self.config.data.shuffle else list(range(count))

    def epochs(self, step_size: int | None = None) -> Epochs:
        return Epochs(self.train_examples, step_size or self.config.data.global_batch_size, self.order)

    def run_tokens(self, max_steps: int, max_epochs: int | None, step_size: int) -> float:
        """About how many tokens a run reads. For a stream, at most this many."""
        if self.config.data.streaming:
            return count_steps(max_steps, max_epochs, None) * step_size * self.config.data.cutoff_len
        length = len(self.epochs(step_size))
        return count_steps(max_steps, max_epochs, length) / length * int(self.train_set.column("tokens").sum())

    def train_dataloader(self) -> "_Loader":
        return _Loader(self) if self.config.data.streaming else _SizedLoader(self)

    def val_steps(self, size: int) -> Epochs:
        assert self.val_set
        return Epochs(self._examples(self.val_set, shuffle=False), size)

    def val_dataloader(self) -> Epochs | list[Epochs]:
        return self.val_steps(self.config.data.global_batch_size) if self.val_set else []

    @property
    def position(self) -> Position:
        """Where the next update starts. Steps that were fetched ahead do not count."""
        if self._fetched is None or self.trainer is None:
            return self._restored
        global_step, step = self._fetched
        if self.trainer.global_step == global_step:
            return step.start
        ends_early = step.end.step >= self.trainer.num_training_batches  # limit_train_batches
        return Position(step.end.epoch + 1) if ends_early else step.end

    def transfer_batch_to_device(self, batch: Step, device: Any, dataloader_idx: int) -> Step:
        """A step stays on the host; the model moves one micro-batch at a time."""
        if self.trainer and self.trainer.training:
            self._fetched = self.trainer.global_step, batch
        return batch

    def teardown(self, stage: str) -> None:
        if self.config.data.streaming:
            self.stream.report()

    def state_dict(self) -> dict[str, Any]:
        return {"position": list(self.position)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored, self._fetched = Position(*state_dict["position"]), None


class _Loader:
    """The rest of the current epoch."""

    def __init__(self, data: DataModule) -> None:
        assert data.trainer
        self._data, self._trainer = data, data.trainer
        self._step_size: int = getattr(data.trainer.lightning_module, "step_size", data.config.data.global_batch_size)

    def _start(self) -> Position:
        return max(self._data.position, Position(self._trainer.current_epoch))

    def __iter__(self) -> Iterator[Step]:
        return self._data.stream.steps(self._start(), self._step_size)

    # The position is the DataModule's state. These two tell Lightning that resuming mid-epoch is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class _SizedLoader(_Loader):
    def __len__(self) -> int:
        return len(self._data.epochs(self._step_size))

    def __iter__(self) -> Iterator[Step]:
        yield from self._data.epochs(self._step_size).steps(self._start())
