"""Other systems, and other versions of torch."""

import gc
import subprocess
import sys

import pytest
import torch

from rltrain.core.errors import InputError
from rltrain.runtime import Runtime, fused, self_check
from rltrain.runtime.runtime import _warn_once
from tests.support import final_weights, read_summary, tiny, train

RUN = ["env.id=Pendulum-v1", *tiny("sac", 96), "logger=none", "recorder.episodes=0"]


def test_windows_gets_one_line_that_names_wsl2():
    script = "import runpy, sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; runpy.run_module('rltrain')"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert (ended.returncode, "WSL2" in line) == (1, True)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch._C, "DisableTorchFunction"), (torch.Tensor, "_is_zerotensor"), (torch.UntypedStorage, "_cdata")],
)
def test_a_private_call_that_has_changed_leaves_only_eager(owner, name, monkeypatch, caplog):
    monkeypatch.setattr(owner, name, None)
    monkeypatch.setattr(self_check, "find_fault", self_check.find_fault.__wrapped__)
    _warn_once.cache_clear()
    assert [Runtime("auto").name for _ in range(2)] == ["eager", "eager"]
    (line,) = caplog.messages
    assert f"private calls of torch {torch.__version__} have changed" in line
    with pytest.raises(InputError, match="runtime=native cannot run: private calls"):
        Runtime("native")


def test_a_callback_of_the_garbage_collector_is_no_part_of_a_step():
    collections, total = [], torch.zeros(())

    def add_and_make_garbage():
        total.add_(len([[] for _ in range(10_000)]))

    step = Runtime("native").step(add_and_make_garbage, name="it")
    gc.callbacks.append(lambda phase, _: collections.append(phase))
    try:
        for _ in range(3):
            step()
    finally:
        gc.callbacks.pop()
    assert total == 30_000


@pytest.mark.parametrize("name", ["_fused_adam_", "_foreach_norm", "_foreach_lerp_"])
def test_a_fused_kernel_that_does_something_else_is_found(name, monkeypatch):
    assert fused._find_fault() is None
    monkeypatch.setattr(torch, name, lambda tensors, *_, **__: [tensor.sum() for tensor in tensors])
    assert "other results" in str(fused._find_fault())


@pytest.mark.slow
@pytest.mark.parametrize("gone", ["torch._pack_padded_sequence", "torch._fused_adam_, torch._foreach_lerp_"])
def test_a_torch_that_lacks_private_calls_trains_as_eager_does(gone):
    script = f"import torch; del {gone}; from rltrain.cli.main import main; main()"
    ended = subprocess.run([sys.executable, "-c", script, *RUN, "hydra.run.dir=run"], capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert "runs eagerly" in line
    assert read_summary("run")["runtime"] == "eager"
    expected = final_weights(train(*RUN, "runtime=eager").folder)
    torch.testing.assert_close(final_weights("run"), expected, rtol=1e-3, atol=1e-5)
