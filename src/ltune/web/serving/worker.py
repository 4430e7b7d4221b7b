"""The one thread that runs the models. Each has an engine, and those with work take turns by the pass."""

import ctypes
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ltune.errors import first_line, is_out_of_memory
from ltune.inference.engine.engine import Engine, Job, running
from ltune.model.device import autocast
from ltune.web.serving.models import Model
from ltune.web.serving.orders import Order
from ltune.web.serving.protocol import Refusal

log = logging.getLogger(__name__)


def _dismiss_openmp_team() -> None:
    """That of the thread that loaded the models.

    With two teams GNU OpenMP has more threads than cores, and then lets them fall asleep after every operator.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(1)  # softly: the next operator on this thread would get a new team


class Worker:
    def __init__(self, models: dict[str, Model], batch_size: int, max_waiting: int) -> None:
        """`batch_size` answers of each model are under way at once, and `max_waiting` more of each may wait."""
        self._models, self._batch_size, self._max_waiting = models.values(), batch_size, max_waiting
        self._orders: dict[Order, Job | None] = {}
        """In the order of arrival. One that waits has no job."""
        self._changed, self._is_closing = threading.Condition(), False

    def submit(self, order: Order) -> None:
        with self._changed:
            ahead = sum(other.model is order.model and not other.is_cancelled for other in self._orders)
            if ahead >= self._batch_size + self._max_waiting:
                problem = f"The queue is full: {order.model.name} has {ahead} requests already. Try again shortly."
                raise Refusal(429, problem, None, "queue_full")
            self._orders[order] = None
            self._changed.notify()

    @contextmanager
    def working(self) -> Iterator[None]:
        """A shared start is computed before this yields, so that the first request does not pay for it."""
        with ExitStack() as stack:
            engines = {m: stack.enter_context(running(m.network, self._batch_size, m.start())) for m in self._models}
            _dismiss_openmp_team()
            thread = threading.Thread(target=self._work, args=(engines,), name="ltune-worker", daemon=True)
            thread.start()
            try:
                yield
            finally:
                with self._changed:
                    self._is_closing = True
                    self._changed.notify()
                thread.join()

    def _work(self, engines: dict[Model, Engine]) -> None:
        while orders := self._next_orders():
            for model in {order.model for order in orders}:
                self._take_turn(engines[model], [order for order in orders if order.model is model])

    def _next_orders(self) -> list[Order]:
        """There are none once the server closes."""
        with self._changed:
            self._changed.wait_for(lambda: self._orders or self._is_closing)
            return [] if self._is_closing else list(self._orders)

    def _take_turn(self, engine: Engine, orders: list[Order]) -> None:
        network = orders[0].model.network
        try:
            for order in orders:
                if not (self._orders[order] or order.is_cancelled) and engine.has_room:
                    self._orders[order] = engine.add(order.program())
            with torch.no_grad(), autocast(network.device, network.dtype):  # both hold for one thread only
                engine.step()
        except Exception as error:  # whatever befalls a pass, the server goes on
            log.error(f"A pass of {orders[0].model.name} failed: {type(error).__name__}: {first_line(error)}")
            fix = "Send less at once, or lower --batch_size or --max_length." if is_out_of_memory(error) else ""
            for order in filter(self._orders.get, orders):
                order.tell(Refusal(500, f"The model failed with {type(error).__name__}. {fix}".strip()))
            engine.clear()
        for order in orders:
            if order.is_cancelled or ((job := self._orders[order]) and job not in engine.jobs):
                self._drop(engine, order)

    def _drop(self, engine: Engine, order: Order) -> None:
        with self._changed:
            job = self._orders.pop(order)
        if job and job in engine.jobs:
            engine.remove(job)
