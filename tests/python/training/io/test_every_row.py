"""A row is read, or skipped by a rule and counted, or the command stops at its line."""

import os

import numpy as np
import pandas as pd
import pytest

ID = {"table": "t"}
X = {"x": ID}


def test_rows_may_start_with_a_hash(work):
    colours = ["#ff0000"] * 64 + ["blue"] * 136
    rows = "".join(f"{colour},{i % 2}\n" for i, colour in enumerate(colours))
    work.write("data.csv", "# colours, as exported\n#made today\n" + rows)
    assert work.values(ID, columns=["x", "y"]) == colours
    assert "skipped 2 lines of comments" in work.stderr


@pytest.mark.parametrize("between", ["plain", ""])
@pytest.mark.parametrize("last_line", [103, 302])
def test_stray_quotes_swallow_no_rows(work, between, last_line):
    lines = ["x,y", *(f"item {i},{i % 2}" for i in range(1000))]
    lines[101], lines[last_line - 1] = '"Best of,1', 'screen 27",0'
    lines[200] = between and lines[200]
    work.write("data.csv", "\n".join(lines))
    assert "data.csv, line 102: a quote here takes in" in work.refusal(X)
    assert len(work.values(ID, quoted=False)) == 1000 - (between == "")
    assert len(work.values(ID, quoted=True)) <= 1000 - (last_line - 102)


def test_stray_quotes_are_found_beside_a_column_of_mixed_codes(work):
    lines = ["x,code,y", *(f"item,A{i},{i % 2}" for i in range(50))]
    lines[10], lines[30] = '"Best of,A1,1', 'screen 27",300,0'
    work.write("data.csv", "\n".join(lines))
    assert "line 11: a quote here takes in" in work.refusal(X)


def test_an_address_may_have_lines_and_commas(work):
    addresses = ["1 Main St, Apt B\nParis", "Hi John,\nsee you"]
    pd.DataFrame({"x": addresses, "y": [0, 1]}).to_csv("data.csv", index=False)
    assert work.values(ID) == addresses


def sales(last_name="Total", summarise=np.sum):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "name": [f"shop {i}" for i in range(50)],
            "x": random.uniform(1, 900, 50).round(2),
            "y": random.integers(1, 9, 50),
        }
    )
    frame.loc[50] = [last_name, summarise(frame.x).round(2), summarise(frame.y)]
    return frame


NUMBER = {"x": {"type": "number"}}
REGRESSION = {"loss": "mean_squared_error"}


@pytest.mark.parametrize(
    "text",
    [
        sales().to_csv(index=False),
        sales("GRAND TOTAL:").to_csv(index=False, sep=";", decimal=",") + "\n;;\n",
        sales("").to_csv(index=False),
        sales("Average", np.mean).to_csv(index=False),
        sales().to_csv(index=False) + "Count,50,50\n",
    ],
    ids=["plain", "german", "untitled", "mean", "above another"],
)
def test_a_row_of_totals_is_refused(work, text):
    work.write("data.csv", text)
    assert "data.csv, line 52: is a row of totals" in work.refusal(NUMBER, **REGRESSION)
    work.run("init", "data.csv", "--label=y", status=2)
    assert "line 52" in work.stderr


def test_a_row_of_totals_is_refused_in_parquet(work):
    sales().to_parquet("data.csv")
    assert "row 51: is a row of totals" in work.refusal(NUMBER | {"name": ID}, **REGRESSION)


def test_a_company_may_be_called_total(work):
    sales(summarise=np.max).to_csv("data.csv", index=False)
    assert len(work.preview(NUMBER, **REGRESSION)) == 51


def test_totals_are_found_on_top_and_among_mixed_signs(work):
    work.write("data.csv", sales()[::-1].to_csv(index=False))
    assert "line 2: is a row of totals" in work.refusal(NUMBER | {"name": ID}, **REGRESSION)
    work.write("data.csv", "name,x,y\n" + "a,,99\nb,,-90\n" * 6 + "Total,,54\n")
    assert "line 14: is a row of totals" in work.refusal(NUMBER, **REGRESSION)


