"""How a log's rows become each user's items, and which of them are held out."""

import json

import numpy as np
import pandas as pd
import pytest

from log_support import init_log, ring_log, shelf_log, timelines


def log_of(**users):
    """From each user's (item, time) pairs."""
    rows = [(user, *row) for user, own in users.items() for row in own]
    return pd.DataFrame(rows, columns=["user", "item", "at"])


def in_turn(items, first=0):
    return [(item, first + t) for t, item in enumerate(items)]


def split(work, log, *flags):
    found = timelines(work, init_log(work, log, *flags))
    return {user: "|".join("".join(items) for items in parts) for user, parts in found.items()}


def test_each_users_last_item_is_held_out(work):
    log = log_of(
        plain=in_turn("abcd"),
        alone=in_turn("a"),
        backwards=in_turn("abc")[::-1],
        tied=[("c", 1), ("a", 1), ("b", 1)],
        returns=in_turn("abab"),
        twice=[("a", 0), ("b", 1), ("a", 0), ("c", 2)],
        lingers=in_turn("abccc"),
    )
    assert split(work, log) == {
        "plain": "abc|d|",
        "alone": "a||",
        "backwards": "ab|c|",
        "tied": "ca|b|",
        "returns": "aba|b|",
        "twice": "ab|c|",
        "lingers": "ab|ccc|",
    }
    assert "skipped 1 row with the user, item and time of an earlier one" in work.stderr


@pytest.mark.parametrize(
    ("settings", "early", "late"),
    [
        (["valid=0"], "abcdefghij||", "abcdefghij||"),
        (["valid=0.2", "test=0.001"], "abcdefg|hi|j", "abcdefg|hi|j"),
        (["split_by_time=true"], "abcdefghij||", "abcdefgh|ij|"),
        (["split_by_time=true", "valid=0.4", "test=0.1"], "abcdefg|hij|", "abc|defgh|ij"),
        (["split_by_time=8"], "abcdefgh|ij|", "abcd|efghij|"),
    ],
)
def test_other_splits_are_a_key_away(work, settings, early, late):
    log = log_of(early=in_turn("abcdefghij"), late=in_turn("abcdefghij", first=4))
    flags = [f"--set=data.{setting}" for setting in settings]
    assert split(work, log, *flags) == {"early": early, "late": late}


