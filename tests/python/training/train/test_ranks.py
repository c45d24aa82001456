"""Training on several real ranks, against one process on the same batches."""

import json
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import sparseloom as sl
from log_support import ring_log, shelf_log
from rank_pool import RankPool
from sparseloom.__main__ import main
from trainer_support import OPTIMIZERS, assert_same_run, clicks, layer, read_csv, write_csv

pytestmark = pytest.mark.usefixtures("a_device_for_each_rank")

TABLES = {
    "replicated": {"placement": "replicated"},
    "whole": {"rank": 4},
    "rows": {"placement": "rows"},
    "planned": {"hash_buckets": 80_000},
    "dynamic": {"hash_buckets": 2_000_000_000, "dynamic": {"admit_after": 2}},
}


def run_on_rank(group, folder, arguments):
    os.chdir(folder)
    return main(arguments, group)


def run_in_own_folder(group, folder, arguments):
    return run_on_rank(group, folder / f"host{group.rank()}", arguments)


def growth_on_rank(group, folder, arguments):
    """How far the command raises the resident memory, in bytes."""

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    assert run_on_rank(group, folder, arguments) == 0
    return peak() - before


def settings_on_rank(group, folder, arguments):
    """Each state of the process that a bystander thread sees, from before the command to after."""

    def settings():
        status = Path("/proc/self/status").read_text()
        signals = [int(mask, 16) % 2**31 for mask in re.findall(r"Sig(?:Ign|Cgt):\s*(\w+)", status)]
        return *signals, frozenset(os.sched_getaffinity(0)), os.sched_getscheduler(0)

    seen = {settings()}
    launched = {"LOCAL_RANK": str(group.rank()), "LOCAL_WORLD_SIZE": str(group.size())}
    with mock.patch.dict(os.environ, launched), ThreadPoolExecutor() as threads:
        command = threads.submit(run_on_rank, group, folder, arguments)
        while not command.done():
            seen.add(settings())
            time.sleep(0.001)
    assert command.result() == 0
    return seen | {settings()}


@pytest.fixture(scope="module")
def pool():
    ranks = RankPool(3)
    yield ranks
    ranks.stop()


@pytest.fixture
def train_on(project, pool):
    def train(ranks, *flags, out="run"):
        project.save_config()
        arguments = ["train", "config.json", "--out", out, *flags]
        statuses = pool.run(run_on_rank, ranks, folder=project.folder, arguments=arguments)
        assert statuses == [0] * ranks

    return train


@pytest.fixture(params=[pytest.param(2, marks=pytest.mark.slow), 3], ids="{} ranks".format)
def compare(request, project, train_on):
    def check():
        project.train(out="alone")
        train_on(request.param)
        assert len(list(project.folder.glob("run/shards/*"))) >= request.param
        assert_same_run(project, "run", "alone")

    return check


@pytest.fixture
def placed(project):
    """A table of every placement, each with an id and a bag. The last batch has one row."""
    features = {"price": project.config["features"]["price"]}
    for name in TABLES:
        features[f"{name}_user"] = {"column": "user", "table": name, "l2": 0.01}
        features[f"{name}_seen"] = {"column": "seen", "table": name, "separator": "|"}
    project.config["tables"] = {name: {"dim": 4, **table} for name, table in TABLES.items()}
    project.config["features"] = features
    project.config["model"] = [
        layer("x", "concat", *features),
        layer("score", "mlp", "x", units=[16, 1], activation="tanh"),
    ]
    del project.config["data"]["test"]
    project.config["data"]["valid"] = "test.csv"
    project.config["train"].update(epochs=2, batch_size=100)
    write_csv("train.csv", project.train_rows[:401])
    return project


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_on_every_placement(placed, compare, optimizer):
    placed.config["optimizer"] = {"type": optimizer, "learning_rate": 0.05}
    compare()


@pytest.mark.parametrize(
    ("loss", "label", "units"),
    [("mean_squared_error", "spent", 1), ("cross_entropy", "shelf", "classes")],
)
def test_weights_clipping_and_other_losses(placed, compare, loss, label, units):
    placed.config["loss"] = loss
    placed.config["data"].update(label=label, weight="weight")
    placed.config["model"][1]["units"] = [16, units]
    placed.config["optimizer"] = {"type": "sgd", "learning_rate": 1}
    placed.config["train"].update(clip_norm=0.1, schedule="cosine", pipeline=False)
    compare()


