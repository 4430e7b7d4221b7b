"""Real processes that start at once, since they are forked from one that has imported torch."""

import multiprocessing
import os
import sys
from pathlib import Path

from ltune.cli.main import main

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preload"])


def ltune(*arguments):
    sys.argv = ["ltune", *map(str, arguments)]
    main()


def _in_child(folder, log, variables, target, arguments):
    os.chdir(folder)
    os.environ.update(variables)
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    target(*arguments)


class Process:
    """`target(*arguments)` in `folder`. All that it prints goes to the file `log`."""

    def __init__(self, folder, log, target, *arguments, **variables):
        self._log = Path(log)
        self._log.write_text("")
        variables = os.environ | {name: str(value) for name, value in variables.items()}
        self._process = FORKS.Process(target=_in_child, args=(folder, self._log, variables, target, arguments))
        self._process.start()
        self.pid, self.is_alive = self._process.pid, self._process.is_alive

    @property
    def output(self):
        return self._log.read_text()

    def wait(self):
        """Its exit code. One that hangs is killed."""
        self._process.join(240)
        self._process.kill()
        self._process.join()
        return self._process.exitcode
