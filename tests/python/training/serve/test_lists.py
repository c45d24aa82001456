"""What `recommend`, `similar` and `embed` give, and the figures that judge the lists."""

import subprocess

import numpy as np
import pandas as pd
import pytest
import torch

import sparseloom as sl
from log_support import RING, init_log, list_metrics, lists, ring_log, shelf_log
from sparseloom.__main__ import main
from trainer_support import EXECUTABLE, layer, read_csv, write_csv

LOG = ring_log()
OWNED = {user: [str(i) for i in items] for user, items in LOG.groupby("user", sort=False)["item"]}
USERS = {"user": list(OWNED)}


@pytest.fixture(scope="module")
def ring_run(tmp_path_factory):
    """From `init` and `train` with no edits."""
    folder = tmp_path_factory.mktemp("ring")
    LOG.to_csv(folder / "log.csv", index=False)
    flags = "--user", "user", "--item", "item", "--time", "at"
    config = subprocess.check_output([EXECUTABLE, "init", folder / "log.csv", *flags])
    (folder / "model.json").write_bytes(config)
    assert (
        main(
            [
                "train",
                str(folder / "model.json"),
                "--out",
                str(folder / "run"),
                "--set=train.device=cpu",
            ]
        )
        == 0
    )
    return folder / "run"


@pytest.fixture
def run(ring_run, device):
    return sl.load(ring_run, device)


def test_the_top_item_is_the_next_of_the_ring(run):
    best = run.recommend(USERS, k=1)["item"]
    following = [str((int(items[-1]) + 1) % RING) for items in OWNED.values()]
    assert np.mean(np.array(best) == following) > 0.9


def test_no_list_has_what_its_user_bought_unless_asked(run):
    for items, owned in zip(lists(run.recommend(USERS, k=50), 1500), OWNED.values(), strict=True):
        assert (len(set(items)), set(items) & set(owned)) == (50, set())
    assert len(run.recommend({"user": ["u0"]}, k=100)["item"]) == RING - 6
    assert len(run.recommend({"user": ["u0"]}, k=100, include_seen=True)["item"]) == RING


@pytest.mark.parametrize("times", [None, [3, 1, 2]])
def test_fresh_clicks_count_without_training(run, times):
    fresh = {"user": ["new"] * 3, "item": [42, 40, 41] if times else [40, 41, 42]}
    fresh |= {"at": times} if times else {}
    assert run.recommend({"user": ["new"]}, k=1, history=fresh)["item"] == ["43"]

    last = int(OWNED["u0"][-1])
    fresh = {"user": ["u0", "u0"], "item": [str((last + 1) % RING), "unheard of"]}
    assert run.recommend({"user": ["u0"]}, k=1, history=fresh)["item"] == [str((last + 2) % RING)]


def test_rows_that_the_log_has_are_neither_fresh_nor_held_out(run):
    assert run.recommend(USERS, history=LOG) == run.recommend(USERS)
    with pytest.raises(ValueError, match="has a row that is in the log"):
        run.evaluate(LOG[LOG["at"] == 5])


def test_candidates_limit_the_lists_without_padding(run):
    listed = {"1", "20", "45"}
    found = lists(run.recommend(USERS, candidates={"item": [*listed, "1", "unheard of"]}), 1500)
    assert [sorted(items) for items in found] == [sorted(listed - {*own}) for own in OWNED.values()]
    with pytest.raises(ValueError, match="has no item that the run knows"):
        run.recommend(USERS, candidates={"item": ["unheard of"]})


def test_a_stranger_gets_the_most_popular_items(run):
    counts = LOG[LOG["at"] < 5]["item"].astype(str).value_counts()
    found = run.recommend({"user": ["nobody"]})
    assert len(set(found["item"])) == 10
    assert list(counts[found["item"]]) == list(counts[:10])


