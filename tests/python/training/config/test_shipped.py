"""Mistakes in configs, the JSON Schema, and the configs that we ship."""

import json
import math
import re

import jsonschema
import numpy as np
import pytest

from support import ROOT, example_data, real_data
from trainer_support import layer, read_csv, write_csv

CONFIGS = ROOT / "configs"
SCHEMA = json.loads((CONFIGS / "schema.json").read_text())
DEFINITIONS = SCHEMA["$defs"]
STRANGE = "q" * 30


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trian={}", 'trian: unknown key; did you mean "train"'),
        ("train.epoch=3", 'train.epoch: unknown key; did you mean "epochs"'),
        ("train.batch_size=0", "train.batch_size: "),
        ("train.monitor=rmse", "train.monitor: "),
        ("train.device=cuda:99", "train.device: there is no device"),
        ("train.schedule=step", "train.schedule"),
        ("tables.users.combiner=meen", 'did you mean "mean"'),
        ("tables.users.dim=null", "tables.users.dim"),
        ('tables.users={"dim":16000,"hash_buckets":2000000000}', "but this machine has"),
        ('tables.users={"dim":4,"placement":"rows","rank":1}', "tables.users.rank: only a whole"),
        ("optimizer.beta_1=1.5", "optimizer.beta_1: "),
        ("optimizer.learning_rat=1", 'did you mean "learning_rate"'),
        ("features.user.dropout=1", "features.user.dropout: "),
        ("loss=mse", "loss: "),
        ("loss=in_batch_softmax", "must name the item"),
        ("model=[]", "model: "),
    ],
)
def test_a_mistake_names_its_key(project, setting, message):
    assert message in project.train("--set", setting, status=2)
    assert not (project.folder / "run").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (layer("y", "mpl", "x"), 'model[1].type: .*did you mean "mlp"'),
        (layer("y", "mlp", "x", unit=1), 'model[1].unit: .*did you mean "units"'),
        (layer("y", "mlp", "usr", units=1), 'model[1].inputs[0]: .*did you mean "user"'),
        (layer("y", "mlp", "y", units=1), "not a feature or an earlier layer"),
        (layer("x", "mlp", "x", units=1), "already the name"),
        (layer("y", "mlp", "x", units=2), "needs the last layer to give [rows, 1]"),
        (layer("y", "mlp", "x", units=[65536, 65536]), "the limit is"),
        (layer("y", "dot", "x", "user"), 'one shape, but got "x" [rows, 13], "user" [rows, 4]'),
        (layer("y", "attention", "item", "seen"), '"pooled": false'),
        (layer("y", "matmul", "x", "x"), "takes a sparse matrix"),
    ],
)
def test_a_mistake_in_a_layer(project, config, message):
    project.config["model"][1] = config
    assert re.search(message.replace("[", r"\["), project.refusal())


def choices(project):
    """What the trainer offers in place of the strange word in its config."""
    return set(re.findall(r'"([^"]+)"', project.refusal().split("the choices are ")[1]))


def keys_by_type(definition):
    own = {
        case["if"]["properties"]["type"]["const"]: case["then"]["properties"]
        for case in definition["allOf"]
        if "properties" in case["if"]
    }
    shared = definition["properties"]
    return {name: {*shared, *own.get(name, {})} for name in shared["type"]["enum"]}


TOP = SCHEMA["properties"]
TABLE = DEFINITIONS["table"]["properties"]


@pytest.mark.parametrize(
    ("path", "definition"),
    [
        ("", SCHEMA),
        ("data", TOP["data"]),
        ("data.graph", TOP["data"]["properties"]["graph"]),
        ("data.log", TOP["data"]["properties"]["log"]),
        ("train", TOP["train"]),
        ("train.schedule", TOP["train"]["properties"]["schedule"]["anyOf"][1]),
        ("tables.users", DEFINITIONS["table"]),
        ("tables.users.initializer", TABLE["initializer"]["anyOf"][1]),
        ("tables.users.dynamic", TABLE["dynamic"]),
    ],
)
def test_the_schema_has_each_sections_keys(project, path, definition):
    project.config["train"]["schedule"] = {"type": "linear"}
    if path == "data.log":
        project.config["loss"] = "sampled_softmax"
    section = project.config
    for key in filter(None, path.split(".")):
        section = section.setdefault(key, {})
    section[STRANGE] = 1
    assert choices(project) == set(definition["properties"])


@pytest.mark.parametrize(
    ("section", "key", "definition"),
    [
        ("model", 1, DEFINITIONS["layer"]),
        ("features", "user", DEFINITIONS["feature"]),
        (None, "optimizer", DEFINITIONS["optimizer"]["anyOf"][1]),
        (None, "loss", TOP["loss"]["anyOf"][1]),
    ],
)
def test_the_schema_has_each_type_with_its_keys(project, section, key, definition):
    parent = project.config[section] if section else project.config
    parent[key] = {"type": STRANGE}
    assert choices(project) == set(keys_by_type(definition))
    for name, keys in keys_by_type(definition).items():
        parent[key] = {"type": name, STRANGE: 1}
        assert choices(project) == keys, name


