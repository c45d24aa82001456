"""The trainer's transformer for logs, in plain PyTorch on padded sequences."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

VALIDATION_BATCH = 1024


class Block(nn.Module):
    recency: Tensor

    def __init__(self, width: int, heads: int, length: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.mixed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.ReLU(inplace=True),
            nn.Linear(2 * width, width),
            nn.Dropout(dropout),
        )
        self.distance_bias = nn.Parameter(torch.zeros(heads, length))
        slopes = torch.arange(-heads, 0) * (2 / heads)
        self.register_buffer("recency", torch.outer(slopes, torch.arange(length).log1p()))

    def forward(self, x: Tensor) -> Tensor:
        distances = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        bias = (self.distance_bias + self.recency)[:, distances].masked_fill(
            distances < 0, -torch.inf
        )
        q, k, v = self.mixed(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.output(
            F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


class PaddedTraining:
    """Follows a config from `init`. Item 0 is the padding, which follows a sequence's items.

    A batch goes through the transformer in parts of similar length.
    """

    def __init__(self, log: Path, config: dict[str, Any], compiled: bool) -> None:
        self.config = config
        columns = config["data"]["log"]
        self.length = columns.get("length", 50)
        rows = pd.read_csv(log).sort_values([columns["user"], config["data"]["time"]])
        items = torch.from_numpy(pd.factorize(rows[columns["item"]])[0] + 1)
        users = items.split(rows.groupby(columns["user"]).size().tolist())
        self.histories = [own[:-1] for own in users]
        self.wanted = torch.stack([own[-1] for own in users])
        self.counts = torch.cat(self.histories).bincount(minlength=int(items.max()) + 1)
        windows = [
            own[max(end - 1 - self.length, 0) : end]
            for own in self.histories
            for end in range(len(own), 1, -self.length)
        ]
        self.windows = pad_sequence(windows, batch_first=True)

        layer, table = config["model"][0], next(iter(config["tables"].values()))
        width, dropout = table["dim"], layer["dropout"]
        self.table = nn.Embedding(len(self.counts), width)
        self.encoder = nn.Sequential(
            nn.LayerNorm(width),
            nn.Dropout(dropout),
            *(Block(width, layer["heads"], self.length, dropout) for _ in range(layer["blocks"])),
            nn.LayerNorm(width),
        )
        nn.init.normal_(self.table.weight, std=table["initializer"]["scale"])
        for module in self.encoder.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)
        if compiled:
            for block in self.encoder.modules():
                if isinstance(block, Block):
                    block.compile(dynamic=True)

    def parts(self, sequences: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The positions of some rows, and those rows cut to the longest of them."""
        lengths = sequences.count_nonzero(1)
        groups = lengths.log2().ceil()
        for group in groups.unique():
            rows = (groups == group).nonzero().squeeze(1)
            yield rows, sequences[rows, : lengths[rows].max()]

    def loss(self, windows: Tensor) -> Tensor:
        draws, weights = self.config["loss"]["negatives"], self.counts.sqrt()
        drawn, times = torch.multinomial(weights, draws, replacement=True).unique(
            return_counts=True
        )
        corrections = (times * weights.sum() / (draws * weights[drawn])).log()
        # A column past the negatives takes the masks of all other items.
        column = torch.full_like(self.counts, len(drawn)).index_copy(
            0, drawn, torch.arange(len(drawn))
        )
        negatives = F.normalize(self.table(drawn))
        losses = []
        for _, part in self.parts(windows):
            row, position = part[:, 1:].nonzero(as_tuple=True)
            states = self.encoder(self.table(part[:, :-1]))[row, position]
            queries = F.normalize(states) / self.config["loss"]["temperature"]
            own = column[part[row]]
            is_masked = (own < len(drawn)) & (torch.arange(part.shape[1]) <= position[:, None] + 1)
            scores = torch.addmm(corrections, queries, negatives.T)
            scores[is_masked.nonzero()[:, 0], own[is_masked]] = -torch.inf
            targets = (queries * F.normalize(self.table(part[row, position + 1]))).sum(1)
            losses.append(F.softplus(scores.logsumexp(1) - targets))
        return torch.cat(losses).mean()

    @torch.no_grad()
    def ndcg(self) -> float:
        vectors, total = F.normalize(self.table.weight), 0.0
        untrained = torch.where(self.counts == 0, -torch.inf, 0)
        for first in range(0, len(self.histories), VALIDATION_BATCH):
            owned = self.histories[first : first + VALIDATION_BATCH]
            queries = torch.empty(len(owned), vectors.shape[1])
            latest = pad_sequence([own[-self.length :] for own in owned], batch_first=True)
            for rows, part in self.parts(latest):
                states = self.encoder(self.table(part))
                queries[rows] = states[torch.arange(len(rows)), part.count_nonzero(1) - 1]
            scores = torch.addmm(untrained, queries, vectors.T)
            scores.scatter_(1, pad_sequence(owned, batch_first=True), -torch.inf)
            hits = scores.topk(10).indices == self.wanted[first : first + VALIDATION_BATCH, None]
            total += (hits / torch.arange(2, 12).log2()).sum().item()
        return total / len(self.histories)

    def epochs(self) -> Iterator[tuple[float, float]]:
        """After each epoch, the time of day and the validation NDCG@10."""
        train = self.config["train"]
        targets = int(self.windows[:, 1:].count_nonzero())
        size = round(train["batch_size"] * len(self.windows) / targets)
        parameters = [self.table.weight, *self.encoder.parameters()]
        optimizer = torch.optim.Adam(
            parameters, self.config["optimizer"]["learning_rate"], fused=True
        )
        steps = train["epochs"] * -(-len(self.windows) // size)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        for _ in range(train["epochs"]):
            self.encoder.train()
            for batch in torch.randperm(len(self.windows)).split(size):
                self.loss(self.windows[batch]).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            self.encoder.eval()
            score = self.ndcg()
            yield time.time(), score
