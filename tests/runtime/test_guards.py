"""A replay must never differ from the code in silence."""

import copy
import dataclasses
import functools
import random
import re
import warnings
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import nn

from rltrain.core.errors import InputError
from rltrain.runtime import Runtime


@dataclasses.dataclass(slots=True)
class Settings:
    gain: float = 1.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.5), nn.Linear(4, 3))
        self.x, self.total, self.extra = torch.tensor([1.0, -2.0, 3.0]), torch.zeros(3), torch.ones(3)
        self.clip, self.count, self.history, self.recent = 0.5, 0, [], deque(maxlen=3)
        self.helper, self.settings = SimpleNamespace(shift=0.0), Settings()
        self.scales, self.weights, self.flags = [1.0, (2.0, 3.0)], {"a": 1.0, "b": 2.0}, set()
        self.data = TensorDict({"bonus": torch.zeros(3)}).lock_()
        self.array, self.rng, self.generator = np.ones(3, np.float32), np.random.default_rng(0), torch.Generator()

    def update(self):
        y = self.net(self.x.to(self.net[0].weight.dtype)).clamp(-self.clip, self.clip) * self.settings.gain
        y = y + self.helper.shift + sum(self.scales[:1]) * self.scales[1][0] + len(self.flags)
        y = y * next(iter(self.weights.values())) + sum(self.data.values()) + getattr(self, "late", 0)
        trained = [p for p in self.parameters() if p.requires_grad]
        gradients = torch.autograd.grad(y.square().sum(), trained)
        with torch.no_grad():
            torch._foreach_add_(trained, gradients, alpha=-0.01)
            self.total.add_(y)

    def state(self):
        numbers = torch.tensor([self.count, len(self.history), len(self.recent), self.rng.random()])
        draws = torch.tensor(
            [random.random(), np.random.rand(), torch.rand(1), torch.rand(1, generator=self.generator)]
        )
        return [self.x, self.total, self.extra, *self.parameters(), numbers, draws]


def fresh_model():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return Model()


def play(runtime, function, calls=4, between=lambda model, call: None):
    """The state that some calls leave, and the runtime that really ran."""
    model, runtime = fresh_model(), Runtime(runtime)
    step = runtime.step(functools.partial(function, model), name="the step", watch=[model])
    for call in range(calls):
        between(model, call)
        step()
    return model.state(), runtime.name


def assert_like_eager(function, ran, **options):
    state, name = play("auto", function, **options)
    torch.testing.assert_close(state, play("eager", function, **options)[0])
    assert name == ran


# At recording


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * grad.tolist()[0]


def _reads_in_backward(m):
    x = m.x.clone().requires_grad_()
    m.total.add_(torch.autograd.grad(ReadsInBackward.apply(x), x, m.total)[0])


def _scale(x, speed: float):
    return x * torch.tensor([1.0, speed, 1.0])


