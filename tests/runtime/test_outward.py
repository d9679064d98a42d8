import pytest
import torch

from rltrain.runtime import Runtime
from rltrain.runtime.outward import outward_operation
from tests.support import slow_but


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
@pytest.mark.parametrize("runtime", slow_but(["native"], ["native", "compile"]))
def test_an_operation_that_reaches_other_processes_runs_once_a_call_and_never_in_a_rehearsal(runtime, monkeypatch):
    if runtime == "compile":
        monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", True)  # its trials each start another Python
    sent, x = [], torch.zeros(())

    def double(tensor):
        sent.append(tensor.item())
        tensor.mul_(2)

    exchange = outward_operation(f"double_{runtime}", double)
    step = Runtime(runtime).step(lambda: x.copy_(exchange(x + 1)), name="it")
    for _ in range(12):
        step()
    assert (sent, x.item()) == ([2**calls - 1 for calls in range(1, 13)], 2**13 - 2)
