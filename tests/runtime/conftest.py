import pytest

from rltrain.runtime import Runtime
from rltrain.runtime.recording import Recording


@pytest.fixture
def recordings(monkeypatch):
    """Gains an item whenever a step is recorded."""
    Runtime("native")  # the first of a process records an example
    made, run = [], Recording.run
    monkeypatch.setattr(Recording, "run", lambda self: (made.append(None), run(self)))
    return made
