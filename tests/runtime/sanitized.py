"""The pytest plugin of .ci/check-sanitizers."""

from pathlib import Path

import pytest
import torch

from rltrain.runtime import _native
from rltrain.runtime.arena import Arena


@pytest.fixture(scope="session", autouse=True)
def _the_sanitized_build_is_loaded():
    assert b"__asan_report" in Path(_native.__file__).read_bytes()


@pytest.fixture(autouse=True)
def _each_temporary_has_its_own_memory(monkeypatch):
    """In their shared arena, a write past the end of one would land in the next, unseen."""

    def place_apart(self, operations, place=Arena.__init__):
        place(self, operations)
        sizes = {}
        for view in (view for operation in operations for view in operation.views if view.buffer.temporary):
            sizes[view.buffer] = max(sizes.get(view.buffer, 0), view.span.stop)
        self.storages = {buffer: torch.UntypedStorage(size).fill_(0) for buffer, size in sizes.items()}

    monkeypatch.setattr(Arena, "__init__", place_apart)