def test_only_the_leader_needs_the_data_files(placed, pool):
    for rank in range(2):
        Path(f"host{rank}").mkdir()
    shutil.move("train.csv", "host0")
    placed.config["data"]["train"] = "/proc/self/cwd/train.csv"  # Another file on each "host".
    placed.save_config()
    arguments = ["train", str(placed.folder / "config.json"), "--out", str(placed.folder / "run")]
    assert pool.run(run_in_own_folder, 2, folder=placed.folder, arguments=arguments) == [0, 0]


def test_training_leaves_the_signals_and_cores_of_its_host_alone(placed, pool):
    placed.save_config()
    arguments = ["train", "config.json", "--out", "run", "--set=train.threads=1"]
    found = pool.run(settings_on_rank, 2, folder=placed.folder, arguments=arguments)
    assert [len(seen) for seen in found] == [1, 1]


def test_layers_on_empty_shares_and_in_several_buckets(placed, compare):
    placed.config["features"].update(
        bag={"column": "seen", "table": "rows", "separator": "|", "pooled": False},
        latest={"column": "seen", "table": "whole", "separator": "|", "max_sequence_length": 2},
    )
    placed.config["model"][1:] = [
        layer("taste", "attention", "rows_user", "bag", heads=2, project=True),
        layer("total", "sum", "bag"),
        layer("pairs", "interaction", "taste", "total", "latest"),
        layer("fm", "fm", "taste", "latest"),
        layer("crossed", "cross", "x", rank=2),
        layer("all", "concat", "pairs", "fm", "crossed"),
        layer("even", "layer_norm", "all"),
        layer("unused", "linear", "x", units=2),
        layer("score", "mlp", "even", units=[600, 600, 1], activation="tanh"),
    ]
    placed.config["optimizer"] = {"type": "sgd", "learning_rate": 0.05}
    compare()


def test_ranks_that_read_their_own_chunks(project, compare):
    write_csv("train.csv", clicks(1000, seed=2) * 30)
    project.config["data"]["valid"] = 0.5
    project.config["train"].update(epochs=1, batch_size=2000)
    compare()


def test_pretrained_frozen_and_mapped_shards(project, compare):
    project.train(out="first")
    project.run("export", "first", "--table", "items", "--output", "items.tsv")
    project.config["tables"]["items"].update(pretrained="items.tsv", frozen=True, placement="rows")
    project.config["tables"]["users"].update(memory="mapped", placement="rows")
    compare()


def test_a_graph(project, compare):
    write_csv("train.csv", project.train_rows[:40])
    write_csv("edges.csv", [{"from": i, "to": (i * 7 + j) % 40} for i in range(40) for j in (1, 2)])
    project.config["data"].update(test=0.05, graph={"edges": "edges.csv"})
    project.config["features"]["user"]["l2"] = 0.1
    project.config["tables"]["items"]["placement"] = "rows"
    project.config["model"][1:] = [
        layer("near", "matmul", "graph", "x"),
        layer("score", "linear", "near", units=1),
    ]
    compare()


