"""`train --from` and `train --refit`."""

import json
import shutil

import pandas as pd
import pytest
import torch

import sparseloom as sl
from log_support import init_log, ring_log, timelines
from trainer_support import clicks, write_csv


@pytest.fixture
def today(project):
    """Yesterday's run is `old`. Today's rows lack the user u0, have a new one, and cost more."""
    project.config["features"]["price"]["transform"] = "standardize"
    project.config["features"]["cost"] = {"type": "buckets", "column": "price", "table": "items"}
    project.config["model"][0]["inputs"].append("cost")
    project.train(out="old")
    rows = [
        row | {"user": row["user"].replace("u0", "new"), "price": row["price"] + 5}
        for row in clicks(300, 2)
    ]
    write_csv("today.csv", rows)
    project.config["data"]["train"] = "today.csv"
    return project


@pytest.mark.parametrize(
    "table",
    [{}, {"hash_buckets": 50}, {"dtype": "bfloat16"}, {"memory": "mapped"}, {"dynamic": {}}],
)
def test_a_run_starts_as_the_former_one_ended(project, table):
    project.config["tables"]["users"].update(table)
    project.config["data"]["valid"] = 0
    project.hide_no_ids() if "hash_buckets" not in table else None
    project.config["train"].update(shuffle=False, epochs=2)
    project.train(out="whole")
    project.train(out="half", epochs=1)
    project.train("--from=half", epochs=1)
    if "hash_buckets" in table:  # Its other table hides ids, anew in each epoch.
        assert project.weights(file="checkpoint")["tables.users.step"] == 20
    else:
        torch.testing.assert_close(
            project.weights(file="checkpoint"), project.weights("whole", "checkpoint")
        )


def test_ids_keep_their_rows_and_scales_stay(today):
    before = today.files("old")
    today.hide_no_ids()
    today.train("--from=old", "--set=optimizer.learning_rate=0")
    (old_ids, old_rows), (ids, rows) = (sl.load(run).table("users") for run in ["old", "run"])
    assert ids == [*old_ids, "new"]
    assert torch.equal(rows[:-1], old_rows)
    assert today.predict() == today.predict(run="old")
    assert today.files("old") == before


def test_a_killed_run_goes_on_without_the_former_one(today):
    today.train("--from=old", out="whole")
    today.train("--from=old", max_steps=5)
    shutil.rmtree("old")
    today.train("--resume")
    assert today.outcome()[0] == today.outcome("whole")[0]


def test_a_copy_for_serving_starts_the_optimizers_afresh(today):
    for file in (today.folder / "old").glob("checkpoint*"):
        file.unlink()
    today.train("--from=old", max_steps=1)
    assert "optimizers start afresh" in today.stderr
    assert today.weights(file="checkpoint")["tables.users.step"] == 1


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ("tables.users.dim=8", "tables.users.dim"),
        ("model.score.units=[8,1]", "model[1].units"),
        ("features.price.transform=log", "features.price.transform"),
        ("optimizer.type=sgd", "optimizer"),
        ("data.label=matched", "data.label"),
        ("train.from=run", "train.from"),
    ],
)
def test_a_config_that_no_longer_fits_is_refused_by_name(today, setting, key):
    shutil.copytree("old", "run")
    message = today.train("--overwrite", "--set=train.from=old", f"--set={setting}", status=2)
    assert message.startswith(f"sparseloom: {key}")


def test_histories_go_on(work):
    features = {"past": {"type": "history", "table": "t", "column": "item", "user": "user"}}
    work.write("data.csv", "user,item,at,y\nu,a,1,0\nu,b,2,1\n")
    work.train(work.configure(features, time="at"), run="old")
    work.write("data.csv", "user,item,at,y\nu,b,2,1\nu,c,3,0\n")
    work.train("config.json", "--from=old")
    ids, rows = sl.load("run").table("t")
    # The last layer's input is the mean of the history.
    found = sl.load("run").embed({"user": ["u"], "at": [9]})
    torch.testing.assert_close(found[0], rows[[ids.index(item) for item in "abc"]].mean(0))


