"""Ranks that torchrun or SLURM has started fail together, each with the short error of the one that has the fault.

The others would wait for it in a collective, and learn only that a connection has closed. So the message goes
through torch's store, which a thread of each rank watches from the start, before there is a config or a Trainer.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from lightning.pytorch.plugins.environments import ClusterEnvironment, TorchElasticEnvironment
from torch.distributed import PrefixStore, Store, TCPStore

from ltune.display import printable
from ltune.errors import UserError
from ltune.training.distributed import slurm

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 2
"""For a rank to come upon the same fault, and to end in good order."""
_LINGER_SECONDS = 60
"""The longest that a rank with a fault waits for the others to start and hear of it."""


def _cluster() -> ClusterEnvironment | None:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    return slurm.environment() if slurm.has_started_ranks() else None


def _connect(cluster: ClusterEnvironment) -> Store:
    """As torch's own rendezvous does, with which it shares the server. But it waits for no other rank."""
    hosts = cluster.global_rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = TCPStore(
        cluster.main_address,
        cluster.main_port,
        is_master=hosts,
        timeout=timedelta(minutes=30),
        wait_for_workers=False,
        multi_tenant=True,
    )
    return PrefixStore(f"ltune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class _Watch(threading.Thread):
    def __init__(self, cluster: ClusterEnvironment) -> None:
        super().__init__(daemon=True)
        self._cluster, self._ended = cluster, threading.Event()
        self._own: str | None = None
        self.heard: str | None = None
        """The first fault of any rank."""

    def end(self, fault: str | None = None) -> None:
        self._own = fault and f"On rank {self._cluster.global_rank()}: {fault}"
        self._ended.set()
        self.join(_LINGER_SECONDS if fault or self.heard else _GRACE_SECONDS)

    def run(self) -> None:
        with suppress(RuntimeError):  # the store has gone with the first node
            store = _connect(self._cluster)
            while not (self._ended.wait(_POLL_SECONDS) or store.check(["fault"])):
                pass
            if self._own:
                store.compare_set("fault", "", self._own)
            self.heard = store.get("fault").decode() if store.check(["fault"]) else None
            store.add("told", 1)
            if self.heard and self._cluster.node_rank() == 0:  # which has the store
                limit = time.monotonic() + _LINGER_SECONDS
                while store.add("told", 0) < self._cluster.world_size() and time.monotonic() < limit:
                    time.sleep(_POLL_SECONDS)
        if self.heard and not self._ended.wait(_GRACE_SECONDS):
            print(printable(f"Error: {self.heard}"), file=sys.stderr, flush=True)
            os._exit(2)


@contextmanager
def failing_together() -> Iterator[None]:
    """For a whole command, since it may end the process."""
    cluster = _cluster()
    if not cluster or cluster.world_size() == 1:
        yield
        return
    watch = _Watch(cluster)
    watch.start()
    try:
        yield
    except UserError as error:
        watch.end(str(error))
        raise
    except BaseException:
        watch.end()
        if watch.heard:
            raise UserError(watch.heard) from None
        raise
    watch.end()
