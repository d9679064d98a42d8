from types import SimpleNamespace

from rltrain.envs.access import Access
from rltrain.envs.journal import Journal, Request
from tests.envs.samples import Counter


class Promoted(Counter):
    def __init__(self):
        super().__init__()
        self.cfg = SimpleNamespace(task=SimpleNamespace(level=0))

    def promote(self):
        self.cfg.task.level += 1
        return self.cfg.task.level


def test_a_call_that_returns_a_value_and_changes_something_deep_is_repeated_on_a_new_env():
    journal, new = Journal(Access(Promoted())), Promoted()
    assert [journal.answer(Request("call", "promote")).value for _ in range(2)] == [1, 2]
    Journal(Access(new)).rewind(journal.state_dict())
    assert new.cfg.task.level == 2
