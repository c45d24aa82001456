"""With default settings, a model is sound on rows unlike those of training."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparseloom as sl
from trainer_support import layer, write_csv

ID = {"table": "t"}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("from_init", [False, True])
def test_a_new_user_gets_the_usual_rate(work, seed, from_init):
    random = np.random.default_rng(seed)
    users = random.integers(200, size=3000)
    rates = np.where(users % 4 == 0, 0.9, 0.06)
    frame = pd.DataFrame({"x": [f"u{u}" for u in users], "y": random.random(3000) < rates})
    config = work.init(frame)
    if not from_init:
        config = json.loads(work.configure({"x": ID}, valid=0.1).read_text())
        config.update(optimizer={"type": "adam", "learning_rate": 0.01}, train={"epochs": 20})
    work.train(config, f"--set=train.seed={seed}")
    new, keen = sl.load("run").predict({"x": ["new", "u0"]})
    assert abs(new - frame.y.mean()) < 0.05
    assert keen > 0.7


def test_what_training_never_varied_has_no_effect(work):
    work.write("data.csv", "x,c,y\n" + "1,5,0\n2,5,1\n3,5,1\n" * 5)
    work.write("test.csv", "x,c,y\n,900,0\n")
    features = {
        "x": {"type": "number", "columns": ["x", "c"], "missing_flag": True},
        "band": {"type": "buckets", "column": "x", **ID},
    }
    row = work.preview(features, test="test.csv")[-1]
    assert row["features"] == {"x": [0, 0, 0, 0], "band": "<unseen>"}


@pytest.fixture
def vectors(work):
    vectors = np.random.default_rng(0).normal(size=(100, 2))
    frame = pd.DataFrame(vectors, columns=["vector_0", "vector_1"])
    frame.set_axis(frame.index.astype(float)).to_csv("vectors.csv", index_label="id")
    pd.DataFrame({"x": [*range(50)] * 8, "y": np.tile(vectors[:50, 0] > 0, 8)}).to_csv("data.csv")
    return vectors


def test_pretrained_vectors_keep_the_ids_that_training_never_saw(work, vectors):
    table = {"pretrained": "vectors.csv", "frozen": True, "min_count": 20}
    work.train(work.configure({"x": ID}, {"t": table}))
    said = sl.load("run").predict({"x": range(50, 100)}).numpy()
    assert ((said > 0.5) == (vectors[50:, 0] > 0)).mean() > 0.85


@pytest.mark.parametrize(
    ("rows", "table", "message"),
    [
        ("a,0,0\n", {}, "none of the training rows' ids"),
        ("1,0,0\n1.0,1,1\n", {}, 'line 3, column "id": "1.0" has a vector on an earlier row'),
        ("1,0,0\n", {"hash_buckets": 8}, "takes only the export"),
    ],
)
def test_vectors_that_cannot_be_meant_are_refused(work, vectors, rows, table, message):
    work.write("vectors.csv", "id,vector_0,vector_1\n" + rows)
    config = work.configure({"x": ID}, {"t": {"pretrained": "vectors.csv", **table}})
    work.run("train", config, status=2)
    assert message in work.stderr


def test_popularity_counts_the_rows_that_recall_counts(project):
    shown = [("ignored", 0)] * 900 + [("liked", 1)] * 90 + [(f"i{i}", 1) for i in range(10)]
    rows = [{"user": i % 7, "item": item, "clicked": y} for i, (item, y) in enumerate(shown)]
    for name in ["train.csv", "test.csv"]:
        write_csv(name, rows)
    project.config.update(
        features={"user": {"table": "users"}, "item": {"table": "items"}},
        model=[layer("score", "dot", "user", "item")],
        loss={"type": "in_batch_softmax", "item": "item", "k": 1},
    )
    assert project.train()["test"]["popularity_recall@1"] == 0.9


@pytest.mark.parametrize("kind", [float, pytest.param(str, marks=pytest.mark.slow)])
def test_thousands_of_columns_train_and_predict(work, kind):
    values = np.random.default_rng(0).integers(4, size=(60, 6000)) + 0.5
    frame = pd.DataFrame(values).add_prefix("measurement number ")
    frame = frame if kind is float else "id " + frame.astype(str)
    work.train(work.init(frame.assign(y=[0, 1] * 30)), "--set=train.epochs=1")
    assert sl.load("run").predict("data.csv").isfinite().sum() == 60


@pytest.mark.parametrize(
    "settings",
    [
        ["model.score.units=" + json.dumps([16_000] * 500 + [1])],
        ["tables.users.dim=16384", "tables.users.hash_buckets=2000000000"],
    ],
    ids=["layers", "tables"],
)
@pytest.mark.parametrize("command", ["check", "train"])
def test_a_model_that_cannot_fit_is_refused_before_it_is_allocated(project, settings, command):
    process = project.spawn(command, "config.json", *(f"--set={each}" for each in settings))
    peaks = []  # Not ru_maxrss, which a child inherits from its parent.
    while process.poll() is None:
        peaks += re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        time.sleep(0.005)
    assert process.returncode == 2
    assert "but this machine has" in process.communicate()[1]
    assert int(peaks[-1]) < 2**21
