"""Data as pandas, Spark and event logs export it."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import torch

import sparseloom as sl

ID = {"table": "t"}


@pytest.mark.parametrize("other", [np.nan, 0.5, 1e30, np.inf])
def test_a_whole_float_is_its_digits_whatever_else_the_column_holds(work, other):
    pq.write_table(pa.table({"x": [12345679024.0, other], "y": [0, 1]}), "data.csv")
    assert work.values(ID)[0] == "12345679024"


@pytest.mark.parametrize("trains_on", ["csv", "parquet"])
def test_an_id_column_with_gaps_gives_the_same_rows_from_csv_and_parquet(work, trains_on):
    frame = pd.DataFrame({"x": [1024, None, 7], "y": [0, 1, 0]})
    frame.to_csv("rows.csv", index=False)
    frame.to_parquet("rows.parquet")
    other = "parquet" if trains_on == "csv" else "csv"
    values = work.values(ID, train=f"rows.{trains_on}", test=f"rows.{other}")
    assert values[3:] == values[:3]


@pytest.mark.parametrize("kind", ["parquet", "csv"])
@pytest.mark.parametrize("columns", [["x"], ["y", "x"]])
def test_partitions_are_columns(work, kind, columns):
    table = pa.table({"x": ["New York", "a/b+c", None] * 2, "z": range(6), "y": [0, 1] * 3})
    pyarrow.dataset.write_dataset(
        table, "parts", format=kind, partitioning=columns, partitioning_flavor="hive"
    )
    rows = work.preview({"x": ID, "z": ID}, train="parts")
    found = sorted((int(row["features"]["z"]), row["features"]["x"], row["label"]) for row in rows)
    assert found == [(row["z"], row["x"] or "", row["y"]) for row in table.to_pylist()]
    assert "x" in json.loads(work.run("init", "parts", "--label", "y"))["features"]


def test_renaming_a_partition_rebuilds_the_cache(work):
    part = work.write("parts/x=a/0.csv", "z,y\n1,0\n2,1\n")
    assert work.values(ID, train="parts", cache="cache") == ["a", "a"]
    part.parent.rename("parts/x=b")
    assert work.values(ID, train="parts", cache="cache") == ["b", "b"]


@pytest.mark.parametrize(("folder", "status"), [("x", 2), ("z", 0), ("unread", 0)])
def test_resuming_minds_only_the_partitions_that_are_read(work, folder, status):
    part = work.write(f"parts/{folder}=a/0.csv", "z,y\n1,0\n2,1\n")
    config = work.configure({"x" if folder == "x" else "z": ID}, train="parts")
    work.run("train", config, "--out", "run")
    part.parent.rename(f"parts/{folder}=b")
    work.run("train", config, "--out", "run", "--resume", status=status)
    assert ("the data in data.train has changed" in work.stderr) == (status == 2)


def test_the_members_of_structs_are_columns(work):
    users = [{"id": 7, "seen": {"items": [1, 2]}}, None, {"id": 8, "seen": None}]
    pq.write_table(pa.table({"y": [0, 1, 0], "user": users}), "data.csv")
    assert work.values(ID | {"column": "user.id"}) == ["7", "", "8"]
    assert work.values(ID | {"column": "user.seen.items"}) == [["1", "2"], [], []]


def test_a_column_that_cannot_be_text_is_named_with_a_way_out(work):
    pq.write_table(pa.table({"x": [[{"a": 1}], []], "y": [0, 1]}), "data.csv")
    work.run("init", "data.csv", "--label", "y", status=2)
    assert 'column "x": holds struct' in work.stderr
    assert "--ignore" in work.stderr


def test_a_key_may_first_come_far_down_or_be_respelled(work):
    lines = [json.dumps({"a_b": "ab"[i % 2] * 200, "y": i % 3 % 2}) for i in range(12_000)]
    work.write("data.jsonl", "\n".join([*lines, '{"aB": "c", "x": "late", "y": 0}']))
    assert list(json.loads(work.run("init", "data.jsonl", "--label=y", "--quick"))["features"]) == [
        "a_b",
        "x",
    ]
    rows = work.preview({"x": ID, "a_b": ID}, train="data.jsonl")
    assert rows[-1]["features"] == {"x": "late", "a_b": "c"}


def test_load_takes_untidy_columns(work):
    work.write("data.csv", "x,y\n" + "1000,0\nguest,1\n,0\n7,1\n" * 4)
    work.run("train", work.configure({"x": ID}), "--out", "run")
    run = sl.load("run")
    expected = run.predict("data.csv")[:4]
    assert len(expected.unique()) == 4
    frame = pd.DataFrame({"x": [1000, "guest", np.nan, 7], "unused": [1, "a", {}, 2.5]})
    for data in [frame, frame.set_index("x"), frame.to_dict("records"), frame.to_dict("list")]:
        assert torch.equal(run.predict(data), expected)
    assert torch.equal(run.predict({"x": torch.tensor([1000, 7])}), expected[[0, 3]])
    assert torch.equal(run.predict({"x": list(torch.tensor([1000, 7]))}), expected[[0, 3]])
    with pytest.raises(ValueError, match="several columns called 'x'"):
        run.predict(frame[["x", "x"]])


@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda bags: list(torch.tensor(bags))])
def test_load_takes_bags_as_arrays(work, form):
    work.write("data.csv", "x,y\n" + "1|2,0\n3|4,1\n" * 4)
    work.run("train", work.configure({"x": ID | {"separator": "|"}}), "--out", "run")
    run = sl.load("run")
    assert torch.equal(run.predict({"x": form([[1, 2], [3, 4]])}), run.predict("data.csv")[:2])
