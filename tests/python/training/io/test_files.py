"""A file as people really save it reads like a clean one, and a broken one names its fault."""

import bz2
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparseloom as sl
from data_support import to_csv
from support import real_data

HEADER = ["user_id", "city", "tags", "price", "y"]
ROWS = [
    ["007", "Zürich", "a|b", "1234.5", "1"],
    ["7", 'The "Big", Apple', "", "0.25", "0"],
    ["18446744073709551615", "two\nlines", "b", "", "0"],
    ["18446744073709551614", "", "c|a", "-3", "1"],
]
FEATURES = {
    "user_id": {"table": "users"},
    "city": {"table": "cities"},
    "tags": {"table": "tags", "separator": "|"},
    "price": {"type": "number", "transform": "none"},
}
EXPECTED = [
    {
        "split": "train",
        "features": {
            "user_id": user,
            "city": city,
            "tags": tags.split("|") if tags else [],
            "price": [float(price or 0)],
        },
        "label": float(y),
    }
    for user, city, tags, price, y in ROWS
]
CLEAN = to_csv([HEADER, *ROWS])
RECORDS = [
    {
        "user_id": user,
        "city": city or None,
        "tags": tags.split("|") if tags else [],
        "price": float(price) if price else None,
        "y": y == "1",
    }
    for user, city, tags, price, y in ROWS
]
ID = {"x": {"table": "t"}}


def respelled(column, values, **options):
    at = HEADER.index(column)
    rows = [[*row[:at], value, *row[at + 1 :]] for row, value in zip(ROWS, values, strict=True)]
    return to_csv([HEADER, *rows], **options)


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


FORMS = {
    "clean": CLEAN,
    "tabs": to_csv([HEADER, *ROWS], delimiter="\t"),
    "pipes": to_csv([HEADER, *ROWS], delimiter="|"),
    "all quoted": to_csv([HEADER, *ROWS], quoting=1),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "title": "Sales, by city\nExported 2024-01-01,,,,\n\n" + CLEAN,
    "blank rows": to_csv([[], HEADER, ROWS[0], [], [""] * 5, ["  "], *ROWS[1:], [], []]),
    "joined files": to_csv([HEADER, *ROWS[:2]]) + "\ufeff" + to_csv([HEADER, [], *ROWS[2:]]),
    "loose header": to_csv([[" User ID", "CITY ", "Tags", "Price", "Y"], *ROWS]),
    "other order": to_csv([row[::-1] for row in [HEADER, *ROWS]]),
    "separator ends rows": to_csv([HEADER, *[[*row, ""] for row in ROWS]]),
    "decimal commas": respelled("price", ["1.234,5", "0,25", "", "-3"], delimiter=";"),
    "thousands": respelled("price", ["$1,234.50", "25%", "N/A", "(3)"]),
    "missing spellings": respelled("price", ["1234.5", "0.25", "NULL", "-3"]),
    "yes and no": respelled("y", ["Yes", "no", "FALSE", "true"]),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "json lines": "\n".join(map(json.dumps, RECORDS)),
    "json lines with NaN": "\n".join(map(json.dumps, RECORDS)).replace("null", "NaN"),
    "json lines, gzip": gzip.compress("\r\n\r\n".join(map(json.dumps, RECORDS)).encode()),
    "parquet": parquet(pa.Table.from_pylist(RECORDS), row_group_size=3),
}


def test_every_form_gives_the_same_rows(work):
    names = [work.write(form, content).name for form, content in FORMS.items()]
    rows = iter(work.preview(FEATURES, train=names))
    found = {form: [next(rows) for _ in ROWS] for form in FORMS}
    assert found == dict.fromkeys(FORMS, EXPECTED)
    assert next(rows, None) is None


@pytest.mark.parametrize("path", ["parts", "parts/part-*"])
def test_parts_are_read_in_natural_order_whatever_their_format(work, path):
    work.write("parts/part-2.csv", to_csv([HEADER, *ROWS[:2]]))
    work.write("parts/part-3.csv", "")
    work.write("parts/part-10.parquet", parquet(pa.Table.from_pylist(RECORDS[2:])))
    work.write("parts/_SUCCESS", "done")
    assert work.preview(FEATURES, train=path) == EXPECTED


