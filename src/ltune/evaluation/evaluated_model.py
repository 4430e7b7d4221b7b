"""A model under evaluation. Its answers are stored under its weights, and it is loaded only for a new row."""

import gc
import json
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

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

    def described(self, predictions: list[dict[str, Any]], cost: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """`cost` has each score's difference from the tuned model's, and its interval."""
        return {
            "path": str(self.path),
            "digest": self.digest,
            "changed_answers": sum(row["export"] != row["tuned"] for row in predictions),
            "differences": {name: change["difference"] for name, change in cost.items()},
            "intervals": {name: change["interval"] for name, change in cost.items()},
        }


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
        *([config.seed_everything] if vocabulary.new_ids and not tuned else []),  # which draws their embeddings
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True).encode())


def example_key(example: Example) -> bytes:
    return b"".join(map(key_of, example))


def _key(problem: Problem) -> bytes:
    request = [problem.prompt, problem.labels, problem.grammar and problem.grammar.source]
    return xxhash.xxh3_128_digest(example_key(problem.example) + json.dumps(request).encode())


def _within(stored: str | None, max_new_tokens: int) -> Outcome | None:
    """A greedy answer holds under any limit that it ended within, and under a lower one its start does."""
    if not stored:
        return None
    limit, fields = json.loads(stored)
    outcome = Outcome(*fields)
    if len(outcome.ids) >= max_new_tokens:
        return outcome._replace(ids=outcome.ids[:max_new_tokens], stopped=False)
    return outcome if outcome.stopped or len(outcome.ids) < limit else None


class EvaluatedModel:
    def __init__(self, run: Run, name: str, batch_size: int, export: Export | None = None, title: str = "") -> None:
        """`name` is base or tuned, or export if one is given. Messages call it by its `title`, if it has one."""
        self.name, self.title, self.run, self.batch_size, self._export = name, title or name, run, batch_size, export
        self.identity = _identity(run, name != "base", export)
        path = cache_folder(run.config) / f"answers-{self.identity}.sqlite"
        self._cache = Memo(path, "outcomes", "the scores of rows")

    @cached_property
    def network(self) -> Network:
        return self._export.load() if self._export else load_fast(self.run, tuned=self.name == "tuned")

    def unload(self) -> None:
        if vars(self).pop("network", None) is not None:
            gc.collect()

    def outcomes(self, problems: list[Problem], max_new_tokens: int = 1, what: str = "rows") -> list[Outcome]:
        """They are saved as they come, so that an interruption loses none."""
        keys = list(map(_key, problems))
        stored = zip(keys, self._cache.recall(keys), strict=True)
        found = {key: outcome for key, text in stored if (outcome := _within(text, max_new_tokens))}
        missing = {key: problem for key, problem in zip(keys, problems, strict=True) if key not in found}
        if missing:
            if any(problem.prompt for problem in missing.values()):
                self.network.keep_dense()
            options = Sampling(max_new_tokens), self.batch_size, self.run.config.data.micro_batch_size
            stream, missing_keys = solve(self.network, list(missing.values()), *options), list(missing)
            title, unsaved, saved_at = f"Scoring {what} with the {self.title} model", {}, time.monotonic()
            done = len(keys) - len(missing)
            try:
                with closing(stream), progress_bar(title, len(keys), "row", initial=done, leave=False) as bar:
                    for number, outcome in stream:
                        key = missing_keys[number]
                        found[key], unsaved[key] = outcome, json.dumps([max_new_tokens, outcome])
                        bar.update()
                        if time.monotonic() > saved_at + _SAVE_SECONDS:
                            self._cache.remember(unsaved)
                            unsaved, saved_at = {}, time.monotonic()
            finally:
                self._cache.remember(unsaved)
        return [found[key] for key in keys]

    def remembered(self, question: Any, compute: Callable[[], Any]) -> Any:
        """Any other result of these weights. Both it and the `question` are JSON's values."""
        key = xxhash.xxh3_128_digest(json.dumps(question, sort_keys=True, default=str).encode())
        (stored,) = self._cache.recall([key])
        if stored is None:
            self._cache.remember({key: (stored := json.dumps(compute()))})
        return json.loads(stored)
