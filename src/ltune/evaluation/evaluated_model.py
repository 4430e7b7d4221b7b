"""The base model, the tuned one or an export, under evaluation. It is loaded only for a row that it has never seen."""

import json
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import xxhash

from ltune.display import progress_bar
from ltune.engine.sampling import Sampling
from ltune.evaluation.outcomes import Outcome, Problem, solve
from ltune.hub import cache_folder, identify_adapter
from ltune.loading.networks import load_fast
from ltune.memo import Memo
from ltune.model.hardware import default_device, hardware_of
from ltune.model.network import Network
from ltune.objectives.reference import key_of
from ltune.run.run import Run
from ltune.types import Example
from ltune.version import __version__

_SAVE_SECONDS = 5


class Export(NamedTuple):
    path: Path
    digest: str
    load: Callable[[], Network]


def _identity(run: Run, tuned: bool, export: Export | None) -> str:
    """Of all that decides what the model computes. A new adapter changes nothing, so runs on one base agree on it."""
    config, model, vocabulary = run.config, run.config.model, run.record.vocabulary
    key = [
        *(__version__, run.record.base, identify_adapter(config), model.adapter and model.adapter.merge),
        *(model.config_name_or_path, model.code_revision, model.load_as, model.from_scratch and config.seed_everything),
        *(model.quantization and asdict(model.quantization), bool(model.lora), vocabulary.size, vocabulary.stop_ids),
        *(run.record.dtype, hardware_of(default_device()).name),
        *([run.digest, model.lora and asdict(model.lora)] if tuned else []),
        *([export.digest] if export else []),
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True).encode())


def example_key(example: Example) -> bytes:
    return b"".join(map(key_of, example))


def _key(problem: Problem, max_new_tokens: int) -> bytes:
    request = [problem.prompt, max_new_tokens, problem.labels] if problem.prompt else None
    if problem.grammar:
        request = [request, problem.grammar.source]
    return xxhash.xxh3_128_digest(example_key(problem.example) + json.dumps(request).encode())


class EvaluatedModel:
    def __init__(self, run: Run, name: str, batch_size: int, export: Export | None = None) -> None:
        """`name` is base or tuned, or export if one is given."""
        self.name, self._run, self._batch_size, self._export = name, run, batch_size, export
        path = cache_folder(run.config) / f"outcomes-{_identity(run, name != 'base', export)}.sqlite"
        self._cache = Memo(path, "outcomes", "the scores of rows")

    @cached_property
    def network(self) -> Network:
        return self._export.load() if self._export else load_fast(self._run, tuned=self.name == "tuned")

    def outcomes(self, problems: list[Problem], max_new_tokens: int = 1, what: str = "rows") -> list[Outcome]:
        """They are saved as they come, so that an interruption loses none."""
        keys = [_key(problem, max_new_tokens) for problem in problems]
        stored = zip(keys, self._cache.recall(keys), strict=True)
        found = {key: Outcome(*json.loads(text)) for key, text in stored if text}
        missing = {key: problem for key, problem in zip(keys, problems, strict=True) if key not in found}
        if missing:
            if any(problem.prompt for problem in missing.values()):
                self.network.keep_dense()
            options = Sampling(max_new_tokens), self._batch_size, self._run.config.data.micro_batch_size
            stream, missing_keys = solve(self.network, list(missing.values()), *options), list(missing)
            title, unsaved, saved_at = f"Scoring {what} with the {self.name} model", {}, time.monotonic()
            done = len(keys) - len(missing)
            try:
                with closing(stream), progress_bar(title, len(keys), "row", initial=done, leave=False) as bar:
                    for number, outcome in stream:
                        key = missing_keys[number]
                        found[key], unsaved[key] = outcome, json.dumps(outcome)
                        bar.update()
                        if time.monotonic() > saved_at + _SAVE_SECONDS:
                            self._cache.remember(unsaved)
                            unsaved, saved_at = {}, time.monotonic()
            finally:
                self._cache.remember(unsaved)
        return [found[key] for key in keys]

    def forget(self) -> None:
        self._cache.path.unlink(missing_ok=True)
