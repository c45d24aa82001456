"""Rows that are held out are never trained on, and nothing tells the model their labels."""

import json
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import sparseloom as sl
from support import real_data

ID = {"x": {"table": "t"}}
MEMORISE = ["--set=train.epochs=30", "--set=train.batch_size=64"]


def coin_tosses():
    """Only a leak can predict these."""
    labels = np.random.default_rng(0).integers(2, size=600)
    return pd.DataFrame({"x": [f"id{i}" for i in range(600)], "y": labels})


def shop(size=600):
    random = np.random.default_rng(0)
    columns = {"shop": random.choice(list("abc"), size), "price": random.normal(size=size).round(2)}
    return pd.DataFrame(columns | {"y": random.integers(2, size=size)})


@pytest.mark.parametrize("split", ["valid", "test"])
@pytest.mark.parametrize("name", ["parts/held.csv", "link.csv", "copy.csv"])
def test_no_file_is_both_trained_on_and_held_out(work, split, name):
    work.write("parts/train.csv", coin_tosses()[:400].to_csv(index=False))
    work.write("copy.csv", coin_tosses()[400:].to_csv(index=False))
    os.symlink(work.write("parts/held.csv", coin_tosses()[400:].to_csv(index=False)), "link.csv")
    assert f"{name} is among the files of data.train" in work.refusal(
        ID, train="parts", **{split: name}
    )


@pytest.mark.parametrize("name", ["{}.csv", "{}/0.csv"])
def test_a_folder_with_a_test_file_is_not_all_for_training(work, name):
    for split in ["train", "test"]:
        work.write("parts/" + name.format(split), "x,y\na,0\nb,1\n")
    assert "would train on" in work.refusal(ID, train="parts")


def test_a_held_out_file_may_not_mark_rows_for_training(work):
    work.write("data.csv", "x,y,s\na,0,train\nb,1,train\n")
    work.write("test.csv", "x,y,s\nc,0,test\nb,1,train\n")
    assert 'test.csv, line 3, column "s"' in work.refusal(ID, split="s", test="test.csv")


@pytest.mark.parametrize("held_out", [{"split": "s"}, {"valid": 0.2, "test": 0.2}])
def test_eval_on_the_training_file_scores_the_held_out_rows(work, held_out):
    frame = coin_tosses().assign(s=["train", "train", "valid", "test"] * 150)
    frame.to_csv("data.csv", index=False)
    metrics = work.train(work.configure(ID, **held_out), *MEMORISE)
    evaluate = "eval", "run", "--data=data.csv"
    assert json.loads(work.run(*evaluate)) == pytest.approx(metrics["test"])
    assert json.loads(work.run(*evaluate, "--split=valid")) == pytest.approx(metrics["valid"])
    run = sl.load("run")
    assert run.evaluate("data.csv")["auc"] == 0.5
    assert run.evaluate("data.csv", split="train")["auc"] > 0.6

    frame[:100].drop(columns="s").to_csv("new.csv", index=False)
    assert run.evaluate("new.csv")["auc"] > 0.5
    with pytest.raises(ValueError, match="has no split column"):
        run.evaluate("new.csv", split="valid")


def test_eval_scores_the_nodes_that_were_drawn_for_the_test(work):
    coin_tosses().to_csv("data.csv", index=False)
    work.write("edges.csv", "0,1\n")
    metrics = work.train(work.configure(ID, graph={"edges": "edges.csv"}, test=0.3), *MEMORISE)
    assert json.loads(work.run("eval", "run", "--data=data.csv")) == pytest.approx(metrics["test"])


def test_init_finds_a_split_column_with_gaps(work):
    frame = shop().assign(part=["train", "Train", "valid", "test"] * 150)
    frame.loc[7, "part"] = None
    config = work.init(frame)
    assert config["data"]["split"] == "part"
    assert "part" not in config["features"]
    work.train(config)
    assert "skipped 1 row in no split" in work.stderr
    assert "300 training, 150 validation and 149 test rows" in work.stderr

    frame.loc[7, "part"] = "tset"
    assert 'line 9, column "part"' in work.init(frame, status=2)


LEAKS = {
    "words": lambda y: np.where(y, "yes", "no"),
    "placeholder": lambda y: np.where(y, [f"ticket-{i}" for i in range(len(y))], "none"),
    "tag": lambda y: [f"a{i % 17}|b{i % 23}" + "|refund" * each for i, each in enumerate(y)],
    "amount": lambda y: y * np.linspace(1, 9, len(y)),
    "presence": lambda y: np.where(
        y, pd.date_range("2024", periods=len(y), freq="h").astype(str), ""
    ),
}


@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.parametrize("every", [2, 50])
def test_a_column_that_gives_the_label_away_stops_init(work, leak, every):
    frame = shop().assign(y=(np.arange(600) % every == 0).astype(int))
    frame["refunded"] = LEAKS[leak](frame.y)
    message = work.init(frame, status=2)
    assert all(part in message for part in ['"refunded" gives the label', "--ignore", "--keep"])
    assert "refunded" not in work.init(frame, "--ignore=refunded")["features"]
    assert "refunded" in work.init(frame, "--keep=refunded")["features"]


@pytest.mark.parametrize("kind", ["csv", "parquet", "csv, read and saved", "reset", "renamed"])
def test_init_leaves_a_stored_index_out(work, kind):
    frame = pd.concat([shop(200).assign(y=1), shop(400).assign(y=0)])
    if kind == "parquet":
        frame.to_parquet("rows")
    elif kind in ("reset", "renamed"):
        frame.reset_index(names="index" if kind == "reset" else "n").to_csv("rows", index=False)
    else:
        frame.to_csv("rows")
    if kind == "csv, read and saved":
        pd.read_csv("rows").sample(frac=1, random_state=0).to_csv("rows", index=False)
    features = json.loads(work.run("init", "rows", "--label=y"))["features"]
    assert list(features) == ["shop", "price", "price_bucket"]


