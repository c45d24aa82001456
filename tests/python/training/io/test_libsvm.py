"""The formats of LIBSVM and libffm."""

import json

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

import sparseloom as sl


def previewed(work, config):
    work.write("config.json", json.dumps(config))
    return [
        json.loads(line) for line in work.run("preview", "config.json", "--rows=999").splitlines()
    ]


@pytest.mark.parametrize("width", [5, 900])
def test_a_file_from_scikit_learn(work, width):
    matrix = scipy.sparse.random(200, width, density=3 / width, random_state=0).toarray().round(3)
    labels = np.where(np.arange(200) % 3 == 0, 1, -1)
    dump_svmlight_file(
        matrix, labels, "data.svm", query_id=np.arange(200) // 10, comment="by a tool"
    )
    config = json.loads(work.run("init", "data.svm", "--label=label", "--set=data.valid=0"))
    assert config["data"]["group"] == "qid"
    for feature in config["features"].values():
        feature.update({"transform": "none"} if feature["type"] == "number" else {})
    rows = previewed(work, config)
    found = np.zeros_like(matrix)
    for dense, row in zip(found, rows, strict=True):
        features = row["features"]
        pairs = (
            features["features"]
            if width > 5
            else [(i, *features[f"feature_{i}"]) for i in range(5)]
        )
        for index, value in pairs:
            dense[int(index)] = value
    np.testing.assert_allclose(found, matrix, atol=1e-6)
    assert [row["label"] for row in rows] == list(labels > 0)


def test_libffm_has_a_column_for_each_field(work):
    lines = [
        f"{i % 2} 0:{i % 3}:1 1:7:{i / 4} 2:{10 + i % 5}:0.5 2:20:2 # a note" for i in range(40)
    ]
    work.write("data.ffm", "\n".join([*lines[:3], "", *lines[3:], "1 1:7:3"]))
    config = json.loads(
        work.run("init", "data.ffm", "--label=label", "--keep=*", "--set=data.valid=0")
    )
    config["features"]["field_1_value"]["transform"] = "none"
    rows = [row["features"] for row in previewed(work, config)]
    found = [
        [row[name] for name in ["field_0", "field_1_value", "field_2"]]
        for row in (rows[1], rows[-1])
    ]
    assert found == [[["1"], [0.25], [["11", 0.5], ["20", 2]]], [[], [3], []]]

    work.train(config, "--set=train.epochs=1")
    work.write("new.ffm", "1:7:3\n")
    assert sl.load("run").predict("new.ffm") == pytest.approx(
        sl.load("run").predict("data.ffm")[-1:], abs=1e-6
    )


def test_grades_are_numbers_and_queries_are_held_out_whole(work):
    lines = [f"{i % 5} qid:{i // 20} 1:{i // 20} 2:{i % 7}\n" for i in range(600)]
    work.write("data.svm", "".join(lines))
    config = json.loads(work.run("init", "data.svm", "--label=label"))
    assert config["loss"] == "mean_squared_error"
    splits = [(row["split"], *row["features"]["feature_1"]) for row in previewed(work, config)]
    assert (len(set(splits)), sum(split == "valid" for split, _ in splits)) == (30, 60)


def test_a_bad_word_stops_at_its_line(work):
    work.write("data.svm", "+1 1:2\n-1 2:x\n")
    work.run("init", "data.svm", "--label=label", status=2)
    assert 'data.svm, line 2: "2:x"' in work.stderr
