"""The examples of the page on Python, and what the index of examples promises of each."""

import ast
import importlib
import re

import pytest

from tests import pages
from tests.support import ROOT, read_summary

INDEXED = re.findall(r"\]\((\w+\.md)#.*\| `(\w+\.py)` \|", (ROOT / "docs/examples.md").read_text())


@pytest.mark.slow
def test_the_examples_from_python_train_and_go_on():
    pages.follow("docs/python.md")
    summaries = [read_summary(run) for run in pages.runs()]
    assert [(each["status"], each["runtime"], each["frames"]) for each in summaries] == [
        ("finished", "native", 1200),
        ("finished", "native", 220),
    ]


def test_the_indexed_examples_are_short_and_use_public_names_only():
    assert len(INDEXED) == 5
    for page, file in INDEXED:
        (block,) = (block for block in pages.blocks(f"docs/{page}") if block.file == file)
        assert len(block.text.splitlines()) <= 30, file
        assert not re.search(r"\._[a-z]", block.text), file
        for node in ast.walk(ast.parse(block.text)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rltrain"):
                assert {name.name for name in node.names} <= set(importlib.import_module(node.module).__all__), file
