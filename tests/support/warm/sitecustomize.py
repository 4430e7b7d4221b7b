"""Python imports this as it starts. `ltune ui` is left alone, since it must do without torch."""

import json
import os
import signal
import socket
import sys

words = [word for word in sys.orig_argv[1:] if word != "-P"]
if words[:2] == ["-m", "ltune.supervisor"] or (words[:2] == ["-m", "ltune"] and words[2] != "ui"):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["LTUNE_TEST_WARM"])
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([words[1], words[2:], os.path.realpath("."), dict(os.environ)]).encode() + b"\n")
    answers = connection.makefile()
    fork = int(answers.readline())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: os.kill(fork, number))
    os._exit(int(answers.readline() or 130))  # a second Ctrl-C ends the fork without a word
