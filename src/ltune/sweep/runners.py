"""Where segments are trained: in this process, or in a process each. Either way, a fault ends one alone."""

import gc
import os
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

from ltune.atomic import write_text, writing
from ltune.display import progress_bar
from ltune.errors import Crashed, Stopped, UserError
from ltune.plugins import fault_in
from ltune.supervisor import Child, run_command
from ltune.sweep.grid import SEGMENT_FLAG
from ltune.sweep.trial import Fault, Segment
from ltune.training.module import Diverged

_POLL_SECONDS = 0.2


def _log_of(segment: Segment) -> Path:
    return segment.trial.folder.path.with_name(f"{segment.trial.name}.log")


def run_here(
    train: Callable[[list[str], int], None], segments: list[Segment]
) -> Iterator[tuple[Segment, Fault | None]]:
    """One after another, which on a CPU spares each the seconds of importing torch."""
    for segment in segments:
        fault = None
        try:
            train(segment.trial.arguments, segment.until)
        except UserError as error:
            fault = _fault(segment, error)
        except Exception as error:
            write_text(_log_of(segment), traceback.format_exc())
            fault = Fault(f"{fault_in(error)} See {_log_of(segment)}.")
        gc.collect()  # one model in memory at a time
        yield segment, fault


def _fault(segment: Segment, error: BaseException | None) -> Fault | None:
    if isinstance(error, Crashed):
        if error.code in (130, 143):  # a scheduler signals every process of a job
            raise Stopped(error.code - 128)
        return Fault(f"{error} See {_log_of(segment)}.")
    return Fault(str(error), isinstance(error, Diverged)) if error else None


def _steps_done(segment: Segment) -> int:
    metrics = segment.trial.folder.metrics
    return min(metrics.read_bytes().count(b"\n") - 1, segment.until) if metrics.exists() else 0


def run_apart(places: list[dict[str, str]], segments: list[Segment]) -> Iterator[tuple[Segment, Fault | None]]:
    """One at a time in each place, which is a set of environment variables. What a segment prints goes to its log."""
    waiting, idle, running = list(segments), list(places), dict[Future[None], tuple[Segment, dict[str, str], Child]]()
    total, done = sum(segment.until for segment in segments), sum(map(_steps_done, segments))
    bar = progress_bar("Training", total, "step", initial=done, leave=False, disable=not segments)
    try:
        while waiting or running:
            while waiting and idle:
                segment, place = waiting.pop(0), idle.pop(0)
                child = Child(_log_of(segment), variables=os.environ | place)
                arguments = ["sweep", SEGMENT_FLAG, str(segment.until), *segment.trial.arguments]
                with writing(_log_of(segment)):
                    running[child.submit(run_command, arguments)] = segment, place, child
            ended = wait(running, _POLL_SECONDS, FIRST_COMPLETED).done
            bar.update(sum(map(_steps_done, segments)) - bar.n)
            for future in ended:
                segment, place, child = running.pop(future)
                child.close()
                idle.append(place)
                yield segment, _fault(segment, future.exception())
    finally:
        for _, _, child in running.values():
            child.terminate()  # on which it finishes its update and saves
        bar.close()
        for _, _, child in running.values():
            child.close()