def test_a_log_goes_on(work):
    log = ring_log(200, length=8)
    config = init_log(work, log[log["at"] < 6], "--set=train.epochs=5")
    work.train(config, run="old")
    log[(log["at"] >= 4) & (log["user"] != "u0")].to_csv("log.csv", index=False)
    assert work.train(config, "--from=old")["valid"]["recall@10"] > 0.9
    assert "skipped 199 rows from before their user's last one" in work.stderr
    assert "1,399 training, 199 validation" in work.stderr
    run = sl.load("run")
    assert [len(run.recommend({"user": [user]}, k=60)["item"]) for user in ["u0", "u1"]] == [54, 52]


@pytest.mark.parametrize("source", ["share", "column", "file"])
def test_a_refit_is_a_run_on_all_rows_for_the_chosen_epochs(project, source):
    rows = project.train_rows
    if source == "column":
        write_csv(
            "marked.csv",
            [row | {"part": "valid" if i >= 500 else "train"} for i, row in enumerate(rows)],
        )
        data = {"train": "marked.csv", "split": "part", "valid": None}
    elif source == "file":
        write_csv("first.csv", rows[:500])
        write_csv("last.csv", rows[500:])
        data = {"train": "first.csv", "valid": "last.csv"}
    else:
        data = {}
    flags = [f"--set=data.{key}={json.dumps(value)}" for key, value in data.items()]
    chosen = project.train(*flags, out="chosen", epochs=30, patience=2)
    best = min(project.history("chosen"), key=lambda record: record["valid"]["log_loss"])["epoch"]
    refitted = project.train(*flags, "--refit", epochs=30, patience=2)
    plain = project.train("--set=data.valid=0", out="plain", epochs=best)
    assert refitted == {"valid": chosen["valid"], "test": plain["test"]}
    assert project.train(*flags, "--resume", epochs=30, patience=2) == refitted
    assert "already holds" in project.train(*flags, "--refit", status=2)


@pytest.mark.parametrize("stops_in", ["before-refit", "."])
def test_an_interrupted_refit_goes_on_to_replace_the_old_run(project, stops_in):
    project.train(out="run", epochs=1)
    settings = ["--set=train.epochs=12", "--set=train.checkpoint_steps=1"]
    project.train("--refit", *settings, out="whole")
    process = project.spawn(
        "train", "config.json", "--out=run", "--refit", "--overwrite", *settings
    )
    sign = "epoch 1/" if stops_in == "before-refit" else "refitting on"
    next(line for line in process.stderr if line.startswith(sign))
    process.kill()
    process.communicate()
    project.train("--resume", *settings)
    assert project.outcome()[0] == project.outcome("whole")[0]
    assert not (project.folder / "run/before-refit").exists()
    assert "knows their validation rows" in project.train("--from=run", out="again", status=2)


def test_a_config_that_stops_early_cannot_overfit_for_want_of_validation_rows(work):
    frame = pd.DataFrame(clicks(1500, 0)).rename(columns={"clicked": "y"})[["price", "y"]]
    frame["noise"] = [f"n{i % 700}" for i in range(1500)]
    frame[1000:].to_csv("test.csv", index=False)
    config = work.init(frame[:1000], "--test=test.csv", "--set=tables.noise.min_count=1")
    usual = work.train(config, run="usual")["test"]["auc"]
    assert work.train(config, "--set=data.valid=null")["test"]["auc"] > usual - 0.02
    assert "1,000 training, 0 validation" in work.stderr


def test_a_refitted_log_trains_on_each_last_item(work):
    config = init_log(work, ring_log(50), "--set=train.epochs=2")
    assert "ndcg@10" in work.train(config, "--refit")["valid"]
    assert "300 training, 0 validation" in work.stderr
    config["train"]["refit"] = 2
    assert {len(train) for train, _, _ in timelines(work, config).values()} == {6}
