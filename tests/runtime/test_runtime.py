"""The runtime as its callers see it."""

import copy
import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rltrain.core.errors import InputError
from rltrain.runtime import Runtime


class Fit(nn.Module):
    """Trains a network on a buffer that is refilled through numpy."""

    def __init__(self, net, shape, dtype=torch.float32):
        super().__init__()
        self.net, self.x = net.to(dtype), torch.zeros(shape, dtype=dtype)
        self.means, self.squares = ([torch.zeros_like(p) for p in net.parameters()] for _ in range(2))
        self.count, self.lr = torch.zeros(()), torch.tensor(0.01)

    def update(self):
        parameters, y = list(self.parameters()), self.net(self.x)
        y = y[0] if isinstance(y, tuple) else y
        grads = [grad.contiguous() for grad in torch.autograd.grad(F.mse_loss(y, torch.randn_like(y)), parameters)]
        with torch.no_grad():
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
            torch._foreach_mul_(grads, (0.5 / (norm + 1e-6)).clamp(max=1))
            steps = [self.count.add_(1)] * len(grads)
            options = {
                "beta1": 0.9,
                "beta2": 0.999,
                "weight_decay": 0,
                "eps": 1e-3,
                "amsgrad": False,
                "maximize": False,
            }
            torch._fused_adam_(parameters, grads, self.means, self.squares, [], steps, lr=self.lr, **options)

    def run(self, runtime, calls):
        step, x = runtime.step(self.update, name="the update", watch=[self]), self.x.numpy()
        for call in calls:
            x[:] = np.random.default_rng(call).normal(size=x.shape)
            self.lr.fill_(0.01 / (1 + call))
            step()
        return [*self.state_dict().values(), *self.means, *self.squares, torch.get_rng_state()]


def mlp():
    return nn.Sequential(nn.Linear(5, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))


def convolutions():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout(0.2))


MODELS = {
    "mlp": lambda: Fit(mlp(), (19, 5)),
    "float64": lambda: Fit(mlp(), (19, 5), torch.float64),
    "convolutions": lambda: Fit(convolutions(), (3, 2, 8, 8)),
    "lstm": lambda: Fit(nn.LSTM(5, 6), (4, 2, 5)),
    "gru": lambda: Fit(nn.GRU(5, 6), (4, 2, 5)),
    "attention": lambda: Fit(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 4, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_model_trains_as_it_does_eagerly(name):
    def trained(runtime):
        torch.manual_seed(0)
        return MODELS[name]().run(Runtime(runtime), range(6))

    torch.testing.assert_close(trained("native"), trained("eager"))


def test_it_lists_what_each_step_left_to_torch():
    runtime, x = Runtime(), torch.zeros(3)
    MODELS["mlp"]().run(runtime, range(1))
    runtime.step(lambda: x.copy_(x.frac().sin().sort().values), name="the other")()
    assert runtime.left_to_torch() == {"the update": [], "the other": ["frac", "sort"]}
    assert runtime.name == "native"


def test_a_resumed_run_has_the_same_bits():
    whole, state = MODELS["mlp"](), torch.get_rng_state()
    pieces = copy.deepcopy(whole)
    expected = whole.run(Runtime("native"), range(12))
    torch.set_rng_state(state)
    for calls in (range(1), range(1, 7), range(7, 12)):
        pieces = copy.deepcopy(pieces)
        found = pieces.run(Runtime("native"), calls)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, g: torch.randn_like(x),
        lambda x, g: torch.randn_like(x.T).T,
        lambda x, g: torch.rand_like(x[:, :2]).repeat(1, 4),
        lambda x, g: torch.randn(8, generator=g) + torch.rand(5, 1, generator=g) * torch.rand(()).round(),
        lambda x, g: torch.randn(5, 8, dtype=torch.float64),
        lambda x, g: torch.randperm(8, generator=g),
        lambda x, g: torch.randint(100, (8,)),
        lambda x, g: torch.normal(x, 1.0),
        lambda x, g: torch.multinomial(torch.ones(9), 8, generator=g),
        lambda x, g: x.uniform_(-1, 1).bernoulli_(0.5, generator=g),
    ],
)
def test_draws_are_those_of_eager(draw):
    def drawn(runtime):
        torch.manual_seed(1)
        x, generator = torch.zeros(5, 8), torch.Generator().manual_seed(2)
        step = Runtime(runtime).step(lambda: x.copy_(draw(x, generator)), name="it")
        return [(step(), x.clone())[1] for _ in range(4)] + [torch.get_rng_state(), generator.get_state()]

    torch.testing.assert_close(drawn("native"), drawn("eager"), rtol=0, atol=2e-6)  # a normal draw has its own rounding


def test_denormals_are_flushed_in_a_replay_only():
    def denormals_live():
        return np.float32(1e-30) * np.float32(1e-10) > 0

    x, index, out = torch.tensor([1e-30]), torch.tensor([0]), torch.ones(1)
    step = Runtime("native").step(lambda: out.copy_(x[index] * 1e-10), name="it")
    step(), step()
    assert out == 0
    assert denormals_live()
    index.fill_(1)
    with pytest.raises(IndexError):
        step()
    assert denormals_live()


def test_a_callers_own_flushing_is_kept():
    x = torch.ones(1)
    torch.set_flush_denormal(True)
    try:
        Runtime("native").step(x.neg_, name="it")()
        assert np.float32(1e-30) * np.float32(1e-10) == 0
    finally:
        torch.set_flush_denormal(False)


def test_a_step_keeps_alive_the_memory_that_it_uses(monkeypatch):
    unwatched, out = [torch.full((2**20,), 2.0)], torch.zeros(())
    monkeypatch.setattr(gc, "hidden", unwatched, raising=False)  # no guard looks into the standard library
    step = Runtime("native").step(lambda: out.add_(gc.hidden[0].mean()), name="it")
    step(), step()
    unwatched[0] = torch.full((2**20,), 5.0)
    gc.collect()
    step()
    assert out == 6


def test_recording_copies_only_what_is_written():
    huge, out = torch.zeros(1).expand(2**40), torch.zeros(2**24)
    with torch.profiler.profile(profile_memory=True) as profile:
        Runtime("native").step(lambda: out[:4].add_(huge[:4] + 1), name="it")()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 2**16
    assert out.sum() == 4


def test_eager_is_the_function_itself():
    for runtime in (Runtime("eager"), Runtime("auto", "mps")):
        assert runtime.step(print, name="it") is print
        assert (runtime.name, runtime.left_to_torch()) == ("eager", {})


def test_a_wrong_choice_is_explained():
    with pytest.raises(InputError, match="Did you mean 'native'"):
        Runtime("natve")
    with pytest.raises(InputError, match="CPU only"):
        Runtime("native", "cuda")


def test_without_the_extension_auto_says_so_once_and_native_refuses(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "rltrain.runtime._native", None)
    assert Runtime().name == Runtime().name == "eager"
    (message,) = caplog.messages
    assert "runs eagerly" in message
    assert "C compiler" in message
    with pytest.raises(InputError, match="C compiler"):
        Runtime("native")


@pytest.mark.slow
def test_recording_imports_nothing_heavy():
    script = """
import sys, torch
from rltrain.runtime import Runtime
net, x = torch.nn.Conv1d(1, 1, 1), torch.ones(1, 1)
Runtime("native").step(lambda: x.add_(torch.autograd.grad(net(x).tanh().sum(), net.bias)[0]), name="it")()
print(*[name for name in ("torch._dynamo", "torch._inductor", "sympy", "tensordict") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
