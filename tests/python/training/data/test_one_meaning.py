"""A value means one thing, whichever format and type it comes in."""

import datetime
import json
import random
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import sparseloom as sl
from data_support import to_csv

ID = {"table": "t"}
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
INDIA = datetime.timezone(datetime.timedelta(hours=5, minutes=30))


def milliseconds(time):
    return (time - EPOCH) // datetime.timedelta(milliseconds=1)


def typed(kind, convert=lambda value: value):
    return lambda values: pa.array([None if v is None else convert(v) for v in values], kind)


def written(convert):
    return typed(pa.string(), convert)


# For each column: how to draw a value, and the types that can hold it.
WHOLE = [
    *map(typed, [pa.int32(), pa.int64(), pa.uint64(), pa.float64(), pa.float32()]),
    typed(pa.decimal128(20, 0), Decimal),
    typed(pa.decimal128(38, 18), Decimal),
    typed(pa.decimal256(50, 2), Decimal),
    *map(written, [str, "{}.0".format, "{:.8E}".format]),
    lambda values: written(str)(values).dictionary_encode(),
]
COLUMNS = {
    "user": (lambda r: r.choice([0, 7, 100, 12_345_678]), WHOLE),
    "item": (lambda r: r.randrange(20), WHOLE),
    "long": (
        lambda r: 2**64 - r.randrange(1, 4),
        [typed(pa.uint64()), typed(pa.decimal128(25, 2), Decimal), written(str)],
    ),
    "word": (
        lambda r: r.choice(["NA", "None", "007", "1e3", "é, ü", "-"]),
        [typed(pa.string()), typed(pa.large_string()), typed(pa.string_view())],
    ),
    "key": (
        lambda r: uuid.UUID(int=r.randrange(4) * 3**79),
        [
            typed(pa.uuid(), lambda v: v.bytes),
            typed(pa.binary(16), lambda v: v.bytes),
            written(str),
        ],
    ),
    "flag": (lambda r: r.random() < 0.5, [typed(pa.bool_()), written(str)]),
    "price": (
        lambda r: Decimal(r.randrange(-20, 20)) / 10,
        [
            typed(pa.float64(), float),
            typed(pa.float32(), float),
            typed(pa.decimal128(38, 18)),
            written(str),
        ],
    ),
    "tags": (
        lambda r: [r.randrange(5) for _ in range(r.randrange(4))],
        [
            *(typed(pa.list_(kind)) for kind in [pa.int8(), pa.float64()]),
            typed(pa.large_list(pa.string()), lambda bag: [f"{tag}.0" for tag in bag]),
            written(lambda bag: "|".join(map(str, bag))),
            *map(
                written, [str, lambda bag: str(np.array(bag)), lambda bag: f"{{{str(bag)[1:-1]}}}"]
            ),
        ],
    ),
    "t": (
        lambda r: EPOCH + datetime.timedelta(milliseconds=r.randrange(16 * 10**11, 17 * 10**11)),
        [
            *(typed(pa.timestamp(unit)) for unit in ["ms", "us", "ns"]),
            typed(pa.timestamp("us", "+05:30")),
            typed(pa.int64(), milliseconds),
            typed(pa.int64(), lambda time: milliseconds(time) * 10**6),
            typed(pa.float64(), lambda time: milliseconds(time) / 1000),
            written(lambda time: time.astimezone(INDIA).isoformat()),
        ],
    ),
    "y": (lambda r: r.randrange(2), [*WHOLE, typed(pa.bool_(), bool)]),
}
FEATURES = {
    **dict.fromkeys(["user", "long", "word", "key", "flag"], ID),
    "hashed": {"column": "item", "table": "h"},
    "pair": {"type": "cross", "columns": ["user", "item"], **ID},
    "past": {"type": "history", "column": "item", "user": "user", **ID},
    "tags": {"type": "bag", **ID},
    "price": {"type": "number", "missing_flag": True},
    "band": {"type": "buckets", "column": "price", **ID},
    "t": {"type": "date", "parts": ["year", "month", "day", "hour"], **ID},
}


