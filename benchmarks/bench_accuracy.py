"""What the shipped configs and `init` reach on the public data sets beside the checkout."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from bench_trainer import EXECUTABLE
from harness import print_header, print_row

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared" / "data"


class Model(NamedTuple):
    name: str
    config: Path
    metric: str
    settings: tuple[str, ...] = ()
    seeds: int = 1


def trainer(*arguments: str | Path) -> str:
    result = subprocess.run([*EXECUTABLE, *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return result.stdout


def shipped(name: str, metric: str, *settings: str, seeds: int = 1) -> Model:
    if name.startswith("movielens"):
        files = {"train": "movielens/train.csv", "test": "movielens/test.csv"}
    else:
        files = {"train": "cora/nodes.csv", "graph.edges": "cora/edges.csv"}
    settings += tuple(f"data.{key}={DATA / file}" for key, file in files.items())
    return Model(f"`{name}`", ROOT / "configs" / f"{name}.json", metric, settings, seeds)


def from_init_on_a_graph(folder: Path, name: str, label: str, metric: str, seeds: int) -> Model:
    nodes, edges = (next((DATA / name).glob(f"{part}.*")) for part in ("nodes", "edges"))
    config = folder / f"{name}.json"
    config.write_text(trainer("init", nodes, "--label", label, "--edges", edges))
    return Model(f"`init` on {name.title()}", config, metric, seeds=seeds)


def models(folder: Path) -> list[Model]:
    factors = shipped("movielens_mf", "rmse")
    narrow = [
        f"tables.{t}.dtype=bfloat16" for t in json.loads(factors.config.read_text())["tables"]
    ]
    return [
        factors,
        shipped("movielens_mf", "rmse", *narrow)._replace(name="the same with bfloat16 tables"),
        *(shipped(f"movielens_{name}", "auc") for name in ("attention", "deepfm", "dcn", "dlrm")),
        shipped("movielens_two_tower", "recall@10"),
        *(shipped(f"cora_{name}", "accuracy", seeds=5) for name in ("gcn", "gat")),
        from_init_on_a_graph(folder, "cora", "label", "accuracy", seeds=5),
        from_init_on_a_graph(folder, "citeseer", "label", "accuracy", seeds=5),
        from_init_on_a_graph(folder, "tolokers", "banned", "auc", seeds=1),
    ]


def score(model: Model, seed: int) -> float:
    settings = (*model.settings, f"train.seed={seed}", "train.threads=1")
    with tempfile.TemporaryDirectory() as run:
        flags = [f"--out={run}", *(f"--set={setting}" for setting in settings)]
        return float(json.loads(trainer("train", model.config, *flags))["test"][model.metric])


def main() -> None:
    if not DATA.exists():
        print("The accuracy benchmark needs the public data sets in ../shared/data.")
        return
    print_header("Accuracy on the test rows", ("model", "metric", "seeds", "mean"))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {m: [pool.submit(score, m, s) for s in range(m.seeds)] for m in models(Path(folder))}
        for model, scores in runs.items():
            found = mean(each.result() for each in scores)
            print_row(model.name, model.metric, model.seeds, f"{found:.4f}")


if __name__ == "__main__":
    main()
