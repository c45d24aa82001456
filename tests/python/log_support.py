"""Logs with a known rule, and the three commands run on them."""

import json
import math

import numpy as np
import pandas as pd

RING = 60


def ring_log(users=1500, length=6, seed=0):
    """Each user buys consecutive items of a ring, from a random start."""
    starts = np.random.default_rng(seed).integers(RING, size=users)
    rows = [(f"u{u}", (s + t) % RING, t) for u, s in enumerate(starts) for t in range(length)]
    return pd.DataFrame(rows, columns=["user", "item", "at"])


def shelf_log(users=400, shelves=8, seed=0):
    """Each user takes from 3 to 12 of the 20 items of one shelf, with no times."""
    random = np.random.default_rng(seed)
    rows = [
        (f"u{user}", f"i{user % shelves}_{item}")
        for user in range(users)
        for item in random.choice(20, random.integers(3, 13), replace=False)
    ]
    return pd.DataFrame(rows, columns=["user", "item"])


def init_log(work, log, *flags, status=0):
    """The config, on the workspace's device; or the message if `status` is not 0."""
    log.to_csv("log.csv", index=False)
    time = ["--time", "at"] if "at" in log else []
    arguments = "init", "log.csv", "--user", "user", "--item", "item", *time, *flags
    stdout = work.run(*arguments, status=status)
    if status != 0:
        return work.stderr
    config = json.loads(stdout)
    config["train"]["device"] = str(work.device)
    return config


def timelines(work, config):
    """Each user's training, validation and test items, as `preview` shows them."""
    work.write("config.json", json.dumps(config))
    lines = map(json.loads, work.run("preview", "config.json", "--rows", 10**6).splitlines())
    return {r["user"]: (r["train"], r["valid"], r["test"]) for r in lines if "user" in r}


def lists(result, rows):
    """The items of each of so many rows, from the columns that `recommend` or `similar` gave."""
    found = [[] for _ in range(rows)]
    for row, item in zip(result["row"], result["item"], strict=True):
        found[row - 1].append(item)
    return found


def list_metrics(ranked, wanted, k):
    """The means of recall, NDCG and reciprocal rank, from their definitions."""
    totals = []
    for items, truth in zip(ranked, wanted, strict=True):
        places = [place for place, item in enumerate(items[:k]) if item in truth]
        ideal = sum(1 / math.log2(place + 2) for place in range(min(k, len(truth))))
        gain = sum(1 / math.log2(place + 2) for place in places)
        totals.append(
            (len(places) / len(truth), gain / ideal, 1 / (places[0] + 1) if places else 0)
        )
    names = [f"{name}@{k}" for name in ["recall", "ndcg", "mrr"]]
    return dict(zip(names, np.mean(totals, axis=0), strict=True))
