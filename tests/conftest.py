"""Makes every test start alike, however pytest was started, and end in time with no process left behind."""

import gc
import os
import re
import signal
import sys
from collections import defaultdict

import pytest
from hypothesis import settings

from tests.processes import adopt_orphans, children, end_children

# Without cached bytecode, each new interpreter would compile torch again.
sys.dont_write_bytecode = False
for name in ("PYTHONDONTWRITEBYTECODE", "COLUMNS", "FORCE_COLOR", "RANK", "WORLD_SIZE", "RAY_ADDRESS"):
    os.environ.pop(name, None)
os.environ.update(PYTHONUNBUFFERED="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    adopt_orphans()


def pytest_unconfigure():
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # or it would look for its service at exit, and print a traceback
    end_children()


def pytest_collectstart():
    """Not at the top of this file, where xdist's controller would pay for it too."""
    from rltrain.core.startup import import_libraries

    import_libraries()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """xdist hands out whole files, in this order: the long ones of Ray and ranks, then by their count of slow tests."""
    if hasattr(config, "workerinput"):
        slow = defaultdict(int)
        for item in items:
            slow[item.path] += item.get_closest_marker("slow") is not None
        items.sort(key=lambda item: (item.path.parent.name != "distributed", -slow[item.path]))


def pytest_collection_finish():
    gc.freeze()  # or each full garbage collection would scan all that the tests have imported


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer():
    """End a test's processes as it runs out of time, before its own clean-up can wait for them for ever."""
    earlier, result = children(), (yield)

    def time_out(*arguments):
        try:
            fail(*arguments)
        except pytest.fail.Exception:
            end_children(spared=earlier)
            raise

    if callable(fail := signal.getsignal(signal.SIGALRM)):
        signal.signal(signal.SIGALRM, time_out)
    return result


def pytest_runtest_setup(item):
    """The dev extra leaves out two simulators on the Pythons for which they have no wheels."""
    given = str(item.callspec.params) if hasattr(item, "callspec") else ""
    for module, since, ids in (("dm_control", (3, 13), "dm_control[/']"), ("Box2D", (3, 14), "LunarLander|Bipedal")):
        if sys.version_info >= since and re.search(ids, given):
            pytest.importorskip(module)


@pytest.fixture(scope="session", autouse=True)
def _ordinary_signals():
    """Children inherit ignored and blocked signals, as under ``nohup`` or ``&``. They do not inherit handlers."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test starts in an empty folder, with one torch thread and the same global generators."""
    import torch

    from rltrain.core.seeding import seed_globals

    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    seed_globals(0)