OBSTACLES = {
    "item": (lambda m: m.total.add_(m.total.sum().item()), "reads a tensor's value"),
    "branch": (lambda m: m.total.add_(1 if m.total.sum() > 5 else 2), "reads a tensor's value"),
    "equal": (lambda m: m.total.add_(torch.equal(m.total, m.extra)), "with equal"),
    "mask": (lambda m: m.total.add_(m.total[m.x > 0].sum()), "shape that index returns"),
    "nonzero": (lambda m: m.total.add_(len((m.total > 2).nonzero())), "shape that nonzero returns"),
    "one_hot of unknown width": (lambda m: m.total.add_(F.one_hot(m.total.long()).shape[1]), "reads a tensor's value"),
    "split": (lambda m: m.total.add_(m.x.tensor_split(m.total.long())[0].sum()), "splits a tensor"),
    "tolist": (lambda m: m.total.add_(m.total.tolist()[0]), "tolist"),
    "tolist in backward": (_reads_in_backward, "tolist"),
    "numpy": (lambda m: m.total.add_(float(m.total.numpy()[0])), "to numpy"),
    "asarray": (lambda m: m.total.add_(float(np.asarray(m.total)[0])), "to numpy"),
    "tensor of tensors": (lambda m: m.total.add_(torch.tensor([m.total[0]])), "torch.stack"),
    "legacy tensor of tensors": (lambda m: m.total.add_(torch.Tensor([m.total[0]])), "reads a tensor's value"),
    "legacy tensor of indices": (
        lambda m: m.total.add_(torch.LongTensor([m.total.argmax()])),
        "reads a tensor's value",
    ),
    "new of tensors": (lambda m: m.total.add_(m.x.new([m.total[0]])), "torch.stack"),
    "tensors as a keyword": (lambda m: m.total.add_(torch.tensor(data=[m.total[0]])), "torch.stack"),
    "list of indices": (lambda m: m.total.add_(m.x[None][:, [m.total.argmax()]][0]), "torch.stack"),
    "from_numpy": (lambda m: m.total.add_(torch.from_numpy(m.array * 2)), "from a numpy array"),
    "tensor of numpy": (lambda m: m.total.add_(torch.tensor(m.array)), "from a numpy array"),
    "numpy index": (lambda m: m.total.add_(m.x[m.array.astype(np.int32)]), "from a numpy array"),
    "data": (lambda m: setattr(m.extra, "data", m.extra + 1), r"\.data"),
    "reshape in place": (lambda m: m.extra.unsqueeze_(0), "changes the shape"),
    "sparse": (lambda m: m.total.add_(m.x.to_sparse().to_dense()), "not a plain"),
    "rebound tensor": (lambda m: setattr(m, "extra", m.extra + 1), "keeps a new tensor"),
    "backward": (lambda m: m.net(m.x).sum().backward(), "keeps a new tensor"),
    "swapped tensors": (lambda m: vars(m).update(x=m.extra, extra=m.x), r"changes Model\.x"),
    "counter": (lambda m: setattr(m, "count", m.count + 1), r"changes Model\.count"),
    "slot": (lambda m: setattr(m.settings, "gain", m.settings.gain + 1), r"changes Model\.settings\.gain"),
    "append": (lambda m: m.history.append(1), r"changes Model\.history"),
    "deque": (lambda m: m.recent.append(1), r"changes Model\.recent"),
    "growing dict": (lambda m: m.total.add_(m.weights.setdefault(len(m.weights), 1) * len(m.weights)), "weights"),
    "random": (lambda m: m.total.add_(random.random()), "Python's random"),
    "numpy.random": (lambda m: m.total.add_(np.random.rand()), r"numpy\.random"),
    "numpy generator": (lambda m: m.total.add_(m.rng.random()), r"state of Model\.rng"),
    "seed": (lambda m: m.total.add_(torch.rand(3, generator=m.generator.manual_seed(1))), "seeds or sets"),
}
if hasattr(torch.jit, "script"):  # which later releases of torch have dropped
    with warnings.catch_warnings(action="ignore"):  # that it is deprecated
        scripted = torch.jit.script(_scale)
    OBSTACLES["TorchScript constant"] = (lambda m: m.total.add_(scripted(m.x, 2.0)), "outside torch's operations")


def after_a_draw(obstacle):
    return lambda m: (m.total.add_(1 + torch.rand(3)), obstacle(m))


@pytest.mark.parametrize("name", OBSTACLES)
def test_auto_goes_eager_and_says_why_once(name, caplog):
    obstacle, reason = OBSTACLES[name]
    assert_like_eager(after_a_draw(obstacle), "eager")
    (message,) = caplog.messages
    assert re.fullmatch(rf"Running the step eagerly.*{reason}.*test_guards\.py:\d+\)\.", message)


@pytest.mark.parametrize("name", OBSTACLES)
def test_native_refuses_and_leaves_things_as_they_were(name):
    obstacle, reason = OBSTACLES[name]
    model = fresh_model()
    step = Runtime("native").step(functools.partial(after_a_draw(obstacle), model), name="the step", watch=[model])
    with pytest.raises(InputError, match=f"cannot replay the step.*{reason}"):
        step()
    torch.testing.assert_close(model.state(), fresh_model().state(), rtol=0, atol=0)


def test_the_message_points_at_the_line(caplog):
    x = torch.ones(1)

    def function():
        x.add_(1)
        x.item()

    Runtime().step(function, name="it")()
    assert f"{__file__}:{function.__code__.co_firstlineno + 2})" in caplog.text


calls_so_far = 0