def test_lists_are_those_of_the_vectors(run):
    items = [str(item) for item in range(RING)]
    users, vectors = run.embed(USERS), run.embed({"item": items})
    scores = users @ vectors.T
    torch.testing.assert_close(run.predict({**USERS, "item": ["7"] * 1500}), scores[:, 7])
    for row, owned in enumerate(OWNED.values()):
        scores[row, list(map(int, owned))] = -torch.inf
    torch.testing.assert_close(
        torch.tensor(run.recommend(USERS)["score"]), scores.topk(10).values.flatten()
    )

    cosines = (
        torch.cosine_similarity(vectors[:, None], vectors, dim=2).fill_diagonal_(-2).topk(RING - 1)
    )
    near = run.similar({"item": items}, k=100)
    torch.testing.assert_close(torch.tensor(near["score"]), cosines.values.flatten())
    assert all(item not in found for item, found in zip(items, lists(near, RING), strict=True))


def test_the_commands_write_files(work, ring_run):
    work.write("users.csv", "Shop;USER\na;u1\nb;u0\n")
    work.write("items.csv", "item\n5\n")
    work.write("both.csv", "user,item\nu1,5\n")
    work.run("recommend", ring_run, "--data=users.csv", "--k=2", "--copy=Shop", "--output=top.csv")
    top = read_csv("top.csv")
    assert list(top[0]) == ["Shop", "row", "rank", "item", "score"]
    assert [r["Shop"] + r["row"] + r["rank"] for r in top] == ["a11", "a12", "b21", "b22"]
    work.run("similar", ring_run, "--data=items.csv", "--copy=item", "--output=near.csv")
    assert {row["given_item"] for row in read_csv("near.csv")} == {"5"}
    work.run("embed", ring_run, "--data=both.csv", "--output=vectors.csv", status=2)
    assert "pass --of user or --of item" in work.stderr
    work.run("embed", ring_run, "--data=both.csv", "--of=item", "--output=vectors.parquet")
    expected = sl.load(ring_run).embed("items.csv")
    assert pd.read_parquet("vectors.parquet")["vector"][0] == pytest.approx(
        expected[0].numpy(), abs=1e-5
    )
    work.run(
        "recommend",
        ring_run,
        "--data=users.csv",
        "--history=both.csv",
        "--output=both.csv",
        status=2,
    )
    assert "would be overwritten" in work.stderr


@pytest.mark.parametrize("k", [1, 7])
def test_the_figures_are_those_of_the_lists(work, k):
    log = shelf_log(200)
    test = log.sample(frac=0.3, random_state=0)
    train = log.drop(test.index)
    novelties = pd.DataFrame({"user": ["u0", "nobody"], "item": ["unheard of", "i0_0"]})
    test = pd.concat([test, novelties])
    pd.concat([test, train[:50]]).to_csv("test.csv", index=False)  # Repeats are not scored.
    config = init_log(work, train, "--test=test.csv", "--set=data.valid=0", f"--set=loss.k={k}")
    metrics = work.train(config, "--set=train.epochs=2")["test"]

    run = sl.load("run", work.device)
    wanted = test.groupby("user")["item"].agg(set)
    ranked = lists(run.recommend({"user": list(wanted.index)}, k), len(wanted))
    by_count = train["item"].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    owned = train.groupby("user")["item"].agg(set)
    popular = [[i for i in by_count.index if i not in owned.get(u, ())][:k] for u in wanted.index]
    expected = {}
    for prefix, found in [("", ranked), ("popularity_", popular)]:
        figures = list_metrics(found, wanted, k)
        figures[f"coverage@{k}"] = len({item for items in found for item in items}) / len(by_count)
        expected |= {prefix + name: value for name, value in figures.items()}
    assert metrics == pytest.approx(expected)
    assert run.evaluate("test.csv") == metrics
    assert "test, by popularity" in (work.folder / "run/report.html").read_text()


