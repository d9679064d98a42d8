"""Starts Python programs as forks of a server that has done nothing but its imports, which saves seconds each time.

A fork is a child of the test's process like any other, with its own folder, environment, files and signals. It has
torch, Hydra's plugins and most of rltrain imported, so a test of what gets imported needs ``subprocess`` itself.
"""

import ctypes
import gc
import inspect
import io
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.processes import adopt_orphans

_ROOT = Path(__file__).parents[1]
_LONGEST_REQUEST = 1 << 20
# Python and its libraries read these variables only once, as they start.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "OMP_", "MKL_", "OPENBLAS_", "CUDA_")


def _finding_tests(environment):
    folders = dict.fromkeys([*filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)), str(_ROOT)])
    return {**environment, "PYTHONPATH": os.pathsep.join(folders)}


_ENVIRONMENT = _finding_tests(os.environ)


def run_warm(*arguments):
    """Run ``rltrain``. Return the exit code, and print what the command printed."""
    with started(*arguments) as command:
        return command.wait()


@contextmanager
def started(*arguments):
    """``rltrain``, leading a process group. It is killed on the way out, if it still runs."""
    with tempfile.TemporaryFile("a+") as out, tempfile.TemporaryFile("a+") as err:
        command = _Command(arguments, out, err)
        try:
            yield command
        finally:
            command.kill()
            command.wait()


def run(arguments, **options):
    """As ``subprocess.run``, with the output captured as text."""
    with Popen(arguments, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}) as process:
        said = process.communicate()
    return subprocess.CompletedProcess(arguments, process.returncode, *said)


class Popen(subprocess.Popen):
    """Forks for ``python [-P] (-m MODULE | -c CODE | SCRIPT) ...``, and starts anything else as ``subprocess`` does.

    Either can import ``tests``. With ``network_of``, it runs in the network namespace of that process.
    """

    def __init__(self, arguments, *, network_of=None, env=None, **options):
        self._program, self._network_of = [str(each) for each in arguments], network_of
        env = _finding_tests(os.environ if env is None else env)
        enter = ["nsenter", f"--target={network_of}", "--net", *["--user", "--preserve-credentials"] * _is_user()]
        super().__init__([*enter * (network_of is not None), *self._program], env=env, **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        if given["preexec_fn"] or given["pass_fds"] or not _can_fork(self._program, given["env"]):
            return super()._execute_child(*arguments)
        request = {
            "program": self._program[1:],
            "folder": str(Path(given["cwd"] or ".").resolve()),
            "environment": given["env"],
            "network_of": self._network_of,
            "new_session": given["start_new_session"],
            "group": os.getpgrp() if given["process_group"] == -1 else given["process_group"],
        }
        ends = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        self.pid = _SERVER.fork(request, [own if end == -1 else end for own, end in enumerate(ends)])
        self._child_created = True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(given[name] for name in pipes))


class _Command(Popen):
    def __init__(self, arguments, out, err):
        super().__init__([sys.executable, "-P", "-m", "rltrain", *arguments], stdout=out, stderr=err, process_group=0)
        self._unread = [(out, "stdout"), (err, "stderr")]

    def has_ended(self):
        return self.poll() is not None

    def wait(self, timeout=None):
        code = super().wait(timeout)
        while self._unread:
            file, stream = self._unread.pop(0)
            file.seek(0)
            getattr(sys, stream).write(file.read())
        return code


def _is_user():
    """Anybody but root makes a network namespace inside a user namespace, and has to enter both."""
    return os.geteuid() != 0


def _can_fork(program, environment):
    changed = {name for name, _ in environment.items() ^ _ENVIRONMENT.items()}
    first = next((word for word in program[1:] if word != "-P"), "-")
    return (
        program[0] == sys.executable
        and (first in ("-m", "-c") or not first.startswith("-"))
        and not any(name.startswith(_READ_AT_START) for name in changed)
        and adopt_orphans()
    )


class _Server:
    _process = None

    def fork(self, request, descriptors):
        if self._process is None or self._process.poll() is not None:
            self._start()
        try:
            socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
            return int(self._socket.recv(32))
        except BaseException:  # or a late answer would be taken for the next one
            self._process.kill()
            self._process.wait()
            raise

    def _start(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-m", "tests.warm", str(theirs.fileno())]
            quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            self._process = subprocess.Popen(command, cwd=_ROOT, env=_ENVIRONMENT, pass_fds=[theirs.fileno()], **quiet)


_SERVER = _Server()


def _import():
    import rltrain.cli.launch
    import rltrain.cli.main  # noqa: F401
    from rltrain.config.compose import compose_run
    from rltrain.core.startup import import_libraries

    import_libraries()
    import optuna

    compose_run(["env.id=CartPole-v1"])  # the first of each is slow
    optuna.storages.RDBStorage("sqlite://")
    gc.freeze()


def _serve(link):
    """Returns only in a fork, with the program for it to run."""
    while (received := socket.recv_fds(link, _LONGEST_REQUEST, 3))[0]:
        request, descriptors = json.loads(received[0]), received[1]
        is_ready, tells = os.pipe()
        if (between := os.fork()) == 0:
            if os.fork():
                os._exit(0)  # which leaves the fork to the test's process
            link.close()
            os.close(is_ready)
            _settle(descriptors, **{name: value for name, value in request.items() if name != "program"})
            os.write(tells, str(os.getpid()).encode())
            os.close(tells)
            return request["program"]
        os.waitpid(between, 0)
        for descriptor in (tells, *descriptors):
            os.close(descriptor)
        link.send(os.read(is_ready, 32) or b"the fork could not be set up")
        os.close(is_ready)
    os._exit(0)


def _settle(descriptors, folder, environment, network_of, new_session, group):
    import numpy as np
    import torch

    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for number, name in enumerate(("stdin", "stdout", "stderr")):  # the old ones remember whether they can seek
        old, file = getattr(sys, name), os.fdopen(number, "wb" if number else "rb", 0 if number else -1, closefd=False)
        new = io.TextIOWrapper(file, old.encoding, old.errors, write_through=True)
        vars(sys).update({name: new, f"__{name}__": new})
    os.setsid() if new_session else os.setpgid(0, group)
    for kind in [*["user"] * _is_user(), "net"] if network_of is not None else []:
        with Path(f"/proc/{network_of}/ns/{kind}").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    np.random.seed()  # or all forks would draw alike, as new interpreters do not
    torch.default_generator.seed()


def _run(program):
    is_safe = program[0] == "-P"
    first, *rest = program[is_safe:]
    sys.path[:1] = [] if is_safe else [{"-m": str(Path.cwd()), "-c": ""}.get(first, str(Path(first).resolve().parent))]
    sys.argv[:] = [first, *rest[first in ("-m", "-c") :]]
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        main = sys.modules["__main__"] = type(sys)("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _import()
    _run(_serve(socket.socket(fileno=int(sys.argv[1]))))
