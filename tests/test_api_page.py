"""docs/api.md is made from the code, in which every public name has a docstring and a signature that reads well."""

import inspect
import re
import sys

import rltrain
from tests.support import ROOT

sys.path.append(str(ROOT / "scripts"))
import write_api


def test_the_page_is_current():
    assert write_api.PAGE.read_text() == write_api.page(), "Run python scripts/write_api.py."


def test_every_public_name_has_a_docstring():
    assert write_api.missing() == []


def test_help_shows_plain_types_and_names_every_setting():
    callables = [
        one
        for one in write_api.all_entries()
        if not one.is_alias and callable(one.value) and not (inspect.isclass(one.value) and "Error" in one.name)
    ]
    noise = re.compile(r"Annotated|Rule\(|<lambda>|\*\*settings")
    assert len(callables) > 150
    assert [one.full_name for one in callables if noise.search(str(inspect.signature(one.value)))] == []


def test_every_name_that_the_manual_imports_is_on_the_page():
    manual = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    imported = re.findall(r"^from rltrain[\w.]* import (.*)", manual, re.MULTILINE)
    used = {name for names in imported for name in names.split(", ")} | set(rltrain.__all__)
    assert used - set(re.findall(r"^### (\w+)", write_api.page(), re.MULTILINE)) == set()