def test_the_last_line_says_when_popularity_wins(work):
    random = np.random.default_rng(0)
    log = pd.DataFrame({"user": np.arange(3000) // 4, "item": random.zipf(1.5, 3000) % 300})
    work.train(init_log(work, log), "--set=train.epochs=1", "--set=optimizer.learning_rate=0")
    assert work.stderr.splitlines()[-1].startswith(
        "the model loses to popularity: its valid ndcg@10"
    )
    work.train(init_log(work, shelf_log()), "--set=train.epochs=3", run="better")
    assert work.stderr.splitlines()[-1] == "saved in better"


def test_the_best_of_many_items_are_exact(work):
    random = np.random.default_rng(0)
    log = pd.DataFrame(
        {"user": random.integers(300, size=9000), "item": random.integers(3500, size=9000)}
    )
    work.train(init_log(work, log, "--set=data.valid=0"), "--set=train.max_steps=1")
    run, items = sl.load("run", work.device), np.unique(log["item"])
    scores = run.embed({"user": np.arange(300)}) @ run.embed({"item": items}).T
    scores[log["user"].tolist(), np.searchsorted(items, log["item"])] = -torch.inf
    for k in [3, 1500]:
        found = torch.tensor(run.recommend({"user": np.arange(300)}, k)["score"])
        torch.testing.assert_close(found, scores.topk(k).values.flatten())


@pytest.fixture
def towers(project):
    """Two towers that are trained on rows, in which user `u` has clicked on the items up to `u`."""
    rows = [
        {"user": f"u{u}", "item": f"i{i}", "clicked": int(i <= u)}
        for u in range(6)
        for i in range(8)
    ]
    write_csv("train.csv", rows)
    project.config["data"] = {"train": "train.csv", "valid": 0.1, "label": "clicked"}
    project.config["features"] = {"user": {"table": "users"}, "item": {"table": "items"}}
    project.config["model"] = [layer("score", "dot", "user", "item")]
    project.config["loss"] = {"type": "in_batch_softmax", "item": "item"}
    return project


def test_towers_on_rows_leave_out_what_a_user_has(towers):
    towers.train()
    run, items = sl.load("run"), [f"i{i}" for i in range(8)]
    found = lists(run.recommend({"user": ["u0", "u3", "nobody"]}), 3)
    assert [sorted(found[0]), sorted(found[1]), found[2][0]] == [items[1:], items[4:], "i0"]
    assert sorted(run.recommend({"user": ["u3"]}, include_seen=True)["item"]) == items
    assert run.recommend({"user": ["u3"]}, candidates={"item": ["i2", "i6"]})["item"] == ["i6"]
    assert sorted(run.similar({"item": ["i0"]})["item"]) == items[1:]
    score = run.embed({"user": ["u3"]}) @ run.embed({"item": ["i6"]}).T
    torch.testing.assert_close(score[0], run.predict({"user": ["u3"], "item": ["i6"]}))
    with pytest.raises(ValueError, match="applies only to a run from a log"):
        run.recommend({"user": ["u3"]}, history={"user": ["u3"], "item": ["i6"]})


def test_towers_on_rows_ask_who_the_user_is(towers):
    write_csv("train.csv", [{"who": i % 5, "where": i % 3, "item": i % 7} for i in range(50)])
    towers.config["data"] = {"train": "train.csv"}
    towers.config["features"] = {
        "who": {"table": "users"},
        "where": {"table": "users"},
        "item": {"table": "items"},
    }
    towers.config["model"] = [
        layer("query", "sum", "who", "where"),
        layer("score", "dot", "query", "item"),
    ]
    assert 'could be "who" or "where"' in towers.refusal()
    for user, count in [("who", 0), ("false", 7)]:
        towers.train(f"--set=data.user={user}", "--overwrite")
        assert len(sl.load("run").recommend({"who": [0], "where": [0]})["item"]) == count


def test_any_other_model_embeds_what_its_last_layer_takes(project):
    project.config["model"][1:] = [
        layer("hidden", "linear", "x", units=5),
        layer("y", "linear", "hidden", units=1),
    ]
    project.config["loss"], project.config["data"]["label"] = "mean_squared_error", "spent"
    project.train()
    run = sl.load("run")
    outputs = run.embed("test.csv") @ project.weights()["layers.y.matrix.weight"][0]
    assert np.corrcoef(outputs, run.predict("test.csv"))[0, 1] == pytest.approx(1)
    with pytest.raises(ValueError, match="needs a run whose loss is"):
        run.similar("test.csv")
