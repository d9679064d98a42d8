"""JAX starts threads that no fork survives, and other tests fork. So its tests run in a process of their own."""

import os
import sys
from pathlib import Path

import pytest

from tests import warm
from tests.support import ROOT


@pytest.mark.slow
def test_the_jax_simulators(tmp_path):
    cases = Path(__file__).with_name("jax_cases.py")
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}"]
    quick = os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}  # compiling takes most of the time
    result = warm.run([sys.executable, "-m", "pytest", cases, *options], cwd=ROOT, env=quick)
    assert result.returncode == 0, result.stdout + result.stderr
