"""Recommending from a log: the three commands with no edits, their speed, and their growth."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from bench_accuracy import DATA, trainer
from bench_trainer import EXECUTABLE, peak_memory
from harness import FORMS, as_ratio, print_header, print_row
from padded_peer import PaddedTraining

# Of our best validation NDCG. The last percents take many epochs, and differ by chance.
SHARE_TO_REACH = 0.9


def init(folder: Path, name: str, log: Path, *flags: str | Path) -> Path:
    config = folder / f"{name}.json"
    config.write_text(trainer("init", log, "--user=user", "--item=item", *flags))
    return config


def figures(top: pd.DataFrame, test: pd.DataFrame, k: int) -> tuple[float, float]:
    """The means over the test users of recall and NDCG."""
    hits = top[top["rank"] <= k].merge(test, on=["user", "item"])
    wanted = test.groupby("user").size()
    gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits["user"]).sum()
    ideal = np.cumsum(1 / np.log2(np.arange(2, k + 2)))[wanted.clip(upper=k) - 1]
    recall = (hits.groupby("user").size() / wanted).sum()
    return recall / len(wanted), (gains.reindex(wanted.index) / ideal).sum() / len(wanted)


def print_lists(title: str, config: Path, test_file: Path, k: int) -> float:
    """Returns the time of day at which training began."""
    run, users, top = (config.with_suffix(ending) for ending in ("", ".users.csv", ".top.csv"))
    test = pd.read_csv(test_file)
    test[["user"]].drop_duplicates().to_csv(users, index=False)
    start = time.time()
    trainer("train", config, "--out", run)
    seconds = time.time() - start
    trainer("recommend", run, "--data", users, f"--k={k}", "--copy=user", "--output", top)
    recall, ndcg = figures(pd.read_csv(top), test, k)
    print_row(title, k, f"{recall:.4f}", f"{ndcg:.4f}", f"{seconds:.0f} s")
    return start


def print_race(config: Path, log: Path, our_start: float) -> None:
    lines = (config.with_suffix("") / "metrics.jsonl").read_text().splitlines()
    ours = [(record["time"], record["valid"]["ndcg@10"]) for record in map(json.loads, lines)]
    goal = SHARE_TO_REACH * max(score for _, score in ours)

    def reach(start: float, epochs: Iterable[tuple[float, float]]) -> tuple[int, float]:
        for epoch, (moment, score) in enumerate(epochs, 1):
            if score >= goal:
                return epoch, moment - start
        sys.exit(f"the peer never reached a validation NDCG@10 of {goal:.4f}")

    print_header(
        "The transformer against PyTorch", ("trainer", "NDCG@10", "epochs", "time", "ratio")
    )
    epochs, our_seconds = reach(our_start, ours)
    print_row("sparseloom", f"{goal:.4f}", epochs, f"{our_seconds:.0f} s", "")

    def race(compiled: bool) -> tuple[int, float]:
        torch.manual_seed(0)
        start = time.time()
        return reach(start, PaddedTraining(log, json.loads(config.read_text()), compiled).epochs())

    race(compiled=True)  # The same batches come again, so the timed run compiles nothing.
    for form, compiled in FORMS.items():
        epochs, seconds = race(compiled)
        ratio = as_ratio(seconds / our_seconds)
        print_row(f"PyTorch, {form}", f"{goal:.4f}", epochs, f"{seconds:.0f} s", ratio)


def generated_log(scale: int) -> pd.DataFrame:
    """About 27 rows for each user, most of them from one of many neighbourhoods of items."""
    random = np.random.default_rng(0)
    users, items = 10_000 * scale, 14_000 * scale
    user = np.repeat(np.arange(users), random.geometric(1 / 20, users) + 7)
    offset = random.standard_cauchy(len(user)).clip(-1e4, 1e4) * 60
    item = (random.integers(items, size=users)[user] + offset.astype(int)) % items
    return pd.DataFrame({"user": user, "item": item}).sample(frac=1, random_state=0)


def measured(*arguments: str | Path) -> tuple[str, str]:
    """The time and the peak memory of one command."""
    start, quiet = time.time(), subprocess.DEVNULL
    with subprocess.Popen([*EXECUTABLE, *arguments], stdout=quiet, stderr=quiet) as process:
        peak = peak_memory(process)
    if process.returncode != 0:
        sys.exit(f"{arguments[0]} failed")
    return f"{time.time() - start:.1f} s", f"{peak / 1e6:.0f} MB"


def print_growth(folder: Path) -> None:
    columns = "rows", "items", "two epochs", "their memory", "10,000 lists", "their memory"
    print_header("A generated log at two sizes", columns)
    log, users = folder / "generated.csv", folder / "generated.users.csv"
    pd.DataFrame({"user": range(10_000)}).to_csv(users, index=False)
    for scale in (1, 10):
        rows, run = generated_log(scale), folder / f"generated{scale}"
        rows.to_csv(log, index=False)
        training = measured(
            "train", init(folder, "generated", log), "--out", run, "--set=train.epochs=2"
        )
        serving = measured("recommend", run, "--data", users, "--output", os.devnull)
        print_row(f"{len(rows):,}", f"{rows['item'].nunique():,}", *training, *serving)


def print_public_logs(folder: Path) -> None:
    beauty, gowalla = DATA / "beauty", DATA / "gowalla"
    log, test = beauty / "train.csv.gz", beauty / "test.csv.gz"
    print_header("Lists for the test rows", ("log", "k", "recall", "NDCG", "training"))
    plain = init(folder, "beauty", log, "--time=position")
    start = print_lists("Beauty", plain, test, 10)
    described = init(
        folder, "described", log, "--time=position", "--items", beauty / "items.csv.gz"
    )
    print_lists("Beauty, with `--items`", described, test, 10)
    print_lists(
        "Gowalla", init(folder, "gowalla", gowalla / "train.csv.gz"), gowalla / "test.csv.gz", 20
    )
    print_race(plain, log, start)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        if DATA.exists():
            print_public_logs(Path(folder))
        else:
            print("Beauty and Gowalla need the public data sets in ../shared/data.")
        print_growth(Path(folder))


if __name__ == "__main__":
    main()