@pytest.mark.parametrize("word", ["Average", "Total", "All", "Mean Girls"])
def test_a_word_that_examples_have_makes_no_totals(work, word):
    rows = [f"{i},{word if i % 3 == 0 else 'Good'},{3 + i % 2 / 2}\n" for i in range(1, 31)]
    work.write("data.csv", "x,quality,y\n" + "".join(rows))
    assert len(work.preview(NUMBER, **REGRESSION)) == 30


def test_a_tag_that_is_a_columns_name_makes_no_header(work):
    work.write("data.csv", "x,y,tags\n" + "a,1,p|y|q|r\nb,0,p|q|r|s\n" * 20)
    assert len(work.values(ID, label="y")) == 40
    assert "x" in work.run("init", "data.csv", "--label=y", "--keep=*")
    assert "skipped" not in work.stderr


@pytest.mark.parametrize("cell", ["a", '"a"'])
def test_a_second_header_in_another_order_is_refused(work, cell):
    work.write("data.csv", f"x,y,z\n{cell},0,b\nz,y,x\nb,1,a\n")
    assert "line 3: is a header with the columns in another order" in work.refusal(X)


def test_the_files_of_spark_and_r(work):
    work.write("data.csv", 'x,y\n"a \\"b\\", c",1\nd,0\n')
    assert "data.escaped" in work.refusal(X)
    assert work.values(ID, escaped=True) == ['a "b", c', "d"]
    work.write("data.csv", '"x" "y"\n"1" "a b" 1\n"2" "c" 0\n')
    assert work.values(ID) == ["a b", "c"]


def test_skipped_rows_are_counted(work):
    work.write("data.csv", "A title\n\nx,y\na,1\n\n,\nx,y\nb,0\n \n")
    assert work.values(ID) == ["a", "b"]
    assert "skipped 2 lines above the header" in work.stderr
    assert "skipped 3 rows with nothing in any column, from line 5" in work.stderr
    assert "skipped 1 row like the header, from line 7" in work.stderr


def test_rows_above_the_header_are_no_title(work):
    work.write("data.csv", "a,1\nb,0\nx,y\nz,1\n")
    assert "line 1: looks like a row, but the header is below it" in work.refusal(X)


def test_a_lone_column_keeps_its_missing_values(work):
    work.write("data.csv", "x,y\na,1\nb,0\n")
    work.train(work.configure(X))
    pd.DataFrame({"x": ["a", None, "b"]}).to_csv("new.csv", index=False)
    assert len(work.run("predict", "run", "--data=new.csv", "--output=-").splitlines()) == 4


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/00000000000000000000.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
@pytest.mark.parametrize("path", ["lake", "lake/t", "lake/t/data", "lake/t/data/day=1/*.csv"])
def test_a_table_with_a_log_of_versions_is_refused(work, log, name, path):
    work.write(f"lake/t/{log}", "{}")
    work.write("lake/t/data/day=1/part-0.csv", "x,y\na,1\nb,0\n")
    assert name in work.refusal(X, train=path)


def test_a_folder_gives_each_of_its_rows_once(work):
    work.write("parts/_kind=1/0.csv", "x,y\na,1\n")
    work.write("elsewhere/0.csv", "x,y\nb,0\n")
    work.write("parts/_old.csv", "x,y\nc,0\n")
    for link, target in {"linked": "../elsewhere", "latest": "_kind=1", "loop": "."}.items():
        os.symlink(target, f"parts/{link}")
    assert work.values(ID, train="parts") == ["a", "b"]
    assert "_old.csv is skipped" in work.stderr
    assert work.values(ID, train=["parts/_*.csv", "parts/_kind=1"]) == ["c", "a"]

    work.write("elsewhere/0.csv.bak", "x,y\nb,0\n")
    assert "0.csv.bak: is a copy of 0.csv" in work.refusal(X, train="parts")
