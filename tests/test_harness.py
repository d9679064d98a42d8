"""What the other tests count on: warm forks, time limits, and the same start however pytest was started."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests import warm
from tests.collectors.worlds import is_running, linux_only
from tests.distributed.namespace import Namespace
from tests.support import ROOT

pytestmark = [linux_only, pytest.mark.slow]

LOOK = """
import json, os, socket, sys
print(json.dumps({
    "is warm": "torch" in sys.modules,
    "process": [__name__, sys.argv[1:], sys.path[0], os.getcwd(), os.environ["WORD"], input(), os.getppid()],
    "leads": [os.getsid(0) == os.getpid(), os.getpgrp() == os.getpid()],
    "interfaces": [name for _, name in socket.if_nameindex()],
    "network": os.readlink("/proc/self/ns/net"),
}))
sys.exit(3)
"""


@pytest.mark.parametrize(
    ("program", "options"),
    [(["-c", LOOK], {}), (["-m", "look"], {"start_new_session": True}), (["look.py"], {"process_group": 0})],
    ids=["code", "module", "script"],
)
def test_a_fork_finds_what_a_new_interpreter_does(program, options):
    Path("inner").mkdir()
    Path("inner/look.py").write_text(LOOK)
    options |= {"cwd": "inner", "env": os.environ | {"WORD": "a"}, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [start([sys.executable, *program, "b", "-c"], **options) for start in (subprocess.Popen, warm.Popen)]
    new, fork = (json.loads(process.communicate(b"c\n")[0]) for process in processes)
    assert [process.returncode for process in processes] == [3, 3]
    assert (new.pop("is warm"), fork.pop("is warm")) == (False, True)
    assert fork == new


@pytest.mark.parametrize("variable", ["ANY", "PYTHONHASHSEED"])
def test_forks_and_new_interpreters_start_inside_a_namespace(variable):
    with closing(Namespace()) as namespace:
        options = {"env": os.environ | {"WORD": "", variable: "17"}, "stdin": subprocess.PIPE}
        seen = json.loads(namespace.start(sys.executable, "-c", LOOK, **options).communicate("\n")[0])
    assert (seen["is warm"], seen["interfaces"]) == (variable == "ANY", ["lo"])
    assert seen["network"] != str(Path("/proc/self/ns/net").readlink())


INNER_TESTS = """
import subprocess, sys
from pathlib import Path
import pytest

@pytest.mark.timeout(2, func_only=True)
def test_waits_for_ever():
    with subprocess.Popen(["sh", "-c", "setsid sleep 900 & echo $! > pid; wait"]) as process:
        Path("/", "{folder}", "folder").symlink_to(Path.cwd())
        process.wait()

def test_nothing_is_left_of_it():
    assert not Path("/proc", Path("{folder}/folder/pid").read_text().strip()).exists()

@pytest.mark.parametrize("number", [1, 2, 15])
def test_a_child_can_be_signalled(number):
    assert subprocess.run(["sh", "-c", f"kill -{{number}} $$"]).returncode == -number

def test_leaves_a_process():
    Path("{folder}/left").write_text(str(subprocess.Popen(["sleep", "900"]).pid))
"""


def _start_badly():
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGALRM])
    os.close(0)


def test_limits_and_signals_hold_in_a_pytest_that_starts_with_neither_signals_nor_input():
    shutil.copy(ROOT / "tests" / "conftest.py", ".")
    Path("test_inner.py").write_text(INNER_TESTS.format(folder=Path.cwd()))
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "preexec_fn": _start_badly}
    said = warm.run([sys.executable, "-m", "pytest", "test_inner.py", "--basetemp=temporary"], **options).stdout
    assert "test_waits_for_ever - Failed: Timeout" in said
    assert "1 failed, 5 passed" in said
    assert not is_running(Path("left").read_text())
