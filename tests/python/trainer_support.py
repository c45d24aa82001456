"""A small click log with a known signal, and the trainer run on it."""

import csv
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import sparseloom as sl
from sparseloom.__main__ import main

EXECUTABLE = Path(sl.__file__).parent / "bin" / "sparseloom"
OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adagrad_momentum", "adam", "ftrl"]


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def read_csv(path, **options):
    with open(path, newline="") as file:
        return list(csv.DictReader(file, **options))


def clicks(count, seed):
    """The price alone gives an AUC of about 0.7; the rest is in the user and the item."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        user, item, price = random.integers(12), random.integers(9), random.normal()
        score = user % 3 + 2 * (item % 3) - price - 3 + random.normal(scale=0.3)
        seen = random.choice(9, random.integers(4), replace=False)
        rows.append(
            {
                "user": f"u{user}",
                "item": f"i{item}",
                "seen": "|".join(f"i{other}" for other in seen),
                "price": round(price, 3),
                "clicked": int(score > 0),
                "spent": round(50_000 + 1000 * score, 1),
                "matched": int(user % 3 == item % 3),
                "shelf": "abc"[item % 3],
                "weight": random.integers(1, 4),
            }
        )
    return rows


def layer(name, kind, *inputs, **settings):
    return {"name": name, "type": kind, "inputs": list(inputs), **settings}


def click_config():
    return {
        "data": {"train": "train.csv", "valid": 0.2, "test": "test.csv", "label": "clicked"},
        "tables": {"users": {"dim": 4}, "items": {"dim": 4}},
        "features": {
            "user": {"table": "users"},
            "item": {"table": "items"},
            "seen": {"table": "items", "separator": "|"},
            "price": {"type": "number", "transform": "none"},
        },
        "model": [
            layer("x", "concat", "user", "item", "seen", "price"),
            layer("score", "mlp", "x", units=[16, 1]),
        ],
        "loss": "binary_cross_entropy",
        "optimizer": {"type": "adam", "learning_rate": 0.03},
        "train": {"epochs": 3, "batch_size": 64, "device": "cpu"},
    }


class Project:
    """The current folder, with train.csv, test.csv and a config that tests may change."""

    def __init__(self, folder, capture, device):
        self.folder = folder
        self.capture = capture
        self.config = click_config()
        self.config["train"]["device"] = str(device)
        self.stderr = ""
        self.train_rows, self.test_rows = clicks(600, seed=0), clicks(200, seed=1)
        write_csv(folder / "train.csv", self.train_rows)
        write_csv(folder / "test.csv", self.test_rows)

    def run(self, *arguments, status=0):
        """Runs a command in this process, which saves the time of loading torch."""
        self.save_config()
        self.capture.readouterr()
        returned = main([str(argument) for argument in arguments])
        stdout, self.stderr = self.capture.readouterr()
        assert returned in (status if isinstance(status, tuple) else (status,)), self.stderr
        return stdout

    def spawn(self, *arguments, **options):
        self.save_config()
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        return subprocess.Popen([EXECUTABLE, *arguments], **options)

    def hide_no_ids(self):
        for table in self.config["tables"].values():
            table["unseen_rate"] = 0

    def save_config(self):
        (self.folder / "config.json").write_text(json.dumps(self.config))

    def train(self, *flags, out="run", status=0, **settings):
        """The metrics, or the message if `status` is not 0. `settings` are keys of `train`."""
        sets = [f"--set=train.{key}={json.dumps(value)}" for key, value in settings.items()]
        stdout = self.run("train", "config.json", "--out", out, *sets, *flags, status=status)
        return json.loads(stdout) if status == 0 else self.stderr

    def refusal(self):
        self.run("check", "config.json", status=2)
        return self.stderr

    def predict(self, data="test.csv", run="run"):
        self.run("predict", run, "--data", data, "--output", "predictions.csv")
        return [row["prediction"] for row in read_csv("predictions.csv")]

    def history(self, run="run"):
        lines = (self.folder / run / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def weights(self, run="run", file="model"):
        return load_file(self.folder / run / f"{file}.safetensors")

    def outcome(self, run="run"):
        """All that must not depend on whether a run was interrupted."""
        names = ["model.safetensors", "checkpoint.safetensors", "metrics.json"]
        epochs = [(r["step"], r["train"], r.get("valid")) for r in self.history(run)]
        return [(self.folder / run / name).read_bytes() for name in names], epochs

    def files(self, run="run"):
        return {p.name: p.read_bytes() for p in (self.folder / run).iterdir() if p.is_file()}


def assert_same_run(project, run, reference, tolerance=2e-5):
    """To rounding: the tables by their ids, the layers, and every figure that was recorded."""

    def contents(name):
        tables, model = {}, sl.load(name)
        for table in project.config["tables"]:
            ids, vectors = model.table(table)
            order = sorted(range(len(ids)), key=ids.__getitem__)
            tables[table] = vectors[order]
        layers = {k: v for k, v in project.weights(name).items() if re.match("layers.*weight", k)}
        epochs = [(r["step"], r["train"], r["valid"]) for r in project.history(name)]
        return (
            tables,
            layers,
            epochs,
            json.loads((project.folder / name / "metrics.json").read_text()),
        )

    torch.testing.assert_close(contents(run), contents(reference), atol=tolerance, rtol=tolerance)
