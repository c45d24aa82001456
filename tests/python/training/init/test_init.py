"""The config that `init` writes, and how well it trains."""

import json

import numpy as np
import pandas as pd
import pytest

from support import real_data


def test_columns_get_their_types(work):
    random = np.random.default_rng(0)
    size = 4000
    seller, age = random.integers(100, size=(2, size))
    logit = 2 * random.normal(size=100)[seller] + (age - 50) / 25
    y = random.random(size) < 1 / (1 + np.exp(-logit))
    frame = pd.DataFrame(
        {
            "row": np.arange(size),
            "token": [f"{n:x}" for n in random.integers(2**60, size=size)],
            "country": "fr",
            "userId": random.integers(50, size=size),
            "seller": seller,
            "area": [f"{n:03}" for n in random.integers(200, size=size)],
            "age": age,
            "spend": random.lognormal(3, 1.5, size).round(2),
            "city": random.choice(["New York", "Paris", "San Jose"], size),
            "tags": ["|".join(random.choice(list("abcde"), 2)) for _ in range(size)],
            "seen": pd.date_range("2024-01-01", periods=size, freq="37min"),
            "secret": random.random(size),
            "refund": y * random.uniform(1, 9, size),
            "y": y,
        }
    )
    config = work.init(frame, "--ignore", "secret", "--keep", "refund")
    kinds = {
        name: feature.get("type", "bag" if "separator" in feature else "id")
        for name, feature in config["features"].items()
        if feature.get("type") != "buckets"
    }
    assert kinds == {
        **dict.fromkeys(["userId", "seller", "area", "city"], "id"),
        **dict.fromkeys(["age", "spend", "refund"], "number"),
        "tags": "bag",
        "seen": "date",
    }
    assert config["features"]["spend"]["transform"] == "log"
    assert all(f'left out "{name}"' in work.stderr for name in ["row", "token", "country"])


@pytest.mark.parametrize(
    ("labels", "loss", "metric", "bounds"),
    [
        (["no", "Yes"], "binary_cross_entropy", "auc", (0.99, 1)),
        (["cat", "dog", "eel"], "cross_entropy", "accuracy", (0.99, 1)),
        ([0, 1, 2, 3], "cross_entropy", "accuracy", (0.99, 1)),
        ([1, 2, 3, 4, 5], "mean_squared_error", "rmse", (0, 0.3)),
        ([150_000.5, 420_000, 900_000], "mean_squared_error", "rmse", (0, 60_000)),
    ],
)
def test_each_kind_of_label_trains_unedited(work, labels, loss, metric, bounds):
    x = np.random.default_rng(0).integers(len(labels), size=300)
    frame = pd.DataFrame({"x": np.array(list("abcde"))[x], "y": np.array(labels)[x]})
    config = work.init(frame, "--keep=*")
    assert config["loss"] == loss
    found = work.train(config, "--set", "train.epochs=15")["valid"][metric]
    assert bounds[0] <= found <= bounds[1]


def test_a_label_that_holds_its_own_name_is_not_taken_for_the_header(work):
    work.write("data.csv", ",x,y\n0,a,y\n1,b,n\n2,a,y\n")
    assert list(json.loads(work.run("init", "data.csv", "--label", "y"))["features"]) == ["x"]


def test_a_misspelt_label_gets_a_suggestion(work):
    work.write("data.csv", "user,clicked\na,1\nb,0\n")
    work.run("init", "data.csv", "--label", "clickd", status=2)
    assert 'did you mean "clicked"?' in work.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "label", "seeds", "auc"), [("adult", "income", 1, 0.92), ("criteo", "label", 5, 0.715)]
)
def test_real_data_reaches_its_figure(work, name, label, seeds, auc):
    files = [real_data(f"{name}/{split}.csv") for split in ("train", "test")]
    config = json.loads(work.run("init", files[0], "--label", label, "--test", files[1]))
    runs = [
        work.train(config, "--set", f"train.seed={seed}", run=f"run{seed}") for seed in range(seeds)
    ]
    assert np.mean([metrics["test"]["auc"] for metrics in runs]) >= auc


def test_daily_parts_get_the_date_order_that_later_ones_show(work):
    for day in (1, 2, 20):
        rows = "".join(f"{day:02}/03/2024,{i % 3},{i % 2}\n" for i in range(20))
        work.write(f"days/{day}.csv", "when,kind,y\n" + rows)
    config = work.run("init", "days", "--label", "y")
    assert json.loads(config)["data"]["date_order"] == "day_first"
    work.run("check", work.write("config.json", config))


def sales(size=600):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "shop": random.choice(list("abc"), size),
            "price": random.uniform(1, 900, size).round(4).astype(str),
            "sold": pd.date_range("2024-01-01", periods=size, freq="37min").astype(str),
            "y": random.integers(2, size=size).astype(str),
        }
    )


@pytest.mark.parametrize(
    ("column", "stray", "kind"),
    [
        ("price", "#DIV/0!", "number"),
        ("price", "inf", "number"),
        ("sold", "0000-00-00 00:00:00", "date"),
        ("sold", "0", "date"),
    ],
)
def test_a_stray_value_is_named_and_read_as_missing(work, column, stray, kind):
    frame = sales()
    frame.loc[40, column], frame.loc[7, "price"] = stray, "NA"
    config = work.init(frame)
    assert f'data.csv, line 42, column "{column}": "{stray}" is not' in work.stderr
    assert config["features"][column]["type"] == kind
    work.run("check", work.write("config.json", json.dumps(config)))


