"""Runs the real command in a fork of a process that has done nothing but its imports.

Sweeps and studies fork for each run where that is safe. In pytest's own process it may not be, once another test has
left a thread or a graphics driver there, and each run would then spend seconds on imports.
"""

import atexit
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_PATIENCE = 600  # seconds


def run_warm(*arguments):
    """Return the exit code, and print what the command printed."""
    with started(*arguments) as command:
        return command.wait()


@contextmanager
def started(*arguments):
    """The command leads a process group. It is killed on the way out, if it still runs."""
    with tempfile.TemporaryDirectory() as folder:
        command = _Command([str(each) for each in arguments], folder)
        try:
            yield command
        finally:
            if not command.has_ended():
                with suppress(ProcessLookupError):
                    os.kill(command.pid, signal.SIGKILL)
            command.wait()


class _Command:
    def __init__(self, arguments, folder):
        self._folder, self._code = folder, None
        _server().stdin.write(json.dumps([arguments, str(Path.cwd()), folder]).encode() + b"\n")
        self.pid = int(_server().stdout.readline())

    def has_ended(self):
        return self._code is not None or bool(select.select([_server().stdout], [], [], 0)[0])

    def wait(self):
        if self._code is None:
            self._code = int(_server().stdout.readline())
            sys.stdout.write(Path(self._folder, "1").read_text())
            sys.stderr.write(Path(self._folder, "2").read_text())
        return self._code


@cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    server = subprocess.Popen([sys.executable, "-m", "tests.warm"], cwd=Path(__file__).parents[1], **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    from rltrain.cli.main import main
    from rltrain.core.startup import import_libraries

    import_libraries()
    import optuna

    import rltrain.studies.tune.session  # noqa: F401
    from rltrain.config.compose import compose_run

    compose_run(["env.id=CartPole-v1"])  # the first of each is slow
    optuna.storages.RDBStorage("sqlite://")
    for line in sys.stdin:
        sys.argv[1:], cwd, folder = json.loads(line)
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            os.chdir(cwd)
            for descriptor in (1, 2):
                os.dup2(os.open(f"{folder}/{descriptor}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
            signal.alarm(_PATIENCE)
            main()
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
