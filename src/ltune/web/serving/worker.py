"""The one thread that runs the models. Each has an engine, and those with work take turns by the pass."""

import ctypes
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ltune.engine.engine import Engine, RequestState, cache_budget
from ltune.engine.generate import running
from ltune.errors import UserError, first_line, is_out_of_memory
from ltune.web.serving.choices import Choice
from ltune.web.serving.embeddings import Embedding
from ltune.web.serving.models import Model
from ltune.web.serving.protocol import Refusal

log = logging.getLogger(__name__)


def _dismiss_openmp_team() -> None:
    """That of the thread that loaded the models.

    With two teams GNU OpenMP has more threads than cores, and then lets them fall asleep after every operator.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(1)  # softly: the next operator on this thread would get a new team


def _shutting_down() -> Refusal:
    return Refusal(503, "The server is shutting down. Send the request again once it is back.", None, "shutting_down")


def _failure(model: Model, error: Exception) -> Refusal:
    if isinstance(error, UserError):
        return Refusal(400, str(error))
    log.error(f"A pass of {model.name} failed: {type(error).__name__}: {first_line(error)}")
    fix = "Send a shorter prompt, or lower max_tokens." if is_out_of_memory(error) else ""
    return Refusal(500, f"The model failed with {type(error).__name__}. {fix}".strip())


class Worker:
    def __init__(self, models: dict[str, Model], batch_size: int, max_waiting: int, memory: int | None = None) -> None:
        """`batch_size` answers of each model are under way at once, and `max_waiting` more of each may wait.

        The models divide `memory` bytes of cache among them.
        """
        self._models, self._batch_size, self._max_waiting = models.values(), batch_size, max_waiting
        self._memory = memory
        self._choices: dict[Choice, RequestState | None] = {}
        """In the order of arrival. One that the engine has not seen has no state."""
        self._embeddings: list[Embedding] = []
        self._changed, self._is_closing = threading.Condition(), False

    def _admit(self, model: Model) -> None:
        if self._is_closing:
            raise _shutting_down()
        ahead = sum(other.model is model and not other.is_over for other in self._choices)
        ahead += sum(other.model is model and not other.outcome.done() for other in self._embeddings)
        if ahead >= self._batch_size + self._max_waiting:
            problem = f"The queue is full: {model.name} has {ahead} requests already. Try again shortly."
            raise Refusal(429, problem, None, "queue_full")

    def submit(self, choices: list[Choice]) -> None:
        """Those of one HTTP request, which is admitted whole."""
        with self._changed:
            self._admit(choices[0].model)
            self._choices |= dict.fromkeys(choices)
            self._changed.notify()

    def submit_embedding(self, embedding: Embedding) -> None:
        with self._changed:
            self._admit(embedding.model)
            self._embeddings.append(embedding)
            self._changed.notify()

    def close(self) -> None:
        """Every client that waits is told so at once."""
        with self._changed:
            self._is_closing = True
            waiting: list[Choice | Embedding] = [*self._choices, *self._embeddings]
            for work in waiting:
                work.end(_shutting_down())
            self._changed.notify()

    @contextmanager
    def working(self) -> Iterator[None]:
        with ExitStack() as stack:
            engines = {}
            for model in self._models:
                memory = (self._memory or cache_budget(model.network)) // len(self._models)
                engines[model] = stack.enter_context(running(model.network, self._batch_size, memory))
            _dismiss_openmp_team()
            thread = threading.Thread(target=self._work, args=(engines,), name="ltune-worker", daemon=True)
            thread.start()
            try:
                yield
            finally:
                self.close()
                thread.join()

    def _work(self, engines: dict[Model, Engine]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._choices or self._embeddings or self._is_closing)
                if self._is_closing:
                    return
                choices, embeddings = list(self._choices), list(self._embeddings)
            for model in {choice.model for choice in choices}:
                self._take_turn(engines[model], [choice for choice in choices if choice.model is model])
            for embedding in embeddings:
                self._embed(embedding)

    def _embed(self, embedding: Embedding) -> None:
        try:
            if not embedding.outcome.done():
                embedding.step()
        except Exception as error:
            embedding.end(_failure(embedding.model, error))
        if embedding.outcome.done():
            with self._changed:
                self._embeddings.remove(embedding)

    def _take_turn(self, engine: Engine, choices: list[Choice]) -> None:
        for choice in choices:
            if not (self._choices[choice] or choice.is_over):
                self._choices[choice] = engine.add(choice.coroutine())
        engine.step()
        for choice in choices:
            if (state := self._choices[choice]) and state.error:
                choice.end(_failure(choice.model, state.error))
            if choice.is_over:
                with self._changed:
                    del self._choices[choice]
                if state and state.read:
                    engine.remove(state)
