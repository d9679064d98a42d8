"""The YAML in the folder of a run, a sweep or a study, which rltrain wrote and anyone may have changed."""

import datetime
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from rltrain.cli.main import run_command
from rltrain.core.errors import InputError
from rltrain.core.yaml_file import load_saved
from rltrain.reports.runs import read_runs
from rltrain.runs.folder import read_config, write_config
from rltrain.studies.tune.plan import Plan
from tests.support import ROOT, tiny, train

_SHARED = [1, 2]
_TEXT = st.text(st.characters(), max_size=20)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=5) | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT | st.integers(), inner, max_size=3),
    max_leaves=8,
)


@given(_VALUES)
@example(["1e5", "010", "1:30", "2024-01-02", "no", "~", "${a}", 1e-05, 1e22, datetime.date(2024, 1, 2)])
@example({"a": _SHARED, "b": _SHARED, 1: "\N{REPLACEMENT CHARACTER}", "1": ",\xa0a", "blank": None})
@example("/home/caf\udce9")
def test_what_was_saved_reads_back_as_with_pyyaml(value):
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True).encode()
    assert repr(load_saved(text, "It")) == repr(yaml.safe_load(text))


@pytest.mark.slow
def test_the_largest_config_that_can_be_composed_reads_back():
    section = {f"key_{number:020}": "é" * 25 for number in range(9900)}
    for _ in range(31):
        section = {"inner": section}
    config = {"env": section, "launch_dir": "/"}
    write_config(Path(), config)
    assert read_config(Path()) == config


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "run"
    return train(*tiny("ppo", 64), "env.id=CartPole-v1", "runtime=eager", f"hydra.run.dir={folder}").folder


def _aliases(width):
    return "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * width}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("added", "message"),
    [
        pytest.param(_aliases(2), "more than 10,000 values", id="pairs of aliases"),
        pytest.param(_aliases(9), "more than 10,000 values", id="aliases"),
        pytest.param("a: &a [*a]", "contains itself", id="circle"),
        pytest.param(f"a: '{'${' * 1500}x{'}' * 1500}'", "more than 32 levels", id="interpolations"),
        pytest.param("a:\n" + "- " * 200_000, "more than 32 levels", id="deeper than C's stack"),
        pytest.param("#" * 2_500_000, "more than 2,500,000 bytes", id="long"),
    ],
)
@pytest.mark.slow
def test_a_config_that_has_grown_too_large_is_refused_in_one_line(run, added, message, capsys):
    shutil.copytree(run, "run")
    with Path("run/config.yaml").open("a") as file:
        file.write(added)
    for command in ("resume", "eval", "export"):
        assert run_command([command, "run"]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert "run/config.yaml is too large" in line
        assert message in line
    assert [run.status for run in read_runs([Path()])] == ["unreadable"]


@pytest.mark.slow
def test_a_warm_start_refuses_such_a_config_too(run, capsys):
    shutil.copytree(run, "run")
    Path("run/config.yaml").write_text(_aliases(9))
    assert run_command([*tiny("ppo", 64), "env.id=CartPole-v1", "trainer.init_from=run"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "run/config.yaml is too large" in line


@pytest.mark.parametrize(
    ("added", "message"),
    [
        (_aliases(9), "multirun.yaml is too large"),
        ("a0: ''\n" + "".join(f"a{n + 1}: {f'${{a{n}}}' * 40}\n" for n in range(9)), "more than 1,000 interpolations"),
    ],
    ids=["aliases", "references"],
)
def test_a_sweeps_settings_are_read_within_the_limits(added, message, capsys):
    shutil.copytree(ROOT / "tests/fixtures/format-1/sweep", "sweep")
    with Path("sweep/multirun.yaml").open("a") as file:
        file.write(added)
    assert run_command(["resume", "sweep"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_studys_plan_is_read_within_the_limits():
    with pytest.raises(InputError, match="plan is too large"):
        Plan.from_text(_aliases(9))
