"""Reads the examples of the manual's pages, and runs them in this process and the current folder.

A block whose first line is a comment with a file's name, such as ``# corridor.py``, is that file. Each line of an
``sh`` block is a command, in which ``RUN`` stands for the folder of the latest run. Other blocks are only shown.
"""

import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from rltrain.cli.main import run_command
from tests.support import ROOT


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """The name of the file that it is, or None."""
        named = re.match(r"# ([\w/-]+\.\w+)\n", self.text)
        return named[1] if named and self.language != "sh" else None

    @property
    def body(self):
        """Without the line that names its file."""
        return self.text.partition("\n")[2] if self.file else self.text

    @property
    def commands(self):
        lines = self.text.replace("\\\n", "").splitlines() if self.language == "sh" else []
        return [words for line in lines if (words := shlex.split(line, comments=True))]

    def write(self):
        if self.file:
            Path(self.file).parent.mkdir(parents=True, exist_ok=True)
            Path(self.file).write_text(self.body)


def blocks(page):
    """Those of ``page``, a path from the repository's root such as ``docs/extending.md``."""
    return [Block(*found) for found in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)]


def commands(page):
    return [command for block in blocks(page) for command in block.commands]


def write_files(page):
    for block in blocks(page):
        block.write()


def runs():
    """The folders of the runs below the current folder, the latest last."""
    return [file.parent for file in sorted(Path().rglob("summary.json"), key=lambda file: file.stat().st_mtime_ns)]


def run(command):
    """Run ``rltrain ...``, or ``python script.py ...`` and return the script's variables."""
    program, *arguments = (str(runs()[-1]) if word == "RUN" else word for word in command)
    if program == "rltrain":
        assert run_command(arguments) == 0
        return {}
    assert program == "python"
    try:
        with mock.patch.multiple(sys, argv=arguments, path=[str(Path.cwd()), *sys.path]):
            return runpy.run_path(arguments[0], run_name="__main__")
    finally:
        for file in Path().glob("*.py"):  # another page may have a file of the same name
            if getattr(sys.modules.get(file.stem), "__file__", None) == str(file.resolve()):
                del sys.modules[file.stem]


def follow(page):
    """Do as a reader does from top to bottom. Returns the variables of each script, by its name."""
    scripts = {}
    for block in blocks(page):
        block.write()
        for command in block.commands:
            if variables := run(command):
                scripts[command[1]] = variables
    return scripts
