"""`torchrun -m tests.support.ranks FILE` runs the commands in a JSON file, importing torch only once."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import torch

from ltune.cli.main import run
from ltune.errors import Stopped
from tests.support.runs import build_parsers_once

build_parsers_once()
for arguments in json.loads(Path(sys.argv.pop()).read_text()):
    with suppress(Stopped):
        run(arguments)
    torch.distributed.barrier()
