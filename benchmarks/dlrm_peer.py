"""DLRM in pandas and plain PyTorch, written for speed."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

from click_log import BATCH, COUNTS, DIM, IDS, INITIAL_SCALE, LEARNING_RATE, Widths


class Rows(NamedTuple):
    counts: torch.Tensor
    ids: torch.Tensor
    labels: torch.Tensor


def read(train: Path, valid: Path) -> tuple[Rows, Rows, int]:
    """Both splits, and the rows of the one table that serves all columns."""
    dtypes = dict.fromkeys(COUNTS, "float32") | dict.fromkeys(IDS, "str")
    frames = [pd.read_csv(file, engine="pyarrow", dtype=dtypes) for file in (train, valid)]
    ids = [np.empty((len(IDS), len(frame)), np.int32) for frame in frames]
    table_rows = 0
    for i, name in enumerate(IDS):
        codes, vocabulary = pd.factorize(frames[0][name])
        # Each column's first row is for unseen ids, whose code is -1.
        ids[0][i] = codes + table_rows + 1
        ids[1][i] = vocabulary.get_indexer(frames[1][name]) + table_rows + 1
        table_rows += len(vocabulary) + 1
    logs = [torch.tensor(frame[COUNTS].to_numpy(np.float32)).log1p_() for frame in frames]
    mean = logs[0].nanmean(0)
    stddev = (logs[0] - mean).square_().nanmean(0).sqrt()
    train_rows, valid_rows = (
        Rows(
            log.sub_(mean).div_(stddev).nan_to_num_(0).contiguous(),
            torch.from_numpy(codes).T.contiguous(),
            torch.tensor(frame["label"].to_numpy(np.float32)),
        )
        for frame, log, codes in zip(frames, logs, ids, strict=True)
    )
    return train_rows, valid_rows, table_rows


def mlp(widths: list[int]) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers.extend([linear, nn.ReLU(inplace=True)])
    return layers


class DenseLayers(nn.Module):
    """All of DLRM but its tables."""

    def __init__(self, widths: Widths, compiled: bool) -> None:
        super().__init__()
        fields = len(IDS) + 1
        rows, columns = torch.tril_indices(fields, fields, -1)
        self.pairs = rows * fields + columns
        self.bottom = mlp([len(COUNTS), *widths.bottom])
        self.top = mlp([DIM + len(self.pairs), *widths.top])[:-1]
        self.optimizer = torch.optim.Adagrad(self.parameters(), LEARNING_RATE, fused=True)
        if compiled:
            self.compile(dynamic=False)

    def forward(self, counts: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        bottom = self.bottom(counts)
        fields = torch.cat([bottom[:, None], vectors], 1)
        products = torch.bmm(fields, fields.mT).flatten(1)
        pairs = products.gather(1, self.pairs.expand(len(products), -1))
        return self.top(torch.cat([bottom, pairs], 1))[:, 0]

    def step(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        F.binary_cross_entropy_with_logits(logits, labels).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Dlrm:
    """One sparse lookup and one sparse update for all 26 columns."""

    def __init__(self, dense: DenseLayers, table_rows: int, click_rate: torch.Tensor) -> None:
        self.dense = dense
        weights = torch.empty(table_rows, DIM).normal_(std=INITIAL_SCALE)
        self.table = nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
        self.optimizer = torch.optim.Adagrad(self.table.parameters(), LEARNING_RATE)
        self.prior = click_rate.logit()

    def logits(self, rows: Rows) -> torch.Tensor:
        return self.dense(rows.counts, self.table(rows.ids)) + self.prior

    def train_epoch(self, rows: Rows) -> None:
        for chosen in torch.randperm(len(rows.labels)).split(BATCH):
            batch = Rows(*(tensor.index_select(0, chosen) for tensor in rows))
            self.dense.step(self.logits(batch), batch.labels)
            with torch.sparse.check_sparse_tensor_invariants(False):
                self.optimizer.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def log_loss(self, rows: Rows) -> float:
        batches = zip(*(tensor.split(BATCH) for tensor in rows), strict=True)
        logits = torch.cat([self.logits(Rows(*batch)) for batch in batches])
        return F.binary_cross_entropy_with_logits(logits, rows.labels).item()
