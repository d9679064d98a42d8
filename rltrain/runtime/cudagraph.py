"""Replays a step as a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from torch.distributions import Distribution

from rltrain.runtime.delegated import DelegatedStep
from rltrain.runtime.garbage import collection_paused
from rltrain.runtime.recording import Recording


class GraphStep(DelegatedStep):
    runtime = "cudagraph"
    _graph: torch.cuda.CUDAGraph | None = None

    def release(self) -> None:
        if self._graph is not None:
            self._graph.reset()
        self._graph, self.program, self._next_check = None, None, 0

    def _surprise(self, recording: Recording) -> str | None:
        if recording.held_back and not self._strict:
            return "it averages over ranks, and in a CUDA graph that would wait for ever for a rank that is lost"
        return super()._surprise(recording)

    def _prepare(self) -> Callable[[], object]:
        self._graph = graph = torch.cuda.CUDAGraph()
        side = _side_stream(self._device)
        # Our own stream context too, since torch.cuda.graph stays in its stream if the capture fails.
        with torch.cuda.device(self._device), _between_other_work(side), ExitStack() as restore:
            # torch.distributions reads a value back to check its arguments.
            restore.callback(Distribution.set_default_validate_args, Distribution._validate_args)
            Distribution.set_default_validate_args(False)
            self._warm_up()
            # Freeing an old graph, such as an evaluation's, would spoil the capture of a new one.
            with collection_paused(), self._live.standing_in(), torch.cuda.graph(graph, stream=side):
                self._function()  # a capture launches nothing and draws nothing
        return graph.replay

    def _warm_up(self) -> None:
        """Let libraries set this stream up, and find any wait inside an operation before it can spoil a capture."""
        trial, mode = self._recording(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            trial.run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            trial.undo()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all steps, since cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device)


@contextmanager
def _between_other_work(side: torch.cuda.Stream) -> Iterator[None]:
    main = torch.cuda.current_stream()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)
