"""`python -m ltune` without the seconds of importing torch: the command goes to a fork of a process that has done so.

Arguments, folder, variables, streams, signals and the exit code pass through, so its caller cannot tell.
"""

import atexit
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path


@cache
def warm_variables():
    """For the environment of the processes that are to start their commands this way."""
    address, here = str(Path(os.environ["HF_HOME"], "warm")), Path(__file__).parent
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-P", here / "server.py", str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.DEVNULL)
    atexit.register(server.kill)
    path = os.pathsep.join(filter(None, (str(here), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": path, "LTUNE_TEST_WARM": address}
