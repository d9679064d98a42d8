import re
import runpy
import shlex
from pathlib import Path

import pytest

from rltrain.cli.main import run_command
from tests.support import ROOT, read_summary

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
COMMANDS = [shlex.split(text.replace("\\\n", "")) for language, text in BLOCKS if language == "sh"]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: re.search(r"\w+\.py|actor_critic", str(command))[0])
def test_the_examples_of_extending_run_natively(command):
    for language, text in BLOCKS:
        if language != "sh":
            name, _, body = text.partition("\n")
            file = Path(name.removeprefix("# "))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(body)
    if command[0] == "python":
        runpy.run_path(command[1])
    else:
        assert run_command(command[1:]) == 0
    (run,) = Path("outputs").glob("*/*")
    assert (read_summary(run)["status"], read_summary(run)["runtime"]) == ("finished", "native")
    assert read_summary(run)["updates"] > 0


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_architecture_names_files_that_exist():
    named = set(re.findall(r"`([a-z_/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text()))
    missing = {name for name in named if not (ROOT / "rltrain" / name).exists() and not (ROOT / name).exists()}
    assert len(named) > 40
    assert missing == {"checkpoints/"}  # in a run's folder
