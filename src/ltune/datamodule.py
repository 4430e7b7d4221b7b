"""The LightningDataModule. One batch is one update: a `Step`, the same on every rank."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import xxhash
from lightning import LightningDataModule, Trainer

from ltune.config import Config
from ltune.config.length import count_steps
from ltune.data.cache import Store
from ltune.data.corpus import Corpus
from ltune.data.order import Epochs
from ltune.data.packing import Packed
from ltune.data.reading.reader import Reader
from ltune.data.shapes.references import listed, opens_a_list
from ltune.data.shapes.shape import Shape
from ltune.data.split import choose_held_out
from ltune.data.stream import Stream
from ltune.data.tokens.encode import Encoder
from ltune.errors import about, require
from ltune.images.processor import exported_options
from ltune.objectives.objective import Objective
from ltune.objectives.registry import build_encoder, build_objective, encoder_class
from ltune.types import Example, Examples, Position, RowIndices, Step, Vocabulary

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
        self._held_out: RowIndices | None = None
        self._restored = Position()
        self._fetched: tuple[int, Step] | None = None

    def readers(self, part: Literal["train", "val"]) -> list[Reader]:
        if part not in self._readers:
            sources, detect = self.config.data.sources(part), encoder_class(self.config).detect
            with about(f"data.{part}"):
                readers = [Reader(self.config, source, part, detect) for source in sources]
                for number, reader in enumerate(readers):
                    if part == "val" and self._lists_references(reader):
                        readers[number] = Reader(self.config, replace(reader.source, lists="references"), part, detect)
            self._readers[part] = readers
        return self._readers[part]

    def _lists_references(self, val: Reader) -> bool:
        """A model that is not trained to answer with lists is not expected to."""
        return not val.source.lists and any(map(listed, val.first_answers())) and not self.trains_on_lists()

    def trains_on_lists(self) -> bool:
        return any(opens_a_list(answer) for train in self.readers("train") for answer in train.first_answers())

    @cached_property
    def encoder(self) -> Encoder:
        return build_encoder(self.config)

    @cached_property
    @about("data.train")
    def shapes(self) -> list[Shape]:
        return [reader.shape(n) for reader in self.readers("train") for n in range(len(reader.tables))]

    @property
    def _is_tokenized(self) -> bool:
        return all(shape.name == "tokenized" for shape in self.shapes)

    @cached_property
    def is_chat(self) -> bool:
        """Whether the training data may hold conversations, rather than plain text alone."""
        is_pretraining = self._is_tokenized and self.config.model.from_scratch
        return not (is_pretraining or all(shape.is_text for shape in self.shapes))

    @cached_property
    def _first_block(self) -> tuple[Example, ...]:
        return self.stream.first_block()

    @cached_property
    def largest_image(self) -> int:
        """In tokens. 0 without any. A stream is judged by its first block."""
        sets = filter(None, (None if self.config.data.streaming else self.train_set, self.val_set))
        images = [image for corpus in sets for own in corpus.images for image in own]
        if self.config.data.streaming and not self.encoder.images.blindness:
            images += [image for example in self._first_block for sequence in example for image in sequence.images]
        return max((image.tokens for image in images), default=0)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.encoder.vocabulary(self.is_chat)

    @cached_property
    def stream(self) -> Stream:
        return Stream(self.readers("train"), self.encoder)

    @cached_property
    @about("data.train")
    def corpus(self) -> Corpus:
        """All the examples of `data.train`, the held-out ones too."""
        data = self.config.data
        limit = data.max_train_examples if data.streaming else None
        corpus = Corpus.mix([Store(reader, self.encoder, limit) for reader in self.readers("train")])
        corpus.require_examples("data.train")
        return corpus

    def restore_held_out(self, rows: RowIndices) -> None:
        """Hold out those that a stored run did. Neither set may have been built yet."""
        assert "_split" not in vars(self)
        self._held_out = rows

    @property
    def held_out(self) -> RowIndices:
        """What `data.val_size` takes."""
        if self._held_out is None:
            size = self.config.data.val_size
            self._held_out = choose_held_out(self.corpus, size, self.config.data_seed).rows if size else []
        return self._held_out

    @cached_property
    def _split(self) -> tuple[Corpus, Corpus | None]:
        return self.corpus.hold_out(self.held_out) if self.config.data.val_size else (self.corpus, None)

    @cached_property
    def train_set(self) -> Corpus:
        """The training examples, before packing. Training on a stream never builds it."""
        corpus = self._split[0].weighted(self.config.data_seed)
        return self._checked(corpus.cap(self.config.data.max_train_examples, "max_train_examples", self.config))

    @cached_property
    @about("data.val")
    def _val_examples(self) -> Corpus | None:
        data = self.config.data
        if not data.val:
            return self._split[1] if data.val_size else None
        limit = data.max_val_examples if data.streaming else None
        return Corpus.mix([Store(reader, self.encoder, limit) for reader in self.readers("val")])

    def _for_validation(self, corpus: Corpus) -> Corpus:
        corpus.require_examples("data.val")
        return self._checked(corpus.cap(self.config.data.max_val_examples, "max_val_examples", self.config))

    @cached_property
    def given_val_set(self) -> Corpus | None:
        """Whether or not its prompts are trained on. For `data.val`, it does not need `data.train`."""
        return None if self._val_examples is None else self._for_validation(self._val_examples)

    @cached_property
    def val_set(self) -> Corpus | None:
        """Without the rows of `data.val` whose prompts are in `data.train`, unless it has no others."""
        corpus, data = self._val_examples, self.config.data
        if corpus and data.val and not data.streaming:
            is_unseen = ~np.isin(corpus.prompts, self.corpus.prompts)
            if is_unseen.any() and not is_unseen.all():
                return self._for_validation(corpus.keep(is_unseen, "also in data.train"))
        return self.given_val_set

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
            return self.encoder.linked(corpus, corpus.prompts)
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
        are_pairs = self.encoder.is_paired
        if self.config.data.streaming:
            return self.config.data.cutoff_len * (2 if are_pairs else 1)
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
            "data.system_prompt",
        )
        _ = self.vocabulary, self.val_set
        if self.config.data.streaming:
            self._check_stream()
        elif self.is_chat and self.encoder.has_new_template:
            self._check_stop_is_trained()
        self._check_images()
        first = self.first_example[0]
        if self._is_tokenized and (prompt := self.config.data.system_prompt):
            require(
                prompt.strip() in self.encoder.tokenizer.decode(first.ids.tolist()),
                f"{first.source}:{first.line} is tokenized already, without data.system_prompt, so the run would "
                "generate with a prompt that it never saw. Remove that key, or tokenize the rows with it.",
            )

    def _check_images(self) -> None:
        model, data = self.config.model, self.config.data
        for key, is_set in (
            ("data.image_options", data.image_options),
            ("model.train_projector", model.train_projector),
            ("model.tower_adapter", model.tower_adapter),
        ):
            if is_set:
                reason = self.encoder.images.blindness or "the data has no images"
                require(self.largest_image, f"{key} has no effect, since {reason}. Remove it.", key)
        if (adapter := model.adapter) and not data.image_options and self.largest_image:
            trained = exported_options(adapter.name_or_path, adapter.revision, model.cache_dir)
            require(
                not trained,
                "model.adapter was trained on images that were made in another way than by default. Set that, or "
                f"another:\n  data.image_options: {json.dumps(trained)}",
                "data.image_options",
            )
        require(
            not (self._objective.teacher and self.largest_image),
            "objective: a teacher cannot be shown images. Have it answer the rows with `ltune generate --input`, "
            "and train on those answers.",
            "objective",
        )

    def _check_stop_is_trained(self) -> None:
        """A model learns where a new template's answers end only from those that `cutoff_len` leaves whole."""
        corpus, stops = self.train_set, self.vocabulary.stop_ids
        if not corpus.column("cut_trained").all():
            return
        require(
            any(np.isin(s.ids[s.trained], stops).any() for example in corpus for s in example),
            "data.cutoff_len cuts off the end of every answer, and this model has not been tuned on the chat template, "
            "so it would never learn to stop. Raise data.cutoff_len, or set data.truncation to left.",
            "data.cutoff_len",
        )

    def _check_stream(self) -> None:
        require(
            type(self).order is DataModule.order,
            "datamodule: a stream has no order to choose. Turn data.streaming off.",
            "datamodule",
        )
        require(
            self._objective.updates == 1,
            "objective.updates: a stream does not repeat a batch. Set it to 1, or turn data.streaming off.",
            "objective",
        )
        limit = self.encoder.max_positions
        require(
            not limit or self.config.data.cutoff_len <= limit,
            f"The model has {limit} positions, and a stream may hold longer rows. Set data.cutoff_len to {limit}.",
        )

    @cached_property
    @about("data.train")
    def first_example(self) -> Example:
        """Of a stream, reading it checks the first block."""
        if not self.config.data.streaming:
            return self.train_set[0]
        step = next(self.stream.steps(Position(), 1))
        require(not step.fault, step.fault)
        return step.examples[0]

    @property
    def shown_example(self) -> Example:
        """The first, or the first with an image."""
        if not self.largest_image:
            return self.first_example
        examples = self._first_block if self.config.data.streaming else self.train_set
        return next((example for example in examples if example[0].images), self.first_example)

    def order(self, epoch: int) -> list[int]:
        """The indices of `train_examples`, as this epoch takes them. The same epoch must always get the same."""
        count, random = len(self.train_examples), np.random.default_rng([self.config.data_seed, 0, epoch])
        return random.permutation(count).tolist() if self.config.data.shuffle else list(range(count))

    @cached_property
    def _objective(self) -> Objective:
        return build_objective(self.config)

    def epochs(self, step_size: int | None = None) -> Epochs:
        size = step_size or self.config.data.global_batch_size
        return Epochs(self.train_examples, size, self.order, self._objective.updates)

    def count_steps(self, trainer: Trainer, step_size: int) -> int:
        """The updates of the whole run."""
        limit = trainer.limit_train_batches
        of_stream = limit if isinstance(limit, int) else None
        length = of_stream if self.config.data.streaming else len(self.epochs(step_size))
        return count_steps(trainer.max_steps, trainer.max_epochs, length, limit)

    def run_steps(self, max_steps: int, max_epochs: int | None, step_size: int) -> int:
        return count_steps(max_steps, max_epochs, None if self.config.data.streaming else len(self.epochs(step_size)))

    def run_tokens(self, max_steps: int, max_epochs: int | None, step_size: int) -> float:
        """About how many tokens a run reads. For a stream, at most this many."""
        steps = self.run_steps(max_steps, max_epochs, step_size)
        if self.config.data.streaming:
            return steps * step_size * self.config.data.cutoff_len
        return steps / len(self.epochs(step_size)) * int(self.train_set.column("tokens").sum())

    def train_dataloader(self) -> "_Loader":
        return _Loader(self) if self.config.data.streaming else _SizedLoader(self)

    def in_steps(self, corpus: Corpus, size: int) -> Epochs:
        """In its own order, as validation takes it."""
        return Epochs(self._examples(corpus, shuffle=False), size)

    def val_dataloader(self) -> Epochs | list[Epochs]:
        """A row gets one answer here, so a step of as many answers as in training has more rows."""
        size = self.config.data.global_batch_size * self._objective.samples
        return self.in_steps(self.val_set, size) if self.val_set else []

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
