import json
from pathlib import Path

import pytest

from rltrain.cli.main import run_command
from rltrain.core.errors import Interrupted
from tests import pages
from tests.support import assert_same_run, read_summary, series, train

PAGE, PROFIT = "docs/evaluation.md", "eval/info/profit_sum"


@pytest.mark.slow
def test_the_example_chooses_by_held_out_profit_natively_and_resumes_exactly(capsys):
    pages.follow(PAGE)
    (run,) = pages.runs()
    assert read_summary(run)["runtime"] == "native"
    capsys.readouterr()
    assert run_command(["eval", str(run), "--checkpoint", "best", "--json"]) == 0
    profit = json.loads(capsys.readouterr().out)["info/profit_sum"]
    assert (
        0 < profit == max(series(run, PROFIT)) <= 0.6 + 0.8 + 0.5 + 1e-6
    )  # buying at each low and selling at each high

    Path("signal").write_text("SIGTERM")
    stop = "trainer.hooks.stop={_target_:tests.toy_envs:SignalAt,frames:6000}"
    with pytest.raises(Interrupted):
        train("recorder.episodes=10", *pages.commands(PAGE)[0][1:], stop, "hydra.run.dir=stopped")
    assert run_command(["resume", "stopped"]) == 0
    assert_same_run(run, "stopped")
    assert len({best.name for folder in (run, Path("stopped")) for best in folder.glob("checkpoints/best-*")}) == 1
