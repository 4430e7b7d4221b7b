"""What reaches standard error."""

import logging
import sys
import warnings

from tqdm import tqdm

from ltune.run import ranks

_CHATTY = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.seed",
    "lightning.fabric.utilities.distributed",
    "lightning.pytorch.accelerators.cuda",
)


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def configure_logging() -> None:
    """ltune's own messages, and the libraries' warnings without their announcements."""
    logger = logging.getLogger("ltune")
    logger.handlers, logger.propagate = [_AboveProgressBars()], False
    logger.setLevel(logging.INFO if ranks.is_first() else logging.ERROR)
    logging.getLogger("ltune.model.module").setLevel(logging.INFO)  # running out of memory concerns one rank alone
    # Lightning calls what torch has deprecated, and neither we nor the user can do anything about it.
    warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")
    for name in _CHATTY:
        logging.getLogger(name).setLevel(logging.WARNING)
    if (transformers := sys.modules.get("transformers")) and not (sys.stderr.isatty() and ranks.is_first()):
        transformers.logging.disable_progress_bar()
