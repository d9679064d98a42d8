"""A network of a test's own, with nothing but loopback. Ray and torchrun are only ever started inside one."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from tests import warm
from tests.support import COMMAND

_UNSHARE = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
# Brings loopback up (SIOCSIFFLAGS), so that iproute2 is not needed, and then holds the namespace until its input ends.
_HOLD = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sh22x", b"lo", 0x41))
print(flush=True)
sys.stdin.read()
"""


@cache
def _can_be_made():
    tools = all(map(shutil.which, ("unshare", "nsenter")))
    return (
        tools
        and not subprocess.run([*_UNSHARE, sys.executable, "-c", _HOLD], input=b"", capture_output=True).returncode
    )


class Namespace:
    """Each process in it is one that the test has started, or a child of one. All end with it."""

    def __init__(self):
        if not _can_be_made():
            pytest.skip("cannot make a network namespace here (it needs Linux, unshare and nsenter)")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen([*_UNSHARE, sys.executable, "-c", _HOLD], **pipes)
        assert self._holder.stdout.readline()
        self._identity = _network_of(self._holder.pid)
        assert self._identity != _network_of("self")
        self._started = []

    def start(self, *command, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options}
        self._started.append(warm.Popen(command, network_of=self._holder.pid, start_new_session=True, **options))
        return self._started[-1]

    def run(self, *command, code=0, **options):
        """All that it printed, once it has ended with ``code``."""
        process = self.start(*command, **options)
        said = process.communicate()[0]
        assert process.returncode == code, said
        return said

    def rltrain(self, *arguments, **options):
        return self.run(*COMMAND, *arguments, **options)

    def pids(self):
        """Of the processes that run in it."""
        everyone = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
        return [pid for pid in everyone if pid != self._holder.pid and _network_of(pid) == self._identity]

    def close(self):
        while pids := self.pids():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for process in (*self._started, self._holder):
            with process:  # closes its pipes, and waits for it
                pass


def _network_of(pid):
    try:
        return Path(f"/proc/{pid}/ns/net").readlink()
    except OSError:  # it has ended, or is another user's
        return None
