"""Reading a config and its --set flags."""

import json

import pytest

FEATURES = {"x": {"table": "t"}}


@pytest.fixture
def work(work):
    work.write("data.csv", "x,y\na,0\nb,1\n")
    return work


def ids(output):
    return [json.loads(line)["features"]["x"] for line in output.splitlines()]


def test_paths_are_relative_to_the_config_but_set_to_the_current_folder(work):
    text = work.configure(FEATURES, valid=0.5).read_text()
    config = work.write("in[ner]/config.json", "\ufeff// A comment\n" + text.replace(".csv", ".*"))
    work.write("in[ner]/data.csv", "x,y\nc,0\nd,1\n")
    whole = ["--set", "data.valid=null"]
    assert ids(work.run("preview", config, *whole)) == ["c", "d"]
    assert ids(work.run("preview", config, *whole, "--set", "data.train=data.csv")) == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"data": {"label": "a", "label": "b"}}', 'duplicate key "data.label"'),
        ('{\n"data": {,}}', "line 2, column 10"),
        ("[" * 100_000, "nested more than 32"),
        (" " * (2**24 + 1), "limit of 16 MiB"),
        ('{"version": 2}', "version: is 2"),
        ("[]", "must be a JSON object"),
    ],
    ids=["duplicate", "syntax", "deep", "large", "version", "list"],
)
def test_a_malformed_config_is_refused(work, text, message):
    work.run("preview", work.write("config.json", text), status=2)
    assert message in work.stderr


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("data.lable=y", 'data.lable: unknown key; did you mean "label"?'),
        (
            "features.x.type=nubmer",
            'features.x.type: unknown value "nubmer"; did you mean "number"',
        ),
        ("features.x.column=y", 'features.x: reads the label column "y"'),
        ("data.valid=10", "data.valid: must be a file, or a fraction below 1"),
        ("tables.t.hash_buckets=1e12", "tables.t.hash_buckets: must be at most 2000000000"),
        ("tables.t.min_count=two", 'tables.t.min_count: must be a whole number, but is "two"'),
        ("data.train=absent.csv", "absent.csv: no such file"),
        ("model[7].units=3", 'the list has no element "7"'),
        ("data.label", "expected KEY=VALUE"),
    ],
)
def test_a_mistake_names_its_key(work, assignment, message):
    work.run("preview", work.configure(FEATURES), "--set", assignment, status=2)
    assert message in work.stderr
