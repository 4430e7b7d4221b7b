"""Ranks that Lightning starts by running the command again. They follow the first: when it ends, so do they.

torchrun and SLURM watch over the ranks that they start, so none of this applies there: see `nodes`.
"""

import os
import signal
import threading
import time

_LEADER = "LTUNE_LEADER_PID"
_GRACE_SECONDS = 5


def stop_signals() -> list[int]:
    """Those that end a run in good order. Windows has only the first two, and `nohup` keeps SIGHUP away."""
    others = (getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name))
    return [signal.SIGINT, signal.SIGTERM, *(number for number in others if signal.getsignal(number) != signal.SIG_IGN)]


def is_follower() -> bool:
    return os.environ.get(_LEADER, str(os.getpid())) != str(os.getpid()) and os.environ.get("LOCAL_RANK", "0") != "0"


def is_first() -> bool:
    """Whether this is rank 0, as far as the environment tells before there is a Trainer."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def may_have_a_launcher() -> bool:
    """Whether torchrun or SLURM may have started several ranks. `nodes` knows for sure, but imports torch."""
    return "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("SLURM_NTASKS", "1") != "1"


def join_or_lead() -> None:
    if is_follower():
        threading.Thread(target=_exit_with_leader, daemon=True).start()
    else:
        os.environ[_LEADER] = str(os.getpid())


def _exit_with_leader() -> None:
    """Under NCCL, a rank would otherwise wait for the dead one until a long timeout."""
    while str(os.getppid()) == os.environ[_LEADER]:
        time.sleep(0.2)
    os._exit(1)


def let_leader_report() -> None:
    """Call before failing.

    If the leader fails too, the message and the exit code are its own, and this never returns.
    """
    if is_follower():
        time.sleep(_GRACE_SECONDS)
