"""`init --edges`, and columns of vectors."""

import json

import numpy as np
import pandas as pd
import pytest

from support import real_data

NODES = 600


def write_graph(alike, labelled=0.6, ids=None):
    """A node's own signal is weak, and its neighbours' tells its class."""
    random = np.random.default_rng(0)
    classes = random.integers(2, size=NODES)
    signal = classes + random.normal(scale=1.2, size=NODES)
    ends = random.integers(NODES, size=(2, 12 * NODES))
    ends = ends[:, (classes[ends[0]] == classes[ends[1]]) == alike]
    ids = random.permutation(NODES) if ids is None else np.array(ids)
    shares = [labelled, 0.2, 0.8 - labelled]
    split = random.choice(["train", "valid", "test"], NODES, p=shares)
    pd.DataFrame({"source": ids[ends[0]], "target": ids[ends[1]]}).to_csv("edges.csv", index=False)
    return pd.DataFrame({"id": ids, "signal": signal, "label": classes, "split": split})


def init(project, nodes, *flags, status=0):
    nodes.to_csv("nodes.csv", index=False)
    command = "init", "nodes.csv", "--label", "label", "--edges", "edges.csv", *flags
    text = project.run(*command, status=status)
    project.config = json.loads(text) if status == 0 else project.config
    return project.config


def layer_types(config):
    return {layer["type"] for layer in config["model"]}


@pytest.mark.parametrize(("alike", "labelled"), [(True, 0.1), (False, 0.1), (False, 0.6)])
def test_the_model_uses_the_graph(project, alike, labelled):
    config = init(project, write_graph(alike, labelled))
    assert ("gcn" if alike else "sage") in layer_types(config)
    assert project.train(epochs=60)["test"]["auc"] > 0.9  # The signal alone gives 0.72.


def test_test_labels_do_not_choose_the_model(project):
    nodes = write_graph(alike=True, labelled=0.1)
    config = init(project, nodes)
    is_test = nodes.split == "test"
    nodes.loc[is_test, "label"] = np.random.default_rng(1).permutation(nodes.label[is_test])
    assert init(project, nodes) == config


def test_the_column_of_node_ids_is_found(project):
    nodes = write_graph(alike=True, ids=[f"n{i}" for i in range(NODES)])
    nodes.insert(0, "title", [f"paper{i}" for i in range(NODES)])
    assert init(project, nodes)["data"]["graph"]["node"] == "id"
    assert init(project, nodes, "--ignore", "id")["data"]["graph"]["node"] == "id"
    assert init(project, nodes.rename(columns={"id": "who"}))["data"]["graph"]["node"] == "who"

    nodes = write_graph(alike=True, ids=range(NODES)).drop(columns="id")
    nodes.insert(0, "title", [f"paper{i}" for i in range(NODES)])
    assert "node" not in init(project, nodes)["data"]["graph"]


def test_doubt_about_the_node_ids_stops_init(project):
    nodes = write_graph(alike=True)
    unnamed = nodes.rename(columns={"id": "rank"})
    init(project, unnamed, status=2)
    assert 'by "rank" or by their row, from 0; pass --node' in project.stderr
    assert "node" not in init(project, unnamed, "--keep", "rank")["data"]["graph"]
    config = init(project, unnamed, "--node", "rank")
    assert config["data"]["graph"]["node"] == "rank"
    assert "rank" not in config["features"]

    init(project, nodes[1:].rename(columns={"id": "node_id"}), status=2)
    assert "is an unknown node" in project.stderr
    project.run("init", "nodes.csv", "--label", "label", "--node", "node_id", status=2)
    assert "--node needs --edges" in project.stderr


@pytest.mark.parametrize("as_text", [False, True])
def test_the_ids_may_be_the_index_that_pandas_stored(project, as_text):
    ids = [f"n{i}" for i in range(NODES)] if as_text else None
    write_graph(alike=True, ids=ids).set_index("id").rename_axis(None).to_csv("nodes.csv")
    command = ["init", "nodes.csv", "--label", "label", "--edges", "edges.csv"]
    if not as_text:
        project.run(*command, status=2)
        command += ["--node", "Unnamed: 0"]
    project.config = json.loads(project.run(*command))
    assert project.train(epochs=60)["test"]["auc"] > 0.9


