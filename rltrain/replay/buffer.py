"""A replay buffer that samples uniformly, and the thread that gathers its batches ahead."""

from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from tensordict import TensorDict

from rltrain.core.console import log
from rltrain.core.devices import require_memory
from rltrain.core.errors import InputError
from rltrain.core.tree import KeyPath
from rltrain.replay.hindsight import Hindsight
from rltrain.replay.ring import INDEX, WEIGHT, Columns, Ring, columns_of, fixed_columns
from rltrain.runtime.shortcuts import draw_from_range


class ReplayBuffer:
    """Holds the latest ``size`` frames, raw. Made by ``make_replay_buffer``.

    A sample has each field as its ``FrameField`` says, the importance ``weight``, and ``index``: how many frames were
    added before its first. With ``n_step`` above 1, a field that is to be summed, such as ``reward``, is
    ``[batch, n_step]``, and only the first ``steps`` of each row count.
    """

    def __init__(self, ring: Ring, generator: np.random.Generator, prefetch: int) -> None:
        self.size, self.n_step, self.prefetch = ring.size, ring.n_step, prefetch
        self.ring, self._generator, self._prefetcher = ring, generator, Prefetcher(ring, prefetch)
        self._out: TensorDict | None = None
        self._out_columns: Columns = {}
        self.hindsight: Hindsight | None = None
        self.continuous = 0  # how many of an action's numbers should lie in [-1, 1], until one has not

    def __len__(self) -> int:
        return len(self.ring)

    @property
    def added(self) -> int:
        """How many frames were ever added."""
        return self.ring.added

    @property
    def storage(self) -> TensorDict:
        """The stored frames, in which an image is only a reference. Frame f lies in row ``f % size``."""
        self._require_open()
        self.ring.fetch()
        return self.ring.rows

    def add(self, rollout: TensorDict) -> None:
        """Copy in ``[time, env]`` frames. Column i continues column i of the rollout before.

        Actions are the networks', in [-1, 1]. For episodes in the env's own units, see ``Trainer.add_episodes``.
        """
        self._settle()
        self.ring.add(rollout)
        if self.continuous and not fixed_columns(rollout) and (action := rollout["action"]).is_cpu:
            self._mind_range(np.abs(action.numpy(force=True)[..., : self.continuous]).max(initial=0))

    def end_episodes(self, envs: Collection[int]) -> None:
        """Mark the latest frames of ``envs`` as truncated, because their next frames will begin new episodes."""
        self._settle()
        self.ring.cut(envs)

    def sample(self, batch_size: int, out: TensorDict | None = None) -> TensorDict:
        """Transitions drawn with replacement, in new memory or written into ``out``, which is several times quicker.

        ``out`` is an earlier sample or a ``zero_sample``. It gets locked, since its tensors must stay the same ones.
        """
        if out is None:
            self._fill(columns_of(out := self.zero_sample(batch_size)), self.draw)
        else:
            self._fill(self._columns_for(out, batch_size), self.draw)
        return out

    def zero_sample(self, batch_size: int) -> TensorDict:
        """Zeros with the fields and shapes of a sample, to pass to ``sample`` as ``out``."""
        return self.ring.zero_transitions(batch_size)

    def state_dict(self) -> dict[str, Any]:
        """The state for a checkpoint. It holds views and not copies, so save it before the buffer is used again."""
        self._settle()
        return {
            "ring": self.ring.state_dict(),
            "generator": self._generator.bit_generator.state,
            "prefetched": self._prefetcher.state_dict(),
            **({"hindsight": self.hindsight.state_dict()} if self.hindsight else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the frames and the random generator that ``state_dict`` saved."""
        self._settle()
        self.ring.load_state_dict(state["ring"])
        self._generator.bit_generator.state = state["generator"]
        self._prefetcher.load_state_dict(state["prefetched"])
        if self.hindsight:
            self.hindsight.load_state_dict(state["hindsight"])

    def close(self) -> None:
        """Stop the prefetching thread and release the files. A buffer in memory can still be used."""
        self._prefetcher.close()
        self.ring.close()
        if self.hindsight:
            self.hindsight.goals.close()

    def draw(self, sample: Columns) -> None:
        """Choose the ``index`` and ``weight`` of a sample."""
        index, oldest, count = sample[INDEX], self.ring.oldest, len(self.ring)
        if not draw_from_range(self._generator.bit_generator.capsule, oldest, count, index):
            index[:] = oldest + (self._generator.random(len(index)) * count).astype(np.int64)
        sample[WEIGHT].fill(1)

    def _draw_sequences(self, sample: Columns, length: int, burn_in: int) -> None:
        """As ``[step, sequence]``. Each frame that ``draw`` chooses lies anywhere among the ``length`` of its own."""
        steps = burn_in + length + self.n_step - 1
        index, weight = (sample[key].reshape(steps, -1) for key in (INDEX, WEIGHT))
        self.draw({INDEX: index[0], WEIGHT: weight[0]})
        places = burn_in + self._generator.integers(length, size=index.shape[1])
        index[:] = self.ring.along(index[0], np.arange(steps)[:, None] - places)
        weight[:] = self._weigh_sequences(index[burn_in : burn_in + length])

    def _weigh_sequences(self, index: np.ndarray) -> np.ndarray | float:
        return 1.0

    def _mind_range(self, largest: float) -> None:
        if largest > 1 + 1e-6:
            self.continuous = 0
            log.warning(
                f"Replay was given an action of size {largest:g}, and it holds actions scaled to [-1, 1]. "
                "For episodes in the env's own units, use trainer.add_episodes or a dataset."
            )

    def _fill(self, sample: Columns, draw: Callable[[Columns], None], steps: int = 1, burn_in: int = 0) -> None:
        self._require_open()
        if not self.ring.added:
            raise InputError("The replay buffer is empty: add a rollout before sampling.")
        if self.prefetch:
            self._prefetcher.next(sample, draw)
        else:
            draw(sample)
            self.ring.gather(sample[INDEX], sample)
            if self.hindsight:
                self.hindsight.relabel(sample, steps, burn_in)

    def _columns_for(self, out: TensorDict, batch_size: int) -> Columns:
        if out is not self._out or batch_size != len(self._out_columns[INDEX]):
            columns, given = {}, columns_of(out)
            for path, wanted in columns_of(self.zero_sample(batch_size)).items():
                column = given.get(path)
                if column is None or (column.shape, column.dtype) != (wanted.shape, wanted.dtype):
                    raise InputError(f"out must be an earlier sample of {batch_size} from this buffer.")
                if not column.flags.c_contiguous:
                    raise InputError(f"out['{'.'.join(path)}'] must be contiguous.")
                columns[path] = column
            self._out, self._out_columns = out.lock_(), columns
        return self._out_columns

    def _settle(self) -> None:
        """Get the ring ready to be changed or saved."""
        self._require_open()
        self._prefetcher.wait()

    def _require_open(self) -> None:
        if self.ring.gone:
            raise InputError("This replay buffer was closed, and its files are gone.")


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