def as_json(value):
    return str(value) if isinstance(value, Decimal) else json.dumps(value, default=text_of)


def text_of(value):
    if isinstance(value, list):
        return "|".join(map(str, value))
    return (
        "" if value is None else str(uuid.UUID(bytes=value) if isinstance(value, bytes) else value)
    )


def write(work, table, kind):
    rows = table.to_pylist()
    if kind == "parquet":
        pq.write_table(table, "data.csv")
    elif kind == "csv":
        work.write("data.csv", to_csv([rows[0], *(map(text_of, row.values()) for row in rows)]))
    else:
        pairs = ((f'"{name}": {as_json(value)}' for name, value in row.items()) for row in rows)
        work.write("data.csv", "".join("{" + ", ".join(row) + "}\n" for row in pairs))


@pytest.mark.parametrize("seed", range(3))
def test_a_table_gives_the_same_rows_in_every_format_and_type(work, seed):
    r = random.Random(seed)
    values = {
        name: [None if name not in "ty" and r.random() < 0.1 else draw(r) for _ in range(60)]
        for name, (draw, _) in COLUMNS.items()
    }
    orders = {name: r.sample(types, len(types)) for name, (_, types) in COLUMNS.items()}
    expected = None
    for turn in range(max(map(len, orders.values()))):
        table = pa.table({k: types[turn % len(types)](values[k]) for k, types in orders.items()})
        for kind in ["csv", "json", "parquet"]:
            # As Python's floats, those of float32 get digits that they never had.
            exact = table if kind == "parquet" else without_float32(table)
            write(work, exact, kind)
            rows = work.preview(FEATURES, time="t", tables={"h": {"hash_buckets": 1000}})
            expected = expected or rows
            assert rows == expected, (kind, table.schema)
    for name in ["user", "long", "word", "key"]:
        assert [row["features"][name] for row in expected] == list(map(text_of, values[name]))
    assert [row["label"] for row in expected] == values["y"]


def without_float32(table):
    def widen(column):
        is_narrow = column.type == pa.float32()
        return (
            pa.array(column.to_numpy().astype(str).astype(float), from_pandas=True)
            if is_narrow
            else column
        )

    return pa.table([widen(column) for column in table.columns], table.column_names)


def write_column(work, name, column, cells, **options):
    other = "xy".replace(column, "")
    rows = [[column, other], *([cell, i % 2] for i, cell in enumerate(cells))]
    work.write(name, to_csv(rows, **options))


def test_a_whole_number_is_one_id_across_parts(work):
    write_column(work, "parts/1.csv", "x", ["7", "07", "7.5", "0"])
    write_column(work, "parts/2.csv", "x", ["7.0", "7.00", "-0.0", "1e+16"])
    write_column(work, "parts/3.csv", "x", ["7,0", "7.000", "7,5"], delimiter=";")
    expected = ["7", "07", "7.5", "0", "7", "7", "0", str(10**16), "7", "7.000", "7,5"]
    assert work.values(ID, train="parts") == expected
    work.train(work.configure({"x": ID}, train="parts"))
    assert sorted(sl.load("run").table("t")[0]) == sorted({*expected, "<unseen>"})


def test_nodes_and_padding_follow_the_same_rule(work):
    work.write("data.csv", "n,x,y\n1.0,0.0,0\n2,5,1\n")
    work.write("edges.csv", "1,2.0\n")
    tables = {"t": {"padding_id": 0, "unseen_rate": 0}}
    work.train(work.configure({"x": ID}, tables, graph={"edges": "edges.csv", "node": "n"}))
    assert sl.load("run").table("t")[0] == ["<unseen>", "0", "5"]


