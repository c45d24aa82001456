"""The embedding workloads. This needs only torch and NumPy, so that FBGEMM's process can use it."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple, TypeVar

import numpy as np
import torch

LEARNING_RATE = 0.01
INITIAL_VALUE = 0.01
BATCHES = 16

Batch = TypeVar("Batch")


class Workload(NamedTuple):
    tables: int
    rows: int
    dim: int
    batch: int
    ids_per_example: int

    def ids(self, device: str) -> list[torch.Tensor]:
        """Batches of [tables, ids], which follow Zipf(1.1) and are scattered by a hash."""
        shape = (BATCHES, self.tables, self.batch * self.ids_per_example)
        ranks = np.random.default_rng(0).zipf(1.1, shape).astype(np.uint64)
        rows = (ranks * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(20)) % np.uint64(self.rows)
        return list(torch.from_numpy(rows.astype(np.int64)).to(device))

    def offsets(self, device: str) -> torch.Tensor:
        return torch.arange(self.batch + 1, device=device) * self.ids_per_example

    def upstream(self, device: str) -> torch.Tensor:
        """The gradient of the activations, [tables, batch, dim]."""
        values = np.random.default_rng(1).standard_normal((self.tables, self.batch, self.dim))
        return torch.from_numpy(values).float().to(device)


WORKLOADS = {
    "one-hot": Workload(tables=26, rows=100_000, dim=16, batch=4096, ids_per_example=1),
    "multi-hot": Workload(tables=8, rows=250_000, dim=64, batch=2048, ids_per_example=20),
}


def on_each(batches: Sequence[Batch], work: Callable[[Batch], object]) -> Callable[[], object]:
    """A call that does `work` on the next batch."""
    stream = cycle(batches)
    return lambda: work(next(stream))
