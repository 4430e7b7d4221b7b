import gc
import importlib
import json
import os
import signal
import socket
import sys
import threading
import traceback

from ltune import supervisor
from ltune.cli.main import main


def run(connection):
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # the old one knows whether its former file could seek
    requests = connection.makefile()
    module, sys.argv[1:], folder, variables = json.loads(requests.readline())
    os.chdir(folder)
    os.environ.update(variables)
    connection.sendall(b"%d\n" % os.getpid())
    threading.Thread(target=lambda: (requests.read(), os._exit(1)), daemon=True).start()  # the caller was killed
    try:
        {"ltune": main, "ltune.supervisor": supervisor.main}[module]()
    except SystemExit as end:
        return end.code
    except Exception:
        traceback.print_exc()
        return 1
    return 0


gc.disable()
for name in ("ltune.cli.fit", "ltune.evaluation.evaluate", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
gc.freeze()
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
listener = socket.socket(fileno=int(sys.argv[1]))
while True:
    with listener.accept()[0] as connection:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            code = run(connection)
            sys.stdout.flush()
            connection.sendall(b"%d\n" % code)
            os._exit(0)
