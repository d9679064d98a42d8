import re

import pytest

from tests import pages
from tests.support import ROOT, read_summary

# Each command on these pages needs only the page's files. A page that tells one story has a test with pages.follow.
EXAMPLES = ["docs/extending.md", "docs/memory.md", "docs/optimizers.md", "docs/stable-baselines3.md"]


def examples():
    for page in EXAMPLES:
        for command in pages.commands(page):
            own = re.search(r"\w+\.py", str(command))
            yield pytest.param(page, command, id=f"{page} {own[0] if own else ' '.join(command[1:4])}")


@pytest.mark.slow
@pytest.mark.parametrize(("page", "command"), list(examples()))
def test_an_example_trains_natively(page, command):
    pages.write_files(page)
    pages.run(command)
    summaries = [read_summary(run) for run in pages.runs()]
    assert {(summary["status"], summary["runtime"]) for summary in summaries} == {("finished", "native")}
    assert all(summary["updates"] > 0 for summary in summaries)


@pytest.mark.slow
def test_the_tutorial_ends_with_agents_that_heat_the_room():
    scripts = pages.follow("docs/tutorial.md")
    cold, comfortable, hot = scripts["ask.py"]["powers"]
    assert (cold > 4, hot < 0.5) == (True, True)
    assert comfortable == pytest.approx(0.1 * (21 - 5), abs=0.4)  # what the room loses
    assert scripts["deploy.py"]["obs"][0] == pytest.approx(21, abs=0.5)
    assert scripts["script.py"]["summary"]["eval_return_mean"] > -12  # half a degree off in each of 24 hours
    assert [read_summary(run)["runtime"] for run in pages.runs()] == ["native"] * 2


@pytest.mark.slow
def test_the_readmes_script_runs():
    pages.write_files("README.md")
    variables = pages.run(["python", "example.py"])
    assert variables["summary"]["frames"] == 4096
    assert variables["policy"](variables["obs"]) in variables["heavier"].action_space


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert sorted(re.findall(r"\(docs/(.*?)\)", table)) == sorted(page.name for page in ROOT.glob("docs/*.md"))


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
