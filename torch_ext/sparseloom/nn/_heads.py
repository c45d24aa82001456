"""What the layers with attention share."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sparseloom._csr import CSR
from sparseloom.nn._layer import Channels, Flow, GraphLayer
from sparseloom.nn._linear import as_affine

Attended = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]


class AttentionLayer(GraphLayer):
    lin_edge: nn.Module | None

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int,
        concat: bool,
        dropout: float,
        edge_dim: int | None,
        aggr: str,
        flow: Flow,
    ) -> None:
        super().__init__(flow)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.heads, self.concat, self.dropout, self.edge_dim = heads, concat, dropout, edge_dim
        self.aggr, self._reduce = aggr, self._reduction(aggr)

    @property
    def _out_width(self) -> int:
        return self.out_channels * (self.heads if self.concat else 1)

    def _split_heads(self, rows: Tensor) -> Tensor:
        if rows.dim() != 2:
            raise ValueError(f"{self._name}: x must be [nodes, channels], with no batch")
        return rows.unflatten(1, (self.heads, self.out_channels))

    def _merge_heads(self, out: Tensor) -> Tensor:
        return out.flatten(1) if self.concat else out.mean(1)

    def _edge_projection(self, edges: Tensor) -> Tensor:
        """``[heads, out_channels, edge_dim]``."""
        if self.lin_edge is None:
            raise ValueError(f"{self._name}: edge_attr needs the layer to have an edge_dim")
        return as_affine(self.lin_edge, edges)[0].unflatten(0, (self.heads, self.out_channels))

    def _dropped(self, weights: CSR) -> CSR:
        return weights.with_values(
            nn.functional.dropout(weights.values, self.dropout, self.training)
        )

    def extra_repr(self) -> str:
        return f", heads={self.heads}"


def edge_numbers(weights: CSR) -> Tensor:
    order = weights.pattern._edge_order
    return torch.arange(weights.nnz, device=weights.device) if order is None else order


def by_edges(weights: CSR, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """An ``edge_index`` and its weights, in the order of each entry's number."""
    order = numbers.argsort()
    return weights.indices().flip(0).index_select(1, order), weights.values.index_select(0, order)
