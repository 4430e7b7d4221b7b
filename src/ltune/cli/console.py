"""What reaches standard error."""

import gc
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ltune.display import printable
from ltune.run.log import RunLog
from ltune.training.distributed import ranks

_CHATTY = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.seed",
    "lightning.fabric.utilities.distributed",
    "lightning.pytorch.accelerators.cuda",
)


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def configure_logging(run_log: RunLog) -> None:
    """ltune's own messages, and the libraries' warnings without their announcements."""
    logger = logging.getLogger("ltune")
    logger.handlers, logger.propagate = [_AboveProgressBars(), run_log], False
    for handler in logger.handlers:
        handler.setFormatter(_Plain())
    logger.setLevel(logging.INFO if ranks.is_first() else logging.ERROR)
    logging.getLogger("ltune.training.module").setLevel(logging.INFO)  # running out of memory concerns one rank alone
    # Lightning calls what torch has deprecated, and neither we nor the user can do anything about it.
    warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")


@contextmanager
def importing() -> Iterator[None]:
    """Import the libraries in here. Searching their objects for garbage would take a third of that time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
    for name in _CHATTY:  # importing has set their levels
        logging.getLogger(name).setLevel(logging.WARNING)
    if (transformers := sys.modules.get("transformers")) and not (sys.stderr.isatty() and ranks.is_first()):
        transformers.logging.disable_progress_bar()