def test_retraining_and_refitting(project, train_on):
    project.config["tables"]["users"]["placement"] = "rows"
    train_on(2, out="old")
    write_csv(
        "train.csv", [row | {"user": row["user"].replace("u0", "new")} for row in clicks(300, 2)]
    )
    project.train("--from=old", "--refit", out="alone")
    train_on(3, "--from=old", "--refit")
    torch.testing.assert_close(
        *(sl.load(run).predict("train.csv") for run in ["run", "alone"]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("has_times", [True, False])
def test_a_log(project, compare, has_times):
    log = ring_log(41) if has_times else shelf_log(41)
    log.to_csv("log.csv", index=False)
    write_csv("users.csv", [{"user": f"u{user}", "town": "abc"[user % 3]} for user in range(30)])
    flags = "--user=user", "--item=item", "--users=users.csv", *["--time=at"] * has_times
    config = json.loads(project.run("init", "log.csv", *flags))
    config["model"][0].pop("dropout", None)
    config["tables"]["item"].update(placement="rows", unseen_rate=0.1)
    config["loss"]["negatives"] = 20
    config["optimizer"] = {"type": "sgd", "learning_rate": 0.001}
    config["train"] = {**project.config["train"], "epochs": 2, "batch_size": 8}
    project.config = config
    compare()


def test_what_differs_from_one_process_still_learns_and_is_measured_exactly(project, train_on):
    project.config["loss"] = {"type": "in_batch_softmax", "item": "item", "exclude": "seen", "k": 3}
    project.config["data"]["label"] = "matched"
    project.config["tables"]["items"]["placement"] = "rows"
    project.config["model"] = [
        layer("even", "batch_norm", "user"),
        layer("query", "dropout", "even", rate=0.1),
        layer("score", "dot", "query", "item"),
    ]
    project.config["train"].update(epochs=10, batch_size=len(project.train_rows) * 4 // 5 - 1)
    project.config["optimizer"]["learning_rate"] = 0.1
    train_on(3)
    metrics = json.loads((project.folder / "run/metrics.json").read_text())
    assert metrics["test"] == pytest.approx(sl.load("run").evaluate("test.csv"))
    assert metrics["test"]["recall@3"] > metrics["test"]["popularity_recall@3"]
    best = max(project.history(), key=lambda record: record["valid"]["ndcg@3"])
    assert metrics["valid"] == best["valid"]

    train_on(3, "--set=train.max_steps=7", out="resumed")
    train_on(3, "--resume", out="resumed")
    assert project.outcome("resumed")[0] == project.outcome()[0]


@pytest.mark.parametrize("ranks", [(3, 2), (3, 1), (1, 3)], ids=str)
def test_a_checkpoint_resumes_on_other_ranks_and_placements(placed, train_on, ranks):
    placed.train(out="alone")
    train_on(ranks[0], "--set=train.max_steps=7")
    placed.config["tables"]["rows"]["placement"] = "replicated"
    placed.config["tables"]["replicated"]["placement"] = "rows"
    train_on(ranks[1], "--resume")
    assert_same_run(placed, "run", "alone")
    said = [list(map(float, placed.predict(run=run))) for run in ["run", "alone"]]
    assert said[0] == pytest.approx(said[1], abs=1e-5)


def test_each_rank_writes_only_its_rows_and_old_shards_go(placed, train_on):
    train_on(3, "--set=train.checkpoint_steps=1")
    shards = [load_file(file) for file in placed.folder.glob("run/shards/*")]
    assert len(shards) == 3 * 3  # The model and two checkpoints.
    assert all(len(shard["tables.planned.weight"]) <= 80_000 // 3 + 1 for shard in shards)
    assert not any(name.startswith("tables") for name in placed.weights())
    placed.train("--overwrite")
    assert not list(placed.folder.glob("run/shards/*"))


@pytest.mark.parametrize(
    "harm",
    ["missing", *(pytest.param(harm, marks=pytest.mark.slow) for harm in ["flipped", "swapped"])],
)
def test_a_checkpoint_counts_only_with_all_its_shards(placed, train_on, harm):
    placed.config["train"]["checkpoint_steps"] = 1
    train_on(3, out="whole")
    train_on(3, "--set=train.max_steps=8")
    shard = max(placed.folder.glob("run/shards/step-8-rank-1-*"), key=lambda f: f.stat().st_size)
    whole = shard.read_bytes()
    shard.unlink()
    if harm == "flipped":
        shard.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    if harm == "swapped":
        shutil.copy(next(placed.folder.glob("run/shards/step-7-rank-1-*")), shard)

    shutil.copytree("run", "copy")
    placed.train("--resume", out="copy")
    assert "is damaged" in placed.stderr
    assert "resuming after step 7" in placed.stderr
    train_on(3, "--resume")
    assert placed.outcome()[0][1] == placed.outcome("whole")[0][1]
    torch.testing.assert_close(sl.load("run").table("rows")[1], sl.load("whole").table("rows")[1])


@pytest.mark.slow
def test_a_rank_holds_only_its_share_to_train_save_and_load(project, pool, train_on):
    project.config["optimizer"] = "sgd"
    train_on(3, out="warm")
    rows, dim = 3_000_000, 64
    project.config["tables"]["items"] = {"dim": dim, "hash_buckets": rows}
    project.save_config()
    for steps in [2, 4]:
        arguments = ["train", "config.json", "--resume", f"--set=train.max_steps={steps}"]
        growth = pool.run(growth_on_rank, 3, folder=project.folder, arguments=arguments)
        assert max(growth) < 1.4 * (4 * rows * dim / 3)


def test_memory_is_flat_over_steps_in_bfloat16(project, pool, train_on):
    project.config["model"][1]["units"] = [512, 512, 1]
    project.config["train"].update(precision="bfloat16", batch_size=2, epochs=1)
    train_on(2, "--set=train.max_steps=20", out="warm")
    growth = pool.run(growth_on_rank, 2, folder=project.folder, arguments=["train", "config.json"])
    assert max(growth) < 100 * 2**20  # Keeping each step's weights would take 360 MiB.


def test_other_commands_run_on_the_leader_alone(project, pool):
    project.train()
    arguments = ["predict", "run", "--data", "test.csv", "--output", "together.csv"]
    assert pool.run(run_on_rank, 2, folder=project.folder, arguments=arguments) == [0, 0]
    assert [row["prediction"] for row in read_csv("together.csv")] == project.predict()
