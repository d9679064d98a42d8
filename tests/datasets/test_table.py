"""A user's own log, as people and programs save it."""

import gzip
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from rltrain import InputError
from rltrain.datasets import read_table
from rltrain.datasets.formats import table_files

CLEAN = """\
episode,pos_x,speed,note,force,reward,done
9,0.5,1200.25,a,-1.5,1,false
9,1.5,1300.5,b,0.25,2,true
10,2.5,-1.125,c,1,3,false
10,3.5,4,d,2,4,false
"""
LINES = CLEAN.splitlines(keepends=True)
EPISODES = [
    ([[0.5, 1200.25], [1.5, 1300.5]], [[-1.5], [0.25]], [1, 2], True),
    ([[2.5, -1.125], [3.5, 4]], [[1], [2]], [3, 4], False),
]
COLUMNS = {"obs": ["pos_x", "speed"], "action": "force", "terminated": "done"}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def plain(episodes):
    return [
        (e.observations.tolist(), e.actions.tolist(), None if e.rewards is None else e.rewards.tolist(), e.terminated)
        for e in episodes
    ]


def read(text, **settings):
    Path("log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return plain(read_table("log.csv", **(COLUMNS if "obs" not in settings else {}) | settings))


def read_parquet(columns, **settings):
    pyarrow.parquet.write_table(pa.table(columns), "log.parquet")
    return list(read_table("log.parquet", **{"obs": "x", "action": "a"} | settings))


SPELLINGS = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200", "1.200").replace("1300", "1\xa0300"),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', GERMAN).replace(";", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "numpy's header": "# " + CLEAN.replace(",", " "),
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "a title": 'sep=;\n"Log of force, speed and\npos_x"\n;;\n\n' + GERMAN,
    "empty rows": "\n".join(LINES) + "  \n,,,,,,\n,,\n",
    "other names": "Episode , Pos X,SPEED ,Note,Force,Reward,Done\n" + "".join(LINES[1:]),
    "spaces": CLEAN.replace(",", " , "),
    "a separator after each row": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"),
    "interleaved": "".join(LINES[place] for place in (0, 3, 1, 4, 2)),
    "other flags": CLEAN.replace("true", "YES").replace("false", "0", 1).replace("false", "FALSE"),
    "other numbers": CLEAN.replace("-1.5", "\N{MINUS SIGN}15E-1").replace("9,1.5", "9.0,+1.5"),
    "a note of two lines": CLEAN.replace(",b,", ',"b,\n""c""",'),
    "a note in another encoding": CLEAN.replace(",b,", ",é,").encode("cp1252"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_clean_files_episodes(name):
    assert read(SPELLINGS[name]) == EPISODES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1300.5", ""), "row 3, column 'speed' is blank"),
        (CLEAN.replace("1300.5", "n/a"), "row 3, column 'speed' holds 'n/a'"),
        (CLEAN.replace("1300.5", "NaN"), "row 3, column 'speed' holds 'NaN'"),
        (CLEAN.replace("0.25,2", "inf,2"), "row 3, column 'force' holds 'inf'"),
        (CLEAN.replace("0.25,2", ",2"), "row 3, column 'force' is blank"),
        (CLEAN.replace("-1.5,1", ","), "row 2, column 'force' is blank, which only the last"),
        (CLEAN.replace("true", "2"), "row 3, column 'done' holds '2', where true or false"),
        (CLEAN.replace("10,2.5", ",2.5"), "row 4, column 'episode' is blank"),
        (CLEAN + ",,,sensor failed,,,\n", "row 6, column 'pos_x' is blank"),
        ("Title\n\n" + "\n \n".join(LINES).replace(",d,2,4", ",d,2,x"), "row 15, column 'reward' holds 'x'"),
        ("Title\n\n" + CLEAN.replace(",c,", ",c,c,"), "row 6 has 8 cells, where 7"),
        (GERMAN.replace("3,5", "3.5"), "row 5, column 'pos_x' holds '3.5', where a number with ','"),
        (CLEAN.replace("speed", "sped"), "no column 'speed'. Did you mean 'sped'"),
        (CLEAN.replace("note", "speed"), "columns 3 and 4 are both 'speed'"),
        (CLEAN.encode("utf-16"), "dataset.encoding"),
        (LINES[0], "no rows below its header"),
        ("", "It is empty"),
    ],
)
def test_a_fault_is_named_by_its_place(text, message):
    with pytest.raises(InputError, match=f"log.csv.*{message}"):
        read(text)


def test_a_comma_that_has_two_readings_needs_the_setting():
    text, columns = 'x,a\n"1,234",1\n', {"obs": "x", "action": "a"}
    with pytest.raises(InputError, match=r"row 2, column 'x' holds '1,234'.*dataset.decimal"):
        read(text, **columns)
    assert read(text, **columns, decimal="comma")[0][0] == [[1.234]]
    assert read(text, **columns, decimal="point")[0][0] == [[1234]]
    assert read("x;a\n1.234;0,5\n", **columns)[0][0] == [[1234]]


def test_another_encoding_is_a_setting():
    assert read(CLEAN.encode("utf-16"), encoding="utf-16") == EPISODES


