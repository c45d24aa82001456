"""Features, labels and splits, against NumPy and pandas."""

import numpy as np
import pandas as pd
import pytest

from data_support import to_csv

ID = {"table": "t"}
RAW = {"type": "number", "transform": "none"}


def write_column(work, values, name="data.csv", **options):
    rows = [["x", "y"], *[[value, i % 2] for i, value in enumerate(values)]]
    work.write(name, to_csv(rows, **options))


@pytest.mark.parametrize("transform", ["standardize", "log"])
def test_numbers_are_scaled_by_the_training_rows_alone(work, transform):
    values = np.random.default_rng(0).normal(3, 10, 50)
    write_column(work, [*values[:40], ""])
    write_column(work, values[40:], "test.csv")
    feature = {"type": "number", "transform": transform, "missing_flag": True}
    found = work.values(feature, test="test.csv")
    if transform == "log":
        values = np.sign(values) * np.log1p(abs(values))
    assert found.pop(40) == [0, 1]
    expected = (values - values[:40].mean()) / values[:40].std()
    np.testing.assert_allclose(found, np.stack([expected, np.zeros(50)], 1), atol=1e-6)


@pytest.mark.parametrize(
    ("cells", "delimiter", "settings", "expected"),
    [
        (["1,234", "2,5"], ";", {}, [1.234, 2.5]),
        (["1,234", "1,234,567"], ",", {}, [1234, 1234567]),
        (["1.234", "1.234,5"], ";", {}, [1234, 1234.5]),
        (["1.234", "2"], ",", {}, [1.234, 2]),
        (["1,234", "2"], ",", {}, [1234, 2]),
        (["1,234", "2"], ";", {"decimal": ","}, [1.234, 2]),
        (["1 234,5 €", "1,5e3"], ";", {}, [1234.5, 1500]),
        (["1'234.5", "+.5", "\u22122", "yes"], ",", {}, [1234.5, 0.5, -2, 1]),
    ],
)
def test_spellings_of_numbers(work, cells, delimiter, settings, expected):
    write_column(work, cells, delimiter=delimiter)
    np.testing.assert_allclose(np.ravel(work.values(RAW, **settings)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("feature", "cells", "message"),
    [
        (RAW, ["2", "1,234"], '"1,234" is ambiguous; set data.decimal'),
        (RAW, ["2", "1.234"], '"1.234" is ambiguous; set data.decimal'),
        (RAW, ["1.5", "2,5"], '"2,5" is not written like'),
        (RAW, ["1", "12 kg"], '"12 kg" is not a finite number'),
        (RAW, ["1", "inf"], '"inf" is not a finite number'),
        (RAW, ["1", "1e99"], '"1e99" is too large'),
        ({"type": "date", **ID}, ["", "01/02/2024"], '"01/02/2024" is ambiguous'),
        ({"type": "date", **ID}, ["", "2023-02-29"], '"2023-02-29" is not a date'),
        ({"weight_separator": ":", **ID}, ["a:1", "a:b"], '"a:b" has the weight "b"'),
    ],
)
def test_a_bad_value_is_named_with_its_place(work, feature, cells, message):
    write_column(work, cells, delimiter=";")
    assert f'data.csv, line 3, column "x": {message}' in work.refusal({"x": feature})


def test_buckets_do_not_collapse_on_a_column_of_mostly_zeros(work):
    write_column(work, [0] * 900 + list(range(1, 101)) + [""])
    buckets = pd.Series(work.values({"type": "buckets", "buckets": 4, **ID}))
    assert buckets.value_counts(sort=False).tolist() == [900, 25, 25, 25, 25, 1]
    assert buckets.iloc[-1] == "x=missing"


def test_dates(work):
    times = pd.date_range("1999-12-01", periods=60, freq="3037h")
    patterns = [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y%m%d%H%M%S",
        "%d.%m.%Y %H:%M",
        "%d/%m/%y %H:%M:%S",
        "%m/%d/%Y %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%B %d, %Y %H:%M",
    ]
    spellings = [times.strftime(pattern) for pattern in patterns]
    spellings.append([int(t.timestamp() * 1000) for t in times])
    spellings.append((times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1))
    for i, spelling in enumerate(spellings):
        write_column(work, spelling, f"parts/{i}.csv")
    pd.DataFrame({"x": times, "y": 0}).to_parquet(work.folder / "parts" / "timestamps.parquet")

    parts = ["year", "month", "day", "weekday", "hour"]
    values = [(t.year, t.month, t.day, t.isoweekday(), t.hour) for t in times]
    expected = [[f"{p}={value}" for p, value in zip(parts, row, strict=True)] for row in values]
    found = work.values({"type": "date", "parts": parts, **ID}, train="parts")
    assert found == expected * (len(spellings) + 1)


def test_the_vocabulary_counts_training_rows_only(work):
    work.write("data.csv", "x,y,s\na,1,train\na,0,train\nb,1,train\nb,1,valid\nc,0,test\n")
    found = work.values(ID, tables={"t": {"min_count": 2}}, split="s")
    assert found == ["a", "a", "<unseen>", "<unseen>", "<unseen>"]


@pytest.mark.parametrize("min_count", [1, 2])
def test_ids_are_counted_across_the_blocks_of_a_file(work, min_count):
    first = [("often", "train")] * 2 + [("late", "train"), ("once", "train"), ("held", "valid")]
    filler = [("often", "train")] * 3000
    rows = [[x, i % 2, s, "-" * 1000] for i, (x, s) in enumerate([*first, *filler, first[2]])]
    work.write("data.csv", to_csv([["x", "y", "s", "wide"], *rows]))
    found = work.values(ID, tables={"t": {"min_count": min_count}}, split="s")
    assert set(found) == {"often", "late", "<unseen>", *["once"] * (min_count == 1)}
    assert found.count("<unseen>") == min_count


def test_hashed_ids_are_stable_and_spread(work):
    write_column(work, [*range(1000), *range(1000)])
    rows = np.array(work.values(ID, tables={"t": {"hash_buckets": 10}}), dtype=int)
    assert (rows[:1000] == rows[1000:]).all()
    assert len(np.bincount(rows)) == 10
    assert np.bincount(rows[:1000]).min() > 60


def test_crosses_and_weights(work):
    work.write("data.csv", "a,b,bag,w,pairs,n,y\n1,23,p|q,2|0.5,p:2 q,3,1\n12,3,,,,0.5,0\n")
    features = {
        "cross": {"type": "cross", "columns": ["a", "b"], **ID},
        "bag": {"weights": "w", **ID},
        "pairs": {"separator": " ", "weight_separator": ":", **ID},
    }
    first, second = work.preview(features, weight="n")
    assert first["features"].pop("cross") != second["features"].pop("cross")
    assert first["features"] == {"bag": [["p", 2], ["q", 0.5]], "pairs": [["p", 2], ["q", 1]]}
    assert second["features"] == {"bag": [], "pairs": []}
    assert (first["weight"], second["weight"]) == (3, 0.5)


def test_a_history_holds_only_earlier_training_items(work):
    random = np.random.default_rng(0)
    columns = {"user": 5, "item": 20, "time": 40, "y": 2}
    frame = pd.DataFrame({name: random.integers(size, size=300) for name, size in columns.items()})
    frame.to_csv(work.folder / "data.csv", index_label="row")
    features = {
        "row": RAW,
        "past": {"type": "history", "column": "item", "user": "user", "length": 4, **ID},
    }
    rows = work.preview(features, time="time", valid=0.3)
    positions = [int(row["features"]["row"][0]) for row in rows]
    train = frame.iloc[[p for p, r in zip(positions, rows, strict=True) if r["split"] == "train"]]
    for position, row in zip(positions, rows, strict=True):
        this = frame.iloc[position]
        earlier = train[(train.user == this.user) & (train.time < this.time)]
        latest = earlier.sort_values("time", kind="stable").item[::-1][:4]
        assert row["features"]["past"] == [str(item) for item in latest]


def split_values(work, **settings):
    splits = {"train": [], "valid": [], "test": []}
    for row in work.preview({"x": RAW}, **settings):
        splits[row["split"]] += row["features"]["x"]
    return splits


def test_random_splits_have_exact_sizes_and_follow_their_seed(work):
    write_column(work, range(5000))
    splits = split_values(work, valid=0.1, test=0.2)
    assert [len(rows) for rows in splits.values()] == [3500, 500, 1000]
    assert sorted(value for rows in splits.values() for value in rows) == list(range(5000))
    assert np.mean(splits["valid"]) == pytest.approx(2500, abs=200)
    assert splits != split_values(work, valid=0.1, test=0.2, seed=1)


def test_a_split_by_time_holds_out_the_latest_rows(work):
    write_column(work, np.random.default_rng(0).permutation(100))
    splits = split_values(work, valid=0.1, test=0.2, time="x", split_by_time=True)
    assert sorted(splits["valid"]) == list(range(70, 80))
    assert sorted(splits["test"]) == list(range(80, 100))


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (["ham", "spam", "ham"], {}, [0, 1, 0]),
        (["ham", "spam", "ham"], {"positive": "ham"}, [1, 0, 1]),
        (["1", "-1", "1.0"], {}, [1, 0, 1]),
        (["3", "4", "4.5"], {"threshold": 4}, [0, 1, 1]),
        (["-", "+", "+"], {}, [0, 1, 1]),
        (["N", "y", "TRUE", "n", "0"], {}, [0, 1, 1, 0, 0]),
        (["1", "", "NA", "0"], {"skip_unlabeled": True, "missing_in": {"y": "NA"}}, [1, 0]),
        (["2.0", "b", "2"], {"loss": "cross_entropy"}, ["2", "b", "2"]),
        (["2.5", "-1"], {"loss": "mean_squared_error"}, [2.5, -1]),
    ],
)
def test_labels(work, cells, settings, expected):
    work.write("data.csv", to_csv([["x", "y"], *[["a", cell] for cell in cells]]))
    assert [row["label"] for row in work.preview({"x": ID}, **settings)] == expected
    assert ("skipped 2 rows" in work.stderr) == ("skip_unlabeled" in settings)


@pytest.mark.parametrize(
    ("last_row", "settings", "message"),
    [
        ("a,,train", {}, "data.skip_unlabeled"),
        ("a,2,train", {}, '"2" is a third label'),
        ("a,2,test", {"split": "s", "loss": "cross_entropy"}, "training never saw"),
        ("a,1,tset", {"split": "s"}, "is not train, valid or test"),
        ("-1,1,train", {"weight": "x"}, "negative weight"),
    ],
)
def test_a_bad_row_names_its_line(work, last_row, settings, message):
    work.write("data.csv", f"x,y,s\n1,0,train\n2,1,train\n{last_row}\n")
    refusal = work.refusal({"x": ID}, **settings)
    assert "data.csv, line 4" in refusal
    assert message in refusal


def test_an_unseen_label_in_a_test_file_names_its_line(work):
    work.write("data.csv", "x,y\na,cat\nb,dog\n")
    work.write("test.csv", "x,y\na,cat\nb,eel\n")
    refusal = work.refusal({"x": ID}, loss="cross_entropy", test="test.csv")
    assert 'test.csv, line 3, column "y": "eel"' in refusal
