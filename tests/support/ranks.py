"""Runs a list of commands in one set of ranks, so that they pay for importing torch once: `torchrun -m tests.support.ranks FILE`."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import torch

from ltune.cli.main import run
from ltune.errors import Stopped

for arguments in json.loads(Path(sys.argv.pop()).read_text()):
    with suppress(Stopped):
        run(arguments)
    torch.distributed.barrier()