def test_a_split_at_a_date_reads_it_as_the_column_is_read(work):
    days = ["30/01/2024", "01/02/2024", "02/02/2024", "13/02/2024"]
    log = log_of(u=zip("abcd", days, strict=True))
    assert split(work, log, "--set=data.split_by_time=2024-02-02") == {"u": "ab|cd|"}
    assert "no row is as late" in init_log(
        work, log, "--set=data.split_by_time=2030-01-01", status=2
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_split_by_time_holds_out_exactly_the_latest_rows(work, seed):
    log = ring_log(50, seed=seed)
    log["at"] = np.random.default_rng(seed).normal(size=len(log)) * 10.0**seed
    found = timelines(work, init_log(work, log, "--set=data.split_by_time=true"))
    latest = log.nlargest(30, "at")
    held_out = {(user, item) for user, (_, valid, _) in found.items() for item in valid}
    assert held_out == set(zip(latest["user"], latest["item"].astype(str), strict=True))


def test_a_set_holds_out_one_item_that_training_never_sees(work):
    log = shelf_log()
    found = timelines(work, init_log(work, pd.concat([log, log])))
    for user, own in log.groupby("user")["item"]:
        train, valid, _ = found[user]
        assert (len(valid), sorted(train + valid)) == (1, sorted(own))
    last = log.groupby("user")["item"].last()
    assert np.mean([found[user][1] == [item] for user, item in last.items()]) < 0.3


def test_baskets_are_sets_whatever_their_order_in_the_file(work):
    log = shelf_log().sort_values("item").assign(at=1)
    found = timelines(work, init_log(work, log))
    assert np.mean([valid[0] > max(train) for train, valid, _ in found.values()]) < 0.3


def test_a_split_column_is_honoured(work):
    log = log_of(u=in_turn("abcde")).assign(part=["train", "train", "valid", "valid", "test"])
    assert split(work, log) == {"u": "ab|cd|e"}
    assert "may mark rows" in init_log(
        work, log.drop(columns="part").assign(is_test=[0, 0, 0, 1, 1]), status=2
    )


@pytest.mark.parametrize("source", ["column", "valid", "test"])
def test_held_out_rows_before_training_rows_are_refused(work, source):
    log = log_of(u=in_turn("abcd"))
    log_of(u=[("e", 1)]).to_csv("held.csv", index=False)
    if source == "column":
        message = init_log(work, log.assign(split=["train", "test", "train", "train"]), status=2)
    else:
        message = init_log(work, log, f"--set=data.{source}=held.csv", status=2)
    assert '"u"' in message
    assert "would see the future" in message


def test_rows_without_a_user_or_an_item_are_counted(work):
    log = pd.concat([log_of(u=in_turn("abc")), log_of(**{"": in_turn("ab")}, u=[("", 9)])])
    assert split(work, log) == {"u": "ab|c|"}
    assert "skipped 3 rows with no user or no item" in work.stderr


def test_a_row_without_a_time_stops_at_its_line(work):
    log = log_of(u=[("a", 1), ("b", None), ("c", 2)])
    assert 'log.csv, line 3, column "at"' in init_log(work, log, status=2)


def test_a_log_larger_than_the_sorting_buffer_is_sorted(work):
    random = np.random.default_rng(0)
    rows = 2_300_000
    log = pd.DataFrame(
        {"user": random.integers(5000, size=rows), "item": random.integers(900, size=rows)}
    )
    log["at"] = random.permutation(rows)
    log.to_parquet("log.parquet")
    config = json.loads(work.run("init", "log.parquet", "--user=user", "--item=item", "--time=at"))
    found = timelines(work, config)
    assert sum(len(train + valid) for train, valid, _ in found.values()) == rows
    for user, own in log[log["user"] % 97 == 0].sort_values("at").groupby("user")["item"]:
        train, valid, _ = found[str(user)]
        assert train + valid == list(own.astype(str))


@pytest.mark.parametrize("make", [ring_log, shelf_log])
def test_the_order_and_the_format_of_the_rows_change_no_bit(work, make):
    log = make(60)
    config = init_log(work, log)
    work.train(config, "--set=train.epochs=2")
    log.sample(frac=1, random_state=0).to_parquet("log.parquet")
    work.train(config, "--set=train.epochs=2", "--set=data.train=log.parquet", run="other")
    assert (
        len({(work.folder / run / "model.safetensors").read_bytes() for run in ["run", "other"]})
        == 1
    )


def test_attributes_are_joined_by_id(work):
    work.write("items.csv", "id,colour,price\nc,red,3.5\nnew,red,1.5\na,blue,1.5\n")
    work.write("users.csv", "user,colour\nv,blue\nu,green\n")
    config = init_log(work, log_of(u=in_turn("abcd")), "--items=items.csv", "--users=users.csv")
    config["features"]["price"]["transform"] = "none"
    work.write("config.json", json.dumps(config))
    lines = map(json.loads, work.run("preview", "config.json").splitlines())
    found = {line.get("user") or line["item"]: line["features"] for line in lines}
    assert found == {
        "u": {"colour_": "green"},
        "v": {"colour_": "<unseen>"},
        "a": {"item": "a", "colour": "blue", "price": [1.5]},
        "b": {"item": "b", "colour": "", "price": [0]},
        "c": {"item": "c", "colour": "red", "price": [3.5]},
        "d": {"item": "<unseen>", "colour": "", "price": [0]},
        "new": {"item": "<unseen>", "colour": "red", "price": [1.5]},
    }


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("item,x\na,p\nb,q\na,q\n", 'items.csv, line 4, column "item": "a" has an earlier row'),
        ("item,x\na,p\n,q\n", "line 3"),
        ("item,x\nA1,p\nA2,q\n", "has none of the log's items"),
        ("sku,x\na,p\nb,q\n", "data.log.item_key"),
    ],
)
def test_a_mistake_in_the_attributes(work, items, message):
    work.write("items.csv", items)
    assert message in init_log(
        work, ring_log(9).replace({"item": {0: "a"}}), "--items=items.csv", status=2
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.label=at", "data.label: does not go with data.log"),
        ("loss=cross_entropy", "must be sampled_softmax"),
        ("loss.query=item", "loss.query: must have a vector for each user"),
        ("loss.item=taste", "loss.item: must have a vector for each item"),
        ("data.time=null", 'takes the "history" of a log with data.time'),
        ("model.taste.heads=7", "must divide"),
        ('features.price={"type":"number"}', "needs a file of those in data.log.items"),
        ('model.1={"name":"x","type":"concat","inputs":["taste","item"]}', "shapes that fit"),
    ],
)
def test_a_mistake_in_the_config_of_a_log(work, setting, message):
    work.write("config.json", json.dumps(init_log(work, ring_log(20))))
    work.run("check", "config.json", "--set", setting, status=2)
    assert message in work.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--label COLUMN is missing"),
        (["--user=user"], "needs both"),
        (["--user=user", "--item=item", "--label=at"], "has no --label"),
        (["--user=usr", "--item=item"], 'did you mean "user"'),
        (["--user=user", "--item=user"], "different columns"),
        (["--label=item", "--time=at"], "need --user and --item"),
    ],
)
def test_a_mistake_in_the_flags(work, flags, message):
    ring_log(20).to_csv("log.csv", index=False)
    work.run("init", "log.csv", *flags, status=2)
    assert message in work.stderr
