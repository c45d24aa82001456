"""`init` and `train` on public tables beside LightGBM; retraining; and the time of one row."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import sparseloom as sl
from bench_accuracy import DATA, trainer
from harness import best_times, milliseconds, print_header, print_row

TABLES = {"adult": "income", "criteo": "label", "amazon_access": "ACTION", "avazu": "click"}
PERIODS = 5


def ratings_by_time() -> pd.DataFrame:
    files = [pd.read_csv(DATA / "movielens" / f"{split}.csv") for split in ("train", "test")]
    rows = pd.concat(files).sort_values("timestamp", kind="stable")
    return rows.drop(columns=["rating", "history"]).reset_index(drop=True)


def for_trees(rows: pd.DataFrame, config: dict[str, Any]) -> pd.DataFrame:
    """The columns that the config uses, with those that are only ids as categories."""
    uses = [(f.get("column", name), f.get("type")) for name, f in config["features"].items()]
    quantities = {column for column, kind in uses if kind in ("number", "buckets", "date")}
    types = {column: float if column in quantities else "category" for column, _ in uses}
    return rows[list(types)].astype(types)


def fit_trees(rows: pd.DataFrame, label: str, config: dict[str, Any]) -> Any:
    """Stopped early on a tenth of the rows, which is the latest if the config's is."""
    inputs, labels = for_trees(rows, config), rows[label] == rows[label].max()
    order = (
        np.arange(len(rows))
        if "time" in config["data"]
        else np.random.default_rng(0).permutation(len(rows))
    )
    train, valid = (
        lightgbm.Dataset(inputs.iloc[part], labels.iloc[part])
        for part in np.split(order, [len(rows) * 9 // 10])
    )
    settings = {"objective": "binary", "learning_rate": 0.05, "verbose": -1}
    stop = lightgbm.early_stopping(50, verbose=False)
    return lightgbm.train(settings, train, 2000, [valid], callbacks=[stop])


def compare(
    folder: Path, name: str, train: Path, test: Path, label: str
) -> tuple[Any, pd.DataFrame]:
    """Returns LightGBM's model, and the test rows as it takes them."""
    start, config = time.perf_counter(), folder / f"{name}.json"
    config.write_text(trainer("init", train, "--label", label, "--test", test))
    chosen = time.perf_counter()
    ours = json.loads(trainer("train", config, "--out", folder / name))["test"]["auc"]
    trained = time.perf_counter()
    settings = json.loads(config.read_text())
    trees = fit_trees(pd.read_csv(train), label, settings)
    seconds = chosen - start, trained - chosen, time.perf_counter() - trained
    rows = pd.read_csv(test)
    inputs = for_trees(rows, settings)
    theirs = roc_auc_score(rows[label] == rows[label].max(), trees.predict(inputs))
    print_row(name, f"{ours:.4f}", f"{theirs:.4f}", *(f"{each:.1f} s" for each in seconds))
    return trees, inputs


def print_chain(folder: Path, rows: pd.DataFrame) -> None:
    print_header("Retraining on MovieLens", ("period scored", "AUC with `--from`", "AUC afresh"))
    size, chain = len(rows) // PERIODS, None
    config = sl.init(rows[:size], label="liked")
    for period in range(1, PERIODS):
        start, end = (period - 1) * size, period * size
        chain = sl.train(config, rows[start:end], out=folder / f"chain{period}", from_run=chain)
        afresh = sl.train(config, rows[:end], out=folder / f"afresh{period}")
        print_row(
            period + 1,
            *(f"{run.evaluate(rows[end : end + size])['auc']:.4f}" for run in (chain, afresh)),
        )


def print_one_row(run: sl.Run, trees: Any, inputs: pd.DataFrame) -> None:
    rows = pd.read_csv(DATA / "adult" / "test.csv", nrows=1)
    row, frame = rows.to_dict("list"), inputs[:1]
    codes = frame.apply(
        lambda column: column.cat.codes if column.dtype == "category" else column
    ).to_numpy(float)
    contenders = {
        "sparseloom, a dict": lambda: run.predict(row),
        "sparseloom, a DataFrame": lambda: run.predict(rows),
        "LightGBM, an array that is encoded already": lambda: trees.predict(codes, num_threads=1),
        "LightGBM, a DataFrame": lambda: trees.predict(frame, num_threads=1),
    }
    print_header("One row of Adult from Python", ("model and input", "time"))
    for name, seconds in best_times(contenders, calls=200).items():
        print_row(name, milliseconds(seconds))


def main() -> None:
    if not DATA.exists():
        print("This benchmark needs the public data sets in ../shared/data.")
        return
    with tempfile.TemporaryDirectory() as name:
        folder, ratings = Path(name), ratings_by_time()
        print_header(
            "Tables", ("table", "our AUC", "LightGBM's AUC", "`init`", "`train`", "LightGBM's time")
        )
        peers = {
            table: compare(
                folder, table, DATA / table / "train.csv", DATA / table / "test.csv", label
            )
            for table, label in TABLES.items()
        }
        ratings[:70_000].to_csv(folder / "earlier.csv", index=False)
        ratings[70_000:85_000].to_csv(folder / "later.csv", index=False)
        compare(folder, "movielens, by time", folder / "earlier.csv", folder / "later.csv", "liked")
        print_one_row(sl.load(folder / "adult"), *peers["adult"])
        print_chain(folder, ratings)


if __name__ == "__main__":
    main()
