"""What the process that `FORKS` are forked from does once, so that none of them has to."""

import gc
from contextlib import suppress

from ltune.cli.fit import TrainerCLI
from ltune.errors import UserError
from tests.support.runs import build_parsers_once

build_parsers_once()
with suppress(UserError):
    TrainerCLI("fit", [])
gc.freeze()
