"""Training steps against plain PyTorch, and the settings that steer them."""

import pytest
import torch
import torch.nn.functional as F

import sparseloom as sl
from trainer_support import OPTIMIZERS, layer, read_csv, write_csv


@pytest.mark.parametrize("clip_norm", [None, 0.05])
def test_steps_equal_those_of_plain_pytorch(project, clip_norm):
    del project.config["data"]["valid"]
    project.config["data"]["weight"] = "weight"
    project.config["features"]["user"]["l2"] = 0.1
    project.hide_no_ids()
    project.config["train"].update(epochs=1, batch_size=200, shuffle=False)
    project.config["optimizer"] = {"type": "sgd", "learning_rate": 0}
    project.train(out="start")
    project.config["optimizer"] = {"type": "sgd", "learning_rate": 0.5, "l2": 0.01}
    project.train(clip_norm=clip_norm, schedule={"type": "step", "every": 2, "factor": 0.5})

    start = {k: v.requires_grad_() for k, v in project.weights("start").items() if "weight" in k}
    users, items = (sl.load("start").table(name)[0] for name in ["users", "items"])
    user_table, item_table = start["tables.users.weight"], start["tables.items.weight"]
    optimizer = torch.optim.SGD(start.values(), lr=0.5, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    prior = torch.tensor([float(row["clicked"]) for row in project.train_rows]).mean().logit()
    for first in range(0, 600, 200):
        rows = project.train_rows[first : first + 200]
        price, label, weight = torch.tensor(
            [[row["price"], row["clicked"], row["weight"]] for row in rows], dtype=torch.float32
        ).T
        user = user_table[[users.index(row["user"]) for row in rows]]
        item = item_table[[items.index(row["item"]) for row in rows]]
        bags = [[items.index(name) for name in row["seen"].split("|") if name] for row in rows]
        seen = torch.stack([item_table[bag].sum(0) / max(len(bag), 1) for bag in bags])
        x = torch.cat([user, item, seen, price[:, None]], 1)
        for i in range(2):
            matrix, bias = (start[f"layers.score.{i}.{part}.weight"] for part in ["matrix", "bias"])
            x = (x.relu() if i else x) @ matrix.T + bias
        losses = F.binary_cross_entropy_with_logits(x[:, 0] + prior, label, reduction="none")
        optimizer.zero_grad()
        ((losses * weight).sum() / weight.sum() + 0.1 * user.square().sum(1).mean()).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(start.values(), clip_norm)
        optimizer.step()
        schedule.step()

    for name, expected in start.items():
        used = slice(1 if name.startswith("tables") else 0, None)  # Row 0 is never looked up.
        torch.testing.assert_close(project.weights()[name][used], expected[used].detach())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_learns_and_resumes(project, name):
    rate = {"adam": 0.03, "adagrad_momentum": 0.1}.get(name, 0.5)
    project.config["optimizer"] = {"type": name, "learning_rate": rate}
    assert project.train(out="whole", epochs=6)["test"]["auc"] > 0.85
    project.train(epochs=2)
    project.train("--resume", epochs=6)
    assert project.outcome() == project.outcome("whole")


@pytest.mark.parametrize(
    "table",
    [
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        {"memory": "host"},
        {"memory": "mapped"},
        {"hash_buckets": 1000},
        {"hash_buckets": 2_000_000_000, "dynamic": {"admit_after": 2}},
        {"dynamic": {"capacity": 9}},
        {"optimizer": {"type": "adagrad", "learning_rate": 0.5, "clipvalue": [-1, 1]}},
    ],
    ids=str,
)
def test_every_kind_of_table_learns_and_resumes(project, table):
    project.config["tables"]["items"].update(table)
    assert project.train(out="whole", epochs=8)["test"]["auc"] > 0.93
    project.train(epochs=2)
    project.train("--resume", epochs=8)
    assert project.outcome() == project.outcome("whole")


@pytest.mark.parametrize("file", ["items.tsv", "items.parquet"])
def test_a_frozen_pretrained_table_keeps_its_vectors(project, file):
    project.train_rows[0]["item"] = "@handle"  # A TSV file guards this against spreadsheets.
    write_csv("train.csv", project.train_rows)
    project.config["data"]["valid"] = "test.csv"
    project.train(out="first")
    project.run("export", "first", "--table", "items", "--output", file)
    write_csv("train.csv", project.train_rows[::-1])
    project.config["tables"]["items"].update(pretrained=file, frozen=True)
    project.train()
    before, after = (sl.load(run).table("items") for run in ["first", "run"])
    assert torch.equal(after[1][[after[0].index(name) for name in before[0]]], before[1])

    for dim in [3, 5]:
        project.config["tables"]["items"]["dim"] = dim
        assert f"needs exactly {dim} numbers" in project.train(out="other", status=2)


def test_the_seed_alone_decides_the_result(project):
    project.config["features"]["seen"]["dropout"] = 0.3
    project.config["model"][1]["dropout"] = 0.3
    project.train()
    project.train(out="again")
    project.train(out="pipelined", pipeline=True)
    project.train(out="other", seed=1)
    assert project.outcome() == project.outcome("again") == project.outcome("pipelined")
    assert project.outcome() != project.outcome("other")


def test_bfloat16_layers_learn(project):
    project.config["features"]["seen"]["pooled"] = False
    project.config["model"].insert(0, layer("taste", "attention", "item", "seen", project=True))
    project.config["model"][1]["inputs"] = ["user", "item", "taste", "price"]
    low = project.train(precision="bfloat16", epochs=8)["test"]
    assert low["auc"] > 0.93
    assert low != project.train(out="full", epochs=8)["test"]


def test_early_stopping_keeps_the_best_epoch(project):
    metrics = project.train(epochs=200, patience=3)
    losses = [record["valid"]["log_loss"] for record in project.history()]
    assert losses.index(min(losses)) == len(losses) - 4
    assert metrics["valid"]["log_loss"] == min(losses)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.853553, 0.5, 0.146447]),
        ({"type": "linear", "warmup_steps": 2, "factor": 0.5}, [0.5, 1, 1, 0.75]),
    ],
)
def test_schedules(project, schedule, factors):
    project.train(schedule=schedule, epochs=4, batch_size=1000)
    rates = [record["learning_rate"] / 0.03 for record in project.history()]
    assert rates == pytest.approx(factors, abs=1e-6)


