"""Edge files, against SciPy's reader where they are Matrix Market."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import sparseloom as sl
from support import real_data
from trainer_support import layer, write_csv

NODES = "id,x,y,s\nc,p,1,train\nb,q,0,train\na,r,,\nd,p,1,test\n"
FEATURES = {"x": {"table": "t"}}
GRAPH = {"edges": "edges.txt", "node": "id"}
BANNER = "%%MatrixMarket matrix coordinate real general\n"


@pytest.fixture
def work(work):
    work.write("data.csv", NODES)
    return work


def edges(rows):
    return [(row["source"], row["target"], row["weight"]) for row in rows if "source" in row]


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("source,target\na,b\nc,a\n", [1, 1]),
        ("To;From;Weight\nb;a;0,5\na;c;2\n", [0.5, 2]),
        ("user,friend,timestamp\na,b,1700000000\nc,a,1700000001\n", [1, 1]),
        ("source,target,\na,b,0.5\nc,a,2\n", [0.5, 2]),
        ("source,target,\na,b,\nc,a,\n", [1, 1]),
        (",u,v\n0,a,b\n1,c,a\n", [1, 1]),
        ("# Nodes: 4 Edges: 2\n# From\tTo\n" * 50 + "a\tb\nc\ta\n", [1, 1]),
        (",0,1\n0,a,b\n1,c,a\n", [1, 1]),
        ("# a comment on the graph\na b\nc a\n", [1, 1]),
        ("a\tb\t0.5\nc\ta\t2\n", [0.5, 2]),
        (BANNER + "% comment\n4 4 2\n2 3 0.5\n3 1 2\n", [0.5, 2]),
    ],
)
def test_forms_of_edge_file(work, text, weights):
    work.write("edges.txt", text)
    rows = work.preview(FEATURES, graph=GRAPH, split="s")
    assert edges(rows) == [(2, 1, weights[0]), (0, 2, weights[1])]
    assert [row["split"] for row in rows[:4]] == ["train", "train", None, "test"]
    assert [row["features"]["x"] for row in rows[:4]] == ["p", "q", "r", "p"]


def test_an_undirected_graph_gets_only_the_reverses_that_it_lacks(work):
    work.write("edges.txt", "source,target,weight\na,b,2\nb,a,3\nc,a,-1\nd,d,5\n")
    rows = work.preview(FEATURES, graph=GRAPH | {"undirected": True}, split="s")
    assert edges(rows) == [(2, 1, 2), (1, 2, 3), (0, 2, -1), (3, 3, 5), (2, 0, -1)]


@pytest.mark.parametrize("name", ["bcsstk13", "cryg2500", "dwt_2680"])
def test_real_matrices_match_scipy(work, name):
    path = real_data(f"matrices/{name}.mtx")
    expected = scipy.io.mmread(path).astype(np.float32)
    work.write("data.csv", "x,y\n" + "a,0\n" * (expected.shape[0] - 1) + "a,1\n")
    sources, targets, weights = np.array(
        edges(work.preview(FEATURES, graph={"edges": str(path)}))
    ).T
    found = scipy.sparse.coo_array((weights, (targets.astype(int), sources.astype(int))))
    assert (found != expected).nnz == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target\na,b\nc,e\n", 'line 3, column "target": "e" is an unknown node'),
        ("e,a\na,b\n", 'line 1, column "source": "e" is an unknown node'),
        ("source,target,weight\na,b,\n", 'line 2, column "weight"'),
        (BANNER + "4 4 1\n5 1 1\n", "line 3: 5 is an unknown node"),
        (BANNER + "4 4 2\n1 1 1\n", "line 3: the file ends after 1 of 2 entries"),
        (BANNER + "4 4 1\n1 1 1\n1 2 1\n", "line 4: there are more than the 1 entries"),
        (BANNER + "4 4 1\n1 1 nan\n", "line 3"),
        (BANNER + "5 5 0\n", "line 2: the matrix is 5 x 5, but the data has 4 nodes"),
        (BANNER.replace("real", "complex"), 'line 1: "complex" is not supported'),
    ],
)
def test_a_bad_edge_names_its_line(work, text, message):
    work.write("edges.txt", text)
    assert f"edges.txt, {message}" in work.refusal(FEATURES, graph=GRAPH, split="s")


@pytest.mark.parametrize(
    ("node", "message"), [("b,p,1,test", "earlier node"), ("e,p,,train", "data.skip_unlabeled")]
)
def test_a_bad_node_names_its_line(work, node, message):
    work.write("data.csv", f"{NODES}{node}\n")
    work.write("edges.txt", "a,b\n")
    refusal = work.refusal(FEATURES, graph=GRAPH, split="s")
    assert "data.csv, line 6" in refusal
    assert message in refusal


def test_an_unlabelled_nodes_ids_are_trained_through_its_edges(project):
    write_csv(
        "train.csv", [{"x": x, "y": y} for x, y in [("p", 1), ("q", 0), ("near", ""), ("far", "")]]
    )
    write_csv("edges.csv", [{"source": 2, "target": 0}])
    project.config.update(
        data={"train": "train.csv", "label": "y", "graph": {"edges": "edges.csv"}},
        tables={"t": {"dim": 1, "initializer": "constant"}},
        features=FEATURES,
        model=[layer("y", "matmul", "graph", "x")],
    )
    project.train()
    ids, vectors = sl.load("run").table("t")
    assert vectors[ids.index("near")] > 0
    assert vectors[ids.index("far")] == 0