def test_namibia_is_a_country(work):
    write_column(work, "data.csv", "x", ["NA", "DE", ""] * 10)
    assert work.values(ID)[:3] == ["NA", "DE", ""]
    assert work.values(ID, missing=["NA"])[:3] == ["", "DE", ""]
    write_column(work, "data.csv", "x", ["NA", "", ""] * 10)
    assert "x" in json.loads(work.run("init", "data.csv", "--label=y"))["features"]


@pytest.mark.parametrize("listed", [{"missing": ["-999"]}, {"missing_in": {"X": ["-999.0"]}}])
def test_a_listed_missing_number_is_missing_in_any_type(work, listed):
    write_column(work, "parts/1.csv", "x", ["-999", "-999.0", "1"])
    pd.DataFrame({"x": [-999.0, 2], "y": 0}).to_parquet("parts/2.parquet")
    found = work.values({"type": "number", "transform": "none"}, train="parts", **listed)
    assert found == [[0], [0], [1], [0], [2]]


@pytest.mark.parametrize(
    "classes", [["None", "Mild", "Severe"], ["F", "M", "N"], ["F", "N"], ["-", "+"], list("TFYN")]
)
def test_classes_are_never_merged(work, classes):
    labels = classes * 30
    config = work.init(pd.DataFrame({"x": [f"x{y}" for y in labels], "y": labels}), "--keep=x")
    assert config["loss"] == ("cross_entropy" if len(classes) > 2 else "binary_cross_entropy")
    assert work.train(config, "--set=train.epochs=20")["valid"]["accuracy"] == 1
    said = sl.load("run").predict({"x": [f"x{y}" for y in classes]})
    assert said == classes if len(classes) > 2 else sorted(said.round().tolist()) == [0, 1]
    if len(classes) > 2:
        assert "is a third label" in work.refusal({"x": ID})


def test_na_among_numbers_is_no_class(work):
    config = work.init(pd.DataFrame({"x": list("ab") * 30, "y": ["0", "1", "NA"] * 20}))
    assert config["loss"] == "binary_cross_entropy"
    assert "skipped 20 rows with no label" in work.stderr


def test_a_regression_keeps_the_digits_of_large_labels(work):
    x = np.random.default_rng(0).uniform(0, 100, 600)
    pd.DataFrame({"x": x, "y": 1_700_000_000 + x}).to_csv("data.csv", index=False)
    config = work.configure({"x": {"type": "number"}}, loss="mean_squared_error", valid=0.2)
    assert work.train(config, "--set=train.schedule=linear")["valid"]["rmse"] < 1
    work.run("predict", "run", "--data=data.csv", "--output=said.csv")
    for said in [pd.read_csv("said.csv").prediction, sl.load("run").predict("data.csv").numpy()]:
        assert abs(said - 1_700_000_000 - x).max() < 2


def test_rows_of_weight_0_leave_no_trace(work):
    r = np.random.default_rng(0)
    columns = {"x": r.integers(9, size=90), "n": r.normal(size=90), "y": r.integers(2, size=90)}
    frame = pd.DataFrame(columns | {"t": range(90), "w": 1})
    ghosts = frame[::3].assign(x=range(30), n=1e6, y=5, w=0)
    features = {
        "x": ID,
        "n": {"type": "number"},
        "past": {"type": "history", "column": "n", "user": "x", **ID},
    }
    results = []
    for rows in [frame, pd.concat([ghosts, frame]).sort_values("t")]:
        rows.to_csv("data.csv", index=False)
        config = work.configure(features, weight="w", time="t", valid=0.2)
        results.append((work.train(config, "--overwrite"), sl.load("run").predict(frame).tolist()))
    assert results[0] == results[1]
    assert "skipped 30 rows of weight 0" in work.stderr


def years(work):
    return [row[0] for row in work.values({"type": "date", "parts": "year", **ID})]


