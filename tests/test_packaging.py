import re
import subprocess
import sys
import tomllib
from collections import Counter

import rltrain
from tests.support import ROOT


def test_every_package_is_listed_for_installation():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [".".join(file.parent.relative_to(ROOT).parts) for file in (ROOT / "rltrain").rglob("__init__.py")]
    assert sorted(listed) == sorted([*found, "rltrain.configs"])


def test_every_public_name_exists():
    assert [getattr(rltrain, name).__name__ for name in rltrain.__all__] == rltrain.__all__


def test_importing_rltrain_does_not_import_torch():
    assert (
        subprocess.run([sys.executable, "-c", "import sys, rltrain; sys.exit('torch' in sys.modules)"]).returncode == 0
    )


def test_no_two_classes_share_a_name():
    source = "".join(file.read_text() for file in (ROOT / "rltrain").rglob("*.py"))
    names = Counter(re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
