"""Copies samples out of the ring ahead of time, on a thread that makes no choice of its own."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from rltrain.core.devices import require_memory
from rltrain.core.tree import KeyPath
from rltrain.replay.ring import INDEX, Columns, Ring


class Prefetcher:
    """Holds ``depth`` samples. The ring must not change until ``wait`` returns, so each is as it was when drawn."""

    def __init__(self, ring: Ring, depth: int) -> None:
        self._ring, self.depth = ring, depth
        self._samples: deque[Columns] = deque()
        self._copying: deque[Future[object]] = deque()  # for the last of the samples, oldest first
        self._thread: ThreadPoolExecutor | None = None

    def next(self, out: Columns, draw: Callable[[Columns], None]) -> None:
        """Write the oldest sample into ``out``, and start on another whose frames ``draw`` chooses now."""
        if not self._samples or len(self._samples[0][INDEX]) != len(out[INDEX]):
            self._start_afresh(out, draw)
        if len(self._copying) == len(self._samples):
            self._copying.popleft().result()
        sample = self._samples.popleft()
        for path, column in sample.items():
            out[path][:] = column
        self._enqueue(sample, draw)

    def wait(self) -> None:
        while self._copying:
            self._copying.popleft().result()

    def state_dict(self) -> list[list[tuple[KeyPath, np.ndarray]]]:
        """The samples themselves, since their frames may have left the ring."""
        self.wait()
        return [list(sample.items()) for sample in self._samples]

    def load_state_dict(self, state: list[list[tuple[KeyPath, np.ndarray]]]) -> None:
        self._samples = deque({tuple(path): np.asarray(saved).copy() for path, saved in sample} for sample in state)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
            self._thread = None

    def _start_afresh(self, like: Columns, draw: Callable[[Columns], None]) -> None:
        needed = self.depth * sum(column.nbytes for column in like.values())
        require_memory(needed, f"replay_buffer.prefetch={self.depth}", "Lower it.")
        self.wait()
        self._samples.clear()
        for _ in range(self.depth):
            self._enqueue({path: np.empty_like(column) for path, column in like.items()}, draw)

    def _enqueue(self, sample: Columns, draw: Callable[[Columns], None]) -> None:
        draw(sample)
        self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="rltrain-prefetch")
        self._copying.append(self._thread.submit(self._ring.gather, sample[INDEX], sample))
        self._samples.append(sample)