@pytest.mark.parametrize(
    "text",
    [
        "x,a,reward,terminated\n0,5,1,0\n1,6,2,1\n2,,,\n3,7,3,0\n4,,,\n",
        "x,a,reward,terminated\n0,5,1,0\n1,6,2,0\n2,,0,1\n3,7,3,0\n4,nan,nan,0\n",
    ],
)
def test_a_last_row_may_hold_the_final_observation_alone(text):
    assert read(text, obs="x", action="a") == [
        ([[0], [1], [2]], [[5], [6]], [1, 2], True),
        ([[3], [4]], [[7]], [3], False),
    ]


def test_a_jump_in_next_obs_or_a_truncation_ends_an_episode():
    episodes = read("x,a,x2,truncated\n0,5,1,0\n1,6,2,0\n7,7,8,1\n8,8,9,0\n", obs="x", action="a", next_obs="x2")
    assert [episode[0] for episode in episodes] == [[[0], [1], [2]], [[7], [8]], [[8], [9]]]
    assert {episode[2:] for episode in episodes} == {(None, False)}


@pytest.mark.parametrize("times", [("10", "9", "2"), ("2024-02-01 00:00", "2024-01-31T09:00:00.5", "2024-01-31")])
def test_rows_are_sorted_by_the_order_column(times):
    text = "t,x,a\n{},3,0\n{},2,0\n{},1,0\n"
    assert read(text.format(*times), obs="x", action="a", order="t")[0][0] == [[1], [2], [3]]
    with pytest.raises(InputError, match=r"rows 2 and 4 .* the same 't'"):
        read(text.format(*times[:2], times[0]), obs="x", action="a", order="t")


def test_vectors_that_python_printed_into_a_cell_are_read():
    text = 'x,a\n[ 1.  -2.5],"[1, 2]"\n"[3e-1\n 4]","[3,4]"\n[5 6],\n'
    assert read(text, obs="x", action="a") == [([[1, -2.5], [0.3, 4], [5, 6]], [[1, 2], [3, 4]], None, False)]


def test_parquet_lists_labels_and_flags_give_the_clean_files_episodes():
    columns = {
        "Episode": pa.array(["run 10", "run 9", "run 10", "run 9"]).dictionary_encode(),
        "x": pa.array([[3.5, 4], [1.5, 1300.5], [2.5, -1.125], [0.5, 1200.25]], pa.list_(pa.float32(), 2)),
        "a": [[2], [0.25], [1], [-1.5]],
        "reward": [4, 2, 3, 1],
        "terminated": [False, True, False, False],
        "time": pa.array([2**62 + 1, 2**62 + 1, 2**62, 2**62], pa.timestamp("ns")),
    }
    assert plain(read_parquet(columns, order="time")) == EPISODES


def test_nested_lists_keep_their_shape_and_type_and_a_ragged_one_is_named():
    images = np.arange(12).reshape(2, 2, 3).tolist()
    (episode,) = read_parquet({"x": pa.array(images, pa.list_(pa.list_(pa.uint8()))), "a": [1, None]})
    assert (episode.observations.tolist(), episode.observations.dtype, episode.actions.tolist()) == (
        images,
        "uint8",
        [[1]],
    )
    with pytest.raises(InputError, match="row 3, column 'x' holds a list of 1, and the rows before it lists of 2"):
        read_parquet({"x": [[1, 2], [3, 4], [5]], "a": [1, 2, 3]})
    with pytest.raises(InputError, match=r"row 2, column 'x' holds \[3, None\]"):
        read_parquet({"x": [[1, 2], [3, None]], "a": [1, 2]})


def test_files_hold_episodes_of_their_own_and_actions_are_integers_only_if_all_are_whole():
    Path("logs/more").mkdir(parents=True)
    pyarrow.parquet.write_table(pa.table({"episode": [1], "x": [1], "a": [1.0]}), "logs/day2.parquet")
    Path("logs/day10.CSV").write_text("episode,x,a\n1,2.5,2.0\n")
    Path("logs/more/day.csv.gz").write_bytes(gzip.compress(b"episode,x,a\n1,3,0.5\n"))
    Path("logs/notes.txt").write_text("Three days")
    for path, seen, dtype in (("logs/day*", [1, 2.5], np.int64), ("logs", [1, 2.5, 3], np.float64)):
        episodes = list(read_table(path, "x", "a"))
        assert [episode.observations.item() for episode in episodes] == seen
        assert all(episode.actions.dtype == dtype for episode in episodes)
    with pytest.raises(InputError, match="no CSV or Parquet file at logs/week"):
        list(read_table("logs/week*", "x", "a"))


def test_episodes_and_row_numbers_carry_over_between_batches(monkeypatch):
    monkeypatch.setattr(table_files, "_BATCH_BYTES", 64)
    text = "episode;x;a\n" + "".join(f"{row % 3};{row},5;0\n" + " \n" * (row % 7 == 0) for row in range(90))
    expected = [[[row + 0.5] for row in range(first, 90, 3)] for first in range(3)]
    assert [episode[0] for episode in read(text, obs="x", action="a")] == expected
    with pytest.raises(InputError, match=f"row {text.splitlines().index('2;80,5;0') + 1}, column 'x'"):
        read(text.replace("80,5", "?"), obs="x", action="a")