@pytest.mark.parametrize("separator", ["\t", "::", " "])
def test_headerless(work, separator):
    work.write("data.csv", "".join(separator.join(row) + "\n" for row in ["a51", "b60", "c70"]))
    assert work.values({"table": "t"}, columns=["x", "other", "y"]) == ["a", "b", "c"]


def test_given_columns_choose_between_separators(work):
    work.write("data.csv", "a,b\t5\t1\nc,d\t6\t0\n")
    assert work.values({"table": "t"}, columns=["x", "other", "y"]) == ["a,b", "c,d"]


def test_raw_criteo(work):
    path = real_data("criteo/raw_sample.tsv")
    columns = ["y", *(f"c{i}" for i in range(38)), "x"]
    expected = [line.split("\t")[-1] for line in path.read_text().splitlines()]
    assert work.values({"table": "t"}, train=str(path), columns=columns) == expected


def test_an_id_is_the_same_row_from_csv_and_parquet(work):
    work.write("data.csv", "x,y\n7,0\n1234567890,1\n")
    ids = pa.array([1234567890, 7])
    columns = [ids.cast(kind) for kind in (pa.int32(), pa.uint64(), pa.float64(), pa.string())]
    for i, column in enumerate([*columns, columns[-1].dictionary_encode()]):
        work.write(f"test/{i}.parquet", parquet(pa.table({"x": column, "y": [1, 0]})))
    assert work.values({"table": "t"}, test="test")[2:] == ["1234567890", "7"] * 5


def test_a_list_column_is_a_bag_without_being_told(work):
    work.write("data.csv", parquet(pa.table({"x": [[1, 2], None, [2]], "y": [0, 1, 0]})))
    assert work.values({"table": "t"}) == [["1", "2"], [], ["2"]]


def test_json_keeps_long_ids_and_reads_nested_keys(work):
    work.write("data.csv", '{"a": {"b": 123456789012345678901234}, "y": 1}\n{"y": 0}\n')
    assert work.values({"table": "t", "column": "a.b"}) == ["123456789012345678901234", ""]


def test_lines_are_counted_across_blocks_blank_rows_and_quoted_breaks(work):
    text = "x,y\r\n" + '"é\r\nb",1\r\n\r\n  \r\nc,0\r\n' * 120_000
    work.write("data.csv", text + "d,\r\n")
    assert 'line 600002, column "y"' in work.refusal(ID)


