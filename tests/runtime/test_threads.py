"""Threads change no bit, and leave the rest of the process alone."""

import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from rltrain.core.errors import InputError
from rltrain.runtime import Runtime, _native, cpu, get_threads, instruction_set, set_threads
from rltrain.runtime.program import Program
from tests.runtime.replaying import record

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def _restore_threads():
    before = get_threads()
    yield
    set_threads(before)


def adam(parameter, gradient, mean, square):
    state = [parameter.clone()], [gradient], [mean.clone()], [square.abs()], [], [torch.ones(())]
    options = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0, "eps": 1e-8, "amsgrad": False, "maximize": False}
    torch._fused_adam_(*state, lr=0.1, **options)
    return state[0][0]


def layer_norm_and_its_gradient(x, weight, gradient):
    out, mean, scale = torch.native_layer_norm(x, weight.shape, weight, None, 1e-5)
    wanted = [True, False, False]
    return (
        out + torch.ops.aten.native_layer_norm_backward(gradient, x, weight.shape, mean, scale, weight, None, wanted)[0]
    )


CASES = {
    "tall": (lambda a, b, c: torch.addmm(c, a, b).tanh(), (203, 300), (300, 48), (48,)),
    "wide": (lambda a, b: a.T @ b, (270, 23), (270, 333)),
    "narrower than the threads": (lambda a, b: a @ b, (9, 4000), (4000, 70)),
    "batched": (lambda a, b: a @ b.mT, (3, 50, 70), (3, 90, 70)),
    "dots": (lambda a, b: a @ b, (5, 301, 259), (5, 259, 1)),
    "sparse": (lambda a, b: (a.relu() - 0.5).relu() @ b, (2, 301, 290), (2, 290, 150)),
    "sparse and wide": (lambda a, b: ((a - 1).relu().T @ b).relu(), (200, 40), (200, 400)),
    "denormal": (lambda a: a * 1e-30 * 1e-10 * 1e30, (100_003,)),
    "strided": (lambda a, b: (a.T + b).sigmoid() > 0.5, (301, 203), (301,)),
    "rows": (lambda a: a.sum(1) + a.argmax(1), (301, 403)),
    "columns": (lambda a: a.sum(1), (2, 601, 203)),
    "everything": (lambda a: a.square().sum(), (200_003,)),
    "layer norm": (layer_norm_and_its_gradient, (301, 203), (203,), (301, 203)),
    "adam": (adam, *[(50_021,)] * 4),
}


def program_for(function, *shapes, instruction_set=None):
    inputs = [torch.randn(shape) for shape in shapes]
    out = torch.empty_like(function(*inputs))
    return Program(record(lambda: out.copy_(function(*inputs))), instruction_set), inputs, out


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("case", CASES)
def test_any_number_of_threads_gives_the_same_bits(case, instruction_set):
    program, inputs, out = program_for(*CASES[case], instruction_set=instruction_set)
    assert max(operation.most_parts for operation in program.operations) > 3
    for count in (2, 3, 4, 7, 100) * 2:
        for x in inputs:  # so that a part that is left out cannot find its answer in place
            x.normal_()
        program.run_on(count)
        shared = out.numpy().tobytes()
        program.run_on(1)
        assert shared == out.numpy().tobytes()


def squaring():
    """A step with work for several threads, and a check of its result."""
    x, out = torch.zeros(256, 256), torch.zeros(256, 256)
    step = Runtime("native").step(lambda: torch.mm(x, x, out=out), name="it")

    def run(value):
        x.fill_(value)
        step()
        assert out.eq(256 * value**2).all()

    return run


def thread_ids():
    return {path.name for path in Path("/proc/self/task").iterdir()}


def status(thread, field):
    lines = Path(f"/proc/self/task/{thread}/status").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


def in_a_fork(function):
    def on_one_torch_thread():
        torch.set_num_threads(1)  # LLVM's OpenMP forgets that in a fork
        function()

    child = multiprocessing.get_context("fork").Process(target=on_one_torch_thread, daemon=True)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


@on_linux
def test_a_fork_starts_on_one_thread_and_can_start_its_own():
    run = squaring()
    set_threads(3)
    run(1)

    def child():
        run(2)
        assert (get_threads(), len(thread_ids())) == (1, 1)
        set_threads(2)
        run(3)
        assert len(thread_ids()) == 2

    in_a_fork(child)
    run(4)


@on_linux
def test_helpers_avoid_the_callers_core_block_signals_and_fall_asleep_when_idle():
    def child():
        set_threads(2)
        squaring()(1)
        (helper,) = thread_ids() - {str(os.getpid())}
        mine, theirs = os.sched_getaffinity(0), os.sched_getaffinity(int(helper))
        assert theirs <= mine
        assert len(theirs) == max(1, len(mine) - 1)
        for number in (signal.SIGINT, signal.SIGTERM):
            assert int(status(helper, "SigBlk"), 16) >> (number - 1) & 1
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        while status(helper, "State") != "S":
            time.sleep(0.001)

    in_a_fork(child)


@on_linux
def test_small_steps_and_a_single_allowed_core_start_no_threads():
    def child():
        x, run = torch.zeros(64, 64), squaring()
        set_threads(4)
        Runtime("native").step(lambda: x.copy_((x @ x).tanh()), name="it")()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        set_threads("auto")
        for _ in range(200):
            run(1)
        assert len(thread_ids()) == 1

    in_a_fork(child)


def test_two_callers_at_once():
    def repeat(case):
        program, (x,), out = case
        for value in range(100):
            x.fill_(value)
            program.run_on(3)
            assert out.eq(128 * value**2).all()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(repeat, [program_for(lambda x: x @ x, (128, 128)) for _ in range(2)]))


class Machine:
    """A clock for a step that takes 5 ms alone, on a machine with two cores."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(cpu, "allowed_cpus", lambda: 2)
        set_threads("auto")
        self.now, self.pacer = 0.0, cpu.Pacer(clock=lambda: self.now)

    def mean_ms(self, calls, shared_ms):
        def run_on(count):
            self.now += {1: 5, 2: shared_ms}[count] / 1000

        start = self.now
        for _ in range(calls):
            self.pacer.run(run_on)
        return 1000 * (self.now - start) / calls


@pytest.mark.parametrize("shared_ms", [2.6, 4, 5, 6, 15])
def test_auto_comes_close_to_the_better_of_alone_and_shared(monkeypatch, shared_ms):
    assert Machine(monkeypatch).mean_ms(10_000, shared_ms) < 1.01 * min(5, shared_ms)


def test_auto_backs_off_when_the_cores_get_busy_and_returns_when_they_are_free(monkeypatch):
    machine = Machine(monkeypatch)
    machine.mean_ms(1000, shared_ms=3)
    assert machine.mean_ms(5000, shared_ms=10) < 5.1
    assert machine.mean_ms(10_000, shared_ms=3) < 3.2


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "many"])
def test_a_wrong_count_is_refused(count):
    with pytest.raises(InputError, match="threads must be auto or"):
        set_threads(count)


def test_a_variable_chooses_the_instruction_set(monkeypatch):
    def bits(name=None):
        torch.manual_seed(0)
        program, _, out = program_for(*CASES["tall"], instruction_set=name)
        program.run()
        return out.numpy().tobytes()

    for name in _native.instruction_sets():
        monkeypatch.setenv("RLTRAIN_INSTRUCTION_SET", name)
        assert (instruction_set(), bits()) == (name, bits(name))
    monkeypatch.setenv("RLTRAIN_INSTRUCTION_SET", "mmx")
    with pytest.raises(InputError, match=r"is mmx.*baseline"):
        bits()
