from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from sparseloom._functional import aggregate
from sparseloom.nn._layer import Edges, Flow, GraphLayer, Nodes, Size, sources_and_targets
from sparseloom.nn._linear import as_affine, linear


def _input_width(network: object) -> int:
    first = network[0] if isinstance(network, torch.nn.Sequential) else network
    width = getattr(first, "in_features", getattr(first, "in_channels", None))
    if not isinstance(width, int):
        raise ValueError("GINEConv: with edge_dim, nn must have in_features or in_channels")
    return width


class GINEConv(GraphLayer):
    """``nn((1 + eps) x_i + sum(relu(x_j + e_ji)))``, after Hu et al. (2020)."""

    eps: Tensor

    def __init__(
        self,
        nn: Callable[[Tensor], Tensor],
        eps: float = 0.0,
        train_eps: bool = False,
        edge_dim: int | None = None,
        *,
        aggr: str = "add",
        flow: Flow = "source_to_target",
    ) -> None:
        super().__init__(flow)
        self.nn, self.initial_eps = nn, eps
        self.aggr, self._reduce = aggr, self._reduction(aggr)
        self.eps = (torch.nn.Parameter if train_eps else torch.nn.Buffer)(torch.empty(1))
        self.lin = None if edge_dim is None else linear(edge_dim, _input_width(nn))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.constant_(self.eps, self.initial_eps)

    def forward(
        self, x: Nodes, edge_index: Edges, edge_attr: Tensor | None = None, size: Size = None
    ) -> Tensor:
        sources, targets = sources_and_targets(x)
        pattern = self._pattern_for(edge_index, sources, targets, size)
        if edge_attr is None:
            raise ValueError("GINEConv: edge_attr must be given")
        edges = self._checked_features(edge_attr, pattern)
        projection = None
        if self.lin is not None:
            projection, bias = as_affine(self.lin, edges)
            sources = sources + bias
        elif edges.size(1) != sources.size(-1):
            raise ValueError(
                f"GINEConv: without edge_dim, edge_attr must have the {sources.size(-1)} channels "
                f"of x, but has {edges.size(1)}"
            )

        def gather(rows: Tensor) -> Tensor:
            if rows.dim() > 2:
                return torch.stack([gather(example) for example in rows])
            return aggregate(
                pattern, rows, self._reduce, edges=edges, projection=projection, negative_slope=0
            )

        out = gather(sources)
        return self.nn(out if targets is None else out + (1 + self.eps) * targets)

    def __repr__(self) -> str:
        return f"{self._name}(nn={self.nn})"