def test_sparks_old_timestamps_reach_the_year_9999(work):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(1500, 1, 1)]
    table = pa.table({"x": pa.array(times, pa.timestamp("us")), "y": [0, 1]})
    pq.write_table(table, "data.csv", use_deprecated_int96_timestamps=True, store_schema=False)
    assert years(work) == ["year=9999", "year=1500"]


def test_milliseconds_around_1970_are_not_taken_for_seconds(work):
    born = pd.to_datetime(["1950-05-01", "1969-12-01", "1970-01-01", "1970-02-01", "1972-03-01"])
    write_column(work, "data.csv", "x", born.as_unit("ms").astype("int64"))
    assert years(work) == [f"year={day.year}" for day in born]


def test_a_far_date_does_not_change_the_unit_of_the_others(work):
    write_column(work, "data.csv", "x", [1_700_000_000] * 3 + [32_503_680_000, 253_402_214_400])
    assert years(work) == ["year=2023"] * 3 + ["year=3000", "year=9999"]


def test_a_decimal_is_the_id_that_its_csv_has(work):
    pq.write_table(pa.table({"x": [Decimal("1.50"), Decimal("2.00")], "y": [0, 1]}), "data.csv")
    assert work.values(ID) == ["1.50", "2"]


def test_init_reads_the_nulls_of_r_and_mysql(work):
    frame = pd.DataFrame({"shop_id": ["1", "2", "NA", "3"] * 15, "y": ["cat", "dog", "\\N"] * 20})
    assert work.init(frame)["data"]["missing_in"] == {"shop_id": ["NA"], "y": ["\\N"]}


def test_a_row_that_is_skipped_needs_no_weight(work):
    work.write("data.csv", "x,y,w\na,0,1\nb,,\nc,1,2\n")
    assert work.values(ID, weight="w", skip_unlabeled=True) == ["a", "c"]


def test_a_file_that_is_marked_as_utf8_is_not_read_in_another_encoding(work):
    work.write("data.csv", "n,x,y\n1,é,0\n2,b,1\n".encode("utf-8-sig"))
    assert "is marked as UTF-8" in work.refusal({"x": ID}, encoding="WINDOWS-1252")


@pytest.mark.parametrize(("clock", "hours"), [(None, [4, 3]), ("local", [23, 23])])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_date_feature_goes_by_utc_or_by_the_local_clock(work, clock, hours, kind):
    times = pd.to_datetime(["2024-01-05 23:30", "2024-07-05 23:30"]).tz_localize("America/New_York")
    getattr(pd.DataFrame({"x": times, "y": [0, 1]}), f"to_{kind}")("data.csv", index=False)
    found = work.values({"type": "date", "parts": "hour", "clock": clock, **ID})
    assert found == [[f"hour={hour}"] for hour in hours]


def test_a_column_whose_every_comma_has_two_readings_is_refused(work):
    write_column(work, "data.csv", "x", ["1,234", "5,678"])
    assert "data.decimal" in work.refusal({"x": {"type": "number"}})


@pytest.mark.parametrize("transform", ["standardize", "none"])
def test_no_prediction_is_nan(work, transform):
    a, b = np.random.default_rng(0).normal(scale=0.01, size=(2, 40))
    pd.DataFrame({"a": a, "b": b, "y": [0, 1] * 20}).to_csv("data.csv", index=False)
    features = {"x": {"type": "number", "columns": ["a", "b"], "transform": transform}}
    product = {"name": "joined", "type": "cross", "inputs": ["x"]}
    work.train(work.configure(features), f"--set=model.0={json.dumps(product)}")
    work.write("new.csv", "a,b,y\n" + "0,0,1\n" * 5000 + "\n3e38,-3e38,0\n")
    for command in (["predict", "--output=said.csv"], ["eval"]):
        work.run(*command, "run", "--data=new.csv", status=2)
        assert "new.csv, line 5003" in work.stderr
    assert not (work.folder / "said.csv").exists()
    assert torch.isfinite(sl.load("run").predict({"a": [1e3], "b": [-1e3]})).all()
