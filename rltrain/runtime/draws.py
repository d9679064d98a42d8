"""Whether the kernels draw as this build of torch does. Some builds take some draws from another library."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from rltrain.core.generators import find_offsets
from rltrain.runtime import _native
from rltrain.runtime.program import Program
from rltrain.runtime.recording import Recording
from rltrain.runtime.trace import Trace

_EXAMPLES: dict[tuple[str, ...], Callable[[Tensor, torch.Generator], object]] = {
    ("rand", "rand_like", "uniform_"): lambda x, g: x.uniform_(generator=g),
    ("randn", "randn_like", "normal", "normal_"): lambda x, g: [part.normal_(generator=g) for part in (x[:3], x[3:])],
    ("randint", "randint_like", "random_"): lambda x, g: x.random_(3, 100, generator=g),
    ("randperm",): lambda x, g: torch.randperm(len(x), generator=g, out=x),
    ("bernoulli", "bernoulli_"): lambda x, g: x.bernoulli_(0.5, generator=g).add_(torch.bernoulli(x / 2, generator=g)),
    ("exponential_",): lambda x, g: x.exponential_(generator=g),
    ("geometric_",): lambda x, g: x.geometric_(0.1, generator=g),
    ("multinomial",): lambda x, g: x[:10].copy_(torch.multinomial(x.view(10, 4), 1, True, generator=g)[:, 0]),
}


def unlike_draws(trace: Trace) -> set[str]:
    """The operations that must be left to torch, so that the step draws what it would draw eagerly."""
    used = {call.name for call in trace.calls}
    return {name for names in _EXAMPLES if used.intersection(names) and not _agrees(names) for name in names}


@cache
def _agrees(names: tuple[str, ...]) -> bool:
    x, generator = torch.ones(40, dtype=torch.float32, device="cpu"), torch.Generator().manual_seed(0)
    if find_offsets() != (_native.SEED_AT, _native.SPARE_NORMAL_AT):  # the kernels write to the generator's memory
        return False

    def draw() -> None:
        _EXAMPLES[names](x, generator)

    recording = Recording(draw, [generator])
    recording.run()
    expected, state = x.clone(), generator.get_state()
    recording.undo()
    Program(recording.trace).run()
    return torch.allclose(x, expected, atol=1e-5) and torch.equal(generator.get_state(), state)