BROKEN = {
    "short row": ("x,y\na,1\nb\n", "line 3: expected 2 columns, found 1"),
    "long row": ("x,y\na,1\n\nb,1,2\n", "line 4: expected 2 columns, found 3"),
    "open quote": ('y,x\n1,a\n0,"b\n1,c\n', "line 3: a quote is opened and never closed"),
    "empty": ("", "the file is empty"),
    "header only": ("x,y\n", "no rows to train on"),
    "no such column": ("z,y\na,1\n", 'has no column "x"'),
    "no header": ("5,1\n6,0\n", "data.columns"),
    "column twice": ("x,x,y\na,b,1\n", 'columns 1 and 2 are both called "x"'),
    "binary": (b"x,y\n\0\1\2", "line 2: has a zero byte"),
    "mixed encodings": (b"\xef\xbb\xbfx,y\na,1\n\xe9,0\n", "line 3: is not valid UTF-8"),
    "cut gzip": (gzip.compress(b"x,y\n" + b"a,1\n" * 999)[:-12], "cannot read"),
    "cut parquet": (FORMS["parquet"][:-20], "cannot read"),
    "xz": (lzma.compress(CLEAN.encode()), "is compressed with xz"),
    "spreadsheet": (b"PK\3\4", "save it as CSV"),
    "bad json": ('{"x": 1, "y": 1}\n{"x": 1,\n', "line 2"),
    "json key twice": ('{"x": 1, "x": 2, "y": 1}\n', 'line 1: duplicate key "x"'),
    "deep json": ('{"x": ' + "[" * 100_000, "nested more than 32"),
    "endless line": ("x,y\n" + "a" * 20_000_000, "line 2: the row is longer than the limit"),
    "too wide": ("x,y" + ",a" * 10_000 + "\n", "limit of 10000 columns"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_file_is_refused_by_name(work, fault):
    content, message = BROKEN[fault]
    work.write("data.csv", content)
    refusal = work.refusal(ID)
    assert "data.csv" in refusal
    assert message in refusal


def test_settings_override_what_would_be_detected(work):
    work.write("data.csv", 'x~y\n"Привет~1\nNA~0\n'.encode("koi8-r"))
    settings = {"separator": "~", "encoding": "KOI8-R", "quoted": False}
    assert work.values({"table": "t"}, **settings) == ['"Привет', "NA"]


@pytest.mark.parametrize(
    ("encoding", "name"), [("WINDOWS-1251", "Иван"), ("WINDOWS-1252", "Zoë"), ("UTF-16", "山田")]
)
def test_another_encoding_than_utf8_must_be_named(work, encoding, name):
    work.write("data.csv", f"x,y\n{name},1\nb,0\n{name},0\n".encode(encoding))
    assert "data.encoding" in work.refusal(ID)
    assert encoding in work.stderr
    assert work.values({"table": "t"}, encoding=encoding) == [name, "b", name]
    config = json.loads(work.run("init", "data.csv", "--label=y", "--encoding", encoding))
    assert config["data"]["encoding"] == encoding

    work.run("train", work.configure(ID), "--out=run", "--encoding", encoding)
    work.write("new.csv", f"x\n{name}\n")
    said = work.run("predict", "run", "--data=new.csv", "--output=-", "--encoding=UTF-8")
    run = sl.load("run")
    assert (
        run.predict("data.csv")[0] == run.predict("new.csv", encoding="UTF-8") == float(said[11:])
    )


@pytest.mark.parametrize(
    ("feature", "cells", "two_readings", "meant"),
    [
        ({"type": "number"}, ["2.500,37", "14,5", "900,25", "3.100,5"], "2.500", "2500"),
        (
            {"type": "date", "table": "t"},
            ["20/03/2024", "21/04/2024", "03/04/2024", "04/03/2024"],
            "03/04/2024",
            "2024-04-03",
        ),
    ],
)
def test_a_run_remembers_how_a_column_is_spelled(work, feature, cells, two_readings, meant):
    rows = [["x", "y"], *([cell, i % 2] for i, cell in enumerate(cells))]
    work.write("data.csv", to_csv(rows, delimiter="\t"))
    work.run("train", work.configure({"x": feature}), "--out=run")
    said = []
    for cell in (meant, two_readings):
        work.write("new.csv", f"x\n{cell}\n")
        said.append(work.run("predict", "run", "--data=new.csv", "--output=-"))
    assert said[0] == said[1]
    assert "was written in the training data" in work.stderr


PLAIN_CELLS = ["", " ", "a", " b ", "\xa0", "NA", "é", "c" * 16, "d" * 17, "e" * 300, "x", "z"]
ODD_LINES = ["", ",,,", " , ,\t,", "x,w,y,z", ",,", "a,b,1,c,d"]


@pytest.mark.parametrize("odd_line", [None, *ODD_LINES])
def test_a_file_reads_alike_with_and_without_a_quote(work, odd_line):
    """Only a file without quotes is split by our own code."""
    pick = random.Random(odd_line or 0).choice
    lines = [
        ",".join([pick(PLAIN_CELLS), pick(PLAIN_CELLS), pick("01"), pick(PLAIN_CELLS)])
        for _ in range(500)
    ]
    if odd_line is not None:
        lines.insert(400, odd_line)
    features = {"x": {"table": "t"}, "z": {"table": "t"}, "again": {"column": "z", "table": "u"}}
    outcomes = []
    for last_line in ("a,b,1,c", '"a",b,1,c'):
        work.write("data.csv", "\n".join(["x,w,y,z", *lines, last_line, ""]))
        read = work.refusal if odd_line == ODD_LINES[-1] else work.preview
        outcomes.append((read(features), work.stderr))
    assert outcomes[0] == outcomes[1]


def test_a_quote_does_not_change_which_row_an_id_gets(work):
    lines = "".join(f"{i // 50_000},{i % 7 + 5},{i % 2}\n" for i in range(150_000))
    config = work.configure({"a": {"table": "t"}, "b": {"table": "t"}})
    ids = []
    for first in ("0", '"0"'):
        work.write("data.csv", f"a,b,y\n{first},5,1\n{lines}")
        work.run("train", config, "--out=run", "--overwrite", "--set=train.max_steps=1")
        ids.append(sl.load("run").table("t")[0])
    assert ids[0] == ids[1]
