"""Generated rows in the shape of Criteo's click logs, and the DLRMs that train on them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

COUNTS = [f"I{i}" for i in range(1, 14)]
IDS = [f"C{i}" for i in range(1, 27)]
CARDINALITIES = np.geomspace(4, 1_000_000, len(IDS)).astype(np.int64)
DIM = 16
BATCH = 4096
LEARNING_RATE = 0.02
INITIAL_SCALE = 0.02


class Widths(NamedTuple):
    bottom: list[int]
    top: list[int]


USUAL = Widths(bottom=[512, 256, 64, DIM], top=[512, 256, 1])
SMALL = Widths(bottom=[64, DIM], top=[64, 1])


def write_rows(file: Path, rows: int, seed: int) -> None:
    """Heavy-tailed counts with gaps, ids that follow Zipf(1.1), and a label that depends on all."""
    random, effects = np.random.default_rng(seed), np.random.default_rng(0)
    columns = {}
    logits = np.full(rows, -1.3)
    for name in COUNTS:
        size = random.standard_normal(rows)
        columns[name] = pa.array(np.exp(2 + 1.5 * size).astype(int), mask=random.random(rows) < 0.2)
        logits += effects.normal(scale=0.15) * size
    for name, count in zip(IDS, CARDINALITIES, strict=True):
        ranks = ((1 + random.random(rows) * ((count + 1) ** -0.1 - 1)) ** -10).astype(int) - 1
        digits = (ranks * 0x9E3779B1).astype(np.uint32).tobytes().hex().encode()
        columns[name] = pa.array(np.frombuffer(digits, "S8")).cast(pa.string())
        logits += effects.normal(scale=0.2, size=count + 1)[ranks]
    labels = (random.logistic(size=rows) < logits).astype(int)
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.table({"label": labels, **columns}), file, options)


def dlrm_config(widths: Widths, train: Path, valid: Path) -> dict[str, Any]:
    table = {"dim": DIM, "initializer": {"type": "normal", "scale": INITIAL_SCALE}}
    bottom = {"units": widths.bottom, "last_activation": "relu"}
    return {
        "data": {"train": str(train), "valid": str(valid), "label": "label"},
        "tables": dict.fromkeys(IDS, table),
        "features": {
            "counts": {"type": "number", "columns": COUNTS, "transform": "log"},
            **{name: {"table": name} for name in IDS},
        },
        "model": [
            {"name": "bottom", "type": "mlp", "inputs": ["counts"], **bottom},
            {"name": "x", "type": "interaction", "inputs": ["bottom", *IDS], "keep_first": True},
            {"name": "score", "type": "mlp", "inputs": ["x"], "units": widths.top},
        ],
        "loss": "binary_cross_entropy",
        "optimizer": {
            "type": "adagrad",
            "learning_rate": LEARNING_RATE,
            "initial_accumulator_value": 0,
        },
        "train": {"epochs": 1, "batch_size": BATCH, "device": "cpu"},
    }