@pytest.mark.parametrize("spell", [str, lambda t: t.timestamp() + 0.5, lambda t: t.value // 10**6])
def test_init_validates_on_the_latest_rows(work, spell):
    times = pd.Series(pd.date_range("2024", periods=600, freq="37min")).sample(
        frac=1, random_state=0
    )
    born = pd.date_range("1980", periods=600, freq="5D")
    frame = shop().assign(birth_date=born, price=times.index, created_at=[spell(t) for t in times])
    frame["price"] += 0.5
    work.write("config.json", json.dumps(work.init(frame)))
    lines = work.run("preview", "config.json", "--rows=600", "--set=features.price.transform=none")
    rows = [json.loads(line) for line in lines.splitlines()]
    held_out = [int(row["features"]["price"][0]) for row in rows if row["split"] == "valid"]
    assert sorted(held_out) == list(range(540, 600))


def test_an_index_of_dates_is_the_time_but_no_feature(work):
    shop().set_axis(pd.date_range("2024", periods=600, freq="h")).to_csv("data.csv")
    config = json.loads(work.run("init", "data.csv", "--label=y"))
    assert config["data"]["time"] == "Unnamed: 0"
    assert config["data"]["time"] not in config["features"]


def test_init_asks_about_a_split_that_it_cannot_use(work):
    assert "may mark rows" in work.init(shop().assign(is_test=[0, 0, 1] * 200), status=2)
    assert '"later" is not train' in work.init(
        shop().assign(split=["train", "later"] * 300), status=2
    )


@pytest.mark.slow
def test_a_model_from_init_beats_a_constant_on_later_ratings(work):
    frame = pd.concat(pd.read_csv(real_data(f"movielens/{name}.csv")) for name in ["train", "test"])
    frame = frame.sort_values("timestamp", kind="stable").drop(columns=["rating", "history"])
    frame = frame.rename(columns={"liked": "y"})
    frame[70_000:85_000].to_csv("later.csv", index=False)
    config = work.init(frame[:70_000], "--test=later.csv")
    assert config["data"]["split_by_time"]
    metrics = work.train(config)["test"]
    assert metrics["log_loss"] < 0.66
    assert metrics["auc"] > 0.685


HISTORY = {"past": {"type": "history", "column": "item", "user": "user", "table": "t"}}
SPELLINGS = {
    "seconds": lambda t: t.astype("int64") / 10**9,
    "milliseconds": lambda t: t.astype("int64") // 10**6,
    "microseconds": lambda t: t.astype("int64") // 10**3,
    "nanoseconds": lambda t: t.astype("int64"),
    "iso": lambda t: t.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
    "tokyo": lambda t: t.tz_localize("UTC").tz_convert("Asia/Tokyo"),
}
DAY_SPELLINGS = SPELLINGS | {
    "digits": lambda t: t.strftime("%Y%m%d"),
    "hours": lambda t: t.strftime("%Y%m%d%H"),
    "minutes": lambda t: t.strftime("%Y%m%d%H%M"),
    "apache": lambda t: t.strftime("%d/%b/%Y:%H:%M:%S +0000"),
    "spreadsheet": lambda t: (t - pd.Timestamp("1899-12-30")).days,
}


def visits(times):
    random = np.random.default_rng(0)
    sizes = {"user": 4, "item": 30, "y": 2}
    return pd.DataFrame(
        {k: random.integers(n, size=len(times)) for k, n in sizes.items()} | {"t": times}
    )


@pytest.mark.parametrize(
    ("trained_on", "step"),
    [
        *((s, "3599123ms") for s in SPELLINGS),
        ("digits", "D"),
        ("hours", "D"),
        ("minutes", "D"),
        ("spreadsheet", "D"),
    ],
)
def test_a_history_is_the_same_in_every_spelling_of_time(work, trained_on, step):
    times = pd.date_range("2024-01-01", periods=80, freq=step, unit="ns")
    visits(DAY_SPELLINGS[trained_on](times)).to_csv("data.csv", index=False)
    work.train(work.configure(HISTORY, time="t"))
    run = sl.load("run")
    expected = run.predict("data.csv")
    assert len(expected.unique()) > 60
    for spell in (DAY_SPELLINGS if step == "D" else SPELLINGS).values():
        visits(spell(times)).to_csv("new.csv", index=False)
        assert torch.equal(run.predict("new.csv"), expected)
        assert torch.equal(run.predict(visits(spell(times))), expected)


@pytest.mark.parametrize(
    "times",
    [np.arange(80) * 2000, np.arange(80) * 10**9, 30_000 + np.arange(80), 86_400 + np.arange(80)],
)
def test_counts_keep_their_order_whatever_dates_they_resemble(work, times):
    def histories(values):
        visits(values).to_csv("data.csv", index=False)
        return work.preview(HISTORY, time="t")

    assert histories(times) == histories(np.arange(80))


def test_times_that_cannot_be_compared_are_refused(work):
    visits(np.arange(80)).to_csv("data.csv", index=False)
    pq.write_table(pa.table(visits(pd.date_range("2024", periods=3))), "test.parquet")
    message = work.refusal(HISTORY, time="t", test="test.parquet")
    assert 'test.parquet, row 1, column "t"' in message
    assert "plain numbers" in message
