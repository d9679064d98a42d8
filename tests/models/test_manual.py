"""The examples of the pages on networks and on trained policies."""

import pytest

from tests import pages
from tests.support import read_summary

PAGES = ["docs/networks.md", "docs/policies.md"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "command"), [(page, command) for page in PAGES for command in pages.commands(page)], ids=str
)
def test_an_example_trains_natively(page, command):
    pages.write_files(page)
    pages.run([*command, *["recorder.episodes=1", "logger=none"] * (command[0] == "rltrain")])
    (summary,) = map(read_summary, pages.runs())
    assert (summary["status"], summary["runtime"]) == ("finished", "native")
    assert summary["updates"] > 0


def test_the_privileged_critic_takes_at_most_30_lines():
    (example,) = (block for block in pages.blocks(PAGES[0]) if block.file == "privileged.py")
    assert len(example.text.splitlines()) <= 30