def test_a_resumed_schedule_goes_on_where_it_was(project):
    project.config["optimizer"]["learning_rate"] = 0.1
    project.config["train"]["schedule"] = {"type": "step", "every": 2, "factor": 0.5}
    project.train(max_steps=2)
    assert [(r["step"], r["learning_rate"]) for r in project.history()] == [(2, 0.1)]
    project.train("--resume", max_steps=4)
    assert [(r["step"], r["learning_rate"]) for r in project.history()] == [(4, 0.05)]


def test_two_towers_rank_as_their_vectors_do(project):
    project.config["loss"] = {"type": "in_batch_softmax", "item": "item", "exclude": "seen", "k": 3}
    project.config["model"] = [layer("score", "dot", "user", "item")]
    project.config["data"].update(label="matched", user=False)
    del project.config["features"]["price"]
    metrics = project.train(epochs=10)["test"]
    assert metrics["recall@3"] > metrics["popularity_recall@3"]

    (users, queries), (items, vectors) = (sl.load("run").table(n) for n in ["users", "items"])
    expected = []
    for row in project.test_rows:
        order = (vectors @ queries[users.index(row["user"])]).argsort(descending=True)
        allowed = [items[i] for i in order if i > 0 and items[i] not in row["seen"].split("|")]
        expected.append(allowed[:3])
    pairs = [
        (r["item"], best)
        for r, best in zip(project.test_rows, expected, strict=True)
        if r["matched"]
    ]
    places = torch.tensor([best.index(item) for item, best in pairs if item in best])
    assert metrics["recall@3"] == pytest.approx(len(places) / len(pairs))
    assert metrics["ndcg@3"] == pytest.approx((1 / (places + 2).log2()).sum().item() / len(pairs))

    write_csv("users.csv", [{"user": r["user"], "seen": r["seen"]} for r in project.test_rows])
    project.run("recommend", "run", "--data", "users.csv", "--output", "top.csv", "--copy=user")
    top = read_csv("top.csv")
    assert [row["item"] for row in top] == [item for best in expected for item in best]
    assert (top[4]["user"], top[4]["row"], top[4]["rank"]) == (
        project.test_rows[1]["user"],
        "2",
        "2",
    )
    assert sl.load("run").recommend("users.csv", k=1)["item"] == [best[0] for best in expected]

    project.train("--set=tables.items.hash_buckets=50", out="hashed", epochs=1)
    project.run("recommend", "hashed", "--data", "users.csv", "--output", "top.csv", status=2)
    assert "needs the items' ids, but tables.items.hash_buckets" in project.stderr


def test_divergence_leaves_a_finite_checkpoint(project):
    project.config["loss"], project.config["data"]["label"] = "mean_squared_error", "spent"
    project.config["optimizer"] = {"type": "sgd", "learning_rate": 100}
    assert "NaN or infinite" in project.train(checkpoint_steps=1, status=1)
    assert all(tensor.isfinite().all() for tensor in project.weights(file="checkpoint").values())
    assert "metrics.json" not in project.files()
