"""What users set in the ``hydra`` section, and how far rltrain reaches into Hydra and OmegaConf."""

import json
import os
from pathlib import Path

import pytest
import yaml
from omegaconf import Container, OmegaConf
from omegaconf.grammar_visitor import GrammarVisitor

from rltrain.cli.main import run_command
from rltrain.config.compose import compose_run
from rltrain.core.errors import InputError
from tests.support import ROOT, tiny

SHORT = [*tiny("ppo", 64), "logger=none", "recorder.episodes=0", "runtime=eager", "hydra.run.dir=runs/one"]
OWN_CODE = """
import json, logging, os
from pathlib import Path
import gymnasium
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback

def noting_env():
    logging.getLogger("mine").info("made an env")
    Path(HydraConfig.get().runtime.output_dir, "seen.json").write_text(json.dumps([os.getcwd(), os.getenv("SITE")]))
    return gymnasium.make("CartPole-v1")

class Diary(Callback):
    def __init__(self, file):
        for event in ("on_run_start", "on_job_start", "on_job_end", "on_run_end"):
            setattr(self, event, lambda config, event=event, **_: self.note(Path(file), event))

    def note(self, file, event):
        with file.open("a") as stream:
            print(event, (file.parent / "runs/one/summary.json").exists(), file=stream)
"""


@pytest.mark.slow
def test_a_single_run_does_what_the_hydra_section_asks_for(monkeypatch):
    Path("diary.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(here := Path.cwd())
    asked = [
        "hydra.job.chdir=true",
        "+hydra.job.env_set.SITE=north",
        "hydra.output_subdir=.hydra",
        "hydra/job_logging=default",
        f"+hydra.callbacks.diary={{_target_:diary.Diary,file:'{here}/events'}}",
    ]
    assert run_command([*SHORT, "env.id=diary.py:noting_env", *asked]) == 0
    assert (Path.cwd(), os.getenv("SITE")) == (here, None)
    assert json.loads(Path("runs/one/seen.json").read_text()) == [str(here / "runs/one"), "north"]
    assert "loss=ppo" in yaml.safe_load(Path("runs/one/.hydra/overrides.yaml").read_text())
    assert "made an env" in Path("runs/one/rltrain.log").read_text()
    events = ["on_run_start False", "on_job_start False", "on_job_end True", "on_run_end True"]
    assert Path("events").read_text().splitlines() == events


def test_an_env_may_write_into_the_runs_folder_as_it_is_made():
    Path("own.py").write_text(OWN_CODE)
    assert run_command([*SHORT, "env.id=own.py:noting_env"]) == 0
    assert json.loads(Path("runs/one/seen.json").read_text()) == [str(Path.cwd()), None]


def test_a_refused_run_leaves_the_folders_that_were_there_and_no_others():
    Path("runs").mkdir()
    assert run_command([*SHORT, "env.id=CartPol-v1", "hydra.job.chdir=true", "hydra.run.dir=runs/a/b"]) == 2
    assert list(Path().rglob("*")) == [Path("runs")]


def test_files_on_the_search_path_are_read_within_the_limits():
    Path("more/model").mkdir(parents=True)
    Path("more/model/small.yaml").write_text("_target_: rltrain.models.MLP\nlayer_norm: true")
    Path("more/model/endless.yaml").write_text("a: &a [*a]")
    arguments = [f"hydra.searchpath=['file://{Path.cwd()}/more']", "env.id=x"]
    assert compose_run([*arguments, "model=small"])[0]["model"]["layer_norm"] is True
    with pytest.raises(InputError, match=r"endless\.yaml is too large"):
        compose_run([*arguments, "model=endless"])


def test_resolving_a_config_changes_no_class_of_omegaconf():
    def methods():
        return [dict(vars(kind)) for kind in (GrammarVisitor, Container)]

    before = methods()
    OmegaConf.register_new_resolver("unchanged", lambda: methods() == before)
    try:
        assert compose_run(["env.id=x", "env.kwargs.a=${unchanged:}"])[0]["env"]["kwargs"] == {"a": True}
    finally:
        OmegaConf.clear_resolver("unchanged")


def test_two_files_import_hydras_private_parts():
    imports = ("from hydra._internal", "import hydra._internal", "from hydra import _internal")
    files = [file for file in (ROOT / "rltrain").rglob("*.py") if any(line in file.read_text() for line in imports)]
    assert sorted(files) == [ROOT / "rltrain/config/internals.py", ROOT / "rltrain/config/loader.py"]