@pytest.mark.parametrize(
    ("labels", "loss"), [("01", "binary_cross_entropy"), ("12345", "mean_squared_error")]
)
def test_a_stray_label_does_not_change_the_task(work, labels, loss):
    frame = sales().assign(y=list(labels) * (600 // len(labels)))
    frame.loc[40, "y"] = "unrated"
    config = work.init(frame)
    assert 'data.csv, line 42, column "y": "unrated" is not' in work.stderr
    assert config["loss"] == loss
    work.run("check", work.write("config.json", json.dumps(config)))
    assert work.init(frame, "--set", "data.missing=[]", "--keep=y")["loss"] == "cross_entropy"


@pytest.mark.parametrize("labels", [["0", "1", "many"], [*map(str, range(1, 31)), *["many"] * 20]])
def test_a_class_in_words_is_no_stray_value(work, labels):
    frame = sales().assign(y=labels * (600 // len(labels)))
    frame.loc[40, "price"] = "many"
    assert work.init(frame)["data"]["missing_in"] == {"price": ["many"]}


def test_a_stray_value_keeps_its_meaning_in_other_columns(work):
    frame = sales().assign(split=["train", "valid", "test"] * 200, plan=["free", ""] * 300)
    frame.loc[[40, 41], "price"] = ["test", "free"]
    config = work.init(frame, "--set=train.epochs=1")
    assert config["data"]["split"] == "split"
    assert "plan" in config["features"]
    assert "test" in work.train(config)
    work.run("predict", "run", "--data", "data.csv", "--output", "out.csv", "--copy", "price")
    assert pd.read_csv("out.csv")["price"][40:42].tolist() == ["test", "free"]


def test_the_advice_for_many_strays_can_be_followed(work):
    frame, texts = sales(), [f"error {letter}" for letter in "abcdef"]
    frame.loc[:6, "price"] = [*texts, "NA"]
    work.init(frame, status=2)
    assert """--set 'data.missing_in={"COLUMN": [""" in work.stderr
    config = work.init(frame, "--set", f"data.missing_in={json.dumps({'price': texts})}")
    assert config["features"]["price"]["type"] == "number"


@pytest.mark.parametrize("setting", ["trian.epochs=3", "data.encodng=x", "tables=5"])
def test_set_is_checked(work, setting):
    sales().to_csv("data.csv", index=False)
    assert work.run("init", "data.csv", "--label", "y", "--set", setting, status=2) == ""
    assert setting[:4] in work.stderr


def test_a_label_of_one_row_stops_init(work):
    frame = sales()
    frame.loc[40, "y"] = "11"
    assert 'line 42, column "y": "11" is the label of no other row' in work.init(frame, status=2)


def test_a_stray_value_is_found_among_more_values_than_are_counted(work):
    frame = sales(110_000).drop(columns="sold")
    frame.loc[109_999, "price"] = "#DIV/0!"
    assert work.init(frame)["data"]["missing_in"] == {"price": ["#DIV/0!"]}


def test_init_writes_no_config_that_train_would_refuse(work):
    frame = sales().assign(sold=["01/02/2024", "03/04/2024"] * 300)
    assert "data.date_order" in work.init(frame, status=2)
    sales().drop(columns="y").to_csv("test.csv")
    assert 'test.csv has no column "y"' in work.init(sales(), "--test=test.csv", status=2)


def test_set_says_how_to_read_and_stays_in_the_config(work):
    work.write("data.csv", sales().to_csv(index=False).encode("utf-16-le"))
    sets = ["--set=data.encoding=UTF-16LE", "--set=train.epochs=1"]
    config = json.loads(work.run("init", "data.csv", "--label", "y", *sets))
    assert config["train"]["epochs"] == 1
    assert "auc" in work.train(config)["valid"]


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize(
    "bags",
    [
        [["a", "b"], [], ["c"], ["b", "c", "a"]],
        [["New York", "Paris"], ["x,y"], ["it's", "a, b"], ["Paris", "x,y"]],
        [["New York"], ["Paris"], [], ["San Jose"]],
    ],
)
def test_lists_that_pandas_wrote_are_bags(work, container, bags):
    bags = bags * 5
    frame = pd.DataFrame({"x": [container(bag) for bag in bags], "y": [0, 1] * 10})
    feature = work.init(frame, "--keep=x")["features"]["x"]
    assert work.values(feature) == bags


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_fractions_are_no_bags(work, kind):
    rows = np.random.default_rng(0).normal(size=(600, 4)).round(2).tolist()
    frame = sales().assign(x=[row[i % 2 :] for i, row in enumerate(rows)])
    getattr(frame, f"to_{kind}")("data", index=False)
    assert "x" not in json.loads(work.run("init", "data", "--label", "y"))["features"]
    assert 'left out "x": it holds lists of fractions' in work.stderr


@pytest.mark.parametrize("name", ["views_per_item", "Views per Item", "viewsPerItem"])
def test_a_rate_is_no_id(work, name):
    frame = sales().assign(**{name: np.arange(600) % 50})
    assert work.init(frame)["features"][name]["type"] == "number"
