"""The models of a log, against dense PyTorch and against leaks."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import sparseloom as sl
from log_support import init_log, lists, ring_log, shelf_log
from trainer_support import layer

WIDTH, HEADS, LENGTH = 8, 2, 4


def random_log(users=30, items=25, seed=0):
    random = np.random.default_rng(seed)
    rows = [
        (f"u{user}", f"i{item}", at)
        for user in range(users)
        for at, item in enumerate(random.choice(items, random.integers(1, 12), replace=False))
    ]
    return pd.DataFrame(rows, columns=["user", "item", "at"])


def small_config(work, log, query, **loss):
    """One step of SGD over the whole log is an epoch."""
    config = init_log(work, log, "--set=data.valid=0", f"--set=data.log.length={LENGTH}")
    config["tables"] = {"item": {"dim": WIDTH, "unseen_rate": 0}}
    config["model"] = [query]
    config["loss"] = {
        "type": "sampled_softmax",
        "query": "taste",
        "item": "item",
        "temperature": 0.5,
        **loss,
    }
    config["optimizer"] = {"type": "sgd", "learning_rate": 0.1}
    config["train"] = {"batch_size": 10**5, "epochs": 1, "device": str(work.device)}
    return config


def dense_transformer(weights, x):
    """The vector at each position of one sequence."""

    def of(name):
        return weights[f"layers.taste.{name}.weight"]

    def norm(name, x):
        return F.layer_norm(x, (WIDTH,), of(f"{name}.gain")[0], of(f"{name}.bias")[0])

    def linear(name, x):
        return F.linear(x, of(f"{name}.matrix"), of(f"{name}.bias")[0])

    distances = torch.arange(len(x))[:, None] - torch.arange(len(x))
    recency = -torch.arange(LENGTH).log1p()[:, None] * torch.tensor([2.0, 1.0])
    x = norm("first_norm", x)
    for block in range(2):
        parts = linear(f"{block}.query_key_value", norm(f"{block}.attention_norm", x))
        q, k, v = parts.unflatten(1, (3, HEADS, -1)).permute(1, 2, 0, 3)
        bias = (of(f"{block}.distance_bias") + recency)[distances].permute(2, 0, 1)
        seen = F.scaled_dot_product_attention(q, k, v, bias.masked_fill(distances < 0, -torch.inf))
        x = x + linear(f"{block}.output", seen.transpose(0, 1).flatten(1))
        hidden = linear(f"{block}.hidden", norm(f"{block}.hidden_norm", x))
        x = x + linear(f"{block}.change", hidden.relu())
    return norm("last_norm", x)


def losses_of(work, run="run"):
    lines = (work.folder / run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["train"]["loss"] for line in lines]


@pytest.mark.parametrize("include_seen", [False, True])
def test_a_step_of_the_transformer_is_that_of_dense_pytorch(work, include_seen):
    log = random_log()
    query = layer("taste", "transformer", "history", "item", heads=HEADS)
    config = small_config(work, log, query, include_seen=include_seen)
    work.train(config)
    rows = {item: row for row, item in enumerate(sl.load("run").table("item")[0])}
    sequences = [torch.tensor([rows[i] for i in own]) for _, own in log.groupby("user")["item"]]
    stored = load_file("run/model.safetensors")
    weights = {
        name: value.requires_grad_() for name, value in stored.items() if name.endswith(".weight")
    }
    table = weights["tables.item.weight"]

    latest = [dense_transformer(weights, table[items[-LENGTH:]])[-1] for items in sequences]
    users = sl.load("run", work.device).embed({"user": sorted(set(log["user"]))})
    torch.testing.assert_close(users, torch.stack(latest), atol=1e-4, rtol=1e-4)

    losses = []
    for items in sequences:
        for end in range(len(items), 1, -LENGTH):
            window = items[max(end - 1 - LENGTH, 0) : end]
            scores = dense_transformer(weights, table[window[:-1]]) @ table.T / 0.5
            for position, row in enumerate(scores):
                absent = torch.cat(
                    [torch.tensor([0]), window[: 0 if include_seen else position + 1]]
                )
                losses.append(
                    F.cross_entropy(row.index_fill(0, absent, -torch.inf), window[position + 1])
                )
    loss = torch.stack(losses).mean()
    loss.backward()
    work.train(config, "--resume", "--set=train.epochs=2")
    assert losses_of(work)[1] == pytest.approx(loss.item(), rel=1e-5)
    stepped = load_file("run/model.safetensors")
    for name, value in weights.items():
        torch.testing.assert_close(stepped[name], value - 0.1 * value.grad, atol=1e-5, rtol=1e-4)


def test_corrected_samples_estimate_the_full_softmax(work):
    random = np.random.default_rng(0)
    log = pd.DataFrame(
        {"user": np.arange(4000) // 8, "item": random.zipf(1.2, 4000) % 900, "at": range(4000)}
    )
    config = small_config(work, log, layer("taste", "matmul", "history", "item"))
    config["optimizer"]["learning_rate"] = 0
    config["train"]["epochs"] = 10
    work.train(config, run="full")
    work.train(config, "--set=loss.negatives=200")
    assert len(set(losses_of(work))) == 10
    assert np.mean(losses_of(work)) == pytest.approx(losses_of(work, "full")[0], abs=0.03)


@pytest.mark.parametrize("has_times", [True, False])
def test_no_position_and_no_figure_sees_a_later_item(work, has_times):
    """Items are drawn at random, so only a leak could foretell one."""
    random = np.random.default_rng(0)
    rows = [
        (user, item, at)
        for user in range(1000)
        for at, item in enumerate(random.choice(40, 6, replace=False))
    ]
    log = pd.DataFrame(rows, columns=["user", "item", "at"])
    config = init_log(work, log if has_times else log.drop(columns="at"), "--set=loss.k=1")
    recall = work.train(config, "--set=train.epochs=4")["valid"]["recall@1"]
    assert recall < 3 / 35
    assert min(losses_of(work)) > 0.9 * np.log(35)


def test_a_planted_item_reaches_neither_training_nor_validation(work):
    log = ring_log(100)
    log["part"] = np.where(log["at"] == 5, "valid", "train")
    outcomes = []
    for planted in [3, 44]:
        future = pd.DataFrame({"user": log["user"].unique(), "item": planted, "at": 99})
        config = init_log(work, pd.concat([future.assign(part="test"), log]))
        metrics = work.train(config, "--overwrite", "--set=train.epochs=2")
        outcomes.append((load_file("run/model.safetensors"), metrics["valid"], losses_of(work)))
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)


def test_a_set_is_completed_also_for_a_new_user(work):
    metrics = work.train(init_log(work, shelf_log()))["valid"]
    assert metrics["recall@10"] > 5 * metrics["popularity_recall@10"]
    fresh = {"user": ["new"] * 2, "item": ["i3_0", "i3_1"]}
    found = sl.load("run", work.device).recommend({"user": ["new"]}, k=18, history=fresh)["item"]
    assert sorted(found) == sorted(f"i3_{item}" for item in range(2, 20))


def test_plain_matrix_factorisation_is_a_config(work):
    config = init_log(work, shelf_log())
    config["tables"]["user"] = config["tables"]["item"]
    config["features"]["user"] = {"table": "user"}
    config["model"][0] = layer("taste", "sum", "user")
    metrics = work.train(config)["valid"]
    assert metrics["recall@10"] > 5 * metrics["popularity_recall@10"]


@pytest.mark.parametrize("has_times", [True, False])
def test_attributes_serve_items_and_users_with_no_clicks(work, has_times):
    log = shelf_log()
    items = [f"i{shelf}_{item}" for shelf in range(8) for item in [*range(20), "new"]]
    pd.DataFrame({"item": items, "shelf": [item[:2] for item in items]}).to_csv(
        "items.csv", index=False
    )
    users = {
        "user": [f"u{user}" for user in range(408)],
        "town": [f"t{user % 8}" for user in range(408)],
    }
    pd.DataFrame(users).to_csv("users.csv", index=False)
    log = log.assign(at=range(len(log))) if has_times else log
    work.train(init_log(work, log, "--items=items.csv", "--users=users.csv"))
    found = lists(sl.load("run", work.device).recommend({"user": users["user"]}, k=21), 408)
    assert np.mean([f"i{user % 8}_new" in found[user] for user in range(400)]) > 0.9
    for user in range(400, 408):
        assert {item[:2] for item in found[user][:10]} == {f"i{user % 8}"}


def test_repeats_are_scored_only_on_request(work):
    log = pd.DataFrame(
        [(u, (u + t % 2) % 30, t) for u in range(300) for t in range(6)],
        columns=["user", "item", "at"],
    )
    config = init_log(work, log, "--set=train.epochs=5", "--set=loss.k=1")
    assert work.train(config)["valid"]["recall@1"] is None
    assert "set loss.include_seen" in work.stderr
    assert (
        work.train(config, "--overwrite", "--set=loss.include_seen=true")["valid"]["recall@1"] > 0.9
    )


@pytest.mark.parametrize("make", [ring_log, shelf_log])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_resumed_run_has_the_same_bits(work, make, precision):
    config = init_log(work, make(60), "--set=loss.negatives=20")
    config["train"].update(epochs=3, precision=precision)
    whole = work.train(config, run="whole")
    work.train(config, "--set=train.max_steps=7")
    (work.folder / "run/cache/rows.cache").unlink()
    assert work.train(config, "--resume") == whole
    assert (
        len({(work.folder / run / "model.safetensors").read_bytes() for run in ["run", "whole"]})
        == 1
    )
    assert sl.load("run", work.device).evaluate("log.csv") == whole["valid"]
