import json
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.text.summary_v2 import text_pb

from rltrain.cli.main import run_command
from rltrain.core.errors import InputError
from rltrain.loggers import JsonLinesLogger, Logger, event_files
from tests.support import command, read_metrics, series, tiny, train

RUN = ["env.id=tests.toy_envs:Wander", *tiny("ppo"), "trainer.log_interval=64", "recorder.episodes=1"]


def test_tensorboard_gets_the_tags_of_the_metrics_file_and_the_config():
    run = train(*RUN, "logger=tensorboard").folder
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == {tag for row in read_metrics(run) for tag in row} - {"frames"}
    assert [event.value for event in events.Scalars("loss/critic")] == pytest.approx(series(run, "loss/critic"))
    assert b"gae_lambda: 0.95" in events.Tensors("config")[0].tensor_proto.string_val[0]


def test_the_summaries_are_those_of_tensorboards_own_functions():
    def unpacked(summary):
        plugin = summary.value[0].metadata.plugin_data
        data, plugin.content = HParamsPluginData.FromString(plugin.content), b""
        if data.HasField("session_start_info"):
            data.session_start_info.ClearField("start_time_secs")
        for column in data.experiment.hparam_infos:
            column.ClearField("domain_interval")
        return summary, data

    settings = {"seed": 3, "loss.lr": 1e-3, "trainer.progress": True, "name": "né"}
    for name in (None, "#1 sweep"):
        assert unpacked(event_files.settings_summary(settings, name)) == unpacked(hparams.hparams_pb(settings, name))
    columns = [hparams.HParam("loss.lr", hparams.RealInterval(0.0, 1.0)), hparams.HParam("name")]
    theirs = hparams.hparams_config_pb(columns, [hparams.Metric("train/return")])
    assert unpacked(event_files.columns_summary({"loss.lr": 1e-3, "name": "a"}, ["train/return"])) == unpacked(theirs)
    assert event_files.text_summary("config", "né: 1") == text_pb("config", "né: 1")


@pytest.mark.slow
def test_a_real_tensorboard_server_shows_the_scalars_and_hparams():
    run = train(*RUN, "logger=tensorboard").folder
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", run, "--host", "127.0.0.1", "--port", "0"]
    # The fast loader is a separate program that would look for cloud credentials.
    with subprocess.Popen([*command, "--load_fast", "false"], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def fetch(path, body=None):
                request = urllib.request.Request(f"{address}/data/plugin/{path}", body, {"Content-Type": "text/plain"})
                return json.load(opener.open(request, timeout=30))

            deadline = time.monotonic() + 60
            while "eval/return_mean" not in fetch("scalars/tags").get("tensorboard", {}):
                assert time.monotonic() < deadline
                time.sleep(0.2)
            points = fetch("scalars/scalars?run=tensorboard&tag=train/return")
            query = {"startIndex": 0, "sliceSize": 10, "allowedStatuses": ["STATUS_UNKNOWN"]}
            (group,) = fetch("hparams/session_groups", json.dumps(query).encode())["sessionGroups"]
        finally:
            server.terminate()
    assert [step for _, step, _ in points] == [64, 128, 192, 256]
    assert [value for _, _, value in points] == pytest.approx(series(run, "train/return"))
    assert group["hparams"]["loss.clip"] == 0.2
    scores = {metric["name"]["tag"]: metric["value"] for metric in group["metricValues"]}
    assert scores["eval/return_mean"] == pytest.approx(series(run, "eval/return_mean")[-1])


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    # LevelDB's log format: blocks of 32 KiB, in which each piece of a record has a header of seven bytes.
    data, place, record = Path(file).read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 32768) in range(1, 7):
            place += left
            continue
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record, place = record + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


@pytest.mark.slow
def test_wandb_keeps_what_its_variables_say(monkeypatch):
    for name, value in {"TAGS": "a,b", "PROJECT": "mine", "NAME": "first"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    program = [*RUN, "logger=wandb", "logger.wandb.mode=offline", "logger.wandb.tags=[b,c]", "hydra.run.dir=run"]
    assert command(*program).returncode == 0
    (file,) = Path("run").glob("wandb/offline-run-*/*.wandb")
    run = next(record.run for record in wandb_records(file) if record.HasField("run"))
    assert (list(run.tags), run.project, run.display_name) == (["a", "b", "c"], "mine", "first")


@pytest.mark.slow
def test_wandb_gets_the_same_values_and_a_resumed_run_keeps_its_id():
    run = train(*RUN, "logger=[tensorboard,wandb]", "logger.wandb.mode=offline").folder
    assert run_command(["resume", str(run), "trainer.total_frames=384"]) == 0
    records = [record for file in sorted(run.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(file)]
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    config = {item.key: json.loads(item.value_json) for record in records for item in record.run.config.update}
    assert config["loss"]["clip"] == 0.2
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [(row["frames"], row["loss/critic"]) for row in rows] == [
        (row["frames"], row["loss/critic"]) for row in read_metrics(run)
    ]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0, 0]


def test_a_missing_extra_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install '\.\[wandb\]'"):
        train(*RUN, "logger=wandb")


class Broken(Logger):
    def __init__(self, when):
        self.when = when

    def open(self, folder, config, frames):
        assert self.when != "open", "no connection"

    def log(self, frames, values):
        assert self.when != "log", "no connection"

    def close(self, failed):
        assert self.when != "close", "no connection"


@pytest.mark.parametrize("when", ["open", "log", "close"])
def test_a_failing_logger_is_reported_once_and_never_ends_the_training(when, capsys):
    summary, run = train(*RUN, f"+logger.own._target_={__file__}:Broken", f"+logger.own.when={when}")
    assert (summary["status"], series(run, "frames")) == ("finished", [64, 128, 192, 256])
    assert capsys.readouterr().err.count("Broken failed, and training goes on: no connection") == 1


def test_the_metrics_file_stays_strict_json(tmp_path):
    logger = JsonLinesLogger()
    logger.open(tmp_path, {}, 0)
    logger.log(1, {"odd": float("nan")})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"frames": 1, "odd": null}\n'