def test_a_functions_own_variables_need_no_watching(monkeypatch):
    monkeypatch.setitem(globals(), "calls_so_far", 0)
    count, log, holder = 0, [], SimpleNamespace(x=torch.zeros(()))

    def in_closure():
        nonlocal count
        count += 1

    def in_module():
        global calls_so_far
        calls_so_far += 1

    for function in (in_closure, in_module, lambda: log.append(1), lambda: setattr(holder, "x", holder.x + 1)):
        step = Runtime().step(function, name="it")
        for _ in range(5):
            step()
    assert (count, calls_so_far, len(log), holder.x) == (5, 5, 5, 5)


def test_tensors_that_share_memory_through_numpy_are_not_replayed():
    array = np.zeros(4, np.float32)
    whole, tail = torch.from_numpy(array), torch.from_numpy(array[2:])
    with pytest.raises(InputError, match="separately made tensors share"):
        Runtime("native").step(lambda: tail.add_(whole[:2]), name="it")()


def _distributions(m):
    normal, choice = torch.distributions.Normal(m.total, m.extra), torch.distributions.Categorical(logits=m.total)
    m.total.add_(normal.log_prob(normal.rsample()) + choice.log_prob(choice.sample()) + choice.entropy())


@pytest.mark.parametrize(
    "function",
    [
        _distributions,
        lambda m: m.total.add_(F.one_hot((m.x - m.total).argmax(), 3) * 4),
        lambda m: m.total.add_(torch.tensor([1.0, 2.0, 3.0]).mul_(m.x)),  # a literal starts afresh on every call
        lambda m: m.total.__setitem__(m.total.argmin()[None], 5.0),
        lambda m: m.total.add_(m.weights.setdefault("cached", 2.0)),
        lambda m: m.total.add_(m.x.masked_fill(m.x < 0, float("nan")).nan_to_num()),
        lambda m: m.total.data.add_(m.x.data),
        lambda m: m.total.add_(m.x[None][m.total[:1].long() * 0, [2, 0, 1]]),
        lambda m: m.total.add_(torch.empty(2, 3).index_copy_(0, torch.arange(2), m.x.expand(2, 3))[1]),
        torch.autocast("cpu")(lambda m: m.total.add_(m.net(m.x).detach())),
        torch.inference_mode()(lambda m: m.total.add_(m.net(m.x.reshape(1, 3).contiguous())[0])),
    ],
)
def test_what_only_looks_risky_is_replayed(function):
    assert_like_eager(function, "native", calls=12)


def test_a_step_may_call_another():
    x, runtime = torch.zeros(()), Runtime("native")
    inner = runtime.step(lambda: x.add_(1), name="the inner")
    outer = runtime.step(lambda: (inner(), x.mul_(2)), name="the outer")
    inner(), inner(), outer(), outer(), outer()
    assert x == 30


def test_validation_still_happens_in_a_replay():
    scale, label, out = torch.ones(2), torch.tensor([0, 1]), torch.zeros(2, 2)
    step = Runtime("native").step(
        lambda: out.copy_(torch.distributions.Normal(0.0, scale).entropy() + F.one_hot(label, 2)), name="it"
    )
    step(), step()
    scale[1] = -1
    with pytest.raises(ValueError, match=r"test_guards\.py"):
        step()
    scale[1], label[1] = 1, 2
    with pytest.raises(RuntimeError, match="index 2 is out of bounds"):
        step()


def test_the_functions_own_exception_passes_through_and_the_step_recovers():
    model = fresh_model()

    def function():
        model.total.add_(1)
        model.total.add_(1 / model.count)

    step = Runtime("native").step(function, name="it", watch=[model])
    with pytest.raises(ZeroDivisionError) as caught:
        step()
    assert caught.traceback[-1].name == "function"
    model.count = 2
    step()
    assert model.total.tolist() == [2.5] * 3


# On every call

