"""The child process behind the pages, sweeps and `ltune doctor`."""

import os
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from ltune.errors import Crashed, UserError, require
from ltune.supervisor import Child, run_command
from tests.support.pages import until


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_results_and_errors_are_values_and_what_is_printed_goes_to_the_log(tmp_path):
    with closing(Child(tmp_path / "log")) as child:
        assert child.call(bytes, 2**20) == bytes(2**20)
        child.call(print, "Error: only words")
        with pytest.raises(UserError, match="Too low") as caught:
            child.call(require, False, "Too low.", "optimizer.lr")
        assert caught.value.key == "optimizer.lr"
        with pytest.raises(UserError, match="There is no command fitt"):
            child.call(run_command, ["fitt"])
        with pytest.raises(Crashed, match=r"^ValueError: invalid literal"):
            child.call(int, "x")
    assert "Error: only words" in (tmp_path / "log").read_text()


def test_after_a_crash_or_an_idle_time_the_next_call_gets_a_new_process():
    with closing(Child(idle_seconds=1)) as child:
        with pytest.raises(Crashed, match="killed by signal 9"):
            child.call(os.kill, child.call(os.getpid), 9)
        pid = child.call(os.getpid)
        until(lambda: is_gone(pid))
        assert child.call(os.getpid) != pid


@pytest.mark.parametrize("how", ["submit", "detach"])
def test_it_ends_with_a_parent_that_is_killed_unless_it_is_detached(how):
    script = f"""if True:
        import os, time
        from ltune.supervisor import Child
        print((child := Child()).call(os.getpid), flush=True)
        child.{how}(time.sleep, 600)
        os.kill(os.getpid(), 9)
    """
    pid = int(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout)
    if how == "detach":
        time.sleep(0.5)
        assert not is_gone(pid)
        os.kill(pid, 9)
    until(lambda: is_gone(pid), 10)
