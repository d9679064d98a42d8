"""A stand-in for an accelerator. Its tensors say that they are on "meta", and compute with hidden ones on the CPU."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rltrain.runs.ranks import choose_device

aten = torch.ops.aten
DEVICE = torch.device("meta")

traffic = Counter()  # the calls that "read" values back, and the bytes that go "up" and come "down"
_generators = []  # the device's own, while it has one


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        assert values.dtype != torch.float64, "like MPS, the device has no float64"
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.hidden = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        assert force, "numpy cannot see the device's memory"
        return self.detach().cpu().numpy()


class Accelerator(TorchDispatchMode):
    """While it is on, tensors can be made on ``DEVICE`` and moved there."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})


@contextmanager
def mps_generator():
    """The device draws from a generator of its own, which ``torch.mps`` reaches. Otherwise it uses the CPU's."""
    own = torch.Generator()
    calls = {"get_rng_state": own.get_state, "set_rng_state": own.set_state, "manual_seed": own.manual_seed}
    _generators.append(own)
    try:
        with mock.patch.multiple(torch.mps, is_available=lambda: True, **calls):
            yield
    finally:
        _generators.pop()


@contextmanager
def gpus(count):
    """CUDA sees that many, and a run that takes one runs on ``DEVICE``. ``current`` is what a plain "cuda" means."""
    state = SimpleNamespace(current=0, taken=None)

    def choose(name, ranks):
        if (device := choose_device(name, ranks)).type == "cuda":
            state.taken = device.index
        return DEVICE if device.type == "cuda" else device

    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "current_device": lambda: state.current,
        "set_device": lambda ordinal: setattr(state, "current", ordinal),
        "_lazy_call": lambda call, **seeding: seeding or call(),
    }
    with Accelerator(), mock.patch.multiple(torch.cuda, **cuda), mock.patch("rltrain.runs.build.choose_device", choose):
        yield state


@contextmanager
def _drawing_on_device(draws):
    if not (draws and _generators):
        yield
        return
    on_host = torch.get_rng_state()
    torch.set_rng_state(_generators[-1].get_state())
    yield
    _generators[-1].set_state(torch.get_rng_state())
    torch.set_rng_state(on_host)


def _dispatch(op, args, kwargs):
    given = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor)]
    remote = [x for x in given if isinstance(x, Remote)]
    lands_remote = kwargs["device"] == DEVICE if kwargs.get("device") else bool(remote)
    if op in (aten.copy_.default, aten._to_copy.default):
        source = given[-1]
        lands_remote = isinstance(args[0], Remote) if op is aten.copy_.default else lands_remote
        traffic["read"] += isinstance(source, Remote) and not lands_remote
        traffic["down"] += source.nbytes * (isinstance(source, Remote) and not lands_remote)
        traffic["up"] += source.nbytes * (lands_remote and not isinstance(source, Remote))
    elif remote:
        assert len(remote) == len(given), f"{op} mixes the host and the device"
        by_mask = op is aten.index.Tensor and any(x.dtype == torch.bool for x in given[1:])
        by_value = torch.Tag.dynamic_output_shape in op.tags and (by_mask or op is not aten.index.Tensor)
        traffic["read"] += by_value or torch.Tag.data_dependent_output in op.tags
    if kwargs.get("device"):
        kwargs = kwargs | {"device": torch.device("cpu")}
    args, kwargs = tree_map_only(Remote, lambda x: x.hidden, (args, kwargs))
    with _drawing_on_device(lands_remote and torch.Tag.nondeterministic_seeded in op.tags):
        result = op(*args, **kwargs)
    if op._schema.is_mutable and isinstance(result, torch.Tensor):
        return next((x for x in remote if x.hidden is result), result)
    return tree_map_only(torch.Tensor, Remote, result) if lands_remote else result