CHANGES = {
    "attribute": lambda m: setattr(m, "clip", 0.01),
    "new attribute": lambda m: setattr(m, "late", 3),
    "in a sub-module": lambda m: setattr(m.net[2], "p", 0.9),
    "in a helper": lambda m: setattr(m.helper, "shift", 2.0),
    "in a slot": lambda m: setattr(m.settings, "gain", -3.0),
    "in a list": lambda m: m.scales.__setitem__(0, 4.0),
    "in a tuple": lambda m: m.scales.__setitem__(1, (7.0, 3.0)),
    "in a dict": lambda m: m.weights.update(a=3.0),
    "order of a dict": lambda m: m.weights.update(a=m.weights.pop("a")),
    "in a set": lambda m: m.flags.add("x"),
    "in a TensorDict": lambda m: m.data.unlock_().set("bonus", torch.ones(3)),
    "tensor": lambda m: setattr(m, "x", -m.x),
    "eval": lambda m: m.eval(),
    "assign": lambda m: m.load_state_dict({key: -value for key, value in m.state_dict().items()}, assign=True),
    "data": lambda m: setattr(m.net[0].weight, "data", torch.ones(4, 3)),
    "frozen": lambda m: m.net[3].bias.requires_grad_(False),
    "sub-module": lambda m: m.net.__setitem__(1, nn.ReLU()),
    "forward hook": lambda m: m.net[3].register_forward_hook(lambda module, inputs, output: -output),
    "to": lambda m: m.to(torch.float64),
    "shared memory": lambda m: m.share_memory(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_on_the_very_next_call(name):
    assert_like_eager(Model.update, "native", calls=5, between=lambda m, call: call == 4 and CHANGES[name](m))


def test_a_change_is_seen_from_code_that_python_has_specialised():
    def between(model, call):
        for value in [0.0] * 100 + [float(call > 3)]:
            model.helper.shift = value

    assert_like_eager(Model.update, "native", calls=5, between=between)


def test_an_equal_value_is_no_change_but_is_watched_from_then_on(recordings):
    def between(m, call):
        if call == 3:
            m.clip, m.scales, m.weights, m.settings = float("0.5"), [1.0, (2.0, 3.0)], dict(m.weights), Settings()
            m.eval().train()
            m.load_state_dict(copy.deepcopy(m.state_dict()))
        if call == 5:
            assert len(recordings) in (0, 2)  # none when eager; else the first call and the check on the second
            m.scales[0] = 9.0

    state, _ = play("native", Model.update, 6, between)
    recordings.clear()
    torch.testing.assert_close(state, play("eager", Model.update, 6, between)[0])


def test_a_value_that_always_changes_makes_the_step_eager_and_is_named(caplog):
    assert_like_eager(
        lambda m: m.total.add_(m.clip), "eager", calls=25, between=lambda m, call: setattr(m, "clip", call / 7)
    )
    (message,) = caplog.messages
    assert "Model.clip keeps changing" in message


def test_memory_that_moves_is_followed_even_if_not_watched():
    x = torch.zeros(1000)
    step = Runtime("native").step(lambda: x.add_(1), name="it")
    for move in (lambda: None, lambda: None, x.share_memory_, lambda: setattr(x, "data", x.clone())):
        move()
        step()
    assert x.unique().tolist() == [4]


def test_the_grad_mode_of_each_call_counts():
    x = torch.zeros(())
    step = Runtime("native").step(lambda: x.add_(1 if torch.is_grad_enabled() else 10), name="it")
    step(), step()
    with torch.no_grad():
        step()
    assert x == 12


# Now and then


def hidden_switch(runtime):
    x, switch = torch.zeros(()), Path("switch")
    step = runtime.step(lambda: x.add_(100 if switch.exists() else 1), name="the step")
    for _ in range(9):
        step()
    switch.touch()
    return step, x


def test_a_check_finds_hidden_state_and_auto_goes_eager(caplog):
    step, x = hidden_switch(runtime := Runtime())
    step(), step()
    assert (x, runtime.name) == (209, "eager")
    assert re.search(r"check on call 10 .* not watched \(.*test_guards\.py:\d+\)", caplog.text)


def test_a_check_finds_hidden_state_and_native_refuses_for_good():
    step, x = hidden_switch(Runtime("native"))
    for _ in range(2):
        with pytest.raises(InputError, match="not watched"):
            step()
    assert x == 9


def test_checks_grow_rare_but_never_stop(recordings):
    x = torch.zeros(512, 512)
    step = Runtime("native").step(lambda: x[:128].copy_(x[128:256] @ x), name="it")
    counts = []
    for _ in range(3):
        for _ in range(1800):
            step()
        counts.append(len(recordings))
    assert counts[0] < counts[1] < counts[2] <= 8
