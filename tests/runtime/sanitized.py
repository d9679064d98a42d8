"""The pytest plugin of .ci/check-sanitizers."""

from pathlib import Path

import pytest
import torch

from rltrain.runtime import _native, program


@pytest.fixture(scope="session", autouse=True)
def _the_sanitized_build_is_loaded():
    assert b"__asan_report" in Path(_native.__file__).read_bytes()


@pytest.fixture(autouse=True)
def _each_temporary_has_its_own_memory(monkeypatch):
    """In their shared arena, a write past the end of one would land in the next, unseen."""

    def allocate_apart(operations, allocate=program._allocate):
        sizes = {}
        for view in (view for operation in operations for view in operation.views if view.buffer.temporary):
            sizes[view.buffer] = max(sizes.get(view.buffer, 0), view.span.stop)
        return allocate(operations) | {buffer: torch.UntypedStorage(size).fill_(0) for buffer, size in sizes.items()}

    monkeypatch.setattr(program, "_allocate", allocate_apart)
