"""A Ray cluster of two nodes inside a namespace, as private as the Ray that rltrain starts."""

import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_FAIR = {"RAY_worker_niceness": "0"}  # or other tests would starve the workers
# A lost node refuses each check at once, so it is given up in seconds. A busy one still has 10 s to answer each.
_WATCHFUL = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}
_NEW_MOUNTS = 0x20000  # CLONE_NEWNS


class TwoNodes:
    """Each has one CPU. The second has SECOND_NODE in its environment, and sees an empty folder for ``hidden``."""

    def __init__(self, namespace, home, hidden):
        """``home`` needs a short path, since Ray keeps its sockets there."""
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        private = {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.environment, self._namespace = (
            os.environ | private | token | {"TMPDIR": home} | _FAIR | _WATCHFUL,
            namespace,
        )
        self._keeper, said = namespace.start(sys.executable, __file__, hidden, env=self.environment, cwd=home), ""
        while not (line := self._keeper.stdout.readline()).startswith("address "):
            assert line, said
            said += line
        self.address = line.split()[1]

    def lose_the_second(self):
        """Kill all its processes at once, with no farewell."""
        mounts = _mounts_of(self._keeper.pid)
        assert mounts != _mounts_of("self")
        for pid in [pid for pid in self._namespace.pids() if _mounts_of(pid) == mounts and pid != self._keeper.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _mounts_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/ns/mnt").readlink()
    return None


def _keep_cluster(hidden):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    from ray.cluster_utils import Cluster

    cluster, node = Cluster(), {"num_cpus": 1, "node_ip_address": "127.0.0.1", "resources": {"TPU": 0}}
    cluster.add_node(include_dashboard=False, **node)
    assert ctypes.CDLL(None).unshare(_NEW_MOUNTS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)  # or the next mount would show everywhere
    subprocess.run(["mount", "-t", "tmpfs", "none", hidden], check=True)
    os.environ["SECOND_NODE"] = "1"
    cluster.add_node(**node)
    print("address", cluster.address, flush=True)
    while True:
        signal.pause()


if __name__ == "__main__":
    _keep_cluster(sys.argv[1])