def test_the_schema_accepts_our_configs_and_refuses_a_wrong_key(project):
    validator = jsonschema.Draft202012Validator(SCHEMA)
    validator.check_schema(SCHEMA)
    for file in set(CONFIGS.glob("*.json")) - {CONFIGS / "schema.json"}:
        validator.validate(json.loads(file.read_text()))
    validator.validate(json.loads(project.run("init", "train.csv", "--label=clicked", "--keep=*")))
    project.config["model"][0]["units"] = 3
    assert not validator.is_valid(project.config)


def train_shipped(project, name, *flags):
    device = f"--set=train.device={project.config['train']['device']}"
    arguments = "train", CONFIGS / f"{name}.json", "--out=run", "--overwrite", device, *flags
    return json.loads(project.run(*arguments))["test"]


@pytest.mark.parametrize(
    "name", sorted({file.stem for file in CONFIGS.glob("*.json")} - {"schema"})
)
def test_each_config_runs_on_its_example_data(project, name):
    example_data(name.partition("_")[0])
    metrics = train_shipped(project, name, "--set=train.max_steps=3")
    assert metrics and all(map(math.isfinite, metrics.values()))


def train_on_movielens(project, name, *settings):
    files = [
        f"--set=data.{split}={real_data(f'movielens/{split}.csv')}" for split in ["train", "test"]
    ]
    return train_shipped(project, f"movielens_{name}", *files, *settings)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_matrix_factorisation_on_movielens(project, dtype):
    tables = json.loads((CONFIGS / "movielens_mf.json").read_text())["tables"]
    settings = [f"--set=tables.{name}.dtype={dtype}" for name in tables]
    rmse = train_on_movielens(project, "mf", *settings)["rmse"]
    assert rmse <= 0.935
    test = real_data("movielens/test.csv")
    pairs = zip(project.predict(test), read_csv(test), strict=True)
    squares = [(float(said) - float(row["rating"])) ** 2 for said, row in pairs]
    assert (sum(squares) / len(squares)) ** 0.5 == pytest.approx(rmse, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auc"), [("attention", 0.785), ("deepfm", 0.78), ("dlrm", 0.78), ("dcn", 0.78)]
)
def test_ranking_on_movielens(project, name, auc):
    assert train_on_movielens(project, name)["auc"] > auc


@pytest.mark.slow
def test_two_towers_beat_popularity_on_movielens(project):
    metrics = train_on_movielens(project, "two_tower")
    assert metrics["recall@10"] > metrics["popularity_recall@10"]


def train_on_cora(project, name, *settings):
    files = {"train": real_data("cora/nodes.csv"), "graph.edges": real_data("cora/edges.csv")}
    flags = [f"--set=data.{key}={file}" for key, file in files.items()]
    return train_shipped(project, f"cora_{name}", *flags, *settings)["accuracy"]


@pytest.mark.parametrize("name", ["gat", "gcn"])
def test_the_graph_configs_run_on_another_graph(project, name):
    """Two nodes in three have no telling word, so their own words give an accuracy of one half."""
    random = np.random.default_rng(0)
    nodes, edges = [], []
    for i in range(400):
        words = [f"common{word}" for word in random.integers(5, size=i % 3)]
        words += [f"topic{i % 4}"] * (i % 3 == 0)
        split = ["train", "train", "valid", "test", "test"][i % 5]
        row = {"words": "|".join(words), "label": "abcd"[i % 4], "split": split}
        nodes.append({"node_id": f"n{i}", **row})
        edges += [{"source": f"n{i}", "target": f"n{4 * j + i % 4}"} for j in random.choice(100, 3)]
    write_csv("nodes.csv", nodes)
    write_csv("edges.csv", edges)
    files = "--set=data.train=nodes.csv", "--set=data.graph.edges=edges.csv"
    assert train_shipped(project, f"cora_{name}", *files)["accuracy"] > 0.9


@pytest.mark.parametrize("name", ["gat", "gcn"])
def test_a_graph_has_a_prediction_for_each_node(project, name):
    accuracy = train_on_cora(project, name, "--set=train.epochs=30")
    nodes = real_data("cora/nodes.csv")
    pairs = zip(project.predict(nodes), read_csv(nodes), strict=True)
    hits = [said == row["label"] for said, row in pairs if row["split"] == "test"]
    assert sum(hits) / len(hits) == accuracy > 0.6
    assert json.loads(project.run("eval", "run", "--data", nodes))["accuracy"] == accuracy


@pytest.mark.slow
@pytest.mark.parametrize(("name", "accuracy"), [("gat", 0.82), ("gcn", 0.805)])
def test_ten_seeds_on_cora(project, name, accuracy):
    results = [train_on_cora(project, name, f"--set=train.seed={seed}") for seed in range(10)]
    assert sum(results) / 10 >= accuracy