def test_matrix_market_names_rows(project):
    nodes = write_graph(alike=True)
    (project.folder / "edges.csv").write_text(
        f"%%MatrixMarket matrix coordinate pattern general\n{NODES} {NODES} 1\n1 2\n"
    )
    assert "node" not in init(project, nodes)["data"]["graph"]


def test_a_column_may_be_called_graph(project):
    init(project, write_graph(alike=True).rename(columns={"signal": "graph"}))
    assert project.train(epochs=60)["test"]["auc"] > 0.9


@pytest.mark.parametrize("spell", [str, lambda row: str(list(row[:4]))])
def test_arrays_as_numpy_prints_them_stop_init(project, spell):
    x = np.random.default_rng(0).normal(size=(50, 1200))
    pd.DataFrame({"x": list(map(spell, x)), "y": [0, 1] * 25}).to_csv("rows.csv", index=False)
    project.run("init", "rows.csv", "--label", "y", status=2)
    assert "holds arrays as NumPy shows them" in project.stderr


def test_nodes_without_features_get_a_row_each(project):
    config = init(project, write_graph(alike=True, labelled=0.2).drop(columns="signal"))
    assert list(config["features"]) == ["id"]
    assert project.train(epochs=60)["test"]["auc"] > 0.9


SAVERS = {
    "parquet": lambda frame: frame.to_parquet("rows.parquet") or "rows.parquet",
    "json lines": lambda frame: frame.to_json("r.jsonl", orient="records", lines=True) or "r.jsonl",
    "csv": lambda frame: frame.to_csv("rows.csv", index=False) or "rows.csv",
    "joined": lambda frame: SAVERS["csv"](frame.assign(x=["|".join(map(str, x)) for x in frame.x])),
    "spaced": lambda frame: SAVERS["csv"](frame.assign(x=[" ".join(map(str, x)) for x in frame.x])),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("whole", [False, True])
def test_float_lists_of_one_length_are_a_vector(project, saver, whole):
    x = np.random.default_rng(0).normal(size=(200, 4)).round(0 if whole else 3)
    frame = pd.DataFrame({"x": x.tolist(), "y": (x[:, 0] + x[:, 2] > 0).astype(int)})
    project.config = json.loads(project.run("init", SAVERS[saver](frame), "--label", "y"))
    assert project.config["features"]["x"].items() >= {"type": "vector", "length": 4}.items()
    project.config["data"].pop("valid")
    rows = map(json.loads, project.run("preview", "config.json", "--rows", "200").splitlines())
    assert np.array([row["features"]["x"] for row in rows]) == pytest.approx(x)


def test_gaps_and_faults_in_vectors(project):
    def preview(*cells, status=0):
        pd.DataFrame({"x": cells, "y": [0, 1, 1]}).to_parquet("rows.parquet")
        return project.run("preview", "config.json", status=status)

    project.config["data"] = {"train": "rows.parquet", "label": "y"}
    project.config |= {"tables": {}, "features": {"x": {"type": "vector", "length": 2}}}
    rows = map(json.loads, preview([1.0, None], None, [3.0, 5.0]).splitlines())
    assert [row["features"]["x"] for row in rows] == [[-1, 0], [0, 0], [1, 0]]
    preview([1.0, 2], [1.0, 2, 3], None, status=2)
    assert "row 2" in project.stderr
    assert "has 3 numbers, but features.x.length is 2" in project.stderr
    preview("[1, 2]", "[1, two]", None, status=2)
    assert '"two", which is not a finite number' in project.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "suffix", "label", "metric", "least"),
    [("cora", "", "label", "accuracy", 0.79), ("tolokers", ".gz", "banned", "auc", 0.8)],
)
def test_real_graphs(project, name, suffix, label, metric, least):
    nodes, edges = (real_data(f"{name}/{part}.csv{suffix}") for part in ("nodes", "edges"))
    project.config = json.loads(project.run("init", nodes, "--label", label, "--edges", edges))
    assert project.train()["test"][metric] >= least
