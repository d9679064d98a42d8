import pytest

from rltrain.runtime import Runtime, draws
from rltrain.runtime.recording import Recording


@pytest.fixture
def recordings(monkeypatch):
    """Gains an item whenever a step is recorded."""
    Runtime("native")  # the first of a process records an example
    made, run = [], Recording.run

    def counted(recording):
        if getattr(recording.function, "__module__", None) != draws.__name__:  # which tries each kind of draw once
            made.append(None)
        run(recording)

    monkeypatch.setattr(Recording, "run", counted)
    return made
