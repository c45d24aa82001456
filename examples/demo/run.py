"""Predicts which of 2013's flights out of New York arrive late, from what is known beforehand."""

import csv
import json
import math
import subprocess
from collections import Counter
from pathlib import Path

from sparseloom.datasets import fetch

ROOT = Path(__file__).resolve().parents[2]
EXECUTABLE = ROOT / "torch_ext" / "sparseloom" / "bin" / "sparseloom"


def baseline(counts: Counter[tuple[str, bool]]) -> dict[str, float]:
    """The test metrics of giving every flight the training rows' share of late ones."""
    guess, truth = (
        counts[split, True] / (counts[split, True] + counts[split, False])
        for split in ("train", "test")
    )
    return {
        "auc": 0.5,
        "log_loss": -truth * math.log(guess) - (1 - truth) * math.log(1 - guess),
        "accuracy": truth if guess > 0.5 else 1 - truth,
    }


def main() -> None:
    with (fetch("flights", ROOT / "data") / "flights.csv").open(newline="") as file:
        counts = Counter((row["split"], row["late"] == "True") for row in csv.DictReader(file))
    config, run = ROOT / "configs" / "flights.json", ROOT / "build" / "demo" / "run"
    subprocess.run([EXECUTABLE, "train", config, "--out", run, "--overwrite"], check=True)

    metrics = json.loads((run / "metrics.json").read_text())["test"]
    flights = counts["test", True] + counts["test", False]
    print(f"\nLate arrivals among {flights:,} flights on held-out days\n")
    print(f"{'':10}{'model':>8}{'average rate':>14}")
    for name, trivial in baseline(counts).items():
        print(f"{name:10}{metrics[name]:8.3f}{trivial:14.3f}")
    print(f"\nThe config is {config.relative_to(ROOT)}; the run is in {run.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
